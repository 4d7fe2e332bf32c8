"""The data model: words, sentences and records as flat arrays, with their tags and spans."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, pairwise, repeat
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.corpus.splitter import WordSplitter

Ints = NDArray[np.int64]
Tags = list[str | None]
JoinedSpans = set[tuple[int, int, str]]
"""Each span's start and end in the joined text of a corpus, and its label."""
NO_TAG = -1
"""The id of an unlabelled word, an abstention or a question that got no answer."""


def compute_offsets(lengths: Iterable[int]) -> Ints:
    """Return the start of each of these consecutive runs, and the end of the last."""
    counts = lengths if isinstance(lengths, np.ndarray) else np.fromiter(lengths, np.int64)
    return np.append(0, np.cumsum(counts, dtype=np.int64))


def concatenate_ranges(starts: Ints, stops: Ints) -> Ints:
    """``[*range(starts[0], stops[0]), *range(starts[1], stops[1]), ...]`` without the loop."""
    lengths = stops - starts
    return np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())


class Span(NamedTuple):
    """``text`` is exactly ``record.text[start:end]``."""

    start: int
    end: int
    label: str
    text: str
    score: float | None = None


class SourceSpans(NamedTuple):
    """Each record's gold spans. They are valid while ``tags`` is the corpus's own list of tags."""

    spans: list[list[Span]]
    tags: Tags | None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a source was interpreted."""

    source: str = "the data"
    format: str = "memory"
    columns: tuple[str, ...] = ()
    scheme: str | None = None
    """The source's tag scheme: IO, IOB1, BIO, BIOES, BILOU, offsets or plain."""
    declared_labels: tuple[str, ...] = ()
    """Labels that the source's own schema lists, whether or not they occur."""
    adjustments: Mapping[str, int] = field(default_factory=dict)
    """What had to be changed or left out, and how often."""
    splitter: WordSplitter | None = None
    """What split the source's raw text into words, unless it came with words."""
    cut_by: WordSplitter | None = None
    """What has cut the words that the source came with, if anything has."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """Where the text, the labels and the heuristic came from, such as ``column 3``."""
    features: Mapping[str, Any] = field(default_factory=dict)
    """The ``datasets`` feature of each field, if the source declares them."""

    def __str__(self) -> str:
        if self.format == "memory":
            return f"{self.source}: a corpus in memory"
        found = {role: f"{role} from {origin}" for role, origin in self.origins.items()}
        labels = f"{found['labels']} ({self.scheme})" if "labels" in found else "no labels"
        parts = filter(None, [found.get("text"), labels, found.get("heuristic")])
        return f"{self.source}, read as {self.format}: {', '.join(parts)}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Corpus:
    """A list of words, divided into sentences, which are grouped into records.

    A record is a text or a document: the unit that context never crosses. It may be empty; a
    sentence never is. A word's index in ``words`` is its *position*. Span tags are always BIO.
    """

    words: list[str]
    sentence_offsets: Ints
    """Sentence ``s`` is ``words[sentence_offsets[s] : sentence_offsets[s + 1]]``."""
    record_offsets: Ints
    """Record ``r`` is the sentences from ``record_offsets[r]`` up to ``record_offsets[r + 1]``."""
    tags: Tags | None = None
    """The flat, word-level view of `gold_spans`; ``None`` marks an unlabelled word."""
    heuristic_tags: Tags | None = None
    """A heuristic column; ``None`` marks an abstention."""
    raw_texts: list[str] | None = None
    """Each record's text, if the source had it."""
    raw_offsets: Ints | None = None
    """[word, 2]: each word's start and end in its record's raw text."""
    fields: Sequence[Mapping[str, Any]] | None = None
    """Each record's id and other fields, which `read_batches` keeps for the writers."""
    reading: Reading = field(default_factory=Reading)
    sentences_are_guessed: bool = False
    """Whether the sentence ends only shape the context, so that a span may cross them."""
    source_spans: SourceSpans | None = None

    @classmethod
    def from_sentences(
        cls,
        sentences: Sequence[Sequence[str]],
        tags: Sequence[Sequence[str | None]] | None = None,
    ) -> Self:
        """One record per list of words. ``tags`` must be BIO or plain already."""
        return cls(
            words=[word for sentence in sentences for word in sentence],
            sentence_offsets=compute_offsets(len(sentence) for sentence in sentences if sentence),
            record_offsets=compute_offsets(1 if sentence else 0 for sentence in sentences),
            tags=None if tags is None else [tag for sentence in tags for tag in sentence],
        )

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"<Corpus of {len(self):,} words in {self.sentence_count:,} sentences>"

    @property
    def sentence_count(self) -> int:
        return len(self.sentence_offsets) - 1

    @property
    def record_count(self) -> int:
        return len(self.record_offsets) - 1

    @cached_property
    def sequence_offsets(self) -> Ints:
        """The word offsets that no span crosses. The CRF decodes each run as one sequence."""
        guessed = self.sentences_are_guessed
        return np.unique(self.record_word_offsets) if guessed else self.sentence_offsets

    @cached_property
    def record_word_offsets(self) -> Ints:
        """Record ``r`` is ``words[record_word_offsets[r] : record_word_offsets[r + 1]]``."""
        return self.sentence_offsets[self.record_offsets]

    @cached_property
    def texts(self) -> list[str]:
        """Each record's raw text, or else its words joined by spaces."""
        if self.raw_texts is not None:
            return self.raw_texts
        return [" ".join(self.words[a:b]) for a, b in pairwise(self.record_word_offsets.tolist())]

    @cached_property
    def char_offsets(self) -> Ints:
        """[word, 2]: each word's start and end in its record's entry of ``texts``."""
        if self.raw_offsets is not None:
            return self.raw_offsets
        starts = compute_offsets(len(word) + 1 for word in self.words)
        bounds = self.record_word_offsets
        origins = np.repeat(starts[bounds[:-1]], np.diff(bounds))
        return np.stack([starts[:-1] - origins, starts[1:] - 1 - origins], axis=1)

    @cached_property
    def text_offsets(self) -> Ints:
        """Each record's start in the joined text, ``"\\n".join(texts)``."""
        return compute_offsets(len(text) + 1 for text in self.texts)

    @cached_property
    def joined_offsets(self) -> Ints:
        """[word, 2]: each word's start and end in the joined text. Both columns ascend."""
        origins = np.repeat(self.text_offsets[:-1], np.diff(self.record_word_offsets))
        return self.char_offsets + origins[:, None]

    @property
    def has_span_tags(self) -> bool:
        """False if the tags are plain ones, such as parts of speech."""
        return TagSet.of(self).spans

    @property
    def has_source_spans(self) -> bool:
        """Whether `gold_spans` came as offsets, and are not derived from ``tags``."""
        return self.source_spans is not None and self.source_spans.tags is self.tags

    @cached_property
    def gold_spans(self) -> list[list[Span]]:
        """Each record's gold spans as written, overlapping and sub-word ones included."""
        if self.source_spans and self.has_source_spans:
            return self.source_spans.spans
        return self.extract_spans(TagSet.of(self))

    def with_gold(self, tags: Tags | None, spans: list[list[Span]] | None) -> Self:
        """Return a copy with these tags and, unless ``None``, the spans that they represent."""
        source_spans = None if spans is None else SourceSpans(spans, tags)
        return replace(self, tags=tags, source_spans=source_spans)

    def extract_spans(
        self, tagset: "TagSet", scores: NDArray[np.floating] | None = None
    ) -> list[list[Span]]:
        """Return each record's spans in ``tags``. A span has the score of its first word."""
        ids = tagset.ids(self.tags or repeat(None, len(self)))
        first, stop, labels = tagset.find_spans(ids, self.sequence_offsets).T
        starts, ends = self.char_offsets[first, 0].tolist(), self.char_offsets[stop - 1, 1].tolist()
        texts = map(self.texts.__getitem__, self.find_records(first).tolist())
        quotes = [text[start:end] for text, start, end in zip(texts, starts, ends, strict=True)]
        names = map(tagset.labels.__getitem__, labels.tolist())
        values = repeat(None) if scores is None else np.float64(scores[first]).round(6).tolist()
        spans = list(map(Span._make, zip(starts, ends, names, quotes, values, strict=False)))
        return [spans[a:b] for a, b in pairwise(first.searchsorted(self.record_word_offsets))]

    def join_spans(self, spans_per_record: Iterable[Iterable[Sequence[Any]]]) -> Ints:
        """[span, 2]: these spans' starts and ends in the joined text."""
        pairs = zip(self.text_offsets[:-1].tolist(), spans_per_record, strict=True)
        rows = [(origin + span[0], origin + span[1]) for origin, spans in pairs for span in spans]
        return np.array(rows, dtype=np.int64).reshape(-1, 2)

    def join_labelled_spans(self, spans_per_record: list[list[Span]]) -> JoinedSpans:
        pairs = zip(self.text_offsets[:-1].tolist(), spans_per_record, strict=True)
        return {(origin + s.start, origin + s.end, s.label) for origin, own in pairs for s in own}

    def find_unlabelled_spans(self, spans: JoinedSpans) -> JoinedSpans:
        """Return those of ``spans`` that overlap a word without a gold tag."""
        if not self.tags or None not in self.tags:
            return set()
        totals = compute_offsets(tag is None for tag in self.tags)
        ranges = self.find_words(np.array([span[:2] for span in spans]).reshape(-1, 2))
        return set(compress(spans, np.diff(totals[ranges])))

    def find_words(self, joined_spans: Ints) -> Ints:
        """[span, 2]: the first word that each span overlaps, and the word after the last."""
        starts, ends = self.joined_offsets.T
        first = ends.searchsorted(joined_spans[:, 0], side="right")
        return np.stack([first, starts.searchsorted(joined_spans[:, 1])], axis=1)

    def sentences(self) -> Iterator[tuple[str, ...]]:
        return (tuple(self.words[a:b]) for a, b in pairwise(self.sentence_offsets.tolist()))

    def find_sentences(self, positions: Ints) -> Ints:
        return np.searchsorted(self.sentence_offsets, positions, side="right") - 1

    def find_records(self, positions: Ints) -> Ints:
        return np.searchsorted(self.record_word_offsets, positions, side="right") - 1

    def get_positions(self, sentences: Ints) -> Ints:
        """Return the positions of the words of these sentences, in order."""
        offsets = self.sentence_offsets
        return concatenate_ranges(offsets[sentences], offsets[sentences + 1])

    def select(self, records: Iterable[int]) -> Self:
        """Return a corpus of just these records."""
        chosen = np.fromiter(records, dtype=np.int64)
        first, last = self.record_offsets[chosen], self.record_offsets[chosen + 1]
        sentences = concatenate_ranges(first, last)
        positions = self.get_positions(sentences)
        indices = positions.tolist()
        return replace(
            self,
            words=[self.words[i] for i in indices],
            sentence_offsets=compute_offsets(np.diff(self.sentence_offsets)[sentences]),
            record_offsets=compute_offsets(last - first),
            heuristic_tags=self.heuristic_tags and [self.heuristic_tags[i] for i in indices],
            raw_texts=self.raw_texts and [self.raw_texts[r] for r in chosen],
            raw_offsets=None if self.raw_offsets is None else self.raw_offsets[positions],
            fields=self.fields and [self.fields[r] for r in chosen.tolist()],
        ).with_gold(
            self.tags and [self.tags[i] for i in indices],
            [self.gold_spans[r] for r in chosen] if self.has_source_spans else None,
        )

    def unlabelled(self) -> Self:
        """Return the same text without its gold tags and spans."""
        return self.with_gold(None, None)


