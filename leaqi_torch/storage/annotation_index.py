"""Annotations as word tags: a view that is derived anew for each way of splitting the text."""

import json
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from typing import NamedTuple

import numpy as np

from leaqi_torch.corpus import NO_TAG, Corpus, Ints, TagSet
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.storage.annotation_store import Annotation, AnnotationStore, Author, Kind
from leaqi_torch.storage.label_schema import NO_LABEL, LabelSchema

QUERY_KINDS = (Kind.ASKED, Kind.REPEATED)
_PRECEDENCE = {kind: rank for rank, kind in enumerate(Kind)}


class Answer(NamedTuple):
    """What the annotations say about one word. A skipped word has no tag."""

    position: int
    tag: str | None
    kind: Kind = Kind.ASKED
    heuristic_tag: str | None = None
    taste_probability: float | None = None
    confidence: float | None = None
    """The policy's log-odds of the heuristic's tag, when the word was selected."""
    first_tag: str | None = None
    """The tag before a repeated query."""
    entry: int = 0
    author: str | None = None


class TokenLocator:
    """Converts between annotations and the words of one corpus."""

    def __init__(self, store: AnnotationStore, corpus: Corpus, schema: LabelSchema) -> None:
        self.store, self.corpus, self.schema = store, corpus, schema
        self.copy_counts = Counter[bytes]()
        self.record_keys: list[tuple[bytes, int]] = []
        for text in corpus.texts:
            digest = sha256(text.encode()).digest()
            self.record_keys.append((digest, self.copy_counts[digest]))
            self.copy_counts[digest] += 1
        self.records = {key: record for record, key in enumerate(self.record_keys)}

    def encode(self, answers: Iterable[Answer]) -> list[Annotation]:
        """Return annotations for word tags. Consecutive words of one kind and range are joined."""
        answers, corpus, encode_tag = list(answers), self.corpus, self.schema.encode_tag
        positions = np.array([answer.position for answer in answers], dtype=np.int64)
        if not ((positions >= 0) & (positions < len(corpus))).all():
            raise IndexError(f"Positions must be within the corpus's {len(corpus):,} words.")
        keys = map(self.record_keys.__getitem__, corpus.find_records(positions).tolist())
        annotations: list[Annotation] = []
        successor = None
        offsets = corpus.char_offsets[positions].tolist()
        for answer, key, (start, end) in zip(answers, keys, offsets, strict=True):
            position, kind = answer.position, Kind(answer.kind)
            if answer.tag is None and kind not in (Kind.RESERVED, Kind.REPLY):
                kind = Kind.SKIPPED
            label = encode_tag(None if kind is Kind.SKIPPED else answer.tag)
            if successor == (position, key, kind, label[0]) and (label[1] or label[0] == NO_LABEL):
                annotations[-1] = annotations[-1]._replace(end=end)
            else:  # sqlite3 would store a NumPy scalar as bytes
                taste, confidence = (n if n is None else float(n) for n in answer[4:6])
                audit = *encode_tag(answer.heuristic_tag), taste, confidence
                fields = *key, start, end, kind, *label, *audit
                annotations.append(Annotation._make((*fields, None, 0)))
            successor = None if kind in QUERY_KINDS else (position + 1, key, kind, label[0])
        return annotations

    def encode_gold(self, gold: Corpus, positions: Iterable[int], kind: Kind) -> list[Annotation]:
        """Return the labels that ``gold`` has at ``positions``, with its spans as written."""
        tags, is_exact = gold.tags or [], gold.has_source_spans and self.schema.spans
        known = (position for position in positions if tags[position])
        ranges = self.encode(Answer(p, "O" if is_exact else tags[p], kind) for p in known)
        spans = (
            Annotation(*a.record, span.start, span.end, kind, self.schema.ids[span.label])
            for a in (ranges if is_exact else ())
            for span in gold.gold_spans[self.records[a.record]]
            if span.start < a.end and a.start < span.end
        )
        return ranges + list(dict.fromkeys(spans))

    def get_label(self, annotation: Annotation) -> str | None:
        """Return the current name of its label, unless it has none or that is dropped."""
        return self.schema.get_label(self.schema.tags.get(annotation.tag))

    def locate(self, annotations: Sequence[Annotation]) -> list[range]:
        """Return each annotation's words; none if the corpus lacks its record.

        A span takes the words that it overlaps, and a range without a label those it contains.
        """
        if not annotations:
            return []
        records = np.array([self.records.get(a.record, -1) for a in annotations])
        offsets = (
            np.array([(a.start, a.end) for a in annotations])
            + self.corpus.text_offsets[records, None]
        )
        first, stop = self.corpus.find_words(offsets).T
        starts, ends = self.corpus.joined_offsets.T
        is_outside = np.array([a.label_id == NO_LABEL for a in annotations])
        needs_start = is_outside | np.array([a.continues for a in annotations], dtype=bool)
        first = np.where(needs_start, starts.searchsorted(offsets[:, 0]), first)
        stop = np.where(is_outside, ends.searchsorted(offsets[:, 1], "right"), stop)
        return list(map(range, first.tolist(), np.where(records < 0, 0, stop).tolist()))

    def decode(self, annotations: Sequence[Annotation]) -> Iterator[Answer]:
        """Yield word tags, of which later ones win. Of an entry's overlapping spans, only the
        longest gives any."""
        tags, located = self.schema.tags, zip(annotations, self.locate(annotations), strict=True)
        for _, pairs in groupby(located, key=lambda pair: pair[0].entry):
            entry = list(pairs)
            hidden = find_hidden_spans(entry)
            for a, words in entry:
                if a in hidden or (a.label_id is not None and a.tag not in tags):
                    continue
                heuristic_tag = tags.get((a.heuristic_label_id, a.heuristic_continues))
                audit = heuristic_tag, a.taste_probability, a.confidence, None, a.entry, a.author
                if words:
                    yield Answer(words.start, tags.get(a.tag), a.kind, *audit)
                tag = tags.get((a.label_id, bool(a.label_id)))
                kind = Kind.VOLUNTEERED if a.kind in QUERY_KINDS else a.kind
                for position in words[1:]:
                    yield Answer(position, tag, kind, entry=a.entry, author=a.author)

    def write_texts(self, annotations: Iterable[Annotation]) -> None:
        """Store these annotations' records, so that they teach when the data lacks them."""
        digests = dict.fromkeys(a.digest for a in annotations if self.copy_counts[a.digest])
        self.store.write_texts(digests, self._describe_record)

    def _describe_record(self, digest: bytes) -> tuple[str, str]:
        corpus, record = self.corpus, self.records[digest, 0]
        first, last = corpus.record_offsets[record : record + 2]
        bounds = corpus.sentence_offsets[first : last + 1]
        column = (corpus.heuristic_tags or [])[bounds[0] : bounds[-1]]
        layout = {
            "words": corpus.char_offsets[bounds[0] : bounds[-1]].tolist(),
            "sentences": np.diff(bounds).tolist(),
            "heuristic": list(map(self.schema.encode_tag, column)),
            "guessed": corpus.sentences_are_guessed,
        }
        return corpus.texts[record], json.dumps(layout, separators=(",", ":"))

    def write_annotations(self, annotations: list[Annotation], author: str | None = None) -> None:
        """Store annotations that belong to no entry."""
        with self.store.transaction():
            self.write_texts(annotations)
            self.store.write_annotations(annotations, author)

    def read_missing_records(self, split_text: Callable[[str], Corpus]) -> Corpus:
        """Return the stored records that the corpus lacks. Version 1 stored no layout."""
        texts, layouts = [], []
        for digest, text, stored, copy_count in self.store.read_texts():
            if (missing_count := copy_count - self.copy_counts[digest]) > 0:
                split = split_text("" if stored else text)
                sizes = np.diff(split.sentence_offsets).tolist()
                layout = json.loads(stored) if stored else {"words": split.char_offsets}
                layout.setdefault("sentences", sizes)
                texts += [text] * missing_count
                layouts += [layout] * missing_count
        pairs = zip(texts, layouts, strict=True)
        columns = (o.get("heuristic") or [()] * len(o["words"]) for o in layouts)
        column = [self.schema.tags.get(tuple(tag)) for tags in columns for tag in tags]
        return Corpus(
            words=[unicodedata.normalize("NFC", t[a:b]) for t, o in pairs for a, b in o["words"]],
            sentence_offsets=compute_offsets(size for o in layouts for size in o["sentences"]),
            record_offsets=compute_offsets(len(o["sentences"]) for o in layouts),
            heuristic_tags=column if any(column) else None,
            raw_texts=texts,
            raw_offsets=np.array([w for o in layouts for w in o["words"]], np.int64).reshape(-1, 2),
            sentences_are_guessed=any(o.get("guessed") for o in layouts),
        )


