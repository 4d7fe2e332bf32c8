"""The page as a `Trainer`'s expert and callback. Requests only read what it last published."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from typing import Literal, cast

import numpy as np

from leaqi_torch.active_learning.audit import Audit
from leaqi_torch.active_learning.problem import Features
from leaqi_torch.active_learning.stopping import GROWTH, Change, count_milestones, measure_change
from leaqi_torch.annotate.cards import Card
from leaqi_torch.annotate.suggestions import MAX_CARD_COUNT, Offer, WordEmbeddings
from leaqi_torch.callbacks import TrainerCallback
from leaqi_torch.corpus import NO_TAG, Corpus
from leaqi_torch.corpus.excerpts import make_excerpt, sample_sentences, take_sentences
from leaqi_torch.errors import LeaqiError
from leaqi_torch.metrics import Check, Run
from leaqi_torch.modeling.feature_cache import FeatureCache
from leaqi_torch.session import Session
from leaqi_torch.storage.annotation_index import WordLabels
from leaqi_torch.storage.annotation_store import Kind
from leaqi_torch.trainer import Trainer
from leaqi_torch.training.finetuning import Finetuning

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PageConfig:
    max_sentence_size: int = 24
    """In words. The main action on a sentence of up to this size is a sentence answer."""
    sample_size: int = 2000
    """Questions begin on so many words, while the rest is encoded."""
    fast_fit_size: int = 600
    """A fit to so many labelled words is fast enough to follow every answer."""
    max_fit_lag: int = 150
    """How many labelled words may wait for a fit."""
    prefetch_count: int = 4
    spare_card_count: int = 24
    first_reply_count: int = 25
    """The learner restarts at so many of a language model's replies, and whenever they triple."""


