"""What readers share: the record that they yield, field names, and the guard for prose."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from leaqi_torch.corpus.corpus import Tags
from leaqi_torch.corpus.options import ReadOptions
from leaqi_torch.errors import LeaqiError

DOCUMENT_START = "-DOCSTART-"
COLUMN_SUFFIXES = (".bio", ".bioes", ".bmes", ".conll", ".conllu", ".iob", ".iob2", ".tsv")
CSV_FIELDS = ("text", "spans", "mentions")
"""The columns that the CSV writer adds."""

# The usual names of columns and fields, normalised, in order of preference.
WORD_NAMES = ("tokens", "words", "token", "word", "form", "orth", "wordform", "tokenizedtext")
TEXT_NAMES = (
    *("text", "textcontent", "sentence", "content", "document", "abstract", "body", "fulltext"),
    *("raw", "data"),
)
CONTENT_NAMES = (*WORD_NAMES, *TEXT_NAMES)
TAG_NAMES = (
    *("nertags", "nertag", "nerlabels", "nerlabel", "ner", "netag", "ne", "docbiotags"),
    *("labels", "label", "gold", "entity", "biotags", "bio", "iob", "tags", "tag"),
)
SPAN_NAMES = ("spans", "entities", "ents", "annotations", "textsegmentannotations")
PHRASE_NAMES = ("keyphrases", "extractivekeyphrases", "keywords", "keyphrase")
LABEL_NAMES = (*TAG_NAMES, *SPAN_NAMES, *PHRASE_NAMES)
HEURISTIC_NAMES = ("heuristic", "heuristictags", "heuristictag", "gazetteer")
SENTENCE_NAMES = ("sentenceid", "sentid", "sentenceidx", "sentenceno", "sentence", "sent", "sid")
DOCUMENT_NAMES = ("documentid", "docid", "doc", "document")

UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"
_PROSE_WORD = re.compile(rf"[{UNSPACED_SCRIPTS}]{{1,2}}|(?<![^\s(\"'])[^\W\d_]+")


class Annotation(NamedTuple):
    """A span as the source gives it, in whatever unit the source counts."""

    start: int
    end: int
    label: str
    """Empty if the source gives none."""
    quote: str | None
    location: str
    """The file and line, for messages."""
    continues: bool = False
    """Whether it is a further piece of the annotation before it."""
    score: float | None = None


class Annotations(NamedTuple):
    spans: list[Annotation]
    unit: str | None = None
    """What the offsets count, if the source says."""
    outside: Tags | str | None = "O"
    """The tag of the words outside the spans, or of each word. ``None`` is unlabelled."""


Labels = Sequence[str | None] | Annotations | None


@dataclass(slots=True)
class Record:
    """One text or document, with its labels as the source wrote them."""

    text: str | None = None
    words: Sequence[str] | None = None
    """``None`` if ``text`` is still to be split."""
    offsets: Sequence[int] = ()
    """``[start, end, start, end, ...]`` of ``words`` in ``text``."""
    sentence_ends: Sequence[int] = ()
    sentences_are_guessed: bool = False
    labels: Labels = None
    heuristic: Labels = None
    fields: Mapping[str, Any] | None = None
    lines: Sequence[int] = ()
    """The line of each word, or of the whole record, for messages."""


@dataclass(kw_only=True)
class ReaderContext:
    """The state of reading one source: what is requested, and what goes into its `Reading`."""

    options: ReadOptions
    reads_labels: bool = True
    reads_predictions: bool = False
    """Whether a tool's predictions are preferred, where a source has people's labels too."""
    source: str = "the data"
    file: str | None = None
    line_unit: str = "line"
    tag_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The source's names for the integers in each field."""
    format: str = "memory"
    columns: tuple[str, ...] = ()
    origins: dict[str, str] = field(default_factory=dict)
    label_fields: dict[str, str] = field(default_factory=dict)
    features: Mapping[str, Any] = field(default_factory=dict)
    adjustments: Counter[str] = field(default_factory=Counter)

    def locate(self, line: int) -> str:
        return f"{self.file or self.source}, {self.line_unit} {line}"

    def make_error(self, line: int, message: str) -> LeaqiError:
        return LeaqiError(f"{self.locate(line)}: {message}")

    def note_field(self, role: str, name: str, origin: str) -> None:
        """Record which field has the role ``word``, ``label`` or ``heuristic``."""
        self.label_fields[role] = name
        self.origins[{"word": "text", "label": "labels"}.get(role, role)] = origin

    def get_tag_names(self, role: str) -> tuple[str, ...]:
        """Return the names of the integers in the ``label`` or ``heuristic`` field."""
        own = self.tag_names.get(self.label_fields.get(role, "").rpartition(".")[2], ())
        if role == "label":
            return self.options.tag_names or own
        return own or self.get_tag_names("label")


@lru_cache(maxsize=1_024)
def normalize_name(name: str) -> str:
    """``Sentence #`` and ``sentence`` are one name."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


def find_names(names: Iterable[str], usual: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of ``names`` that normalise to one of ``usual``, in the order of ``usual``."""
    return _find_names(tuple(names), usual)


@lru_cache(maxsize=256)
def _find_names(names: tuple[str, ...], usual: tuple[str, ...]) -> tuple[str, ...]:
    spellings = {normalize_name(name): name for name in reversed(names)}
    return tuple(spellings[name] for name in usual if name in spellings)


def match_name(names: Iterable[str], given: str | None) -> str | None:
    """Return the one of ``names`` that a user means by ``given``."""
    if given is None or given in names:
        return given
    return next(iter(find_names(names, (normalize_name(given),))), None)


def format_names(names: Iterable[str]) -> str:
    return ", ".join(str(name)[:40] for name in list(names)[:20]) or "none"


def is_prose(texts: Sequence[str], min_words: int = 3) -> bool:
    """Whether most of ``texts`` have at least ``min_words`` alphabetic words."""
    return 2 * sum(len(_PROSE_WORD.findall(t, 0, 500)) >= min_words for t in texts) > len(texts)


def discards_prose(kept: Iterable[str], prose: Iterable[str]) -> bool:
    """Whether ``kept`` lacks most of the distinct words of ``prose``, weighted by their length.

    No guess, of a file's format or of the field that holds its text, may choose such a reading.
    """
    haystack = "".join(kept)[:200_000].casefold()
    words = set(_PROSE_WORD.findall(" ".join(prose)[:5_000].casefold()))
    return 2 * sum(len(word) for word in words if word not in haystack) > sum(map(len, words))