def find_hidden_spans(entry: Iterable[tuple[Annotation, range]]) -> set[Annotation]:
    """Return the spans that share a word with a longer, or equally long and earlier, span."""
    spans = [pair for pair in entry if pair[0].label_id and pair[0].kind not in QUERY_KINDS]
    taken, hidden = set[int](), set[Annotation]()
    for span, words in sorted(dict(spans).items(), key=lambda p: (-len(p[1]), p[1].start)):
        if taken.isdisjoint(words):
            taken.update(words)
        else:
            hidden.add(span)
    return hidden


@dataclass(frozen=True, kw_only=True, eq=False)
class WordLabels:
    """The words' labels at one moment. It is immutable, so any thread may read it."""

    schema: LabelSchema
    answers: dict[int, Answer]
    """By position, oldest first."""
    given_tags: Ints
    rule_tags: Ints
    query_count: int

    @property
    def tagset(self) -> TagSet:
        return self.schema.tagset

    @cached_property
    def tags(self) -> Ints:
        """[word]: the tag from a binding rule, an answer or the data, or else ``NO_TAG``."""
        tags, answers = self.given_tags.copy(), [a for a in self.answers.values() if a.tag]
        tags[[a.position for a in answers]] = self.tagset.ids(a.tag for a in answers)
        return np.where(self.rule_tags == NO_TAG, tags, self.rule_tags)

    @cached_property
    def training_tags(self) -> Ints:
        """`tags` without those of the check sentences."""
        tags = self.tags.copy()
        tags[[a.position for a in self.answers.values() if a.kind is Kind.CHECK]] = NO_TAG
        return tags

    def get_tags(self, words: range) -> Ints:
        return self.tags[words.start : words.stop].copy()