class PageExpert(TrainerCallback):
    """Requests write to `index` under `write_lock`, and call `notify`. The trainer learns from it
    between rounds."""

    def __init__(self, config: PageConfig) -> None:
        self.config, self.audit, self.check = config, list[Audit](), Check()
        self.phase: Literal["starting", "asking", "finishing", "finetuning"] = "starting"
        self.offer: Offer | None = None
        self.spare_cards: list[Card] = []
        """Questions with their guesses, for when there is no offer. The store keeps them."""
        self.change: Change | None = None
        self.processed: WordLabels | None = None
        """The labels that were last attended to, though a fit may wait for more."""
        self.run: Run | None = None
        self.error: Exception | None = None
        self.finish_error = self.heuristic_error = ""
        self.encoded_share, self.reply_count, self.is_exhausted = 0.0, 0, False
        self.should_finetune = self.has_new_boundaries = False
        self.step_times: list[float] = []
        self._tab_count, self._focus, self._answer_rate = 1, set[str](), 0
        self._is_cancelled = self._is_outdated = self._is_sampled = False
        self._change_key: object = None
        self._wake, self._threads = threading.Event(), list[threading.Thread]()
        self._training_lock, self.write_lock = threading.Lock(), threading.Lock()

    @contextmanager
    def train_in_background(self, trainer: Trainer) -> Iterator[None]:
        self.trainer, self.session, self.index = trainer, trainer.session, trainer.session.index
        self.should_finetune = bool(trainer.args.finetune)
        key, rows = self.index.store.get_setting("page.cards", ["", []])
        if key == self._compute_cards_key():
            self.spare_cards = [Card(*row)._replace(kind=Kind.ASKED) for row in rows]
        self._start_thread(self._train)
        try:
            yield
        finally:
            self._is_cancelled, self.should_finetune = True, False
            self._wake.set()
            for thread in self._threads:
                thread.join()
            gc.unfreeze()
            with suppress(LeaqiError):
                self._store_spare_cards()

    def notify(self, tab_count: int, focus: Collection[str] = ()) -> None:
        """So many tabs need a question each, some of them about the labels in ``focus``."""
        self._tab_count, self._focus = tab_count, set(focus)
        self._wake.set()

    @contextmanager
    def pause_training(self) -> Iterator[None]:
        """For changing the session. What was published with other tag ids is withdrawn."""
        with self._training_lock:
            before = self.index.schema.tagset.labels
            try:
                yield
            finally:
                if self.index.schema.tagset.labels[: len(before)] != before:
                    self.offer, self.audit, self.check, self.change = None, [], Check(), None
                    self.spare_cards = []
                self.processed, self._is_outdated = None, True
                self._wake.set()

    def on_train_begin(self, trainer: Trainer) -> None:
        if self.phase == "starting":
            self._select_excerpt()

    def on_round_begin(self, trainer: Trainer) -> None:
        """The first round follows the project's commit, so answers can be stored from now on."""
        if self.phase == "starting" and self.spare_cards:
            self.phase = "asking"
        if self.has_new_boundaries and self.phase == "asking":
            self._learn_boundaries()
        self._labels, self._is_outdated = self.index.labels, False
        if not self.offer:  # load the weights here, or else concurrent requests would
            self.session.encoder.encode(make_excerpt(self.session.corpus, np.arange(1)).corpus)

    def wait_for_answers(self) -> None:
        session, labels = self.session, self._labels
        is_complete = len(session.excerpt.corpus) == len(session.corpus)
        if self.phase in ("starting", "asking") or not is_complete:
            self.is_exhausted = not self._publish() and is_complete
            self.encoded_share = 1 if is_complete else self.encoded_share
        if len(self._threads) == 1:
            gc.freeze()  # a collection that walks the libraries' objects stalls a request for 0.3 s
            self._start_thread(self._fetch_replies)
        if self._is_sampled:  # only now, so that the first questions do not compete with it
            self._is_sampled = False
            self._start_thread(lambda: self._encode_corpus(session))
        while self.phase == "asking" or not is_complete:
            self._update_reports(labels)
            self._training_lock.release()
            self._wake.wait()
            self._wake.clear()
            self._training_lock.acquire()
            if self._is_cancelled:
                raise CancelledError
            if self._is_fit_due(labels := self.index.labels):
                return
        if self.reply_count:
            session.problem = None
        self.trainer.state.should_stop = True
        if self.should_finetune and (saved := self.trainer.directory.state.finetuned):
            args = replace(self.trainer.args, finetune=True)
            plan = asdict(cast(Finetuning, args.get_finetuning()))
            if saved["fingerprint"] == session.learn_boundaries().compute_fingerprint(plan):
                self.trainer.args = args  # so the frozen tagger does not replace that result

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        self.step_times.append(time.monotonic())
        if not self.should_finetune:
            raise CancelledError

    def on_export_progress(self, trainer: Trainer) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _train(self) -> None:
        with self._training_lock:
            while self.run is None:
                try:
                    self.run = self._train_until_saved()
                except LeaqiError as error:
                    if not self.trainer.state.should_stop:
                        raise
                    self.finish_error, self.phase = str(error), "asking"

    def _train_until_saved(self) -> Run:
        """The frozen tagger is saved first, so that it remains if fine-tuning stops."""
        trainer = self.trainer
        trainer.args = replace(trainer.args, finetune=False)
        run = trainer.train()
        if self.should_finetune and not trainer.args.finetune:
            trainer.args = replace(trainer.args, finetune=True)
            self.phase, self.step_times = "finetuning", []
            with suppress(CancelledError):
                return trainer.train()
        return run

    def _start_thread(self, function: Callable[[], None]) -> None:
        def run_guarded() -> None:
            try:
                with suppress(CancelledError):
                    function()
            except Exception as error:  # the thread that serves the page raises it
                self.error = error

        thread = threading.Thread(target=run_guarded, name="leaqi-page", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _learn_boundaries(self) -> None:
        """Continue on finer words, if the spans inside words call for enough of them."""
        with self.write_lock:
            self.has_new_boundaries = False
            session = self.session.learn_boundaries(self.trainer.args.min_resplit_growth)
            if session is not self.session:
                self._store_spare_cards()
                self.trainer.session = self.session = session
                self.index, self.offer, self.encoded_share = session.index, None, 0
                self._select_excerpt()

    def _select_excerpt(self) -> None:
        """Unless the features are cached, start on a sample that includes labelled sentences."""
        session, corpus, size = self.session, self.session.corpus, self.config.sample_size
        encoder, features = session.encoder, session.features
        is_cached = features.cache.contains(encoder, corpus, context=features.context)
        if not is_cached and len(corpus) > 2 * size:
            labelled = corpus.find_sentences(np.flatnonzero(self.index.labels.tags != NO_TAG))
            ranked = dict.fromkeys([*self.index.check_sentences[:30], *labelled])
            preferred = take_sentences(corpus, np.fromiter(ranked, np.int64), size)
            sampled = sample_sentences(corpus, size, session.settings.seed)
            session.excerpt = make_excerpt(corpus, np.union1d(sampled, preferred))
            self._is_sampled = True
        session.features = self._create_features(session, session.excerpt.corpus)

    def _create_features(self, session: Session, corpus: Corpus) -> Features:
        shares = [0.0]

        def count_batch(word_count: int) -> None:
            if self._is_cancelled or session is not self.session:
                raise CancelledError
            shares[0] += word_count / len(session.corpus)
            self.encoded_share = max(self.encoded_share, min(0.99, shares[0]))

        return session.create_features(corpus, FeatureCache(on_batch=count_batch))

    def _encode_corpus(self, session: Session) -> None:
        problem = session.create_problem(self._create_features(session, session.corpus))
        problem.create_task(session.settings)  # encodes the text and the zero-shot prompts
        with self.pause_training():
            session.adopt_problem(problem)

    def _fetch_replies(self) -> None:
        """The page continues meanwhile, and without the language model if that fails."""

        def adopt_replies() -> int:
            with self.pause_training():
                self.session.problem = None
            return self.reply_count

        replies = self.session.fetch_replies(
            lambda: not self._is_cancelled and self.phase == "asking"
        )
        self.reply_count = adopted_count = next(replies, 0)
        try:
            for self.reply_count in replies:
                if self.reply_count >= max(self.config.first_reply_count, 3 * adopted_count):
                    adopted_count = adopt_replies()
        except LeaqiError as error:
            logger.warning("%s Restart to try it again.", error)
            self.heuristic_error = str(error)
        if self.reply_count > adopted_count:
            adopt_replies()

    def _count_needed_cards(self) -> int:
        """Someone who answered twice during the last fit may do so again during the next."""
        extra_count = self._tab_count + 2 * max(0, self._answer_rate - 1)
        return min(MAX_CARD_COUNT, self.config.prefetch_count + extra_count)

    def _is_fit_due(self, labels: WordLabels) -> bool:
        """A fit's cost grows with the square of the labels, and so does the lag that it allows."""
        if self._is_outdated or self.has_new_boundaries or not self.offer:
            return True
        tags = labels.training_tags
        self._answer_rate = labels.query_count - (self.processed or labels).query_count
        cost = ((tags != NO_TAG).sum() / self.config.fast_fit_size) ** 2
        lag = np.clip(cost, 1, self.config.max_fit_lag)
        is_short = len(self.offer.find_open_rows(labels)) < self._count_needed_cards()
        return bool(is_short or (tags != self.offer.labels.training_tags).sum() >= lag)

    def _publish(self) -> bool:
        """Offer a new fit. Returns whether the learner had enough questions left."""
        session, learner = self.session, self.session.update_learner()
        has_more = len(learner.ask()) > 0
        while has_more and len(learner.ask()) < self._count_needed_cards():
            has_more = learner.next_round()
        embeddings = self.offer and self.offer.embeddings
        if not embeddings or embeddings.excerpt is not session.excerpt:
            embeddings = WordEmbeddings(session, learner)
        offer = Offer(session, learner, self._labels, embeddings)
        offer.refill(self.index.labels, self._focus)
        self.offer = offer
        if self.phase == "starting":
            self.phase = "asking"
        return has_more

    def _compute_cards_key(self) -> str:
        return sha256(repr([self.index.record_keys, self.index.schema.tagset]).encode()).hexdigest()

    def _store_spare_cards(self) -> None:
        if offer := self.offer:
            cards = offer.cards[""][: self.config.spare_card_count]
            self.spare_cards = list(map(offer.add_guesses, cards))
            self.index.store.set_setting(
                "page.cards", [self._compute_cards_key(), self.spare_cards]
            )

    def _update_reports(self, labels: WordLabels) -> None:
        offer = cast(Offer, self.offer)
        offer.refill(labels, self._focus)
        starts = {card.start for card in offer.cards[""]}
        if sum(card.start in starts for card in self.spare_cards) < self.config.prefetch_count:
            self._store_spare_cards()  # now, since a killed process stores nothing
        self.audit = offer.learner.audit()
        self.check = Check.measure(self.session, offer.policy, offer.task)
        self._measure_change(offer)
        self.processed = labels

    def _measure_change(self, offer: Offer) -> None:
        """At each milestone, compare with a model that is refitted to the earlier answers."""
        answers, trusted = offer.labels.answers.values(), list(self.index.trusted.values())
        entries = [answer.entry for answer in answers if answer.kind is Kind.ASKED]
        used_labels = {offer.labels.schema.get_label(answer.tag) for answer in answers}
        key = self.session.problem, count_milestones(len(entries)), used_labels
        if not key[1]:
            self.change = self._change_key = None
        elif key != self._change_key:
            # The later answers are a third of the queries and of the words, whatever their kind.
            word_entries = sorted(a.entry for a in answers if a.tag and a.kind is not Kind.CHECK)
            cut = min(values[round(len(values) / GROWTH)] for values in (entries, word_entries))
            earlier, learner = [a for a in answers if a.entry < cut], self.session.create_learner()
            self.session.tell_answers(learner, earlier + trusted[: int(len(trusted) / GROWTH)])
            share = measure_change(learner.teacher(), offer.policy, offer.task)
            count = sum(entry < cut for entry in entries)
            self.change, self._change_key = Change(count, len(entries), share), key
