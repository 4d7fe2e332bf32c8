"""Heuristics that look up a list: a gazetteer of phrases, and a lexicon of words."""

import logging
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from leaqi_torch.corpus import Corpus, Tags, TagSet, read_text
from leaqi_torch.corpus.tables import TableRow, parse_table, sniff_delimiter, trim_cells
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.base import get_implied_label
from leaqi_torch.heuristics.patterns import Match, encode_matches

logger = logging.getLogger(__name__)

MAX_EXAMPLE_COUNT = 500
"""A gazetteer of up to this many entries also provides examples for the zero-shot start."""
KEY_TOKEN = re.compile(r"[^\W_\u0e00-\u0eff\u3040-\u9fff]+|\S")
"""A run of letters and digits, or one other character; Thai, Lao, kana and Han count as other."""

_PHRASE_HEADINGS = ("phrase", "term", "name", "text", "word", "pattern")
_LABEL_HEADINGS = ("label", "tag", "type", "class", "category", "entity", "upos", "pos")
_MAX_TITLE_ROWS = 3
_Entries = Iterable[Any]  # or a mapping


def compute_match_key(text: str) -> str:
    """A normal form that ignores case, Unicode form and spacing around punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return " ".join(KEY_TOKEN.findall(folded))


def _compute_word_keys(word: str) -> tuple[str, ...]:
    """The word's key and, for an abbreviation such as ``Mr.``, the key without the full stop."""
    key = compute_match_key(word)
    return (key, key[:-2]) if key.endswith(" .") and key[-3].isalpha() else (key,)


class Gazetteer:
    """Tags the leftmost longest phrases that cover whole words.

    ``entries`` are phrases, ``(phrase, label)`` pairs or a mapping of phrase to label. A phrase
    without a label gets the label of a one-label task. Saved entries are case-folded, and
    ``spellings`` restores their case.
    """

    def __init__(
        self, entries: _Entries, *, name: str = "the gazetteer", spellings: Iterable[str] = ()
    ) -> None:
        rows = entries.items() if isinstance(entries, Mapping) else entries
        pairs = [(row, "") if isinstance(row, str) else (row[0], row[1] or "") for row in rows]
        self.name, self._entries, conflicts = name, dict[str, str](), []
        for phrase, label in pairs:
            if (key := compute_match_key(phrase)) and self._entries.setdefault(key, label) != label:
                conflicts.append(phrase)
        if conflicts:
            message = "%s: %d entries, such as %r, repeat a phrase; its first label is kept."
            logger.warning(message, name, len(conflicts), conflicts[0])
        phrases = spellings or (phrase for phrase, _ in pairs)
        self._spellings = list(phrases) if len(pairs) <= MAX_EXAMPLE_COUNT else []
        self._keys, labels = sorted(self._entries), set(self._entries.values())
        self._is_word_list, self.labels = "" in labels, tuple(sorted(labels - {""}))

    @classmethod
    def read(
        cls, path: str | Path, encoding: str | None = None, *, label: str | None = None
    ) -> Self:
        """Read lines of ``phrase<TAB>label``, or a word list, whose ``label`` may be given."""
        entries = _read_entries(path, encoding, "\t" if label else "\t;,")
        if label and entries[0][1]:
            raise LeaqiError(f"{path} has labels of its own. Give it without the label {label}.")
        return cls(((phrase, label or own) for phrase, own in entries), name=str(path))

    def __len__(self) -> int:
        return len(self._keys)

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        matches: Iterable[Match] = self._find_matches(corpus) if tagset.labels else ()
        if self._is_word_list and tagset.labels:
            advice = "Write phrase<TAB>label on each line, or give the file as LABEL=FILE."
            default = get_implied_label(tagset, self.name, advice)
            matches = ((start, end, label or default) for start, end, label in matches)
        return encode_matches(matches, len(corpus), tagset)

    def _find_matches(self, corpus: Corpus) -> Iterator[Match]:
        word_keys = {word: _compute_word_keys(word) for word in set(corpus.words)}
        prefixes = {keys for keys in word_keys.values() if any(map(self._is_prefix, keys))}
        keys = [word_keys[word] for word in corpus.words]
        for start, stop in pairwise(corpus.sequence_offsets.tolist()):
            while start < stop:
                match = self._find_longest(keys, start, stop) if keys[start] in prefixes else None
                if match:
                    yield match
                start = match[1] if match else start + 1

    def _find_longest(self, keys: list[tuple[str, ...]], start: int, stop: int) -> Match | None:
        match, prefixes = None, [""]
        for index in range(start, stop):
            joined = dict.fromkeys(f"{a} {b}".lstrip() for a in prefixes for b in keys[index])
            extended = list(filter(self._is_prefix, joined))
            if complete := [key for key in extended if key in self._entries]:
                match = (start, index + 1, self._entries[complete[0]])
            # The full stop of "F." or "St." may be a separate word, which the entry lacks.
            is_optional = keys[index] == (".",) and index > start and len(keys[index - 1][0]) <= 2
            if not (prefixes := extended + prefixes * is_optional):
                break
        return match

    def _is_prefix(self, key: str) -> bool:
        index = bisect_left(self._keys, key)
        return index < len(self._keys) and f"{self._keys[index]} ".startswith(f"{key} ")

    def to_data(self) -> dict[str, Any]:
        return {"entries": self._entries, "spellings": self._spellings}

    def examples(self) -> list[tuple[str, str]]:
        """A short list's phrases as they were written, with their labels."""
        keys = ((phrase, compute_match_key(phrase)) for phrase in self._spellings)
        return [(phrase, self._entries[key]) for phrase, key in keys if key in self._entries]