class AnnotationIndex(TokenLocator):
    """A corpus's annotations in memory. A change is on disk before the index shows it."""

    def __init__(
        self,
        store: AnnotationStore,
        corpus: Corpus,
        schema: LabelSchema,
        rule_tags: Ints | None = None,
    ) -> None:
        super().__init__(store, corpus, schema)
        self.rule_tags = np.full(len(corpus), NO_TAG) if rule_tags is None else rule_tags
        self.mutex = threading.RLock()
        self.load()

    def load(self) -> None:
        """Read everything from the store."""
        corpus, self.given = self.corpus, self.store.read_annotations(Kind.GIVEN)
        given = {answer.position: answer.tag for answer in self.decode(self.given)}
        self.given_tags = np.full(len(corpus), NO_TAG)
        self.given_tags[list(given)] = self.schema.tagset.ids(given.values())
        self.reset([*self.store.read_answers(), *self.store.read_annotations(Kind.TRUSTED)])
        markers = self.decode(self.store.read_annotations(Kind.RESERVED))
        taught = [p for p, a in self.answers.items() if a.kind in (Kind.ASKED, Kind.VOLUNTEERED)]
        sentences = dict.fromkeys(corpus.find_sentences(np.array([a.position for a in markers])))
        excluded = set(corpus.find_sentences(np.array(taught)))  # version 1 asked about some
        self.check_sentences = np.array([s for s in sentences if s not in excluded], np.int64)
        """The sentences that are held out from training, in the order in which they are shown."""

    def reset(self, annotations: list[Annotation]) -> None:
        """Show only these answers and trusted labels."""
        with self.mutex:
            self.annotations: list[Annotation] = []
            self.answers: dict[int, Answer] = {}
            self.trusted: dict[int, Answer] = {}
            self._queries: set[object] = set()
            self.changes: list[Answer] = []
            """Each update of `answers` and `trusted`. After a reset, this is a new list."""
            self._labels: WordLabels | None = None
            self.apply(annotations)
            self.answers = dict(sorted(self.answers.items(), key=lambda item: item[1].entry))

    def apply(self, annotations: list[Annotation]) -> None:
        """Show annotations that are already stored.

        A word takes its newest tag, and all else from its first answer of the foremost kind, so a
        corrected query stays one query.
        """
        with self.mutex:
            self.annotations += annotations
            self._queries.update((a.location, a.kind) for a in annotations if a.kind in QUERY_KINDS)
            for new in self.decode(annotations):
                answers = self.trusted if new.kind is Kind.TRUSTED else self.answers
                old = answers.get(new.position)
                if new.kind is Kind.REPEATED:
                    base = old if old and old.kind is Kind.ASKED else new._replace(tag=None)
                    old = base._replace(kind=Kind.ASKED, first_tag=base.tag)
                if old and _PRECEDENCE[old.kind] <= _PRECEDENCE[new.kind]:
                    new = old._replace(tag=new.tag, author=new.author) if new.tag else old
                elif old:
                    del answers[new.position]
                answers[new.position] = new
                self.changes.append(new)
            if any(annotation.kind is not Kind.TRUSTED for annotation in annotations):
                self._labels = None

    def count_misfits(self) -> int:
        """Return the number of answers whose words or label this corpus and schema lack."""
        answers = [a for a in self.annotations if a.entry and a.label_id is not None]
        pairs = zip(answers, self.locate(answers), strict=True)
        return sum(not words or a.tag not in self.schema.tags for a, words in pairs)

    @property
    def query_count(self) -> int:
        """It includes queries that fit no word or label of this corpus."""
        return len(self._queries)

    @property
    def labels(self) -> WordLabels:
        """The same object until an annotation changes."""
        with self.mutex:
            self._labels = self._labels or WordLabels(
                schema=self.schema,
                answers=dict(self.answers),
                given_tags=self.given_tags,
                rule_tags=self.rule_tags,
                query_count=self.query_count,
            )
            return self._labels

    def add_entry(
        self,
        annotations: list[Annotation],
        author: Author,
        via: str | None = None,
        entry: int | None = None,
    ) -> int:
        """Store and show a new entry, or an undone ``entry`` again. Returns its number."""
        with self.store.transaction():
            self.write_texts(annotations)
            entry = self.store.write_entry(annotations, author, via=via, entry=entry)
        self.apply([a._replace(entry=entry, author=author.name) for a in annotations])
        return entry

    def undo_entry(self, entry: int, author: Author) -> None:
        self.store.write_entry([], author, entry=entry, action="undo")
        with self.mutex:
            self.reset([a for a in self.annotations if a.entry != entry])
