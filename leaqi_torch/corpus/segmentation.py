"""Raw texts to words and sentences in batches, and a corpus split again with its labels kept."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import regex

from leaqi_torch.corpus.corpus import (
    Corpus,
    Ints,
    Reading,
    Span,
    Tags,
    compute_offsets,
)
from leaqi_torch.corpus.splitter import SENTENCE_OPENERS, WordSplitter
from leaqi_torch.errors import LeaqiError

DEFAULT_SPLITTER = WordSplitter()
_SPACES = "".join(regex.findall(r"\s", "".join(map(chr, range(0x3001)))))
_CHUNK = re.compile(f"[^{_SPACES}]+")
_SPACE, _LETTER, _OTHER = range(3)
_CHARACTER_CLASSES = np.full(0x3002, _OTHER, dtype=np.uint8)
_CHARACTER_CLASSES[[code for code in range(0x530) if chr(code).isalnum()]] = _LETTER
_CHARACTER_CLASSES[[0x374, *map(ord, _SPACES)]] = [_OTHER] + [_SPACE] * len(
    _SPACES
)  # NFC changes U+0374
_MAX_CACHED_CHUNKS, _MAX_CACHED_LENGTH = 200_000, 40
_SENTENCE_END = regex.compile(
    r"""[.!?…؟।։።](?<![.!?…؟।։።].)[.!?…؟।։።]*+["'”’»)\]]*+\s++(?![\p{Ll},;:.!?)\]])"""
    r"""|[。！？]++[」』”’）]*+|\n[^\S\n]*+\n"""
)
_TITLES = (
    "Mr|Mrs|Ms|Messrs|Dr|Dra|Drs|Prof|Rev|Hon|Sen|Rep|Gov|Pres|Gen|Col|Maj|Capt|Lt|Sgt|Adm|Cmdr|"
    "Mme|Mlle|Sra|Srta|Hr|Fr|Sig|Dott|Ing|Mt|Ft|Ste|Sta|vs|cf|viz|bzw|ул|им|проф"
)
_SHORTENED = "St|Jr|Sr|Inc|Corp|Co|Cos|Ltd|Bros|Pty|Univ|Dept|Inst|Assn|Natl|Intl|Ave|Av|Blvd|Rd|al"
_BEFORE_NUMBERS = (
    "Nos?|Nr|[Vv]ols?|[Ff]igs?|[Rr]efs?|Eq|Art|Abs|Sec|Ch|Op|pp|ca|approx|"
    "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec"
)
_MONTHS = "Januar|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember"
_ABBREVIATION_PERIOD = regex.compile(
    rf"""(?<=\b(?i:Mr|Mrs|Dr)|\b(?:{_TITLES}))\.\s
    | (?<=\d|\b(?:{_BEFORE_NUMBERS}))\.\s++\d
    | (?<=\b\d\d?)\.\s++(?:{_MONTHS})\b
    | (?<=(?<![\w'’/°&])\p{{L}}|\b(?:{_SHORTENED}|Ph\.D|ST))\.\s++(?!(?:{SENTENCE_OPENERS})[\s,])
    """,
    regex.VERBOSE,
)


def corpus_from_texts(
    texts: Iterable[str | float | None], splitter: WordSplitter | None = None
) -> Corpus:
    """One record per text, split into sentences and words. A single string is one text.

    ``None`` and NaN, which tables hold for a missing text, give an empty record.
    """
    strings = [texts] if isinstance(texts, str) else list(map(_check_text, texts))
    splitter = splitter or DEFAULT_SPLITTER
    words, offsets = _split_words(strings, splitter)
    origins = compute_offsets(len(text) + 1 for text in strings)
    record_bounds = offsets[:, 0].searchsorted(origins)
    # No pattern matches across a NUL, so no text affects the sentences of another.
    sentence_offsets = np.union1d(record_bounds, guess_sentences("\0".join(strings), offsets[:, 0]))
    return Corpus(
        words=words,
        sentence_offsets=sentence_offsets,
        record_offsets=sentence_offsets.searchsorted(record_bounds),
        raw_texts=strings,
        raw_offsets=offsets - np.repeat(origins[:-1], np.diff(record_bounds))[:, None],
        reading=Reading(format="text", splitter=splitter),
        sentences_are_guessed=True,
    )


