"""The labels in a row: which field holds them, and its tags, spans or keyphrases."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from leaqi_torch.corpus import schemes
from leaqi_torch.corpus.readers.offsets import CHARACTERS
from leaqi_torch.corpus.readers.records import (
    UNSPACED_SCRIPTS,
    Annotation,
    Annotations,
    ReaderContext,
    normalize_name,
)
from leaqi_torch.corpus.segmentation import is_missing

_SPAN_LAYOUTS = (
    # start, end, label, quote
    ("start", "end", "label", "text"),  # spaCy, Prodigy, Argilla
    ("start", "end", "labels", "text"),  # Label Studio
    ("startposition", "endposition", "entitytype", "entityvalue"),  # Presidio
    ("beginoffset", "endoffset", "type", "text"),  # Amazon Comprehend
    ("startoffset", "endoffset", "displayname", "text"),  # Vertex AI, doccano
    ("offset", "length", "category", "text"),  # Azure, BioC
    ("startchar", "endchar", "tag", "text"),  # Stanza
    ("startpos", "endpos", "class", "text"),  # Flair
    ("start", "end", "entitygroup", "word"),  # transformers
    ("begin", "end", "kind", "text"),  # UIMA
    ("startidx", "endidx", "entity", "text"),  # CBLUE, Rasa
)
"""Tools mix these normalised names freely, so each column is searched from top to bottom."""
_STARTS, _ENDS, _LABELS, _QUOTES = zip(*_SPAN_LAYOUTS, strict=True)
_NESTED = ("span", "offsets", "offset", "position", "points", "locations", "value", "infons")
_SCORES = ("score", "confidence", "confidencescore", "probability", "prob")
_KNOWN_KEYS = {*_STARTS, *_ENDS, *_LABELS, *_QUOTES, *_NESTED, "tokenstart", "tokenend", "id"}
_NUMPY_SYNTAX = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d}\])])(\s+(?=['"\d{[a-]))?|array|,\s*dtype=\w+"""
)
TAG_FIELD = re.compile(r"tag|label|pos$|chunk|^ner|bio|iob")
_SPAN_FIELD = re.compile(r"entit|annotation|^ner|^spans")


