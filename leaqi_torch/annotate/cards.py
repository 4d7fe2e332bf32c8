"""Cards, and the conversion between what they show and the store's annotations.

The page addresses text by character offsets in the joined text of the corpus. Unlike positions,
these stay valid when words are split further.
"""

import zlib
from collections.abc import Sequence
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.corpus import NO_TAG, Corpus, Ints
from leaqi_torch.corpus.corpus import concatenate_ranges
from leaqi_torch.corpus.excerpts import get_sentence_range, get_text
from leaqi_torch.errors import LeaqiError
from leaqi_torch.storage.annotation_index import AnnotationIndex, Answer
from leaqi_torch.storage.annotation_store import Annotation, Kind
from leaqi_torch.storage.labelled_text import find_saved_spans

Json = dict[str, Any]
ANONYMOUS_AUTHOR = "the page"
_MARGIN_SIZE, _QUOTE_SIZE = 24, 12  # words on each side of the sentence, and in a message


class Via(StrEnum):
    """The part of the page that wrote an entry."""

    QUESTION = "question"
    SENTENCE = "sentence"
    CORRECTION = "correction"
    SEARCH = "search"
    REVIEW = "review"


class Mark(NamedTuple):
    start: int
    end: int
    label: str | None = None
    """``None`` states that the range is in no span."""


class Card(NamedTuple):
    """A range to show in its sentence: a question, a check sentence, or text to revise."""

    start: int
    end: int
    kind: Kind = Kind.VOLUNTEERED
    audit: Sequence[Any] = ()
    """The question's ``heuristic_tag``, ``taste_probability`` and ``confidence``."""
    guesses: Sequence[Mark] = ()
    likelihoods: Sequence[tuple[int, str, float]] = ()
    """A word's start, one of its likeliest labels, and that label's probability."""
    draft: Sequence[Mark] = ()
    """The marks of an answer that was undone. ``was_sentence`` is that answer's kind."""
    was_sentence: bool | None = None
    note: str = ""

    def find_sentence(self, corpus: Corpus) -> range:
        return get_sentence_range(corpus, find_words(corpus, self.start, self.end).start)


def find_words(corpus: Corpus, start: int, end: int) -> range:
    """Return the words that a character range overlaps, which must be in one record."""
    if 0 <= start < end <= int(corpus.text_offsets[-1]):
        words = range(*corpus.find_words(np.array([[start, end]]))[0].tolist())
        if words and np.ptp(corpus.find_records(np.array([words[0], words[-1]]))) == 0:
            return words
    raise LeaqiError(f"The range from {start} to {end} must cover words of one record.")


def get_offsets(corpus: Corpus, words: range) -> tuple[int, int]:
    return int(corpus.joined_offsets[words[0], 0]), int(corpus.joined_offsets[words[-1], 1])


def quote_range(corpus: Corpus, start: int, end: int) -> str:
    record = corpus.text_offsets.searchsorted(start, "right") - 1
    origin = corpus.text_offsets[record]
    return corpus.texts[record][start - origin : end - origin]


def find_reserved(index: AnnotationIndex, positions: Ints | Sequence[int]) -> NDArray[np.bool_]:
    return np.isin(index.corpus.find_sentences(np.asarray(positions)), index.check_sentences)


def get_record_range(corpus: Corpus, position: int) -> range:
    record = int(corpus.find_records(np.array([position]))[0])
    return range(*corpus.record_word_offsets[record : record + 2].tolist())


def find_passage(index: AnnotationIndex, position: int) -> range:
    """Return the words that a card can label: the sentence, and those that a span may reach."""
    corpus, tags, tagset = index.corpus, index.labels.tags, index.labels.tagset
    sentence, record = get_sentence_range(corpus, position), get_record_range(corpus, position)
    if not (corpus.sentences_are_guessed and tagset.spans) or find_reserved(index, sentence)[0]:
        return sentence
    start = max(record.start, sentence.start - _MARGIN_SIZE)
    stop = min(record.stop, sentence.stop + _MARGIN_SIZE)
    for reserved in (start + np.flatnonzero(find_reserved(index, range(start, stop)))).tolist():
        start, stop = (reserved + 1, stop) if reserved < position else (start, min(stop, reserved))
    inside_ids = range(len(tagset))[tagset.inside_ids]
    while start > record.start and int(tags[start]) in inside_ids:  # never cut a saved span
        start -= 1
    while stop < record.stop and int(tags[stop]) in inside_ids:
        stop += 1
    return range(start, stop)


