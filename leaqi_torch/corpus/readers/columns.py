"""Column files, such as CoNLL and CoNLL-U, and text whose words carry tags: ``word/TAG``."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from leaqi_torch.corpus import schemes
from leaqi_torch.corpus.files import TextFile
from leaqi_torch.corpus.readers.records import (
    DOCUMENT_START,
    ReaderContext,
    Record,
    discards_prose,
    is_prose,
)
from leaqi_torch.corpus.readers.word_rows import WORD_INDEX, read_word_rows
from leaqi_torch.corpus.tables import TableRow, trim_cells

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NEW_DOCUMENT = re.compile(rf"#\s*newdoc\b(?!\t\S)|\s*{DOCUMENT_START}(\s|$)")
_METADATA = re.compile(r"# ?(newpar\b|(begin|end) document\b|[\w.-]+( id)? ?=)")
_SPACES = re.compile(r"[ \t]+")
_PART_OF_SPEECH = re.compile(
    r"ADJ|ADP|ADV|AUX|[CS]?CONJ|DET|INTJ|NOUN|NUM|PART|PRON|PROPN|PUNCT|SYM|VERB|X|"
    r"CC|CD|DT|IN|JJ[RS]?|MD|NNP?S?|POS|PRP\$?|RB[RS]?|TO|VB[DGNPZ]?|WDT|WP|WRB"
)
_INLINE_TAG = r"(?:[A-Z][A-Z\d$+-]{0,19}|[BIESLU]-[\w.-]{1,40}|[-.,:;$#()`'\"]{1,2}|-[LR][RSC]B-)"
_ONTONOTES_ENTITIES = re.compile(r"(?:\S+\s+){10}(?:\*\)?|\(\w+[*)])(?:\s|$)")


class ColumnFile:
    """How a file separates its cells, and how its comments differ from its rows."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._lines = file, [line.rstrip("\r\n") for line in file.head]
        filled = [line for line in self._lines if line.strip(" \t") and DOCUMENT_START not in line]
        content = [line for line in filled if line[0] != "#"]
        content = content or [line for line in filled if not _METADATA.match(line)]
        self.has_tabs = 2 * sum("\t" in line.rstrip(" \t") for line in content) >= len(content)
        # The rows that end in O show where the last column starts, as a label may hold spaces.
        outside = Counter(len(line.split()) - 1 for line in content if line.rstrip().endswith(" O"))
        is_label_studio = any(" -X- _ " in line for line in content[:1])
        self._tag_index = max(outside, key=outside.__getitem__, default=3 * is_label_studio)
        rows = self._rows = [trim_cells(self._split(line)) for line in content]
        widths = Counter(map(len, rows))
        self._width = max(widths, key=lambda width: (widths[width], width), default=0)
        self._is_ontonotes = bool(rows) and all(map(_ONTONOTES_ENTITIES.match, content[:100]))
        self._is_indexed = self._width > 2 and all(WORD_INDEX.fullmatch(row[0]) for row in rows)
        self._tags = {row[-1] for row in rows}
        quoted = [row[0] for row in rows if row[0][:1] == '"']
        self._is_quoted = '""""' in quoted and all(len(w) > 2 and w[-1] == '"' for w in quoted)

    def discards_prose(self) -> bool:
        """Whether the lines hold prose of which reading one word a line would lose most."""
        rows = [
            [cell for cell in row if not (cell.isupper() or _is_tag(cell))] for row in self._rows
        ]
        texts = [cell for row in rows for cell in row] if self.has_tabs else map(" ".join, rows)
        words = (word for row in self._rows for word in row[: 4 if self._is_ontonotes else 1])
        indexed = (row[1] for row in self._rows if self._is_indexed and len(row) > 1)
        prose = [text for text in texts if is_prose([text])]
        return 4 * len(prose) > len(self._rows) and discards_prose([*words, *indexed], prose)

    def looks_like_columns(self) -> bool:
        """Whether the lines are rows of a word and its tags, and not plain text."""
        if self._is_ontonotes or any(map(_NEW_DOCUMENT.match, self._lines)):
            return True
        rows = [row for row in self._rows if len(row) == self._width]
        if len(rows) < max(1, len(self._rows) / 2):
            return False
        if self.has_tabs and self._width > 1:
            wordy_count = sum(not row[0] or "".join(row[:2]).count(" ") > 1 for row in rows)
            is_tagged = all(schemes.is_prefixed(row[-1]) or row[-1] == "O" for row in rows)
            return is_tagged or wordy_count <= len(rows) / 5
        firsts, *others = zip(*rows, strict=True)
        for column in [*others, *[firsts] * ("O" in firsts and bool(others))]:
            has_o = bool({"O", "I-O", "B-O", *schemes.O_VARIANTS}.intersection(column))
            is_clear = has_o or all(tag[:2] in ("B-", "I-") and tag.isupper() for tag in column)
            parts = list(filter(_PART_OF_SPEECH.fullmatch, column))
            are_parts = len(parts) >= len(rows) / 2 and len(set(parts)) > 1
            if are_parts or (is_clear and schemes.look_like_span_tags(column)):
                return True
        blocks = [[*b] for is_filled, b in groupby(map(str.strip, self._lines), bool) if is_filled]
        in_sentences = len(rows) >= max(12, 0.9 * len(self._rows), 3 * len(blocks)) and blocks[1:]
        period_count = sum(block[-1] in (".", "!", "?", "。") for block in blocks)
        has_tags = others and len(set(others[-1])) <= len(rows) / 2
        return bool(in_sentences and (has_tags if others else period_count > len(blocks) / 2))

    def read_records(self, context: ReaderContext) -> Iterator[Record]:
        rows, header = self._read_rows(), _CONLLU * (self._is_indexed and self._width == 10)
        if self._lines and self._lines[0].startswith("# global.columns ="):
            header = tuple(self._lines[0].partition("=")[2].split())
        context.format = "CoNLL-U" if header else "columns"
        if self._is_ontonotes and not context.options.roles:
            context.format, rows, header = "CoNLL-2012", _convert_brackets(rows), ("word", "ner")
        return read_word_rows(rows, context, header)

    def _split(self, line: str) -> list[str]:
        if self.has_tabs:
            return line.split("\t")
        line, index = line.strip(" \t"), self._tag_index
        cells = _SPACES.split(line) if "  " in line or "\t" in line else line.split(" ")
        if index and len(cells) > index + 1 and schemes.is_prefixed(cells[index]):
            rest = cells[index + 1 :]
            if not any(word == "O" or "." in word or schemes.is_prefixed(word) for word in rest):
                return [*cells[:index], " ".join(cells[index:])]
        return cells

    def _read_rows(self) -> Iterator[TableRow]:
        for number, line in self._file.read_lines():
            start = line.lstrip(" \t")[:1]
            if not start:
                yield number, []
            elif start in "#-" and _NEW_DOCUMENT.match(line):
                yield number, [DOCUMENT_START]
            elif start == '"' and self._is_quoted:  # by a spreadsheet
                word, *rest = self._split(line)
                yield number, [word[1:-1].replace('""', '"') or word, *rest]
            elif start != "#" or not self._is_comment(line):
                yield number, self._split(line)

    def _is_comment(self, line: str) -> bool:
        first, *_ = cells = trim_cells(self._split(line))
        fits = len(cells) == self._width
        if fits and not self._is_indexed and (cells[-1] in self._tags or _is_tag(cells[-1])):
            return not self.has_tabs and bool(_METADATA.match(line))
        if fits and first == "#" and not cells[-1].islower() and not self._is_indexed:
            return bool(_METADATA.match(line))
        is_remark = first == "#" or line.startswith("# ") or (line[1:2] == "#" and not fits)
        return self._is_indexed or is_remark or bool(_METADATA.match(line))


