"""Delimited text as spreadsheets and scripts write it: the one place that parses CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from leaqi_torch.corpus.files import MAX_LINE_LENGTH
from leaqi_torch.errors import LeaqiError

TableRow = tuple[int, list[str]]
"""A line number, and the cells of the row that starts on it."""
DELIMITERS = "\t;,|"
MAX_COLUMNS = 1_000
SAMPLE_ROWS = 50_000
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[-=+@－＝＋＠])")
_NUMBER = re.compile(r"[-+]?[0-9]+(?:[.,][0-9]+)?(?:[eE][-+]?[0-9]+)?")


def sniff_delimiter(lines: Sequence[str], candidates: str = DELIMITERS) -> str | None:
    """Return the candidate that gives most rows one width, if it splits at least half of them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    shares = {}
    for delimiter in candidates:
        rows = csv.reader((line[:10_000] for line in lines[:1_000]), delimiter=delimiter)
        widths = [len(cells) for cells in rows if trim_cells(cells)]
        counts = Counter(width for width in widths if width > 1)
        if 2 * counts.total() >= len(widths) > 0:
            shares[delimiter] = max(counts.values()) / len(widths)
    return max(shares, key=shares.__getitem__, default=None)


def parse_table(
    lines: Iterable[str], delimiter: str, name: str, *, lenient: bool = False
) -> Iterator[TableRow]:
    """Yield the rows of ``lines``, which include their line ends. ``name`` is for messages.

    Tab-separated files are often written without quoting, so their quotes are text unless they
    are valid CSV quoting. ``lenient`` applies that rule to every delimiter.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    lines = iter(lines)
    head = list(islice(lines, SAMPLE_ROWS))
    is_quoted = _has_valid_quoting(head, delimiter) if lenient or delimiter in "\t " else True
    reader = csv.reader(
        chain(head, lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=all(f"{delimiter} " in line for line in head[:3] if delimiter in line),
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if SAMPLE_ROWS < reader.line_num > line and _joins_rows(cells, delimiter):
                raise csv.Error("a quoted cell holds further rows")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise LeaqiError(
            f'{name}, line {line}: not valid CSV ({error}). Put a cell with a " in quotes, '
            'and double the ".'
        ) from None


def _has_valid_quoting(lines: list[str], delimiter: str) -> bool:
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        joins_rows = any([_joins_rows(cells, delimiter) for cells in reader])  # noqa: C419
    except csv.Error:
        return reader.line_num == SAMPLE_ROWS  # the sample may end inside a cell
    widths = Counter(line.count(delimiter) for line in lines if line.strip())
    return not (joins_rows and max(widths.values()) >= 0.9 * widths.total())


def _joins_rows(cells: list[str], delimiter: str) -> bool:
    return delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells)


def trim_cells(cells: list[str]) -> list[str]:
    """Return ``cells`` without the empty ones at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip(" "):
        end -= 1
    return cells[:end]


def escape_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_cell(cell[1:]) == cell else cell