def is_missing(value: object) -> bool:
    """Whether ``value`` is ``None``, NaN or pandas' ``NA``."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ == "NAType"


def _check_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    raise LeaqiError(f"A text must be a string, not the {type(value).__name__} {value!r:.40}.")


class _ChunkCache(dict[str, tuple[tuple[str, ...], bytes]]):
    """The NFC words and int64 offsets of each chunk, a run of characters other than spaces.

    A key may continue with a space and the next chunk, which is context only.
    """

    def __init__(self, splitter: WordSplitter) -> None:
        self._splitter = splitter

    def __missing__(self, key: str) -> tuple[tuple[str, ...], bytes]:
        words, offsets = self._splitter.split(key)
        del offsets[offsets.index(len(key.partition(" ")[0])) + 1 :]
        words = [unicodedata.normalize("NFC", word) for word in words[: len(offsets) // 2]]
        entry = tuple(words), array("q", offsets).tobytes()
        if len(self) >= _MAX_CACHED_CHUNKS:
            self.clear()
        if len(key) <= _MAX_CACHED_LENGTH:
            self[key] = entry
        return entry


_get_chunk_cache = lru_cache(4)(_ChunkCache)


def _split_words(texts: list[str], splitter: WordSplitter) -> tuple[list[str], Ints]:
    """Return what `WordSplitter.split` gives for each text, with offsets in the joined text."""
    text = "\n".join(texts)
    codes = np.frombuffer(f"\n{text}\n".encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
    classes = _CHARACTER_CLASSES.take(codes, mode="clip")
    starts, ends = np.flatnonzero(np.diff(classes == _SPACE)).reshape(-1, 2).T.copy()
    # str.split is faster, but also splits at four control characters.
    chunks = _CHUNK.findall(text) if any(c in text for c in "\x1c\x1d\x1e\x1f") else text.split()
    has_next = np.append(starts[1:] == ends[:-1] + 1, False) & (codes[ends + 1] == ord(" "))
    for i in np.flatnonzero(has_next & (codes[ends] == ord("."))).tolist():
        if chunks[i][-2:-1].isupper():  # whether this is an initial depends on the next word
            chunks[i] = f"{chunks[i]} {chunks[i + 1]}"

    # A chunk of letters and digits is one word. Only the others need the splitter's patterns.
    is_complex = np.full(len(chunks), splitter.cut_pattern is not None)
    is_complex[starts.searchsorted(np.flatnonzero(classes == _OTHER)) - 1] = True
    intern = dict[str, str]().setdefault  # one string for all of a word's mentions saves memory
    interned = np.fromiter(map(intern, chunks, chunks), dtype=object, count=len(chunks))
    entries = list(map(_get_chunk_cache(splitter).__getitem__, interned[is_complex].tolist()))
    counts = np.ones(len(chunks), dtype=np.int64)
    counts[is_complex] = [len(entry[0]) for entry in entries]
    words, is_piece = interned.repeat(counts), is_complex.repeat(counts)
    words[is_piece] = np.fromiter((word for entry in entries for word in entry[0]), dtype=object)
    offsets = np.stack([starts, np.where(is_complex, starts, ends)], axis=1).repeat(counts, axis=0)
    offsets[is_piece] += np.frombuffer(b"".join([e[1] for e in entries]), np.int64).reshape(-1, 2)
    if splitter.spaces:
        indices = counts.cumsum()[has_next]
        offsets = np.insert(offsets, indices, ends[has_next, None] + [0, 1], axis=0)
        words = np.insert(words, indices, " ")
    return words.tolist(), offsets


def guess_sentences(text: str, word_starts: Ints, *, trust_words: bool = False) -> Ints:
    """Return the indices of the words that follow a sentence end in ``text``.

    A period inside a word ends nothing. With ``trust_words``, the words are known to include
    the periods of all abbreviations, as spaCy's tokens do.
    """
    matches = [
        (match.start(), match.end(), is_paragraph_end)
        for match in _SENTENCE_END.finditer(text)
        if (is_paragraph_end := match[0].count("\n") > 1)
        or trust_words
        or not _ABBREVIATION_PERIOD.match(text, match.start())
    ]
    starts, ends, ends_paragraph = np.array(matches, dtype=np.int64).reshape(-1, 3).T
    starts_word = np.append(word_starts, -1)[word_starts.searchsorted(starts)] == starts
    return word_starts.searchsorted(ends[starts_word | (ends_paragraph > 0)])


def resplit(corpus: Corpus, splitter: WordSplitter) -> Corpus:
    """Return the same records with the words of ``splitter``, or ``corpus`` if nothing changes.

    Words that the source gave are only cut further, by the splitter's cut rules and affixes.
    """
    if splitter in (corpus.reading.splitter, corpus.reading.cut_by):
        return corpus
    if corpus.reading.splitter is None or corpus.raw_texts is None:
        if splitter.cut_pattern is None or not corpus.has_span_tags:
            return corpus
        cuts = {word: splitter.find_cuts(word) for word in set(corpus.words)}
        pairs = zip(corpus.words, corpus.joined_offsets[:, 0].tolist(), strict=True)
        result = _cut_words(corpus, [start + i for word, start in pairs for i in cuts[word]])
        reading = replace(corpus.reading, cut_by=splitter)
        return corpus if result is corpus else replace(result, reading=reading)
    result = corpus_from_texts(corpus.raw_texts, splitter)
    if np.array_equal(result.char_offsets, corpus.char_offsets):
        return corpus
    reading = replace(corpus.reading, splitter=splitter)
    return _transfer_labels(corpus, replace(result, reading=reading, fields=corpus.fields))


def split_at_spans(corpus: Corpus, spans_per_record: Iterable[Iterable[Sequence[Any]]]) -> Corpus:
    """Return ``corpus`` with word boundaries added at each span's start and end offset."""
    return _cut_words(corpus, corpus.join_spans(spans_per_record).ravel())


