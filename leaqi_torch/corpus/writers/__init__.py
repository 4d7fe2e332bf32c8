"""Tagged batches as the files that other tools import, with each record's own fields."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from io import StringIO
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from leaqi_torch.corpus.corpus import Span
from leaqi_torch.corpus.files import get_suffix
from leaqi_torch.corpus.options import SKIP
from leaqi_torch.corpus.outputs import claim_output, write_pieces
from leaqi_torch.corpus.predictions import Tagged, records_of
from leaqi_torch.corpus.readers.offsets import UTF16, compute_unit_offsets
from leaqi_torch.corpus.readers.records import COLUMN_SUFFIXES, CSV_FIELDS, DOCUMENT_START
from leaqi_torch.corpus.tables import escape_cell
from leaqi_torch.corpus.writers.rows import (
    add_own_fields,
    build_rows,
    check_width,
    encode_json,
    encode_text,
)
from leaqi_torch.errors import LeaqiError

_UNSUPPORTED_SUFFIXES = (".ann", ".arrow", ".conllu", ".parquet", ".spacy", ".xlsx")


def write_tagged(
    batches: Iterable[Tagged],
    output: str | Path | None = None,
    format: str | None = None,
    *,
    keyphrases: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write batch by batch, to standard output if ``output`` is None or ``-``.

    Earlier output is replaced only once the last batch is written. Anything else at ``output``
    is refused, unless ``overwrite``. ``keyphrases`` adds that many of each record's best phrases.
    """
    path = None if output is None or str(output) == "-" else Path(output)
    format = format or (_infer_format(path) if path else "jsonl")
    if keyphrases is not None:
        if format == "columns":
            raise LeaqiError("A column file cannot hold keyphrases. Choose jsonl or csv.")
        batches = (_add_keyphrases(tagged, keyphrases) for tagged in batches)
    with claim_output(path, overwrite=overwrite) if path else nullcontext():
        write_format(batches, path, format)


def write_format(batches: Iterable[Tagged], path: Path | None, format: str) -> None:
    """`write_tagged`, for a caller that owns ``path``."""
    if format in _TEXT_FORMATS:
        write_pieces(_TEXT_FORMATS[format](batches), path)
    elif format not in FORMATS:
        raise LeaqiError(f"Unknown format {format!r}. Choose one of {', '.join(FORMATS)}.")
    elif path is None:
        raise LeaqiError(f"The format {format} cannot go to standard output. Give --output.")
    else:
        from leaqi_torch.corpus.writers.arrow import write_table  # imports pyarrow

        write_table(batches, path, as_dataset=format == "dataset")


def _infer_format(path: Path) -> str:
    name, suffix = path.name.lower(), get_suffix(path)
    if path.is_dir():
        return "dataset"
    if suffix == ".csv" or name.endswith(".parquet"):
        return suffix[1:]
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise LeaqiError(
            f"Cannot write {name[name.rindex(suffix) :]} files. End the name in .jsonl, .csv, "
            f".parquet or .conll, or choose a --format: {', '.join(FORMATS)}."
        )
    if name.removesuffix(".gz").endswith(("doccano.jsonl", "label-studio.json")):
        return "doccano" if suffix == ".jsonl" else "label-studio"
    return "columns" if suffix in COLUMN_SUFFIXES else "jsonl"


def _add_keyphrases(tagged: Tagged, count: int) -> Tagged:
    phrases = (record.keyphrases(count) for record in records_of(tagged))
    rows = [{"keyphrases": [phrase._asdict() for phrase in own]} for own in phrases]
    return replace(tagged, corpus=replace(tagged.corpus, fields=add_own_fields(tagged, rows)))


def _format_jsonl(batches: Iterable[Tagged]) -> Iterator[str]:
    for tagged in batches:
        text = "\n".join([*map(encode_json, build_rows(tagged)), ""])
        for character in "\x85\u2028\u2029":  # some readers end lines at these too
            text = text.replace(character, f"\\u{ord(character):04x}")
        yield text


