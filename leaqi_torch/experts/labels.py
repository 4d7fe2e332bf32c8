"""Parse and validate label names and their descriptions."""

import csv
import io
import logging
import os.path
import re
import unicodedata
from collections.abc import Iterable

from leaqi_torch.corpus import read_text
from leaqi_torch.corpus.tables import parse_table, trim_cells
from leaqi_torch.errors import LeaqiError

logger = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"[^,]*\.(txt|tsv|csv|json|md)", re.IGNORECASE)
_NAME_HEADINGS = ("name", "label", "tag", "type", "entity")
_DESCRIPTION_HEADINGS = ("description", "definition")
_SEVERAL_CELLS = re.compile(r"""(?=.*\w).*(?:[,;"]|\w: | [-–] )|(?:\S+ ){4}\S""")
"""A name that is a list, or that includes its description."""


def parse_labels(value: str, encoding: str | None = None) -> dict[str, str]:
    """Descriptions by name, from ``PER,LOC`` or a file of ``name<TAB>description`` lines.

    A name may be quoted as in CSV, which the tag ``","`` needs in a list.
    """
    # Unlike Path.is_file, this accepts a list of names that is too long to be a path.
    if is_file := os.path.isfile(value) or _FILE_NAME.fullmatch(value):  # noqa: PTH113
        rows = _read_rows(value, encoding)
    else:
        cells = next(csv.reader([" ".join(value.split())], skipinitialspace=True), [])
        rows = [("--labels", name.strip(), "") for name in cells if name.strip()]
    if not rows:
        raise LeaqiError(f"{value if is_file else '--labels'} names no label. Give at least one.")
    labels, spellings = dict[str, str](), dict[str, str]()
    for location, name, description in rows:
        if name in labels:
            raise LeaqiError(f"{location}: the label {name} is given twice. Remove one.")
        if warning := get_case_warning(name, [spellings.setdefault(name.casefold(), name)]):
            logger.warning("%s: %s", location, warning)
        labels |= validate_label(name, description, location)
    # B-cell, B-ALL and "Body part" are valid names, but some combinations can only be mistakes.
    all_tags = all(name.startswith(("B-", "I-")) and name.isupper() for name in labels)
    for location, name, description in rows:
        is_paired = name[:2] == "B-" and f"I{name[1:]}" in labels
        if is_paired or (all_tags and not description):
            raise LeaqiError(f"{location}: {name} is a tag. List labels, such as PER.")
    location, first, _ = rows[0]
    lacks_delimiter = all(" " in n and n.split()[0].isupper() and not d for _, n, d in rows)
    if lacks_delimiter and first.isupper() == (len(rows) == 1):
        raise LeaqiError(
            f"{location}: {first!r} is not a label name. Put commas between names, and in a file "
            "a tab before the description."
        )
    return labels


def validate_label(name: str, description: str = "", location: str = "Label") -> dict[str, str]:
    """One label's description by its name, with whitespace normalized."""
    if not (name := " ".join(name.split())) or _SEVERAL_CELLS.match(name):
        raise LeaqiError(
            f"{location}: {name!r} is not a label name. A name is at most four words without "
            "commas, semicolons or quotes, and in a file a tab precedes the description."
        )
    if name == "O":
        raise LeaqiError(f"{location}: O is a tag. List labels, such as PER, and omit O.")
    return {name: description.strip()}


def get_case_warning(name: str, others: Iterable[str]) -> str | None:
    """A message if another label differs from ``name`` only in case."""
    similar = (other for other in others if other != name and other.casefold() == name.casefold())
    return next((f"{other} and {name} are two labels. Is one a typo?" for other in similar), None)


def _read_rows(path: str, encoding: str | None) -> list[tuple[str, str, str]]:
    """Each label's location in the file, its name and its description."""
    text = unicodedata.normalize("NFC", read_text(path, encoding))
    if re.search(r"(?m)^ *(```|~~~)", text):
        raise LeaqiError(f"{path} has a Markdown code fence. Keep only the lines inside it.")
    delimiter, table = "", _split_table(text, "\t")
    if table and all(len(cells) == 1 for _, cells in table):
        # A comma or semicolon is the delimiter only if it splits every row below a title.
        for candidate in sorted(";,", key=(table[-1][1][0] + ";,").index):
            other = _split_table(text, candidate)
            if other and all(len(cells) > 1 for _, cells in other[len(other) > 2 :]):
                delimiter, table = candidate, other
                break
    name, description = slice(0, 1), slice(1, None)  # a description may hold the delimiter
    headings = [cell.casefold().removesuffix("s") for cell in table[0][1]] if table else []
    names = [slice(i, i + 1) for i, cell in enumerate(headings) if cell in _NAME_HEADINGS]
    others = [slice(i, i + 1) for i, cell in enumerate(headings) if cell in _DESCRIPTION_HEADINGS]
    if names and others:
        name, table = names[0], table[1:]
        description = others[0] if name.start or len(headings) > 2 else description
    rows = [
        (f"{path}, line {number}", "".join(cells[name]), f"{delimiter} ".join(cells[description]))
        for number, cells in table
    ]
    if len(rows) > 2 and not rows[0][2] and all(row[2] for row in rows[1:]):
        advice = "Remove it, or give it a description like the other labels."
        raise LeaqiError(f"{rows[0][0]}: {rows[0][1]!r} looks like a title. {advice}")
    return rows


def _split_table(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each non-empty row's line number and cells. Quotes that are not CSV quoting are text."""
    table = parse_table(io.StringIO(text), delimiter, "The label file", lenient=True)
    rows = ((n, trim_cells([" ".join(cell.split()) for cell in cells])) for n, cells in table)
    return [(number, cells) for number, cells in rows if cells]
