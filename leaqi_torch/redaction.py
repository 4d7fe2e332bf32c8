"""Replace spans with ``[LABEL]`` in the text, the words, the spans and the records' fields."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from leaqi_torch.corpus import Span, Tagged, Tags, TagSet, corpus_from_texts, records_of
from leaqi_torch.corpus.predictions import Predictions
from leaqi_torch.corpus.segmentation import split_at_spans, write_span_tags
from leaqi_torch.errors import LeaqiError
from leaqi_torch.tagger import Tagger

logger = logging.getLogger(__name__)

Labels = Collection[str] | None
"""The labels to redact, or ``None`` for all."""
_TOKEN = re.compile(r"\d+|[^\W\d_\u0e00-\u0eff\u3040-\ud7af]+|\S")  # CJK and Thai: per character
_JSON = re.compile(r"""\s*[\[{]\s*["'\[{].*[\]}]\s*""", re.DOTALL)


def redact(
    tagger: Tagger, texts: Any, labels: Labels = None, *, threshold: float | None = None
) -> Any:
    """The redacted `Prediction` of a text, or a list of them for several texts."""
    corpus = corpus_from_texts(texts, tagger.splitter)
    batches = tagger.stream(corpus, threshold=threshold, cover=True)
    records = [r for batch in redact_batches(batches, labels) for r in records_of(batch)]
    return records[0] if isinstance(texts, str) else Predictions(records)


def redact_batches(batches: Iterable[Tagged], labels: Labels = None) -> Iterator[Tagged]:
    """Redact the output of ``Tagger.stream(..., cover=True)``, for `write_tagged`.

    Further mentions of a span's text in its record are redacted too. Fields that hold lists are
    omitted, because gold spans and tokens quote the text in pieces.
    """
    reported: set[str] = set()
    for tagged in batches:
        messages: set[str] = set()
        redacted = _redact_batch(tagged, validate_labels(labels, tagged.tagset), messages)
        for message in sorted(messages - reported):
            logger.warning("%s", message)
        reported |= messages
        yield redacted


def add_mentions(tagged: Tagged, labels: Collection[str]) -> Tagged:
    """Return the spans with the further mentions of those of ``labels``, without overlaps."""
    extended = []
    for text, spans in zip(tagged.corpus.texts, tagged.get_spans(), strict=True):
        mentions = _find_mentions(text, [span for span in spans if span.label in labels])
        extended.append(_merge_spans([*spans, *mentions], labels))
    return replace(tagged, spans=extended)


def validate_labels(labels: Labels, tagset: TagSet) -> Collection[str]:
    labels = tagset.labels if labels is None else [labels] if isinstance(labels, str) else labels
    if not labels or any(label not in tagset.labels for label in labels):
        raise LeaqiError(f"Cannot redact {[*labels]}: the labels are {', '.join(tagset.labels)}.")
    return labels


def _redact_batch(tagged: Tagged, labels: Collection[str], messages: set[str]) -> Tagged:
    corpus, new_spans, texts, fields = tagged.corpus, [], [], []
    old_spans = add_mentions(tagged, labels).get_spans()
    for index, (text, spans) in enumerate(zip(corpus.texts, tagged.get_spans(), strict=True)):
        new_text, replaced = _replace_spans(text, old_spans[index], labels)
        texts.append(new_text)
        new_spans.append(replaced)
        if corpus.fields:
            hidden = [span for span in spans if span.label in labels]
            hidden += [s._replace(text=w) for s in hidden for w in re.findall(r"\w{3,}", s.text)]
            fields.append(_redact_fields(corpus.fields[index], {text: new_text}, hidden, messages))
    old = split_at_spans(replace(corpus.unlabelled(), heuristic_tags=None), old_spans)
    new = replace(old, raw_texts=texts, fields=fields or None)
    # The words of a redacted span merge into one, and offsets shift by the spans before them.
    is_kept, old_bounds = np.ones(len(old) + 1, bool), old.join_spans(old_spans)
    for span, (first, stop) in zip(chain(*old_spans), old.find_words(old_bounds), strict=True):
        is_kept[first + 1 : stop] = span.label not in labels
    kept, new_bounds = np.flatnonzero(is_kept), new.join_spans(new_spans)
    offsets = np.stack([old.joined_offsets[kept[:-1], 0], old.joined_offsets[kept[1:] - 1, 1]], 1)
    shifts = np.append(0, new_bounds[:, 1] - old_bounds[:, 1])
    offsets += shifts[old_bounds[:, 1].searchsorted(offsets, "right")]
    sentence_offsets = np.unique(kept.searchsorted(old.sentence_offsets))
    joined_text = "\n".join(texts)
    new = replace(
        new,
        words=[joined_text[start:end] for start, end in offsets.tolist()],
        sentence_offsets=sentence_offsets,
        record_offsets=sentence_offsets.searchsorted(kept.searchsorted(old.record_word_offsets)),
        raw_offsets=offsets - new.text_offsets[old.find_records(kept[:-1]), None],
    )
    tags: Tags = ["O"] * len(new)
    write_span_tags(tags, new, new_spans)
    tags = tags if tagged.tagset.spans else [str(tag)[2:] or None for tag in tags]
    return Tagged(replace(new, tags=tags), tagged.tagset, spans=new_spans)


def _find_mentions(text: str, spans: list[Span]) -> Iterator[Span]:
    """Occurrences of the spans' texts as whole tokens. Case matters only up to two letters."""

    def compute_keys(text: str) -> tuple[str, ...]:
        return tuple(token.casefold() if token[2:] else token for token in _TOKEN.findall(text))

    phrases = {compute_keys(span.text): span for span in spans if re.search(r"\w", span.text)}
    keys, tokens = compute_keys(text), list(_TOKEN.finditer(text))
    for length in set(map(len, phrases)):
        for i in range(len(keys) - length + 1):
            if span := phrases.get(keys[i : i + length]):
                yield span._replace(start=tokens[i].start(), end=tokens[i + length - 1].end())


def _merge_spans(spans: list[Span], labels: Collection[str]) -> list[Span]:
    """Disjoint spans in order. Overlapping ones become their union, redacted if either is."""
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].end:
            last = merged.pop()
            winner = last if last.label in labels else span
            span = winner._replace(start=last.start, end=max(last.end, span.end))
        merged.append(span)
    return merged


def _replace_spans(text: str, spans: list[Span], labels: Collection[str]) -> tuple[str, list[Span]]:
    parts, replaced, cursor, shift = list[str](), [], 0, 0
    for start, end, label, _, score in spans:
        quote = f"[{label}]" if label in labels else text[start:end]
        parts += text[cursor:start], quote
        replaced.append(Span(start + shift, start + shift + len(quote), label, quote, score))
        cursor, shift = end, shift + len(quote) - (end - start)
    return "".join(parts) + text[cursor:], replaced


def _redact_fields(
    fields: Mapping[str, Any], texts: dict[str, str], spans: list[Span], messages: set[str]
) -> dict[str, Any]:
    """``texts`` maps the record's text to its redacted form."""
    labels = {span.label for span in spans}

    def redact_items(items: Mapping[str, Any], path: list[str]) -> Iterator[tuple[str, Any]]:
        for key, value in items.items():
            name, is_text = (path or [key])[0], isinstance(value, str)  # nested keys may be text
            if path and any(_find_mentions(str(key), spans)):
                continue
            if is_text and value in texts:
                yield key, texts[value]
            elif isinstance(value, Mapping) and len(path) < 20:
                yield key, dict(redact_items(value, [*path, key]))
            elif (not is_text and isinstance(value, Collection)) or _JSON.fullmatch(str(value)):
                messages.add(f"Lists in the field {name} are omitted: they may quote the text.")
            elif re.fullmatch(r"(?i)(.*_)?id", str(key)) and re.fullmatch(r"\d{1,6}", str(value)):
                yield key, value  # a row number may equal an age or a house number
            elif is_text:
                messages.add(f"The field {name} is passed through, and is not itself tagged.")
                mentions = _merge_spans(list(_find_mentions(value, spans)), labels)
                yield key, _replace_spans(value, mentions, labels)[0]
            else:
                yield key, None if any(_find_mentions(str(value), spans)) else value

    return dict(redact_items(fields, []))
