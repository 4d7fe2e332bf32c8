"""Tagged words as records with character spans: what a tagger returns and the writers write."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from html import escape
from itertools import pairwise, starmap
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.corpus.corpus import Corpus, Span, Tags, TagSet

_MAX_SHOWN_RECORDS, _MAX_SHOWN_CHARACTERS = 50, 20_000
# Without these classes, Jupyter would typeset whatever lies between two dollar signs.
_BLOCK_HTML = (
    '<div class="tex2jax_ignore mathjax_ignore" dir="auto" '
    'style="white-space: pre-wrap; line-height: 2; margin: .4em 0">{}</div>'
)
_SPAN_HTML = (
    '<mark title="{}" style="background: hsl({}, 75%, 85%); color: black; '
    'padding: .15em .3em; border-radius: .3em">{} <b style="font-size: .7em">{}</b></mark>'
)


class Keyphrase(NamedTuple):
    text: str
    """The most probable of its spellings."""
    label: str
    mentions: int
    score: float
    """The sum of its mentions' probabilities."""


def phrase_key(text: str) -> str:
    """Mentions that differ only in case, Unicode form or white space are one phrase."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class Prediction(NamedTuple):
    """One record. Under plain tags each word is a span."""

    text: str
    words: list[str]
    tags: Tags
    spans: list[Span]

    def to_json(self) -> dict[str, Any]:
        """Return a value for ``json.dumps``."""
        return self._asdict() | {"spans": [span._asdict() for span in self.spans]}

    def keyphrases(self, top: int | None = None) -> list[Keyphrase]:
        """Return the distinct phrases among the spans, by score and then by first mention."""
        groups = defaultdict(list)
        for span in self.spans:
            groups[phrase_key(span.text)].append(span)
        return sorted(map(_merge_mentions, groups.values()), key=lambda phrase: -phrase.score)[:top]

    def _repr_html_(self) -> str:
        parts, cursor = [], 0
        for start, end, label, text, score in self.spans:
            if cursor <= start < _MAX_SHOWN_CHARACTERS:
                title, hue = "" if score is None else f"{score:.2f}", crc32(label.encode()) % 360
                parts.append(escape(self.text[cursor:start]))
                parts.append(_SPAN_HTML.format(title, hue, escape(text), escape(label)))
                cursor = end
        stop = max(cursor, _MAX_SHOWN_CHARACTERS)
        rest = escape(self.text[cursor:stop]) + _format_rest(len(self.text) - stop, "characters")
        return _BLOCK_HTML.format("".join(parts) + rest)


class Predictions(list[Prediction]):
    """A list that a notebook shows as highlighted text."""

    def _repr_html_(self) -> str:
        shown = "".join(prediction._repr_html_() for prediction in self[:_MAX_SHOWN_RECORDS])
        return shown + _format_rest(len(self) - _MAX_SHOWN_RECORDS, "records")


@dataclass(frozen=True, eq=False)
class Tagged:
    """A corpus whose ``tags`` are to be written out or scored."""

    corpus: Corpus
    tagset: TagSet
    scores: NDArray[np.floating] | None = None
    """Per word; the value at a span's first word is the span's score."""
    sources: list[str] | list[str | None] | None = None
    """Per word, who gave its tag: ``expert``, ``heuristic`` or ``model``."""
    who: list[str | None] | None = None
    """Per word, the name of the person or expert who answered, if any did."""
    spans: list[list[Span]] | None = None
    """Per record, spans that replace those of the tags. They may overlap, or cut words."""

    def get_spans(self) -> list[list[Span]]:
        return self.spans or self.corpus.extract_spans(self.tagset, self.scores)


def records_of(tagged: Tagged) -> list[Prediction]:
    corpus = tagged.corpus
    ranges = list(starmap(slice, pairwise(corpus.record_word_offsets.tolist())))
    words = map(corpus.words.__getitem__, ranges)
    tags = map((corpus.tags or [None] * len(corpus)).__getitem__, ranges)
    columns = zip(corpus.texts, words, tags, tagged.get_spans(), strict=True)
    return Predictions(map(Prediction._make, columns))


def _merge_mentions(spans: list[Span]) -> Keyphrase:
    texts: dict[str, float] = defaultdict(float)
    labels: dict[str, float] = defaultdict(float)
    for span in spans:
        score = 1.0 if span.score is None else span.score
        texts[" ".join(span.text.split())] += score
        labels[span.label] += score
    text, label = (max(scores, key=scores.__getitem__) for scores in (texts, labels))
    return Keyphrase(text, label, len(spans), round(sum(texts.values()), 6))


def _format_rest(count: int, unit: str) -> str:
    return f"<i> … and {count:,} more {unit}</i>" if count > 0 else ""