def build_card_view(index: AnnotationIndex, card: Card) -> Json:
    """Of ``spans`` that overlap, the page shows the later. ``version`` covers what is saved."""
    corpus, labels = index.corpus, index.labels
    position = find_words(corpus, card.start, card.end).start
    words, record = find_passage(index, position), get_record_range(corpus, position)
    sentence = card.find_sentence(corpus)
    saved = sorted(map(Mark._make, find_saved_spans(index, words)), key=lambda m: m.end - m.start)
    spans = []
    for mark in saved:
        is_rule = labels.rule_tags[find_words(corpus, *mark[:2]).start] != NO_TAG
        spans.append(mark._asdict() | {"source": "rule" if is_rule else "saved"})
    rows = zip(corpus.joined_offsets[words].tolist(), labels.get_tags(words).tolist(), strict=True)
    word_views = [{"start": a, "end": b, "isKnown": tag != NO_TAG} for (a, b), tag in rows]
    version = zlib.crc32(repr([spans, word_views]).encode())
    for guess in map(Mark._make, card.guesses):  # later answers may have overruled it
        guessed = find_words(corpus, *guess[:2])
        tags = labels.tagset.names(labels.get_tags(guessed))
        agrees = all(labels.schema.get_label(tag) == guess.label for tag in tags if tag)
        if agrees and None in tags and (labels.rule_tags[guessed] == NO_TAG).all():
            spans.append(guess._asdict() | {"source": "guess"})
    before = range(min(words.start, max(record.start, sentence.start - _MARGIN_SIZE)), words.start)
    after = range(words.stop, max(words.stop, min(record.stop, sentence.stop + _MARGIN_SIZE)))
    return {
        "target": {"start": card.start, "end": card.end},
        "kind": card.kind,
        "text": get_text(corpus, words),
        "words": word_views,
        "sentence": dict(zip(("start", "end"), get_offsets(corpus, sentence), strict=True)),
        "spans": spans,
        "version": version,
        "draft": [mark._asdict() for mark in card.draft],
        "wasSentence": card.was_sentence,
        "likelihoods": card.likelihoods,
        "note": card.note,
        "before": "… " * (before.start > record.start) + get_text(corpus, before),
        "after": get_text(corpus, after) + " …" * (after.stop < record.stop),
    }


def encode_marks(index: AnnotationIndex, marks: Sequence[Mark], card: Card) -> list[Annotation]:
    """Return an entry: the word in question, no label on every marked word, and then the spans."""
    corpus, schema, marks = index.corpus, index.schema, sorted(marks, key=lambda mark: mark.start)
    if not marks or any(first.end > second.start for first, second in pairwise(marks)):
        raise LeaqiError("An answer needs at least one mark, and marks must not overlap.")
    ranges = [find_words(corpus, mark.start, mark.end) for mark in marks]
    positions = np.unique(concatenate_ranges(*np.array([(r.start, r.stop) for r in ranges]).T))
    if (index.rule_tags[positions] != NO_TAG).any():
        raise LeaqiError("A binding rule has settled those words.")
    if (find_reserved(index, positions) != (card.kind is Kind.CHECK)).any():
        raise LeaqiError("A check sentence can only be labelled on its own card.")
    kind = Kind.CHECK if card.kind is Kind.CHECK else Kind.VOLUNTEERED
    tags, spans = dict.fromkeys(positions.tolist(), "O"), []
    for (start, end, label), words in zip(marks, ranges, strict=True):
        if label not in schema.descriptions and not (label is None and schema.spans):
            raise LeaqiError(f"There is no label {label!r}.")
        if label and schema.spans:
            (span,) = index.encode([Answer(words.start, f"B-{label}", kind)])
            shift = span.start - int(corpus.joined_offsets[words.start, 0])
            spans.append(span._replace(start=start + shift, end=end + shift))
        elif label:
            tags |= dict.fromkeys(words, label)
    entry = index.encode(Answer(position, tag, kind) for position, tag in tags.items()) + spans
    if card.kind is not Kind.ASKED:
        return entry
    position = find_words(corpus, card.start, card.end).start
    if not (tag := {answer.position: answer.tag for answer in index.decode(entry)}.get(position)):
        raise LeaqiError("Give the word in question a label, or skip it.")
    return index.encode([Answer(position, tag, Kind.ASKED, *card.audit)]) + entry


def decode_marks(index: AnnotationIndex, annotations: Sequence[Annotation]) -> list[Mark]:
    """Return a mark for each of the annotations whose record the corpus has."""
    return [
        Mark(origin + a.start, origin + a.end, index.get_label(a))
        for a in annotations
        if a.record in index.records
        for origin in [int(index.corpus.text_offsets[index.records[a.record]])]
    ]


def describe_entry(index: AnnotationIndex, entry: Sequence[Annotation], via: str) -> str:
    if not (marks := decode_marks(index, entry)):
        return "an answer about other text"
    corpus, kind = index.corpus, entry[0].kind
    if kind is Kind.CHECK or via == Via.SENTENCE:
        words = Card(*marks[0][:2]).find_sentence(corpus)
        quote = get_text(corpus, words[:_QUOTE_SIZE]) + " …" * (len(words) > _QUOTE_SIZE)
        return f"the {'check' if kind is Kind.CHECK else 'sentence'} “{quote}”"
    if kind is Kind.SKIPPED:
        return f"the skip of “{quote_range(corpus, *marks[0][:2])}”"
    marks = marks[kind is Kind.ASKED :] or marks
    first, *others = [mark for mark in marks if mark.label] or marks
    more = f", and {len(others):,} more" * bool(others)
    return f"“{quote_range(corpus, *first[:2])}” as {first.label or 'no label'}{more}"
