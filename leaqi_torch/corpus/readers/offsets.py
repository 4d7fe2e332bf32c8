"""Annotations to character spans: which unit a source's offsets count is inferred from them all."""

import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import regex

from leaqi_torch.corpus.readers.records import (
    UNSPACED_SCRIPTS,
    Annotation,
    Annotations,
    ReaderContext,
)
from leaqi_torch.errors import LeaqiError

CHARACTERS, UTF16, WORDS, INCLUSIVE_WORDS = "characters", "utf-16", "words", "inclusive-words"
_ASTRAL, _CRLF = (r"[\U00010000-\U0010ffff]", 2), (r"(?<=\r)\n", 0)
_JAMO = r"\u1160-\u11ff"
_WIDTHS = {
    CHARACTERS: [],
    UTF16: [_ASTRAL],
    f"{CHARACTERS} with CRLF as one": [_CRLF],
    f"{UTF16} with CRLF as one": [_ASTRAL, _CRLF],
    "composed characters": [(rf"[\p{{Mn}}{_JAMO}]", 0)],
    "graphemes": [(
        rf"[\p{{M}}\p{{Emoji_Modifier}}\u200c\u200d\U000e0020-\U000e007f{_JAMO}]"
        r"|(?<=\u200d)\p{Extended_Pictographic}|\p{Regional_Indicator}\K\p{Regional_Indicator}", 0
    ), _CRLF],
    "utf-8 bytes": [(r"[^\0-\x7f]", 2), (r"[^\0-\u07ff]", 3), (_ASTRAL[0], 4)],
}  # fmt: skip
"""For each unit of text, the characters that it does not count as 1, and their width."""
_UNITS = (*_WIDTHS, WORDS, INCLUSIVE_WORDS)
_SHIFTS = ((0, 0), (0, 1), (-1, -1), (-1, 0))
"""Added to starts and ends where quotes prove it: inclusive ends, a BOM, offsets from 1."""
_LETTER = rf"[^\W{UNSPACED_SCRIPTS}]"
is_inside_word = regex.compile(
    rf"(?<={_LETTER}){_LETTER}|[\p{{M}}\p{{Emoji_Modifier}}\u200d]"
).match
_is_inside_morpheme = regex.compile(r"(?<=\p{LC})\p{Ll}|(?<=\p{Lu})\p{Lu}|(?<=\d)\d").match
_IGNORED_IN_QUOTES = regex.compile(r'\\[nr]|##|G\u0307|[\s"▁\u0300-\u036f]')
_EDIT_ADVICE = "Was the text edited after it was annotated? Correct the offsets or the text."


class AnnotatedText(NamedTuple):
    text: str | None
    word_offsets: Sequence[Sequence[int]] | None
    """[word, 2], if the source gave words that its offsets may count."""
    annotations: Annotations


class _Fit(NamedTuple):
    """A record's annotations, read in one unit. The smaller ``fit[:2]`` is better."""

    has_error: bool
    misaligned_count: int
    offsets: list[tuple[int, int]]
    error: str = ""


@lru_cache(maxsize=8)
def compute_unit_offsets(text: str, unit: str) -> Sequence[int]:
    """Return each character's offset, and the text's length, counted in ``unit``."""
    is_plain = unit == CHARACTERS or (text.isascii() and "\r" not in text)
    rules = [] if is_plain else _WIDTHS[unit]
    widths = {m.start(): width for rule, width in rules for m in regex.finditer(rule, text)}
    if not widths:
        return range(len(text) + 1)
    return list(accumulate((widths.get(i, 1) for i in range(len(text))), initial=0))


def resolve_offsets(
    items: list[AnnotatedText], context: ReaderContext
) -> list[list[tuple[int, int]]]:
    """Return the character offsets of each item's annotations."""
    given = context.options.offset_unit
    fits: dict[str, list[_Fit]] = {}
    costs: dict[str, tuple[int, int]] = {}
    for unit in _UNITS:
        fits[unit] = [_fit_unit(item, unit, given) for item in items]
        costs[unit] = sum(f.has_error for f in fits[unit]), sum(any(f[:2]) for f in fits[unit])
        if unit != CHARACTERS and min(costs.values()) == (0, 0):
            break
    source_unit, chosen = min(costs, key=costs.__getitem__), []
    for i, item in enumerate(items):
        # A file may have been joined from the exports of Python tools and browser tools.
        units = [source_unit, CHARACTERS, UTF16] if source_unit in _WIDTHS else [source_unit]
        unit = min(units, key=lambda unit: fits[unit][i][:2])
        fit, rival = fits[unit][i], fits[UTF16][i]
        if fit.has_error:
            fit, unit = _fit_quotes(item) or fit, "the positions of their quotes"
        elif costs[unit] == costs[UTF16] and fit[:2] == rival[:2] and fit != rival:
            raise LeaqiError(
                f"{item.annotations.spans[0].location}: cannot tell whether the offsets count "
                "characters or UTF-16 units, in which an emoji is two. Add --offset-unit utf-16 "
                "(browser tools) or characters (Python)."
            )
        if fit.has_error:
            raise LeaqiError(fit.error)
        context.adjustments[f"records with offsets in {unit}"] += fit != fits[CHARACTERS][i]
        chosen.append(fit)
    if not given:
        _check_alignment(items, chosen)
    return [fit.offsets for fit in chosen]