class Lexicon:
    """Looks up ``(word, tag)`` entries as written, then in lower case. Abstains if ambiguous."""

    def __init__(self, entries: _Entries, *, name: str = "the lexicon") -> None:
        self.name, self._entries = name, dict[str, str | None]()
        for word, tag in entries.items() if isinstance(entries, Mapping) else entries:
            key = unicodedata.normalize("NFC", word)
            if self._entries.setdefault(key, tag) != tag:
                self._entries[key] = None

    @classmethod
    def read(cls, path: str | Path, encoding: str | None = None) -> Self:
        """Read lines of ``word<TAB>tag``."""
        entries = _read_entries(path, encoding, "\t;,")
        if not entries[0][1]:
            raise LeaqiError(f"{path} has only one column. Write word<TAB>tag on each line.")
        lexicon = cls(entries, name=str(path))
        if ambiguous_count := list(lexicon._entries.values()).count(None):
            logger.warning("%s abstains on %d words that have several tags.", path, ambiguous_count)
        return lexicon

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        keys = (unicodedata.normalize("NFC", word) for word in corpus.words)
        return [self._entries.get(key, self._entries.get(key.lower())) for key in keys]

    def to_data(self) -> dict[str, Any]:
        return {"entries": self._entries}


def _read_entries(path: str | Path, encoding: str | None, delimiters: str) -> list[tuple[str, str]]:
    """Each row's phrase and label. The label is empty throughout a file of one column."""
    lines = StringIO(unicodedata.normalize("NFC", read_text(path, encoding))).readlines()
    delimiter = sniff_delimiter(lines, "\t") or sniff_delimiter(lines, delimiters)
    table = parse_table(lines, delimiter or "\t", str(path), lenient=True)
    rows = [(n, cells) for n, row in table if (cells := trim_cells([*map(str.strip, row)]))]
    if not (rows := _remove_header(rows, path) if delimiter else rows):
        raise LeaqiError(f"{path} has no entries. Write one phrase<TAB>label per line.")
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    column = _find_label_column(rows[:1000], width, path) if width > 2 else 1
    entries = [(cells[0], "".join(cells[column : column + 1])) for _, cells in rows]
    labels = {cells[column] for _, cells in rows if column < len(cells) <= width}
    for (number, cells), (phrase, label) in zip(rows, entries, strict=True):
        # An extra cell is a note, unless an unquoted delimiter in the phrase shifted the label.
        is_shifted = len(cells) > width and delimiter != "\t" and label not in labels
        if not phrase or is_shifted or (not label if delimiter else len(cells) > 1):
            expected = f"a phrase, {delimiter!r} and a label" if delimiter else "a phrase alone"
            raise LeaqiError(
                f"{path}, line {number}: expected {expected}, but found {cells}. Write "
                "phrase<TAB>label on every line, or give a word list as LABEL=FILE."
            )
    if len(labels) > len(dict(entries)):
        raise LeaqiError(f"{path} has more labels than phrases. Put the phrase column first.")
    return entries


def _find_label_column(rows: list[TableRow], width: int, path: str | Path) -> int:
    """The first column that holds neither ids, counts nor names."""
    columns = {i: [cells[i] for _, cells in rows if len(cells) > i] for i in range(1, width)}
    is_id = re.compile(r"\d.*\d|^\d$|://").search
    textual = {i: c for i, c in columns.items() if 2 * len([*filter(is_id, c)]) < len(c)}
    for index, cells in textual.items():
        if len(textual) == 1 or "".join(cells).isupper() or len(set(cells)) <= 0.7 * len(cells):
            return index
    raise LeaqiError(
        f"{path}: cannot tell which column ({' | '.join(rows[0][1])[:80]}) holds the labels. "
        "Add a header that names it label."
    )


def _remove_header(rows: list[TableRow], path: str | Path) -> list[TableRow]:
    """Drop and report title rows and a header. Of a header's columns, keep phrase and label."""
    start = 0
    while start < min(_MAX_TITLE_ROWS, len(rows) - 1) and len(rows[start][1]) == 1:
        start += 1
    header, body = rows[start][1], rows[start + 1 :]
    folded = [cell.casefold() for cell in header]
    phrase = next((folded.index(name) for name in _PHRASE_HEADINGS if name in folded), 0)
    candidates = [folded.index(name) for name in _LABEL_HEADINGS if name in folded]
    labels = [i for i in candidates if all(header[i] not in c[i : i + 1] for _, c in body)]
    label = next((index for index in labels if index != phrase), None)
    start += label is not None
    for number, cells in rows[:start]:
        logger.warning("%s, line %d: skipped %r as a heading.", path, number, " ".join(cells))
    if label is None or (phrase, label, len(header)) == (0, 1, 2):
        return rows[start:]
    for number, cells in body:
        if len(cells) > len(header):
            raise LeaqiError(f"{path}, line {number}: more cells than the header has: {cells}.")
    return [(n, ["".join(cells[i : i + 1]) for i in (phrase, label)]) for n, cells in body]
