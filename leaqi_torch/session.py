"""The state of a run: its words, their annotations, and a learner that follows those."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from hashlib import sha256
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.active_learning.learner import Learner
from leaqi_torch.active_learning.problem import Features, Problem
from leaqi_torch.active_learning.settings import Settings
from leaqi_torch.active_learning.variance_reduction import select_covering_sentences
from leaqi_torch.corpus import NO_TAG, Corpus, Ints, TagSet, WordSplitter, resplit
from leaqi_torch.corpus.excerpts import Excerpt, get_sentence_range
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.heuristics import LanguageModelHeuristic, is_portable, relabelled, to_json
from leaqi_torch.heuristics.language_model import Replies
from leaqi_torch.heuristics.rules import apply_rules
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.feature_cache import FeatureCache
from leaqi_torch.storage.annotation_index import AnnotationIndex, Answer, TokenLocator
from leaqi_torch.storage.annotation_store import AnnotationStore, Kind
from leaqi_torch.storage.label_schema import LabelSchema
from leaqi_torch.training.finetuning import Finetuning
from leaqi_torch.training.label_buffer import Origin
from leaqi_torch.training_data import TrainingData, is_language_model

logger = logging.getLogger(__name__)


class Session:
    """Positions are those of `corpus`, except the learner's, which are those of `excerpt`.

    No learner state is stored. A learner cannot forget, so after an undo a new one is told all.
    """

    def __init__(
        self,
        data: TrainingData,
        store: AnnotationStore,
        encoder: Encoder,
        settings: Settings,
        is_simulated: bool,
        splitter: WordSplitter | None = None,
    ) -> None:
        """If the expert ``is_simulated``, only words with a gold tag are asked about."""
        self.data, self.encoder, self.settings = data, encoder, settings
        self.is_simulated, self.splitter = is_simulated, splitter or data.splitter
        self.gold, rule_tags = self.split_corpus(data.corpus)
        self.corpus = self.gold.unlabelled()
        self.held_out = {role: self.split_corpus(c)[0] for role, c in data.held_out.items()}
        self.index = AnnotationIndex(store, self.corpus, data.schema, rule_tags)
        self.excerpt, self.features = Excerpt.whole(self.corpus), self.create_features(self.corpus)
        self.problem = data.problem if self.splitter == data.splitter else None
        self._changes = self.index.changes
        self.online_finetuning: Finetuning | None = None
        self.set_encoder(None)
        if not splitter and (count := self.index.count_misfits()):
            logger.warning("%d answers fit no word or label. They stay in %s.", count, store.path)

    @cached_property
    def word_types(self) -> tuple[dict[str, int], Ints]:
        """An id for each case-folded word, and each position's id."""
        ids: dict[str, int] = {}
        return ids, np.array([ids.setdefault(w.casefold(), len(ids)) for w in self.corpus.words])

    def set_encoder(self, finetuned: Encoder | None) -> None:
        """Select questions with a fine-tuned encoder from now on, or with the pretrained one."""
        self._finetuned_encoder = finetuned
        self._finetuned_problem: Problem | None = None
        self._learner: Learner | None = None

    def compute_fingerprint(self, *more: object) -> str:
        """Return a digest of ``more`` and of all that a fit depends on, with labels as ids."""
        schema, tagset = self.data.schema, self.data.tagset
        to_ids = Relabelling({name: f"L{schema.ids[name]}" for name in tagset.labels}, schema.spans)
        saved = [relabelled(h, to_ids, tagset) for h in self.data.heuristics if is_portable(h)]
        tags = self.index.labels.training_tags.tolist(), self.get_problem().heuristic_ids.tolist()
        parts: list[object] = [self.corpus.words, tags, to_ids.labels(tagset.labels)]
        parts += [*map(to_json, saved), asdict(self.settings), self.encoder.to_json()]
        parts += more
        return sha256(json.dumps(parts).encode()).hexdigest()

    def split_corpus(self, corpus: Corpus) -> tuple[Corpus, Ints]:
        """Return ``corpus`` in the words that prediction would use, and the binding rules' tags."""
        return apply_rules(self.data.heuristics, resplit(corpus, self.splitter), self.data.tagset)

    def learn_boundaries(self, min_growth: float = 0.0) -> "Session":
        """Return a session whose words end where the annotated spans do; this one if they do.

        That encodes the text again, so it is skipped if the word count grows under ``min_growth``.
        """
        index, data, spans = self.index, self.data, defaultdict[int, list[tuple[int, int]]](list)
        for a in (*index.given, *index.annotations) if data.tagset.spans else ():
            is_span = a.kind in (Kind.GIVEN, Kind.VOLUNTEERED) and index.get_label(a)
            if is_span and a.record in index.records:
                spans[index.records[a.record]].append((a.start, a.end))
        texts = [self.corpus.texts[record] for record in spans]
        if (splitter := data.splitter.learn_boundaries(texts, spans.values())) == self.splitter:
            return self
        if min_growth and len(resplit(self.corpus, splitter)) < (1 + min_growth) * len(self.corpus):
            return self
        arguments = data, index.store, self.encoder, self.settings, self.is_simulated
        session = Session(*arguments, splitter)
        session.index.reset(list(index.annotations))
        session.set_encoder(self._finetuned_encoder)
        return session

    def create_features(self, corpus: Corpus, cache: FeatureCache | None = None) -> Features:
        features = Features(corpus=corpus, encoder=self.encoder, cache=cache or FeatureCache())
        features.splitter = self.splitter
        return features

    def create_problem(self, features: Features) -> Problem:
        replies, schema = self._read_replies(), self.data.schema
        heuristics = [replies if is_language_model(h) else h for h in self.data.heuristics]
        heuristics = [h for h in heuristics if h is not replies or replies.tags]
        return Problem(features, schema.tagset, heuristics, schema.descriptions)

    def adopt_problem(self, problem: Problem) -> None:
        """Leave the excerpt for the whole corpus, which ``problem`` has prepared meanwhile."""
        schema, features = self.data.schema, problem.features
        is_current = (problem.tagset, problem.descriptions) == (schema.tagset, schema.descriptions)
        is_current &= problem.heuristics == self.data.heuristics  # never with a language model
        if self.corpus.heuristic_tags:  # its labels may have been renamed
            features.corpus, is_current = self.corpus, False
        self.excerpt, self.features = Excerpt.whole(self.corpus), features
        self.problem, self._learner = problem if is_current else None, None

    def get_problem(self, *, finetuned: bool = False) -> Problem:
        """If ``finetuned``, it has the learner's features. Reset `problem` to rebuild it."""
        if self.problem is None:
            self.problem, self._learner = self.create_problem(self.features), None
        if finetuned and (encoder := self._finetuned_encoder):
            self._finetuned_problem = self._finetuned_problem or self.problem.with_encoder(encoder)
        return (finetuned and self._finetuned_problem) or self.problem

    def update_learner(self, order: Sequence[int] = (), *, restart: bool = False) -> Learner:
        """Tell the learner what is new in the index, and store the labels that it has trusted.

        Answers are told in the ``order`` of their questions, whatever the order of their arrival.
        """
        index, _ = self.index, self.get_problem()
        with index.mutex:
            if restart or not self._learner or self._changes is not index.changes:
                self._changes, self._told_count, self._learner = index.changes, 0, None
            answers = self._changes[self._told_count :]
        if self._learner is None:
            self._learner, self._is_stored = self.create_learner(), np.zeros(len(self.corpus), bool)
        self._told_count += len(answers)
        ranks = {position: rank for rank, position in enumerate(order)}
        self.tell_answers(self._learner, sorted(answers, key=lambda a: ranks.get(a.position, -1)))
        if self.settings.query_strategy.learns_difference:
            self._store_trusted(self._learner)
        return self._learner

    def create_learner(self, settings: Settings | None = None) -> Learner:
        """Return a learner that knows the given labels and the binding rules' matches."""
        index, positions = self.index, self.excerpt.positions
        problem = self.get_problem(finetuned=True)
        known = np.where(index.rule_tags == NO_TAG, index.given_tags, index.rule_tags)
        known[self.corpus.get_positions(index.check_sentences)] = NO_TAG
        askable = self._find_askable(known)[positions]
        learner = problem.learner(settings or self.settings, askable, self.online_finetuning)
        free = np.flatnonzero(known[positions] != NO_TAG)
        learner.tell(free, known[positions[free]], asked=False)
        return learner

    def tell_answers(self, learner: Learner, answers: Iterable[Answer]) -> None:
        answers = list({(a.position, a.kind is Kind.TRUSTED): a for a in answers}.values())
        positions = np.array([answer.position for answer in answers], dtype=np.int64)
        kinds = np.array([answer.kind.value for answer in answers], dtype=np.str_)
        get_ids, rule_tags = learner.task.tagset.ids, self.index.rule_tags[positions]
        tags = np.where(kinds == Kind.CHECK, NO_TAG, get_ids(answer.tag for answer in answers))
        tags = np.where((tags == NO_TAG) | (rule_tags == NO_TAG), tags, rule_tags)
        rows = self.excerpt.find(positions)
        free, trusted = ((rows >= 0) & (kinds == k) for k in (Kind.VOLUNTEERED, Kind.TRUSTED))
        asked, heuristic = (rows >= 0) & ~free & ~trusted, learner.task.heuristic[rows]
        audit = np.array([answer[4:6] for answer in answers], dtype=np.float64).reshape(-1, 2)
        audit[get_ids(answer.heuristic_tag for answer in answers) != heuristic] = np.nan
        if free.any():
            learner.tell(rows[free], tags[free], asked=False)
        learner.restore_queries(rows[asked], *audit[asked].T)
        learner.tell(rows[asked], tags[asked])
        if trusted.any() and learner.settings.query_strategy.takes_heuristic_labels:
            learner.restore_trusted(rows[trusted & (tags != NO_TAG) & (tags == heuristic)])

    def build_questions(self, learner: Learner, rows: Ints) -> list[Answer]:
        """Return answers without a tag, with what the audit and the difference classifier need."""
        tastes = learner.labels.taste_probabilities[rows]
        columns = (
            self.excerpt.positions[rows].tolist(),
            learner.task.tagset.names(learner.task.heuristic[rows]),
            np.where(np.isnan(tastes), np.array(None), tastes).tolist(),
            learner.labels.confidence[rows].tolist(),
        )
        return [Answer(row[0], None, Kind.ASKED, *row[1:]) for row in zip(*columns, strict=True)]

    def set_schema(self, schema: LabelSchema, changes: Relabelling | None = None) -> None:
        """Continue with added or described labels, or with ``changes`` to their names."""
        data, index, changes = self.data, self.index, changes or Relabelling({})
        declared = TagSet(tuple(data.schema.declared), schema.spans)
        self.data = data = replace(
            data,
            schema=schema,
            corpus=changes.corpus(data.corpus),
            held_out={role: changes.corpus(corpus) for role, corpus in data.held_out.items()},
            heuristics=tuple(relabelled(h, changes, declared) for h in data.heuristics),
        )
        self.held_out = {role: changes.corpus(corpus) for role, corpus in self.held_out.items()}
        if self.corpus.heuristic_tags:
            self.features.corpus = changes.corpus(self.features.corpus)
            self.corpus = index.corpus = changes.corpus(self.corpus)
        _, rule_tags = self.split_corpus(self.corpus)
        with index.mutex:
            index.rule_tags = rule_tags
            index.schema, self.problem = schema, None
            index.store.write_schema(schema)
            index.load()

    def find_reservable(self) -> tuple[Ints, int]:
        """Return the sentences that the check may take, and how many: at most half in all."""
        corpus, index, pool = self.corpus, self.index, self.data.pool
        is_used = ~self._find_current() | (index.given_tags != NO_TAG)
        is_used[[*index.labels.answers, *index.trusted]] = True
        is_used[corpus.sentence_offsets[index.check_sentences]] = True
        if pool:
            sizes = np.diff(corpus.record_word_offsets)[: len(pool.is_random)]
            is_used[: sizes.sum()] |= ~pool.is_random.repeat(sizes)
        free = np.flatnonzero(~np.logical_or.reduceat(is_used, corpus.sentence_offsets[:-1]))
        return free, max(0, (len(free) - len(index.check_sentences)) // 2)

    def reserve_sentences(self, count: int | None) -> None:
        """Hold out random sentences until the check has ``count``, or else the default size."""
        index, (free, limit) = self.index, self.find_reservable()
        if count is None:
            count = len(index.check_sentences) or min(200, len(free) // 10)
        if (added_count := min(count - len(index.check_sentences), limit)) > 0:
            sentences = np.random.default_rng(self.settings.seed).choice(free, added_count, False)
            starts = self.corpus.sentence_offsets[sentences].tolist()
            index.write_annotations(index.encode(Answer(p, None, Kind.RESERVED) for p in starts))
            index.load()
        if (reserved_count := len(index.check_sentences)) < count:
            logger.warning("The text allows only %d check sentences.", reserved_count)

    def fetch_replies(self, should_continue: Callable[[], bool] = lambda: True) -> Iterator[int]:
        """Have the language-model heuristic label sentences, and yield how many it has labelled.

        Each reply is stored first. After a change of the labels, the next request has the new ones.
        """
        index, corpus, settings, schema = self.index, self.corpus, self.settings, None
        model = next(filter(is_language_model, self.data.heuristics), None)
        is_used = settings.feature != "none" or settings.query_strategy.takes_heuristic_labels
        unknown = np.flatnonzero(self._find_current() & (index.given_tags == NO_TAG))
        allowed = np.setdiff1d(corpus.find_sentences(unknown), index.check_sentences)

        def is_valid() -> bool:
            return should_continue() and schema is index.schema

        while self.data.language_model and should_continue() and schema is not index.schema:
            schema, replies = index.schema, self._read_replies()
            yield (count := len(replies.tags))
            remaining = self.data.language_model["budget"] - count
            if not (isinstance(model, LanguageModelHeuristic) and is_used and remaining > 0):
                return
            unusable_count = corpus.sentence_count - len(replies.select_unsent(corpus, allowed))
            random = np.random.default_rng(settings.seed)
            ranked = select_covering_sentences(corpus, remaining + unusable_count, random)
            sentences = replies.select_unsent(corpus, ranked[np.isin(ranked, allowed)])[:remaining]
            client = model.with_descriptions(schema.descriptions)
            locator = TokenLocator(index.store, corpus, schema)
            for positions, tags in client.label(corpus, schema.tagset, sentences, is_valid):
                answers = map(Answer, positions, schema.tagset.names(tags), repeat(Kind.REPLY))
                locator.write_annotations(locator.encode(answers), model.model)
                yield (count := count + 1)

    def _read_replies(self) -> Replies:
        corpus, model = self.corpus, (self.data.language_model or {}).get("model", "")
        stored = [a for a in self.index.store.read_annotations(Kind.REPLY) if a.author == model]
        tags = {answer.position: answer.tag for answer in self.index.decode(stored)}
        sentences = dict.fromkeys(get_sentence_range(corpus, position) for position in tags)
        words = (tuple(corpus.words[s.start : s.stop]) for s in sentences)
        replies = ([*map(tags.get, sentence)] for sentence in sentences)
        return Replies(model, dict(zip(words, replies, strict=True)))

    def _find_current(self) -> NDArray[np.bool_]:
        is_current = self.data.is_current
        sizes = np.diff(self.corpus.record_word_offsets)
        return np.ones(len(self.corpus), bool) if is_current is None else is_current.repeat(sizes)

    def _find_askable(self, known: Ints) -> NDArray[np.bool_]:
        """Of a project's identical sentences, each word is askable in only one copy."""
        corpus, strategy, askable = self.corpus, self.settings.query_strategy, self._find_current()
        is_settled = known != NO_TAG
        is_settled[list(self.index.labels.answers)] = True
        check_words = corpus.get_positions(self.index.check_sentences)
        askable[check_words] = is_settled[check_words] = False
        if self.is_simulated and strategy.asks_expert:
            askable &= np.not_equal(np.array(self.gold.tags, object), None)
        uses_every_label = self.is_simulated and not strategy.is_selective
        if self.data.is_current is None or uses_every_label or not strategy.asks_expert:
            return askable
        firsts, starts = dict[tuple[str, ...], int](), corpus.sentence_offsets[:-1]
        origins = np.fromiter(map(firsts.setdefault, corpus.sentences(), starts.tolist()), np.int64)
        shifts = np.repeat(origins - starts, np.diff(corpus.sentence_offsets))
        twins = np.arange(len(corpus)) + shifts
        free = np.flatnonzero(askable & ~np.isin(twins, twins[is_settled]))
        askable &= is_settled
        askable[free[np.unique(twins[free], return_index=True)[1]]] = True
        return askable

    def _store_trusted(self, learner: Learner) -> None:
        rows, index = learner.labels.find_positions(Origin.HEURISTIC), self.index
        if not len(rows := rows[~self._is_stored[rows]]):
            return
        self._is_stored[rows] = True
        tags = learner.task.tagset.names(learner.labels.tags[rows])
        new = map(Answer, self.excerpt.positions[rows].tolist(), tags, repeat(Kind.TRUSTED))
        if annotations := index.encode(a for a in new if index.trusted.get(a.position) != a):
            index.write_annotations(annotations)
            index.apply(annotations)
