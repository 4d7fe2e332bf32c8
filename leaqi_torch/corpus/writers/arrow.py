"""Parquet files and saved data sets, whose columns each have one type."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from leaqi_torch.corpus.outputs import replace_atomically
from leaqi_torch.corpus.predictions import Tagged
from leaqi_torch.corpus.tables import MAX_COLUMNS
from leaqi_torch.corpus.writers.rows import (
    build_rows,
    check_width,
    encode_json,
    encode_text,
    find_free_name,
)
from leaqi_torch.errors import LeaqiError

_MAX_DEPTH = 10


def prediction_types() -> dict[str, Any]:
    """Return the Arrow types of `Prediction.to_json`, which rows without spans do not show."""
    text, texts, integer = pa.string(), pa.list_(pa.string()), pa.int64()
    span = {"start": integer, "end": integer, "label": text, "text": text, "score": pa.float64()}
    return {"text": text, "words": texts, "tags": texts, "spans": pa.list_(pa.struct(span))}


def write_table(batches: Iterable[Tagged], path: Path, *, as_dataset: bool) -> None:
    """The batches are spooled to disk, because the last may add a column or widen its type."""
    is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if as_dataset and not is_free and not (path / "dataset_info.json").is_file():
        raise LeaqiError(f"{path} exists and is not a saved data set. Choose another --output.")
    if not as_dataset and path.exists() and not path.is_file():
        raise LeaqiError(f"{path} is not a file. Give --output the name of one.")
    types: dict[str, Any] = {}
    predicted = prediction_types() | {"sentence_ends": pa.list_(pa.int64())}
    with replace_atomically(path) as draft:
        files: list[Path] = []
        features: dict[str, Any] = {}
        for tagged in batches:
            table, features = _build_table(tagged, predicted, as_dataset)
            for name, new in zip(table.column_names, table.schema.types, strict=True):
                types[name] = _unify_types(types.get(name, new), new)
            check_width(types)
            files.append(draft.with_name(f"{draft.name}.{len(files)}"))
            with pa.ipc.new_file(files[-1], table.schema) as writer:
                writer.write_table(table)
        if as_dataset and not files:
            raise LeaqiError(f"There are no records to save in {path}. Check the input.")
        own = {name: _make_storable(kind) for name, kind in types.items() if name not in predicted}
        schema = pa.schema(own | {name: types.get(name, kind) for name, kind in predicted.items()})
        if features:
            import datasets

            inferred = datasets.Features.from_arrow_schema(schema)
            declared = datasets.Features(features).arrow_schema
            inferred.update({f.name: features[f.name] for f in declared if f in schema})
            schema = inferred.arrow_schema
        stream = str(draft.with_name(f"{draft.name}.arrow") if as_dataset else draft)
        open_writer = pa.ipc.new_stream if as_dataset else pyarrow.parquet.ParquetWriter
        with open_writer(stream, schema) as writer:
            for file in files:
                table = pa.ipc.open_file(file.read_bytes()).read_all()
                writer.write_table(pa.table([_cast(table, f) for f in schema], schema=schema))
        if as_dataset:
            datasets.Dataset.from_file(stream).save_to_disk(str(draft))


def _build_table(tagged: Tagged, predicted: dict[str, Any], as_dataset: bool) -> Any:
    """Return a batch's table, and the ``datasets`` features of the columns that have one."""
    corpus, offsets = tagged.corpus, tagged.corpus.sentence_offsets
    ends = [offsets[a + 1 : b + 1] - offsets[a] for a, b in pairwise(corpus.record_offsets)]
    rows, source = build_rows(tagged, sentence_ends=ends), corpus.reading.features
    features = {
        find_free_name(name, {*source, *predicted}) if name in predicted else name: feature
        for name, feature in source.items()
    }
    if as_dataset:
        import datasets

        # A ClassLabel column of the source that has our tags keeps deciding their ids.
        tags = tagged.tagset.tags
        schemas = [getattr(getattr(f, "feature", f), "names", ()) for f in source.values()]
        names = max([(), *schemas], key=lambda names: len({*names} & {*tags} - {"O"}))
        ids = {tag: i for i, tag in enumerate(dict.fromkeys([*names, *tags]))}
        features["tags"] = datasets.List(datasets.ClassLabel(names=list(ids)))
        for row in rows:
            row["tags"] = [ids.get(tag, -1) for tag in row["tags"]]
    types = predicted.copy()
    if features:
        import datasets

        types |= {field.name: field.type for field in datasets.Features(features).type}
    check_width(columns := {name: None for row in rows for name in row})
    arrays = {n: _build_array([row.get(n) for row in rows], types.get(n)) for n in columns}
    return pa.table(arrays), features


def _build_array(values: list[Any], declared: Any) -> Any:
    """Of the declared type, or else the one that the values share, or else of strings."""
    if isinstance(declared, pa.JsonType):
        return pa.array([None if v is None else encode_json(v) for v in values], declared)
    for kind in declared, None:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            if kind is not None or _have_one_type(values):
                return pa.array(values, kind)
    return pa.array(map(encode_text, values), pa.string())


def _have_one_type(values: Iterable[Any], depth: int = 0) -> bool:
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds == {list}:
        return depth < _MAX_DEPTH and _have_one_type(chain(*present), depth + 1)
    if kinds == {dict}:
        keys = set(chain(*present))
        fits = depth < _MAX_DEPTH and len(keys) <= MAX_COLUMNS
        return fits and all(_have_one_type((v.get(k) for v in present), depth + 1) for k in keys)
    return len(kinds) <= 1 or kinds == {int, float}


def _unify_types(first: Any, second: Any) -> Any:
    schemas = [pa.schema({"column": kind}) for kind in (first, second)]
    with suppress(pa.ArrowException):
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.string()


def _make_storable(kind: Any) -> Any:
    """Parquet has no type for an object without fields."""
    return pa.string() if "struct<>" in str(kind) else kind


def _cast(table: Any, field: Any) -> Any:
    if field.name not in table.column_names:
        return pa.nulls(len(table), field.type)
    if (column := table[field.name]).type == field.type:
        return column
    values = column.to_pylist()
    try:
        return pa.array(map(encode_text, values) if field.type == "string" else values, field.type)
    except pa.ArrowException as error:
        raise LeaqiError(
            f"No one type holds every value of the field {field.name!r} ({error}). "
            "Choose the format jsonl."
        ) from None
