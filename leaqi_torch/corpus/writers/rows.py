"""One row per record: its own fields, and then what was predicted."""

import json
from base64 import b64encode
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from leaqi_torch.corpus.predictions import Tagged, records_of
from leaqi_torch.corpus.tables import MAX_COLUMNS
from leaqi_torch.errors import LeaqiError

Row = dict[str, Any]


def build_rows(tagged: Tagged, **columns: list[Any]) -> list[Row]:
    """``columns`` are further ones, with a value for each record."""
    rows = [record.to_json() for record in records_of(tagged)]
    for name, values in ("sources", tagged.sources), ("who", tagged.who):
        if values is not None:
            columns[name] = [values[a:b] for a, b in pairwise(tagged.corpus.record_word_offsets)]
    for name, column in columns.items():
        for row, value in zip(rows, column, strict=True):
            row[name] = value
    return add_own_fields(tagged, rows)


def add_own_fields(tagged: Tagged, rows: list[Row]) -> list[Row]:
    """Put each record's fields before its row's. One whose name is taken is renamed."""
    for i, own in enumerate(tagged.corpus.fields or ()):
        row, renamed = rows[i], Row()
        for name, value in own.items():
            if name in row and not (name in ("text", "words") and value in (None, row[name])):
                name = find_free_name(name, {*own, *row, *renamed})
            renamed[name] = value
        rows[i] = renamed | row
    return rows


def find_free_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name


def check_width(columns: Collection[str]) -> None:
    if len(columns) > MAX_COLUMNS:
        raise LeaqiError(
            f"The records have over {MAX_COLUMNS:,} different fields, too many for a table. "
            "Choose the format jsonl."
        )


def encode_json(value: Any) -> str:
    """Return strict JSON for whatever a parquet file or a data set can hold."""
    try:
        return _encode_strictly(value)
    except ValueError:  # NaN and infinity become null
        text = json.dumps(value, default=_encode_scalar)
        return _encode_strictly(json.loads(text, parse_constant=lambda _: None))
    except RecursionError:
        raise LeaqiError("A field is nested too deeply to write. Remove it.") from None


def encode_text(value: Any) -> str | None:
    """Return ``value`` as a cell of a string column."""
    if isinstance(value, list | tuple | dict | int | float):
        return None if isinstance(value, float) and value != value else encode_json(value)
    return value if value is None or isinstance(value, str) else _encode_scalar(value)


def _encode_scalar(value: Any) -> str:
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


_encode_strictly = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, default=_encode_scalar
).encode