def _cut_words(corpus: Corpus, cuts: Ints | list[int]) -> Corpus:
    """``cuts`` are offsets in the joined text. Those that are not inside a word are ignored."""
    starts, ends = corpus.joined_offsets.T
    cuts = np.unique(cuts)
    cuts = cuts[starts.searchsorted(cuts) > ends.searchsorted(cuts, side="right")]
    if not len(cuts):
        return corpus
    cut_words = starts.searchsorted(cuts) - 1
    counts = 1 + np.bincount(cut_words, minlength=len(corpus))
    offsets = np.stack(
        [np.insert(starts, cut_words + 1, cuts), np.insert(ends, cut_words, cuts)], 1
    )
    words, text = np.repeat(np.array(corpus.words, dtype=object), counts), "\n".join(corpus.texts)
    for i in np.flatnonzero(np.repeat(counts > 1, counts)):
        words[i] = unicodedata.normalize("NFC", text[offsets[i, 0] : offsets[i, 1]])
    result = replace(
        corpus,
        words=words.tolist(),
        sentence_offsets=compute_offsets(counts)[corpus.sentence_offsets],
        raw_texts=corpus.texts,
        raw_offsets=offsets - np.repeat(starts - corpus.char_offsets[:, 0], counts)[:, None],
    )
    return _transfer_labels(corpus, result)


def _transfer_labels(source: Corpus, target: Corpus) -> Corpus:
    """Each word of ``target`` inherits the tags of the word of ``source`` in which it starts."""
    parents = source.joined_offsets[:, 0].searchsorted(target.joined_offsets[:, 0], "right") - 1
    continuations = np.flatnonzero(np.diff(parents) == 0) + 1

    def inherit_tags(tags: Tags | None) -> Tags | None:
        if tags is None:
            return None
        inherited: Tags = np.array(tags, dtype=object)[parents].tolist()
        for i in continuations.tolist() if source.reading.scheme != "plain" else ():
            if (tag := inherited[i]) and tag.startswith("B-"):
                inherited[i] = f"I{tag[1:]}"
        return inherited

    target, tags = replace(target, heuristic_tags=inherit_tags(source.heuristic_tags)), source.tags
    tags = inherit_tags(tags)
    if tags is None or not source.has_span_tags:
        return target.with_gold(tags, None)
    if source.has_source_spans:
        tags = [tag and "O" for tag in tags]
        write_span_tags(tags, target, source.gold_spans)
    return target.with_gold(tags, source.gold_spans)


def write_span_tags(tags: Tags, corpus: Corpus, spans_per_record: list[list[Span]]) -> list[Span]:
    """Write the spans into ``tags`` as BIO, widened to whole words, and return those omitted.

    Of spans that share a word, the one with most words is written, and then the first.
    """
    spans = list(chain.from_iterable(spans_per_record))
    ranges = corpus.find_words(corpus.join_spans(spans_per_record))
    order = np.lexsort((ranges[:, 0], ranges[:, 0] - ranges[:, 1]))
    is_taken, omitted = bytearray(len(tags)), []
    for i, (first, stop) in zip(order.tolist(), ranges[order].tolist(), strict=True):
        # A longer span cannot lie strictly inside this one, so its two ends are enough to check.
        if first >= stop or is_taken[first] or is_taken[stop - 1]:
            omitted.append(spans[i])
        else:
            tags[first:stop] = [f"B-{spans[i].label}"] + [f"I-{spans[i].label}"] * (
                stop - first - 1
            )
            is_taken[first:stop] = b"\1" * (stop - first)
    return omitted


def locate_words(text: str, words: Sequence[str]) -> list[int] | None:
    """Return ``[start, end, start, end, ...]``, if ``text`` is just ``words`` and white space."""
    offsets, cursor = list[int](), 0
    for word in words:
        for spelling in word, unicodedata.normalize("NFD", word):
            start = text.find(spelling, cursor, cursor + len(spelling) + 1_000)
            if start >= 0 and not text[cursor:start].strip():
                break
        else:
            return None
        offsets += start, (cursor := start + len(spelling))
    return None if text[cursor:].strip() else offsets
