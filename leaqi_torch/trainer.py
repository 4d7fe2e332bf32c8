"""The trainer: one query loop for gold labels, a language model, a function or a person."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from leaqi_torch.active_learning.settings import DEFAULT_BUDGET, Settings, decide
from leaqi_torch.callbacks import TensorBoardCallback, TrainerCallback, TrainerState
from leaqi_torch.corpus import Source, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.scores import Scores, evaluate
from leaqi_torch.experts import Expert, GoldExpert
from leaqi_torch.experts.base import InteractiveExpert
from leaqi_torch.experts.querying import Oracle
from leaqi_torch.heuristics import Heuristic
from leaqi_torch.metrics import Check, Metrics, Point, Run
from leaqi_torch.modeling.distributed import distributed
from leaqi_torch.progress import progress_bar
from leaqi_torch.session import Session
from leaqi_torch.storage.labelled_text import LabelledText
from leaqi_torch.storage.run_directory import RunDirectory, check_disk_space
from leaqi_torch.tagger import Tagger
from leaqi_torch.training.finetuning import Finetuning, finetune
from leaqi_torch.training_args import TrainingArguments
from leaqi_torch.training_data import TrainingData, load_encoder, read_descriptions

logger = logging.getLogger(__name__)

_CHECKPOINT_BYTES, _EXPORT_BYTES_PER_WORD = 30_000_000, 100


class Trainer:
    """Learns a tagger from ``expert``, or else from the gold labels, one counted query at a time.

    ``model`` names the encoder, or has one; by default it is the project's or suits the text.
    ``eval_dataset`` and ``test_dataset`` only report. The labels of ``labelled_dataset`` cost no
    queries, nor do those of ``train_dataset`` if there is an expert.
    """

    directory: RunDirectory
    session: Session
    _oracle: Oracle

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: Source | TrainingData,
        eval_dataset: Source | None = None,
        test_dataset: Source | None = None,
        labelled_dataset: Source | None = None,
        expert: Expert | InteractiveExpert | None = None,
        heuristics: Sequence[Heuristic] = (),
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        self.args, self.expert, self.callbacks = args or TrainingArguments(), expert, [*callbacks]
        self.state, self._model, self._is_open = TrainerState(), model, False
        self.tagger: Tagger | None = None
        self._train_dataset, self._heuristics = train_dataset, heuristics
        self._sources = {"labelled": labelled_dataset, "dev": eval_dataset, "test": test_dataset}
        self._is_interactive = isinstance(expert, InteractiveExpert)
        self._is_simulated = isinstance(expert, GoldExpert | None)
        if self.args.report_to:
            self.callbacks.append(TensorBoardCallback())

    @property
    def model(self) -> Any:
        """The trained model; before `train`, the one that was given."""
        return self.tagger.model if self.tagger else self._model

    def train(self) -> Run:
        """Ask until the budget or the questions run out; then fit, save and score the tagger."""
        with distributed(self.args.device), self.open():
            self.state = TrainerState(query_count=self.session.index.query_count)
            self._notify("on_train_begin")
            self._prepare_heuristics()
            run = self._finish(self._run_query_loop())
            self._notify("on_train_end")
            return run

    def evaluate(self, dataset: Source | None = None) -> Scores:
        """Score the trained tagger on ``dataset``, or else on the dev or the test data."""
        if self.tagger is None or not (self._scores or dataset is not None):
            raise LeaqiError("evaluate() needs a finished train(), and a dataset or eval_dataset.")
        if dataset is None:
            return self._scores.get("dev") or self._scores["test"]
        return evaluate(self.tagger, dataset, self.args.read)

    def _run_query_loop(self) -> list[Point]:
        """Run rounds, pausing at the query counts in the arguments. Returns the learning curve."""
        args, state, finetuning, curve = self.args, self.state, self.args.get_finetuning(), []
        is_limited = self.session.settings.query_strategy.asks_expert
        budget = args.budget if is_limited and args.budget is not None else float("inf")
        can_restart = self.session.settings.ranks and not self._is_interactive
        refresh_at = finetuning.refresh_at if finetuning and can_restart else ()
        resplit_at = args.resplit_at if can_restart else ()
        milestones = sorted({*args.eval_at, *resplit_at, *refresh_at, budget})
        with progress_bar("Asking", args.budget, "queries") as bar:
            for milestone in (count for count in milestones if count <= budget):
                while state.query_count < milestone and not state.should_stop:
                    self._notify("on_round_begin")
                    if not self._run_round(milestone):
                        state.should_stop = True
                    state.round_count += 1
                    state.query_count = self.session.index.query_count
                    self._notify("on_round_end")
                    bar.update(state.query_count - bar.n)
                if state.should_stop or state.query_count >= budget:
                    break
                if milestone in resplit_at:
                    self.session = self.session.learn_boundaries(args.min_resplit_growth)
                if milestone in refresh_at and not self._oracle.stored:  # never just to replay
                    self.session.set_encoder(self._fit_tagger(self.session, finetuning).encoder)
                if milestone in args.eval_at:
                    session = self.session.learn_boundaries()
                    scores = self._score_tagger(session, self._fit_tagger(session, None))
                    curve.append(Point.measure(self.session, scores))
        self._oracle.finish(self.session.index)
        state.query_count = self.session.index.query_count
        return curve

    def _run_round(self, max_query_count: float) -> bool:
        """One round of LeaQI. Returns whether there may be more to ask."""
        session, index, oracle = self.session, self.session.index, self._oracle
        # Update both heads, roll in, select uncertain states, predict disagreement, and taste.
        learner = session.update_learner()
        questions = session.build_questions(learner, learner.ask())
        if isinstance(self.expert, InteractiveExpert):
            self.expert.wait_for_answers()
            return True
        for batch in oracle.iterate_batches(index, questions, max_query_count):
            if not oracle.can_replay(index, batch):  # the text or the settings have changed
                oracle.apply_stored(index, max_query_count)
                session.update_learner(restart=True)
                return True
            oracle.query(index, batch, session.gold)
            session.update_learner([question.position for question in batch])  # aggregate
        return bool(questions) and not oracle.is_stalled

    def _fit_tagger(self, session: Session, finetuning: Finetuning | None) -> Tagger:
        learner, problem = session.update_learner(), session.get_problem(finetuned=not finetuning)
        if finetuning is None:
            return problem.tagger(learner.policy(), session.settings, learner.difference)
        saved, root, args = self.directory.state.finetuned, self.directory.root, self.args
        if saved and saved["fingerprint"] == session.compute_fingerprint(asdict(finetuning)):
            try:
                tagger = Tagger.load(root, device=args.device, precision=args.precision)
                logger.info("The saved model is already fine-tuned on these answers.")
                self.state.log_history += saved["log"]
                return tagger
            except LeaqiError as error:
                logger.warning("Fine-tuning again. %s", error)
        if learner.task.words.vectors is not problem.features.get_vectors(problem.corpus):
            session.set_encoder(None)  # each fine-tuning starts from the pretrained weights
            learner = session.update_learner()
        model = problem.tagger(learner.policy(), session.settings, learner.difference).model
        callbacks = {"on_step": self._end_step, "on_epoch": self._end_epoch}
        seed = session.settings.seed
        return Tagger(finetune(model, learner.task, learner.labels, finetuning, seed, **callbacks))

    def _end_step(self, step: int, step_count: int, loss: float) -> None:
        self.state.step, self.state.step_count = step, step_count
        self._notify("on_step_end", loss)

    def _end_epoch(self, epoch: int, loss: float) -> None:
        self.state.epoch = epoch
        self.state.log({"epoch": epoch, "loss": loss})
        self._notify("on_epoch_end", loss)

    def _score_tagger(self, session: Session, tagger: Tagger) -> dict[str, Scores]:
        problem, scores = session.get_problem(finetuned=True), {}
        is_cached = tagger.encoder is problem.features.encoder
        for split, gold in session.held_out.items():
            scores[split] = problem.score(tagger, gold) if is_cached else evaluate(tagger, gold)
            self.state.log({f"{split}_{scores[split].metric}": scores[split].score})
            self._notify("on_evaluate", split, scores[split])
        return scores

    def _finish(self, curve: list[Point]) -> Run:
        """The checkpoint is saved before it is scored, so that no later failure loses it."""
        args, directory, session = self.args, self.directory, self.session.learn_boundaries()
        finetuning, pool = args.get_finetuning(), session.data.pool
        self.tagger = tagger = self._fit_tagger(session, finetuning)
        exports = directory.find_exports([self._train_dataset, *self._sources.values()])
        formats = args.label_formats or ([] if self._is_simulated else ["dataset"])
        files = {**dict.fromkeys(formats), **exports} if directory.path else {}
        if directory.path:
            word_count = len(pool.source if pool and self._is_interactive else session.corpus)
            byte_count = len(files) * word_count * _EXPORT_BYTES_PER_WORD
            check_disk_space(directory.path, byte_count, "the labelled text")
            finetuned: Any = finetuning and {
                "fingerprint": session.compute_fingerprint(asdict(finetuning)),
                "log": [entry for entry in self.state.log_history if "loss" in entry],
            }
            directory.save_tagger(tagger, exports.values(), args.with_encoder, finetuned)
        self._scores, learner = self._score_tagger(session, tagger), session.update_learner()
        task, has_check = learner.task, len(session.index.check_sentences) > 0
        if finetuning and (has_check or files):
            task = replace(task, words=tagger.words(session.corpus))
        check = Check.measure(session, tagger.policy, task) if has_check else Check()
        history = self.state.log_history
        metrics = Metrics.measure(self.session, self._scores, curve, args.budget, history)
        if directory.path:
            extra = {"check": asdict(check)} if has_check or self._is_interactive else {}
            directory.write_metrics(metrics.to_json() | extra)
        if not files:
            return Run(tagger, metrics, check)
        text = LabelledText.build(session.index, learner.labels.tags, tagger.policy, task)
        if pool and self._is_interactive:
            source, _ = session.split_corpus(pool.source.unlabelled())
            text = text.extend_to_source(pool, source, tagger, self._report_export)
        elif pool:
            logger.info("The labelled text is the pool's. `leaqi predict` tags all of the text.")
        paths = (directory.write_export(text.iterate_batches(), *item) for item in files.items())
        return Run(tagger, metrics, check, tuple(paths))

    @contextmanager
    def open(self) -> Iterator[None]:
        """Lock the output directory and read the data, which sets `directory` and `session`.

        `train` does this itself. Within the block, it may be called several times.
        """
        if self._is_open:
            yield
            return
        path, resume, overwrite = self.args.output_directory, self.args.resume, self.args.overwrite
        with RunDirectory(path, resume, overwrite, self._is_interactive) as self.directory:
            self._create_session()
            self._is_open = True
            try:
                yield
            finally:
                self._is_open = False

    def _create_session(self) -> None:
        directory, store, state = self.directory, self.directory.store, self.directory.state
        args, data = self.args.with_defaults(state.arguments), self._train_dataset
        if not isinstance(data, TrainingData):
            if args.labels and not (self._is_interactive or isinstance(args.labels, TagSet)):
                args = replace(args, labels=dict(sorted(read_descriptions(args.labels).items())))
            gold = self.expert if isinstance(self.expert, GoldExpert) else None
            data = TrainingData.read(data, args, self._heuristics, gold, store, **self._sources)
        settings, is_simulated = self._resolve_settings(args, data), self._is_simulated
        encoder = load_encoder(self._model, args, data.corpus, state, directory.path)
        if data is not self._train_dataset:
            budget = DEFAULT_BUDGET if self._is_interactive else self.args.budget
            data = data.add_project(directory, encoder, args.pool, budget, is_simulated)
            uses_every_label = is_simulated and settings.strategy == "dagger" and budget is None
            if uses_every_label and encoder.device.type == "cuda" and args.finetune is None:
                self.args = replace(self.args, finetune=True)  # not remembered: a CPU may resume
        if not state.annotating:
            store.reopen_final_skips()
        directory.update_state(annotating=self._is_interactive)
        session = Session(data, store, encoder, settings, is_simulated and self.args.budget != 0)
        self._oracle = Oracle(self.expert, session.index, settings.answers)
        self.session = session.learn_boundaries()
        if encoder.device.type != "cpu":
            self.session.online_finetuning = self.args.get_finetuning()

    def _resolve_settings(self, args: TrainingArguments, data: TrainingData) -> Settings:
        """Fill in the defaults of `args`, and have the project remember them."""
        has_heuristic, spans = data.has_heuristic, data.tagset.spans
        if args.eval_at and not data.held_out:
            raise LeaqiError("--eval-at needs data to score on. Add --test or --dev.")
        if self._is_interactive:
            args = replace(args, strategy=args.strategy or "leaqi")
            self.args = replace(args, budget=None, finetune=bool(self.args.get_finetuning()))
            choices = args.get_choices()
            settings = Settings(**choices | {"schedule": "pool", "heuristic_feature": "auto"})
            settings = replace(settings, strategy="leaqi" if has_heuristic or spans else "active")
        else:
            options = {"has_heuristic": has_heuristic, "spans": spans, "simulated": not self.expert}
            settings, budget = decide(args.get_choices(), args.budget, **options)
            self.args = args = replace(args, budget=budget)
        has_gold = any(data.corpus.tags or ()) or data.labelled
        can_answer = self.expert or has_gold or not self.directory.store.is_empty()
        if settings.query_strategy.asks_expert and args.budget != 0 and not can_answer:
            raise LeaqiError(
                f"{data.corpus.reading.source} has no labels to answer from. Give an expert "
                "(--expert-url or --expert-function), answer with `leaqi annotate`, or ask nothing "
                "with --budget 0."
            )
        self.directory.update_state(arguments=args.get_remembered())
        return settings

    def _prepare_heuristics(self) -> None:
        """Nothing is stored, and no language model is paid, until the heuristics prove valid."""
        session, features = self.session, self.session.features
        corpora = [session.corpus, *session.held_out.values()]
        growth = features.cache.estimate_growth(session.encoder, corpora, context=features.context)
        advice = "Run `leaqi cache --clear`, or set LEAQI_CACHE to another directory."
        check_disk_space(features.cache.directory, growth, "features", advice)
        if self.directory.path:
            check_disk_space(self.directory.path, _CHECKPOINT_BYTES, "the tagger")
        session.get_problem()
        self.directory.commit()
        if (model := session.data.language_model) and not self._is_interactive:
            with progress_bar("Asking the heuristic", model["budget"], "sentences") as bar:
                for reply_count in session.fetch_replies():
                    bar.update(reply_count - bar.n)
            session.problem = None

    def _report_export(self, share: float) -> None:
        self.state.tagged_share = share
        self._notify("on_export_progress")

    def _notify(self, event: str, *values: object) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *values)
