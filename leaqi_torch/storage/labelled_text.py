"""The labelled text that a run exports: a tag for every word, and where it came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.corpus import NO_TAG, Corpus, Ints, Span, Tagged, TagSet, read_batches
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.progress import progress_bar
from leaqi_torch.storage.annotation_index import AnnotationIndex, WordLabels, find_hidden_spans
from leaqi_torch.tagger import Tagger
from leaqi_torch.text_pool import TextPool, split_long_records
from leaqi_torch.training.task import Task, split_batches

SOURCES = ("model", "heuristic", "expert", "rule")
_WRITE_BATCH_SIZE, _TAG_BATCH_SIZE = 50_000, 10_000  # words


class _ExactSpan(NamedTuple):
    """An annotated span that word tags cannot represent, relative to its first and last word."""

    first: int
    last: int
    start_shift: int
    end_shift: int
    label: str
    is_hidden: bool
    """Whether it overlaps a longer span, so that the tags omit it."""


_exact_spans_cache = WeakKeyDictionary[WordLabels, list[_ExactSpan]]()


@dataclass(frozen=True, kw_only=True)
class LabelledText:
    """Arrays over a corpus's words, which stay small enough for a very large text."""

    corpus: Corpus
    tagset: TagSet
    tags: Ints
    scores: NDArray[np.floating]
    sources: NDArray[np.int8]
    authors: NDArray[np.object_]
    exact_spans: list[_ExactSpan]
    appendix: "tuple[LabelledText, int] | None" = None
    """Text that follows this one, from this record on."""

    @classmethod
    def build(cls, index: AnnotationIndex, trusted: Ints, policy: Policy, task: Task) -> Self:
        """Take the index's tags, then the ``trusted`` ones, and predict the rest around them."""
        corpus, labels, tagset = index.corpus, index.labels, index.schema.tagset
        known = np.where(labels.tags == NO_TAG, trusted, labels.tags)
        batches = split_batches(np.arange(corpus.sentence_count))
        predictions = [task.predict_tags(policy, known, sentences) for sentences in batches]
        tags, scores = map(np.concatenate, zip(*predictions, strict=True))
        spans = tagset.find_spans(np.where(known == NO_TAG, tags, known), corpus.sequence_offsets)
        unknown_counts = np.append(0, np.cumsum(known == NO_TAG))
        scores[spans[unknown_counts[spans[:, 0]] == unknown_counts[spans[:, 1]], 0]] = 1
        authors = np.full(len(corpus), None)
        authors[list(labels.answers)] = [a.tag and a.author for a in labels.answers.values()]
        authors[labels.rule_tags != NO_TAG] = None
        return cls(
            corpus=corpus,
            tagset=tagset,
            tags=tagset.encode_spans(spans, len(corpus)),
            scores=scores,
            sources=np.sum(np.stack([known, labels.tags, labels.rule_tags]) != NO_TAG, 0, np.int8),
            authors=authors,
            exact_spans=_find_exact_spans(index),
        )

    def extend_to_source(
        self, pool: TextPool, source: Corpus, tagger: Tagger, on_progress: Callable[[float], None]
    ) -> Self:
        """Tag the ``source`` of the ``pool``, in which the pool's words keep their tags."""
        tags, scores = np.zeros(len(source), np.int64), np.zeros(len(source), self.scores.dtype)
        chunks, stop = split_long_records(source, _TAG_BATCH_SIZE), 0
        with progress_bar("Tagging the rest", len(source), "words") as bar:
            for tagged in map(tagger.tag, read_batches(chunks, words=_TAG_BATCH_SIZE)):
                words = slice(stop, stop := stop + len(tagged.corpus))
                tags[words] = self.tagset.ids(tagged.corpus.tags or ())
                scores[words] = tagged.scores
                bar.update(stop - bar.n)
                on_progress(stop / len(source))
        columns: dict[str, Any] = {"tags": tags, "scores": scores}
        columns |= {"sources": np.zeros(len(tags), np.int8), "authors": np.full(len(tags), None)}
        positions = pool.find_in_source(self.corpus, source)
        for name, column in columns.items():
            column[positions] = getattr(self, name)[: len(positions)]
        in_pool = (span for span in self.exact_spans if span.last < len(positions))
        moved = [s._replace(first=positions[s.first], last=positions[s.last]) for s in in_pool]
        appendix = self, len(pool.origins)
        return replace(self, corpus=source, exact_spans=moved, appendix=appendix, **columns)

    def iterate_batches(self, first_record: int = 0) -> Iterator[Tagged]:
        corpus, bounds = self.corpus, self.corpus.record_word_offsets
        firsts = bounds.searchsorted(range(bounds[first_record], len(corpus), _WRITE_BATCH_SIZE))
        for first, stop in pairwise(np.unique([first_record, *firsts[1:], corpus.record_count])):
            words = slice(bounds[first], bounds[stop])
            tags = self.tagset.names(self.tags[words])
            batch = replace(corpus.select(range(first, stop)), tags=tags)
            spans = batch.extract_spans(self.tagset, self.scores[words])
            for exact in self.exact_spans:
                if words.start <= exact.first < words.stop:
                    record = int(corpus.find_records(np.array([exact.first]))[0])
                    _apply_exact_span(spans[record - first], exact, corpus, corpus.texts[record])
            sources = np.array(SOURCES, object)[self.sources[words]].tolist()
            authors = self.authors[words].tolist()
            yield Tagged(batch, self.tagset, self.scores[words], sources, authors, spans)
        if self.appendix:
            yield from self.appendix[0].iterate_batches(self.appendix[1])