def _fit_unit(item: AnnotatedText, unit: str, given: str | None) -> _Fit:
    """A unit that the user or the source states replaces ``unit``, unless that is a variant."""
    stated = given or item.annotations.unit or ""
    unit = unit if unit.startswith(stated) else stated
    return _fit_text(item, unit) if unit in _WIDTHS else _fit_words(item, unit == INCLUSIVE_WORDS)


def _fit_text(item: AnnotatedText, unit: str, shift: tuple[int, int] = (0, 0)) -> _Fit:
    text, offsets, misaligned_count = item.text, [], 0
    if text is None:
        reason = "does not count the words, and characters need a text that holds them all."
        return _fail(item.annotations.spans[0], f"{reason} Add it, or use --word-column.")
    table = compute_unit_offsets(text, unit)
    for span in item.annotations.spans:
        start, end = span.start + shift[0], span.end + shift[1]
        if is_valid := 0 <= start <= end <= table[-1]:
            if not isinstance(table, range):
                start, end = bisect_right(table, start) - 1, bisect_right(table, end) - 1
            is_valid = (table[start], table[end]) == (span.start + shift[0], span.end + shift[1])
        if not is_valid:
            return _fail(span, f"does not lie within the {len(text):,} characters. {_EDIT_ADVICE}")
        if failure := _check_quote(span, found := text[start:end]):
            return failure
        is_cut = is_inside_word(text, start) or is_inside_word(text, end)
        misaligned_count += bool(is_cut) or not found or found != found.strip()
        offsets.append((start, end))
    return _Fit(False, misaligned_count, offsets)


def _fit_words(item: AnnotatedText, is_inclusive: bool) -> _Fit:
    words, offsets = item.word_offsets, []
    for span in item.annotations.spans:
        if words is None or not 0 <= span.start < span.end + is_inclusive <= len(words):
            return _fail(span, f"does not lie within the words that are given. {_EDIT_ADVICE}")
        start, end = int(words[span.start][0]), int(words[span.end + is_inclusive - 1][1])
        if item.text is not None and (failure := _check_quote(span, item.text[start:end])):
            return failure
        offsets.append((start, end))
    return _Fit(False, 0, offsets)


def _fit_quotes(item: AnnotatedText) -> _Fit | None:
    """Return offsets at which every quote matches: shifted ones, or its only occurrence."""
    text, spans = item.text or "", item.annotations.spans
    if not all(quotes := [span.quote or "" for span in spans]):
        return None
    fits = (_fit_text(item, unit, shift) for shift in _SHIFTS for unit in _WIDTHS)
    if not (best := min(fits, key=lambda fit: fit[:2])).has_error:
        return best
    if all(text.count(quote) == 1 for quote in quotes):
        return _Fit(False, 0, [(text.index(q), text.index(q) + len(q)) for q in quotes])
    return None


def _check_quote(span: Annotation, found: str) -> _Fit | None:
    """Tools rewrite quotes: tokenizers change case, accents and spaces, and others escape."""
    if span.quote in (None, "", found) or "[UNK]" in span.quote:
        return None
    forms = (unicodedata.normalize("NFKD", text) for text in (span.quote, found))
    if len({_IGNORED_IN_QUOTES.sub("", form).casefold() for form in forms}) == 1:
        return None
    reason = f"covers {found[:60]!r}, but its own text is {span.quote[:60]!r}."
    return _fail(span, f"{reason} {_EDIT_ADVICE}")


def _fail(span: Annotation, reason: str) -> _Fit:
    return _Fit(True, 0, [], f"{span.location}: the span {span.start}-{span.end} {reason}")


def _check_alignment(items: list[AnnotatedText], fits: list[_Fit]) -> None:
    """Refuse unquoted offsets that cut words where no affix or unit would begin or end."""
    bad_starts, bad_ends, short_by_one = [], [], []
    for item, fit in zip(items, fits, strict=True):
        text = item.text or ""
        for span, (start, end) in zip(item.annotations.spans, fit.offsets, strict=True):
            if span.quote or not fit.misaligned_count:
                continue
            is_short = is_inside_word(text, end) and not is_inside_word(text, end + 1)
            is_padded = text[start:end] != text[start:end].strip()
            is_cut = is_inside_word(text, start) or is_inside_word(text, end)
            if _is_inside_morpheme(text, start) or (is_padded and is_cut):
                bad_starts.append(span)
            elif start == end or (is_short and _is_inside_morpheme(text, end)):
                bad_ends.append(span)
            elif is_short:
                short_by_one.append(span)
    total, bad = sum(len(fit.offsets) for fit in fits), bad_starts + bad_ends
    bad += short_by_one if len(short_by_one) > max(10, 0.9 * total) else []
    if len(bad) > 0.2 * total and (bad_starts or len(bad) > 1):
        raise LeaqiError(
            f"{bad[0].location}: {len(bad):,} of {total:,} spans, such as {bad[0].start}-"
            f"{bad[0].end}, do not start and end where words do, so their offsets seem to count "
            "something else. Correct them, or confirm them with --offset-unit characters."
        )
