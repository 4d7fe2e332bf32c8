"""Where two sets of spans over one text differ, and how that is printed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar, Self

import numpy as np

from leaqi_torch.corpus import Corpus, Span

WordSpan = tuple[int, int, str]
"""A first position, the position after the last, and a label."""
_CONTEXT_WORDS = 6


class Kind(StrEnum):
    """The type of error in the spans being judged."""

    MISSING = "missing"
    SPURIOUS = "spurious"
    LABEL = "wrong label"
    ENDS = "wrong ends"
    BOTH = "wrong label and ends"

    @classmethod
    def classify(cls, judged: Sequence[Span], reference: Sequence[Span]) -> "Kind":
        if not (judged and reference):
            return cls.SPURIOUS if judged else cls.MISSING
        if [span[:2] for span in judged] == [span[:2] for span in reference]:
            return cls.LABEL
        return cls.ENDS if len({span.label for span in (*judged, *reference)}) == 1 else cls.BOTH


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A range of a record's text, and the spans that each of two sides has in it."""

    sides: ClassVar[tuple[str, str]]
    """The sides' names. A subclass has a field for each, which holds its first span's label."""
    judged: ClassVar[int]
    """The index of the side that is assumed to be wrong."""

    record: int
    start: int
    end: int
    text: str
    kind: Kind
    sentence: int
    """Counted from 1 through the whole corpus, whereas ``record`` counts from 0."""
    context: str
    spans: dict[str, list[Span]]

    @classmethod
    def at(cls, corpus: Corpus, *sides: Sequence[WordSpan], **fields: Any) -> Self:
        """Build it from each side's spans of words."""
        record = int(corpus.find_records(np.array((*sides[0], *sides[1])[0][0])))
        text, offsets = corpus.texts[record], corpus.char_offsets

        def convert_span(first: int, stop: int, label: str) -> Span:
            start, end = int(offsets[first, 0]), int(offsets[stop - 1, 1])
            return Span(start, end, label, text[start:end])

        converted = ([convert_span(*span) for span in side] for side in sides)
        return cls.from_spans(corpus, record, *converted, **fields)

    @classmethod
    def from_spans(cls, corpus: Corpus, record: int, *sides: list[Span], **fields: Any) -> Self:
        """Build it from each side's character spans in one record."""
        start, end = extent([*sides[0], *sides[1]])
        first, stop = corpus.find_words(np.array([[start, end]]) + corpus.text_offsets[record])[0]
        sentences = corpus.find_sentences(np.array([first, stop - 1]))
        first = max(first - _CONTEXT_WORDS, corpus.sentence_offsets[sentences[0]])
        stop = min(stop + _CONTEXT_WORDS, corpus.sentence_offsets[sentences[1] + 1])
        text, offsets = corpus.texts[record], corpus.char_offsets
        before, after = text[offsets[first, 0] : start], text[end : offsets[stop - 1, 1]]
        spans = dict(zip(cls.sides, sides, strict=True))
        return cls(
            record=record,
            start=start,
            end=end,
            text=text[start:end],
            kind=Kind.classify(sides[cls.judged], sides[1 - cls.judged]),
            sentence=int(sentences[0]) + 1,
            context=f"{before}[{text[start:end]}]{after}",
            spans=spans,
            **{name: side[0].label if side else None for name, side in spans.items()} | fields,
        )

    def to_json(self) -> dict[str, Any]:
        spans = {
            name: [{"start": s.start, "end": s.end, "label": s.label} for s in side]
            for name, side in self.spans.items()
        }
        return vars(self) | {"spans": spans}

    def __str__(self) -> str:
        quote = self.kind in (Kind.ENDS, Kind.BOTH)
        sides = (
            f"{name} " + (" ".join(s.label + f' "{s.text}"' * quote for s in side) or "-")
            for name, side in self.spans.items()
        )
        line = " ".join(f"sentence {self.sentence}: {', '.join(sides)}: {self.context}".split())
        # A control character in the text must not reach the terminal as a command.
        return "".join(ascii(c)[1:-1] if c < " " or "\x7f" <= c <= "\x9f" else c for c in line)


def extent(spans: Iterable[Sequence[Any]]) -> tuple[int, int]:
    """Return the first start and the last end."""
    starts, ends, *_ = zip(*spans, strict=True)
    return min(starts), max(ends)


@dataclass(frozen=True, kw_only=True)
class Mistake(Difference):
    """Wrong or missed spans that overlap each other are one mistake."""

    sides, judged = ("gold", "predicted"), 1

    gold: str | None
    predicted: str | None


class Mistakes(list[Mistake]):
    """In the order of the text. Printed, they are grouped by kind."""

    def __str__(self) -> str:
        groups = {kind: [str(m) for m in self if m.kind is kind] for kind in Kind}
        blocks = [
            "\n  ".join([f"{kind.capitalize()} ({len(lines):,})", *lines])
            for kind, lines in groups.items()
            if lines
        ]
        return "\n\n".join(blocks) or "No mistakes."