def find_saved_spans(index: AnnotationIndex, words: range) -> list[tuple[int, int, str]]:
    """Return the labelled spans among ``words`` of one record, by offsets in the joined text."""
    corpus, labels = index.corpus, index.labels
    offsets, origin = corpus.char_offsets[words], int(corpus.joined_offsets[words.start, 0])
    rows = labels.tagset.find_spans(labels.get_tags(words), np.array([0])).tolist()
    names, origin = labels.tagset.labels, origin - offsets[0, 0].item()
    spans = [Span(offsets[a, 0].item(), offsets[b - 1, 1].item(), names[i], "") for a, b, i in rows]
    with index.mutex:
        if (exact_spans := _exact_spans_cache.get(labels)) is None:
            exact_spans = _exact_spans_cache[labels] = _find_exact_spans(index)
    for exact in exact_spans:
        if exact.first in words and exact.last in words:
            _apply_exact_span(spans, exact, corpus, "")
    return [(origin + span.start, origin + span.end, span.label) for span in spans]


def _find_exact_spans(index: AnnotationIndex) -> list[_ExactSpan]:
    """A span is current if no later entry, and no binding rule, labels any of its words."""
    answers = (a for a in index.annotations if a.entry and a.label_id is not None)
    annotations, offsets = [*index.given, *answers], index.corpus.char_offsets
    entries, spans = np.full(len(index.corpus), -1), []
    located = zip(annotations, index.locate(annotations), strict=True)
    for entry, group in groupby(located, lambda pair: pair[0].entry):
        hidden = find_hidden_spans(pairs := list(group))
        for a, words in pairs:
            entries[words.start : words.stop] = entry
            if words and (label := index.get_label(a)):
                shifts = a.start - offsets[words[0], 0].item(), a.end - offsets[words[-1], 1].item()
                if a in hidden or any(shifts):
                    span = _ExactSpan(words[0], words[-1], *shifts, label, a in hidden)
                    spans.append((entry, span))
    entries[index.rule_tags != NO_TAG] = -1
    return [span for entry, span in spans if (entries[span.first : span.last + 1] == entry).all()]


def _apply_exact_span(spans: list[Span], exact: _ExactSpan, corpus: Corpus, text: str) -> None:
    """Insert a hidden span into a record's ``spans``, or move the ends of the one that shows it."""
    outer = corpus.char_offsets[exact.first, 0].item(), corpus.char_offsets[exact.last, 1].item()
    start, end = outer[0] + exact.start_shift, outer[1] + exact.end_shift
    if exact.is_hidden:
        spans.append(Span(start, end, exact.label, text[start:end], 1.0))
    for i, span in enumerate(() if exact.is_hidden else spans):
        if span.label == exact.label and span.start <= outer[0] and outer[1] <= span.end:
            a = start if span.start == outer[0] else span.start
            b = end if span.end == outer[1] else span.end
            spans[i] = span._replace(start=a, end=b, text=text[a:b])
    spans.sort(key=lambda span: span[:2])
