"""What the model suggests to the page: questions, guessed spans and similar words."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.active_learning.learner import Learner
from leaqi_torch.annotate.cards import Card, Mark, find_passage, find_words, get_offsets
from leaqi_torch.corpus import NO_TAG, Corpus, Ints
from leaqi_torch.corpus.corpus import compute_offsets, concatenate_ranges
from leaqi_torch.corpus.excerpts import get_sentence_range, sample_sentences
from leaqi_torch.session import Session
from leaqi_torch.storage.annotation_index import WordLabels
from leaqi_torch.storage.annotation_store import Kind

Floats = NDArray[np.float32]
MAX_CARD_COUNT = 64
_MIN_COSINE = 0.8
"""A word that is more similar to one that was just labelled is guessed to have its tag."""
_MENTIONS_PER_TYPE, _MAX_EXAMPLE_COUNT, _RANKED_LABEL_COUNT = 3, 500, 8
_FOCUS_WORD_COUNT, _FOCUS_CARD_COUNT = 8000, 16


class WordEmbeddings:
    """The vectors of the encoded text, by word type too. Rows are positions of ``excerpt``."""

    def __init__(self, session: Session, learner: Learner) -> None:
        self.excerpt, self.features = session.excerpt, session.features
        self._vectors, types = learner.task.words.vectors, session.word_types[1]
        self.types = np.unique(types[self.excerpt.positions], return_inverse=True)[1]
        self._by_type = np.argsort(self.types, kind="stable")
        self._bounds = compute_offsets(np.bincount(self.types))

    def get_vectors(self, rows: Ints) -> Floats:
        return np.asarray(self._vectors[rows].float().cpu().numpy())

    @cached_property
    def _type_vectors(self) -> Floats:
        steps = np.diff(self._bounds)[:, None] * np.arange(_MENTIONS_PER_TYPE) // _MENTIONS_PER_TYPE
        mentions = self._by_type[self._bounds[:-1, None] + steps]
        return _normalize(np.asarray(sum(map(self.get_vectors, mentions.T))))

    def embed_query(self, examples: Ints, phrase: str) -> Floats:
        """Return the mean vector of the ``examples``, or without any, that of ``phrase``."""
        if len(examples):
            return _normalize(self.get_vectors(examples[:_MAX_EXAMPLE_COUNT]).sum(0))
        corpus = Corpus.from_sentences([self.features.splitter.split(phrase)[0][:64]])
        vectors = self.features.projection(self.features.encoder.encode(corpus))
        return _normalize(vectors.float().cpu().numpy().sum(0))

    def iterate_nearest(self, query: Floats, is_allowed: NDArray[np.bool_]) -> Iterator[int]:
        """Yield the nearest allowed mention of each word type that has a letter or a digit."""
        for word_type in np.argsort(-(self._type_vectors @ query)):
            rows = self._by_type[self._bounds[word_type] : self._bounds[word_type + 1]]
            rows = rows[is_allowed[rows]][:_MAX_EXAMPLE_COUNT]
            if len(rows) and any(map(str.isalnum, self.excerpt.corpus.words[rows[0]])):
                yield int(rows[(self.get_vectors(rows) @ query).argmax()])


class Offer:
    """One fit of the policy to ``labels``, and the questions that it has ready.

    Only the training thread calls `refill`. Other threads read the rest.
    """

    def __init__(
        self, session: Session, learner: Learner, labels: WordLabels, embeddings: WordEmbeddings
    ) -> None:
        self.session, self.learner = session, learner
        self.labels, self.embeddings = labels, embeddings
        self.task, self.excerpt, self.policy = learner.task, session.excerpt, learner.teacher()
        self.tagger = session.get_problem().tagger(self.policy, session.settings)
        self.cards: dict[str, list[Card]] = {}
        """By the label that they are about. The learner's own questions are under ``""``."""

    def find_open_rows(self, labels: WordLabels) -> Ints:
        """Tastes come first, because the heuristic's labels wait for them."""
        rows = self.learner.ask()
        rows = rows[[p not in labels.answers for p in self.excerpt.positions[rows].tolist()]]
        is_untasted = np.isnan(self.learner.labels.taste_probabilities[rows])
        return rows[np.argsort(is_untasted, kind="stable")]

    def refill(self, labels: WordLabels, focus: Collection[str]) -> None:
        """Renew the cards, and those of each label in ``focus``, once half of them are answered."""
        offsets = self.session.corpus.joined_offsets
        for label in ("", *(label for label in focus if label in self.labels.tagset.labels)):
            is_open = [p not in labels.answers for p in self._locate(self.cards.get(label, ()))]
            if label not in self.cards or 2 * sum(is_open) < len(is_open):
                rows = self._rank_words(labels, label) if label else self.find_open_rows(labels)
                questions = self.session.build_questions(self.learner, rows[:MAX_CARD_COUNT])
                ranges = offsets[[question.position for question in questions]].tolist()
                pairs = zip(ranges, questions, strict=True)
                cards = [Card(start, end, Kind.ASKED, q[3:6]) for (start, end), q in pairs]
                self.cards = {**self.cards, label: cards}

    def select_card(self, cards: Sequence[Card]) -> Card:
        """Return the first taste, or card whose answer no newer one implies, with its guesses."""
        is_taste = np.array([card.audit[1] is not None for card in cards])
        is_new = self._propagate_tags(self.excerpt.find(self._locate(cards))) == NO_TAG
        return self.add_guesses(cards[int((is_taste | is_new).argmax())])

    def add_guesses(self, card: Card) -> Card:
        """Add the likely labels of the sentence's words, and to a question the likely spans."""
        task, index, tagset = self.task, self.session.index, self.task.tagset
        position = find_words(index.corpus, card.start, card.end).start
        if card.kind is Kind.CHECK or self.excerpt.find(np.array([position]))[0] < 0:
            return card
        passage, words = find_passage(index, position), get_sentence_range(index.corpus, position)
        rows = self.excerpt.find(np.array(passage))
        sentences = np.unique(task.corpus.find_sentences(rows[rows >= 0]))
        positions = self.excerpt.positions[rows := task.corpus.get_positions(sentences)]
        is_own = np.isin(positions, words)
        marginals = task.compute_marginals(
            self.policy, np.full(len(task.words), NO_TAG), sentences
        ).numpy()[is_own]
        odds = marginals @ (tagset.label_ids[:, None] == np.arange(len(tagset.labels))) + 1e-30
        starts = index.corpus.joined_offsets[words, 0].tolist()
        likelihoods = [
            (start, tagset.labels[label], float(f"{row[label] / row.sum():.2g}"))
            for start, row in zip(starts, odds, strict=True)
            for label in np.argsort(-row)[:_RANKED_LABEL_COUNT]
        ]
        known = index.labels.tags[self.excerpt.positions]
        known[known >= len(tagset)] = NO_TAG  # a label that is newer than this fit
        tags, _ = task.predict_tags(self.policy, known, sentences)
        similar = self._propagate_tags(rows)
        tags = np.where((similar == NO_TAG) | (known[rows] != NO_TAG), tags, similar)
        is_shown, tagset = np.isin(positions, passage), index.labels.tagset
        first = int(positions[is_shown][0])
        guesses = [
            Mark(*get_offsets(index.corpus, range(first + a, first + b)), tagset.labels[label])
            for a, b, label in tagset.find_spans(tags[is_shown], np.array([0])).tolist()
            if first + a < words.stop and words.start < first + b and card.kind is Kind.ASKED
        ]
        return card._replace(guesses=guesses, likelihoods=likelihoods)

    def _locate(self, cards: Sequence[Card]) -> Ints:
        return self.session.corpus.joined_offsets[:, 0].searchsorted([c.start for c in cards])

    def _propagate_tags(self, rows: Ints) -> Ints:
        """Return the tag of each word's nearest among those labelled since the fit, if near."""
        tags, get_vectors = self.session.index.labels.training_tags, self.embeddings.get_vectors
        changed = np.flatnonzero((tags != self.labels.training_tags) & (tags != NO_TAG))
        if not len(changed := changed[self.excerpt.find(changed) >= 0][-_MAX_EXAMPLE_COUNT:]):
            return np.full(len(rows), NO_TAG)
        cosines = get_vectors(rows) @ get_vectors(self.excerpt.find(changed)).T
        return np.where(cosines.max(1) > _MIN_COSINE, tags[changed[cosines.argmax(1)]], NO_TAG)

    def _rank_words(self, labels: WordLabels, label: str) -> Ints:
        """Alternate between words like the label's examples or description, and words that the
        policy is least sure have it. Each word type occurs once."""
        task, known, embeddings = self.task, self.learner.labels.tags, self.embeddings
        corpus, tagset, types = task.corpus, task.tagset, embeddings.types
        is_answered = np.isin(self.excerpt.positions, list(labels.answers))
        is_allowed = ~is_answered & (known == NO_TAG) & np.asarray(task.askable)
        is_allowed &= ~np.isin(types, types[is_answered]) | (not tagset.spans)
        spans = tagset.find_spans(known, corpus.sequence_offsets)
        examples = concatenate_ranges(*spans[spans[:, 2] == tagset.labels.index(label), :2].T)
        query = embeddings.embed_query(examples, f"{label} {labels.schema.descriptions[label]}")
        similar = np.fromiter(islice(embeddings.iterate_nearest(query, is_allowed), 100), np.int64)
        sampled = sample_sentences(corpus, _FOCUS_WORD_COUNT, len(labels.answers))
        sentences = np.union1d(sampled, corpus.find_sentences(similar))
        ids = [i for i, tag in enumerate(tagset.tags) if labels.schema.get_label(tag) == label]
        marginals = task.compute_marginals(self.policy, known, sentences)[:, ids].sum(1).numpy()
        unsure = corpus.get_positions(sentences)[np.argsort(abs(marginals - 0.5), kind="stable")]
        pairs = zip(similar, unsure[is_allowed[unsure]], strict=False)
        ranked = np.fromiter(chain(*pairs), np.int64)
        return ranked[np.sort(np.unique(types[ranked], return_index=True)[1])][:_FOCUS_CARD_COUNT]


def _normalize(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9))