def parse_literal(value: Any) -> Any:
    """Parse a list or object that was saved as a string: JSON, or as Python or NumPy prints it."""
    if not isinstance(value, str) or value[:1] + value[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    source = _NUMPY_SYNTAX.sub(lambda match: (match[1] or "") + "," * bool(match[2]), value)
    errors = ValueError, TypeError, SyntaxError, RecursionError, MemoryError
    with suppress(*errors), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(source)
    return value


def get_field(row: Mapping[str, Any], name: str) -> Any:
    """Return a field's value, with spans as a list. ``spans.sc`` is ``sc`` inside ``spans``."""
    outer, _, inner = (name, "", "") if name in row else name.partition(".")
    value = parse_literal(row.get(outer))
    if not isinstance(value, dict):
        return None if inner or is_missing(value) else value
    if inner:
        return get_field(value, inner)
    has_starts = any(normalize_name(key) in _STARTS for key in value)
    if has_starts and all(isinstance(part, list) for part in value.values()):  # as in datasets
        return [dict(zip(value, span, strict=True)) for span in zip_longest(*value.values())]
    spans = [  # {label: {quote: [[start, end]]}} as in CLUENER, or {label: [[start, end]]}
        {"start": pair[0], "end": pair[1], "label": label, "text": quote}
        for label, group in value.items()
        for quote, pairs in (group.items() if isinstance(group, dict) else [(None, group)])
        for pair in (pairs if isinstance(pairs, list) else ())
        if isinstance(pair, list) and list(map(type, pair)) == [int, int]
    ]
    return spans if spans or not value else value


def parse_span(span: Any, text: str = "") -> tuple[Any, Any, Any, Any, Any]:
    """Return a span's start, end, label, quote and score. Those that it lacks are ``None``."""
    if isinstance(span, list | tuple) and len(span) >= 3:
        span = [*span[1:3], span[0]] if isinstance(span[0], str) else span
        span = dict(zip(("start", "end", "label"), span, strict=False))
    if not isinstance(span, dict):
        return None, None, None, None, None
    fields = {normalize_name(key): value for key, value in span.items() if value is not None}
    for key in _NESTED if "start" not in fields else ():
        inner = _unwrap_single(fields.get(key))
        inner = dict(zip(("start", "end"), inner, strict=False)) if type(inner) is list else inner
        if isinstance(inner, dict):
            fields |= {normalize_name(name): value for name, value in inner.items()}
    start, end, label, quote, score = (
        next((fields[name] for name in names if name in fields), None)
        for names in (_STARTS, _ENDS, _LABELS, _QUOTES, _SCORES)
    )
    start, end, quote = _to_integer(start), _to_integer(end), _unwrap_single(quote)
    if start is not None and end is not None:
        end += start * ("length" in fields and "end" not in fields)
        nearby = text[max(0, start - 3) : end + 3]
        for key, value in fields.items() if quote is None else ():  # a quote under another name
            if isinstance(value, str) and abs(len(value) - end + start) <= 1 and value in nearby:
                is_label = value is label and (key != "entity" or str(value).isupper())
                quote = quote if is_label or value.isdecimal() else value
                label = None if value is label and not is_label else label
    if label is None and _KNOWN_KEYS.issuperset(fields):  # else an unknown key may hold it
        label = ""
    score = score if type(score) in (int, float) else None
    return start, end, label, quote if isinstance(quote, str) else None, score


def _unwrap_single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _to_integer(value: Any) -> int | None:
    is_digits = isinstance(value, str) and value.isdecimal() and len(value) < 12
    return int(value) if is_digits or (type(value) in (int, float) and value % 1 == 0) else None


def find_keyphrases(text: str, phrases: Iterable[str], context: ReaderContext) -> Annotations:
    """Return a span for each mention of the phrases, in either case. The longest match wins."""
    distinct = sorted({phrase.strip().lower() for phrase in phrases} - {""}, key=len, reverse=True)
    groups = []
    for phrase in distinct:
        forms = {unicodedata.normalize(form, phrase) for form in ("NFC", "NFD")}
        tokens = (map(re.escape, re.findall(r"\w+|\S", form)) for form in forms)
        groups.append("({})".format("|".join(map(r"\s*".join, tokens))))
    letter = rf"[^\W{UNSPACED_SCRIPTS}]"
    edge = f"(?!(?<={letter}){letter})"
    matches = list(re.finditer(f"(?i){edge}(?:{'|'.join(groups) or '(?!)'}){edge}", text))
    missing_count = len(distinct) - len({match.lastindex for match in matches})
    context.adjustments["keyphrases that are not in their text"] += missing_count
    spans = [Annotation(*match.span(), "KEYPHRASE", match[0], context.source) for match in matches]
    return Annotations(spans, CHARACTERS)


def find_label_fields(
    row: Mapping[str, Any], ignored: Collection[str | None], has_words: bool, prefix: str = ""
) -> Iterator[str]:
    """Yield the fields, however they are named or nested, whose values look like labels."""
    for key in row:
        name, normalized = f"{prefix}{key}", normalize_name(f"{prefix}{key}")
        value = None if name in ignored or "relation" in normalized else get_field(row, key)
        has_label_name = bool(_SPAN_FIELD.search(normalized))
        if isinstance(value, str):
            found = " " in value and are_span_tags(value[:2_000].split()[:100])
        elif isinstance(value, dict):
            nested = value if name.count(".") < 3 else {}
            yield from (inner := list(find_label_fields(nested, ignored, has_words, f"{name}.")))
            by_label = any(str(k).isupper() and type(v) in (list, dict) for k, v in value.items())
            found = not inner and any(value.values()) and (by_label or has_label_name)
        elif isinstance(value, list) and value and normalized != "tokens":
            are_tags = has_words and (TAG_FIELD.search(normalized) or _are_io_tags(name, value))
            found = _looks_like_span(value[0]) or are_span_tags(value)
            found = found or (not prefix and bool(has_label_name or are_tags))
        else:
            found = False
        if found:
            yield name


def _looks_like_span(value: Any) -> bool:
    """Whether ``value`` has a label and offsets, or a label and a text, in any layout."""
    if isinstance(value, list | tuple):
        kinds = list(map(type, value[:6]))
        is_pair = kinds == [str, str] and value[1].isupper()
        return is_pair or (len(kinds) <= 5 and kinds.count(int) >= 2 and str in kinds)
    start, _, label, quote, _ = parse_span(value)
    items = [(str(k), type(v)) for k, v in value.items()] if isinstance(value, dict) else []
    has_offset = any(t is int and re.search(r"(?i)start|begin|offset|^from$", k) for k, t in items)
    has_name = any(kind is str and key not in (*_QUOTES, "id") for key, kind in items)
    return (has_offset and has_name) or (bool(label) and (start, quote) != (None, None))


def _are_io_tags(name: str, tags: list[Any]) -> bool:
    """Mostly ``O``, or mostly 0 among integers that are not a tokenizer's."""
    if set(map(type, tags)) == {int} and not re.search(r"mask$|space|type_?ids$", name):
        return len(tags) > tags.count(0) >= len(tags) / 2
    return tags.count("O") >= len(tags) / 2


def are_span_tags(tags: list[Any]) -> bool:
    is_tag = (isinstance(t, str) and (t in ("O", "-") or schemes.is_prefixed(t)) for t in tags)
    return all(is_tag) and not {"O", "-"}.issuperset(tags)
