"""The options that settle what is ambiguous in a source."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from leaqi_torch.corpus.splitter import WordSplitter
from leaqi_torch.errors import LeaqiError

SKIP = "_"
"""Stands for a skipped column, for no label column, and for the tag of an unlabelled word."""
OFFSET_UNITS = ("characters", "utf-16", "graphemes", "words", "inclusive-words")
ROLES = ("word", "label", "heuristic", "sentence", "document")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a source. Whatever is left out is inferred from the data, or asked for."""

    columns: str | Sequence[str] | None = None
    """Each column's role, as in ``"word,heuristic,label"``; ``_`` skips one. ``"text"`` alone
    says that the file is plain text."""
    abstain: str | None = None
    """The value with which the heuristic column says that it does not know."""
    encoding: str | None = None
    config: str | None = None
    """A Hugging Face data set's configuration."""
    split: str | None = None
    """A split's exact name."""
    word_column: str | None = None
    """The name of the column or field that holds the words, or the text."""
    label_column: str | None = None
    """The same for the gold labels. ``_`` reads the source without labels."""
    heuristic_column: str | None = None
    label_names: str | Sequence[str] | None = None
    """The tags that the integers 0, 1, 2 and so on stand for."""
    offset_unit: str | None = None
    """What the offsets of spans count: one of ``OFFSET_UNITS``."""
    splitter: WordSplitter | None = None
    """Cuts raw text into words."""

    def __post_init__(self) -> None:
        if self.offset_unit not in (None, *OFFSET_UNITS):
            raise LeaqiError(
                f"--offset-unit is one of {', '.join(OFFSET_UNITS)}, not {self.offset_unit!r}."
            )

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """``columns``, checked."""
        roles = tuple(role.lower() for role in _split_list(self.columns))
        named = [role for role in roles if role != SKIP]
        valid = "word" in named and set(named) <= set(ROLES) and len(set(named)) == len(named)
        if roles not in ((), ("text",)) and not valid:
            raise LeaqiError(
                f"--columns {','.join(roles)}: give each column one of the roles "
                f"{', '.join(ROLES)} or {SKIP} (skip), as in word,_,label. "
                "There must be a word column, and only _ may repeat."
            )
        return roles

    @cached_property
    def tag_names(self) -> tuple[str, ...]:
        """``label_names``, as a tuple."""
        return _split_list(self.label_names)


def _split_list(value: str | Sequence[str] | None) -> tuple[str, ...]:
    if not value:
        return ()
    return tuple(item.strip() for item in (value.split(",") if isinstance(value, str) else value))