def _format_csv(batches: Iterable[Tagged]) -> Iterator[str]:
    """The last record may add a column, so the rows are spooled to a temporary file."""
    names: dict[str, None] = {}
    with TemporaryFile("w+", encoding="utf-8") as spool:
        for tagged in batches:
            rows = []
            for text, spans in zip(tagged.corpus.texts, tagged.get_spans(), strict=True):
                mentions = "; ".join(f"{span.text} ({span.label})" for span in spans)
                values = text, [span._asdict() for span in spans], mentions
                rows.append(dict(zip(CSV_FIELDS, values, strict=True)))
            rows = add_own_fields(tagged, rows)
            check_width(names := names | {name: None for row in rows for name in row})
            cells = [{name: _format_cell(value) for name, value in row.items()} for row in rows]
            print(json.dumps(cells), file=spool)
        header = [*(name for name in names if name not in CSV_FIELDS), *CSV_FIELDS]
        yield _join_csv_rows([map(escape_cell, header)])
        spool.seek(0)
        for line in spool:
            yield _join_csv_rows(map(row.get, header) for row in json.loads(line))


def _format_cell(value: Any) -> str | float:
    is_number = type(value) in (int, float) and value == value
    return value if is_number else escape_cell(encode_text(value) or "")


def _join_csv_rows(rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()


def _format_columns(batches: Iterable[Tagged]) -> Iterator[str]:
    marks_documents = False  # until the first marker, each sentence is a record
    for tagged in batches:
        corpus = tagged.corpus
        tags = corpus.tags or [None] * len(corpus)
        lines = [f"{word}\t{tag or SKIP}\n" for word, tag in zip(corpus.words, tags, strict=True)]
        for line in lines:
            if line.count("\t") + line.count("\n") + line.count("\r") > 2:
                raise LeaqiError(
                    f"A column file cannot hold the tab or line break in {line[:-1]!r}. "
                    "Choose the format jsonl."
                )
        sequence_ends = set(corpus.sequence_offsets.tolist())
        for end in corpus.sentence_offsets[1:].tolist():  # an empty line would end a span
            lines[end - 1] += "\n" * (end in sequence_ends or not str(tags[end]).startswith("I-"))
        for first, last in pairwise(corpus.record_offsets.tolist()):
            marks_documents |= last - first > 1
            yield f"{DOCUMENT_START}\tO\n\n" * (marks_documents and last > first)
            yield "".join(lines[corpus.sentence_offsets[first] : corpus.sentence_offsets[last]])


def _format_doccano(batches: Iterable[Tagged]) -> Iterator[str]:
    """doccano counts UTF-16 units, guesses encodings, and needs the same keys in every row."""
    for tagged in batches:
        fields = tagged.corpus.fields
        for i, (text, spans) in enumerate(
            zip(tagged.corpus.texts, tagged.get_spans(), strict=True)
        ):
            offsets = compute_unit_offsets(text, UTF16)
            labels = [[offsets[span.start], offsets[span.end], span.label] for span in spans]
            row: dict[str, Any] = {"text": text, "label": labels, "offset_unit": UTF16}
            if fields:
                row["meta"] = {name: value for name, value in fields[i].items() if value != text}
            yield json.dumps(json.loads(encode_json(row))) + "\n"  # in ASCII


def _format_label_studio(batches: Iterable[Tagged]) -> Iterator[str]:
    separator = "\n"
    yield "["
    for tagged in batches:
        rows = add_own_fields(tagged, [{"text": text} for text in tagged.corpus.texts])
        for data, spans in zip(rows, tagged.get_spans(), strict=True):
            task = {"data": data, "predictions": [label_studio_prediction(spans)]}
            yield separator + encode_json(task)
            separator = ",\n"
    yield "\n]\n"


def label_studio_prediction(
    spans: Iterable[Span], from_name: str = "label", to_name: str = "text", version: str = "leaqi"
) -> dict[str, Any]:
    """The names are those of the project's ``<Labels>`` and ``<Text>``."""
    results = [
        {
            "id": f"span{i}",
            "from_name": from_name,
            "to_name": to_name,
            "type": "labels",
            "value": {"start": start, "end": end, "text": text, "labels": [label]},
            **({} if score is None else {"score": score}),
        }
        for i, (start, end, label, text, score) in enumerate(spans)
    ]
    return {"model_version": version, "result": results}


_TEXT_FORMATS = {
    "jsonl": _format_jsonl,
    "csv": _format_csv,
    "columns": _format_columns,
    "doccano": _format_doccano,
    "label-studio": _format_label_studio,
}
FORMATS = (*_TEXT_FORMATS, "parquet", "dataset")