@dataclass(frozen=True)
class TagSet:
    """Label names, and whether they mark spans (NER) or single words (part of speech).

    Span tags are numbered ``O``, then ``B-`` and ``I-`` of each label in turn.
    """

    labels: tuple[str, ...]
    spans: bool = True

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        """Return the schema of a labelled corpus: the label names alone, in sorted order."""
        tags = {tag for tag in set(corpus.tags or ()) if tag is not None}
        spans = corpus.reading.scheme != "plain" and all(
            tag == "O" or tag[:2] in ("B-", "I-") for tag in tags
        )
        labels = {tag[2:] for tag in tags - {"O"}} if spans else tags
        if corpus.has_source_spans:  # a label may occur only in spans that the tags omit
            labels |= {span.label for record in corpus.gold_spans for span in record}
        return cls(tuple(sorted({*labels, *corpus.reading.declared_labels})), spans)

    @cached_property
    def tags(self) -> tuple[str, ...]:
        if not self.spans:
            return self.labels
        return ("O", *(f"{prefix}-{label}" for label in self.labels for prefix in "BI"))

    def __len__(self) -> int:
        return len(self.tags)

    @property
    def begin_ids(self) -> slice:
        """The tags that start a span, in the order of the labels."""
        return slice(1, None, 2) if self.spans else slice(None)

    @property
    def inside_ids(self) -> slice:
        return slice(2, None, 2) if self.spans else slice(0)

    @cached_property
    def label_ids(self) -> Ints:
        """[tag]: the index of its label, or -1 for ``O``."""
        return (np.arange(len(self)) - 1) // 2 if self.spans else np.arange(len(self))

    @property
    def metric(self) -> str:
        return "f1" if self.spans else "accuracy"

    def ids(self, tags: Iterable[str | None]) -> Ints:
        """Number the tags; ``None`` and names outside the set become ``NO_TAG``."""
        index: dict[str | None, int] = {tag: i for i, tag in enumerate(self.tags)}
        return np.fromiter(map(index.get, tags, repeat(NO_TAG)), dtype=np.int64)

    def names(self, ids: Ints) -> list[str | None]:
        names: list[str | None] = np.array([*self.tags, None], dtype=object)[ids].tolist()
        return names

    @cached_property
    def transitions(self) -> NDArray[np.bool_]:
        """[previous tag, tag]: which may follow which. The last row is a sequence's start."""
        allowed = np.ones((len(self) + 1, len(self)), dtype=bool)
        if self.spans:
            for inside in range(2, len(self), 2):
                allowed[:, inside] = False
                allowed[[inside - 1, inside], inside] = True
        return allowed

    def find_spans(self, ids: Ints, sequence_offsets: Ints) -> Ints:
        """[span, 3]: start, end and label number. Under plain tags each word is a span.

        An ``I-`` tag that continues nothing starts a span.
        """
        if not self.spans:
            starts = np.flatnonzero(ids != NO_TAG)
            return np.stack([starts, starts + 1, ids[starts]], axis=1)
        labels = np.where(ids > 0, (ids - 1) // 2, -1)
        continues = np.zeros(len(ids) + 1, dtype=bool)
        continues[1:-1] = (ids[1:] > 0) & (ids[1:] % 2 == 0) & (labels[1:] == labels[:-1])
        continues[sequence_offsets] = False
        starts = np.flatnonzero((labels >= 0) & ~continues[:-1])
        ends = np.flatnonzero((labels >= 0) & ~continues[1:]) + 1
        return np.stack([starts, ends, labels[starts]], axis=1)

    def encode_spans(self, spans: Ints, word_count: int) -> Ints:
        """The tag ids of ``word_count`` words that hold these disjoint spans."""
        starts, ends, labels = spans.T
        ids = np.zeros(word_count, dtype=np.int64)
        if self.spans:
            ids[concatenate_ranges(starts, ends)] = np.repeat(2 * labels + 2, ends - starts)
        ids[starts] = 2 * labels + 1 if self.spans else labels
        return ids