def _is_tag(cell: str) -> bool:
    return bool(schemes.parse_tag(cell)[0])


def _convert_brackets(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    """Yield the words and the entities of CoNLL-2012, whose brackets become BIO tags."""
    label = ""
    for number, cells in rows:
        if len(cells) > 10:
            cell = cells[10]
            label, part = (cell.strip("(*)"), "B") if cell.startswith("(") else (label, "I")
            cells = [cells[3], f"{part}-{label}" if label else "O"]
            label = "" if cell.endswith(")") else label
        yield number, cells


def read_tagged_text(file: TextFile, context: ReaderContext) -> Iterator[Record] | None:
    """Read a sentence of ``word/TAG`` or ``word|POS|TAG`` a line. None if the lines are not."""
    sentences = [line.split()[:50] for line in file.head[:200] if line.strip()]
    tokens = [token[-300:] for sentence in sentences for token in sentence]
    if len(tokens) <= max(2, 1.5 * len(sentences)) or "\t" in "".join(file.head[:200]):
        return None
    for mark in "|/_":
        flags = re.IGNORECASE if mark != "_" and len(tokens) >= 8 else 0  # as in the Brown corpus
        pattern = re.compile(rf"\S+[{mark}]{_INLINE_TAG}", flags)
        if sum(bool(pattern.fullmatch(token)) for token in tokens) >= 0.9 * len(tokens):
            context.format = f"word{mark}TAG text"
            tag_count = sorted(token.count(mark) for token in tokens)[len(tokens) // 2]
            rows = (
                (number, token.rsplit(mark, tag_count) if token else [])
                for number, line in file.read_lines()
                for token in [*line.split(), ""]
            )
            return read_word_rows(rows, context)
    return None
