"""The containers of rows: JSON, CSV and TSV, parquet, data sets and spaCy's DocBin."""

import json
import re
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from leaqi_torch.corpus import schemes
from leaqi_torch.corpus.files import STDIN, TextFile, check_decompressed_size, get_suffix
from leaqi_torch.corpus.readers import records as names
from leaqi_torch.corpus.readers.exports import BLANK_ROW, Fields, is_spacy_pair
from leaqi_torch.corpus.readers.records import ReaderContext, Record, find_names, is_prose
from leaqi_torch.corpus.readers.rows import read_rows
from leaqi_torch.corpus.readers.word_rows import fit_row, read_word_rows
from leaqi_torch.corpus.tables import (
    MAX_COLUMNS,
    TableRow,
    parse_table,
    sniff_delimiter,
    trim_cells,
    unescape_cell,
)
from leaqi_torch.errors import LeaqiError

_BATCH_ROWS, _MAX_TITLE_ROWS = 1_000, 20
_WRAPPERS = ("data", "annotations", "examples", "records", "documents", "sentences", "tasks")
_HEADER_NAMES = (
    *(*names.LABEL_NAMES, *names.HEURISTIC_NAMES, *names.SENTENCE_NAMES, *names.DOCUMENT_NAMES),
    *("id", "pos", "upos", "title"),
)
_NON_SPACE, _SURROGATE = re.compile(r"\S"), re.compile(r"\\u[dD][89a-fA-F]")
_decode_json = json.JSONDecoder().raw_decode


def read_json(file: TextFile, context: ReaderContext) -> Iterator[Record]:
    first, suffix = next(filter(None, map(str.strip, file.head)), ""), get_suffix(file.path)
    by_line = suffix in (".jsonl", ".ndjson") and first not in ("[", "{")
    with suppress(ValueError, RecursionError):
        by_line = by_line or json.loads(first) is not None
    context.format = "JSON Lines" if by_line else "JSON"
    for directory in file.path.absolute().parents[:2] if str(file.path) != STDIN else ():
        if tag_names := read_tag_names(directory / "label.json"):
            context.tag_names = dict.fromkeys(("tags", "ner_tags", "labels"), tag_names)
            break

    def generate_rows() -> Iterator[tuple[int, Any]]:
        for first_line, text in file.read_lines() if by_line else [(1, file.read())]:
            for line, value in _parse_json(text, first_line, context):
                is_list = isinstance(value := _unwrap(value), list) and not is_spacy_pair(value)
                if is_list and (suffix == ".json" or set(map(type, value)) - {str}):
                    context.line_unit = "record"
                    yield from enumerate(value, 1)
                else:
                    yield line, value

    return read_rows(generate_rows(), context)


def read_tag_names(path: Path) -> tuple[str, ...]:
    """Return the names of 0, 1, 2 and so on, if ``path`` is a ``label.json`` like tner's."""
    if path.name == "label.json" and path.is_file():
        with suppress(ValueError, RecursionError, AttributeError, TypeError):
            ids = json.loads(TextFile(path).read())
            if sorted(ids.values()) == list(range(len(ids))):
                return tuple(sorted(ids, key=ids.get))
    return ()


def _parse_json(text: str, line: int, context: ReaderContext) -> Iterator[tuple[int, Any]]:
    """Yield each value in ``text``, which starts at ``line``, with its own line."""
    start = end = 0
    while content := _NON_SPACE.search(text, end):
        line, start = line + text.count("\n", start, content.start()), content.start()
        try:
            value, end = _decode_json(text, start)
            if _SURROGATE.search(text, start, end):
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            message = f"not valid JSON ({error.msg}: column {error.colno}). Export it again."
            raise context.make_error(line + text.count("\n", start, error.pos), message) from None
        except UnicodeError:
            raise context.make_error(line, "holds half of an emoji (\\ud...). Remove it.") from None
        except (RecursionError, ValueError):
            raise context.make_error(line, "nested too deeply, or a number is too long.") from None
        yield line, value


def _unwrap(value: Any) -> Any:
    """Return the list in ``{"data": [...]}`` and the like."""
    content = find_names(value, names.CONTENT_NAMES) if isinstance(value, dict) else None
    if content != () and not (content == ("data",) and isinstance(value["data"], list)):
        return value
    lists = [value[key] for key in (*_WRAPPERS, "PubTator3") if isinstance(value.get(key), list)]
    is_record = "annotations" in value and any(
        type(v) is str and is_prose([v]) for v in value.values()
    )
    return lists[0] if len(lists) == 1 and not is_record else value


def read_table(file: TextFile, context: ReaderContext) -> Iterator[Record] | None:
    """Read delimited text. None if neither its suffix nor its first lines show that it is."""
    suffix, options = get_suffix(file.path), context.options
    is_csv = suffix == ".csv"
    candidates, fallback = (";,\t|", ",") if is_csv else ("\t;,|", " ")
    delimiter = sniff_delimiter(file.head, candidates) or fallback
    try:
        sample = list(islice(parse_table(file.head, delimiter, file.name, lenient=True), 1_000))
    except LeaqiError:  # the head may end inside a cell
        sample = [(n, line.strip().split(delimiter)) for n, line in enumerate(file.head, 1)]
    sample = [(line, [cell.strip(' "') for cell in cells]) for line, cells in sample]
    header = _find_header([row for row in sample if any(row[1])], suffix, delimiter, context)
    if header is None:
        has_tags = _has_tag_column([cells for _, cells in sample if any(cells)])
        is_quoted = all(line.startswith('"') for line in file.head if line.strip())
        if not is_csv and not (has_tags and (delimiter not in "\t " or is_quoted)):
            return None
        if sample and not (has_tags or options.roles or options.tag_names):
            message = f"no header names the words or the text ({names.format_names(sample[0][1])})."
            advice = "Name the column with --word-column, or add a header such as text."
            raise context.make_error(1, f"{message} {advice}")
    elif len(header[1]) == 1:
        delimiter = "," if is_csv else "\t"
    context.format, rows = "table", parse_table(file, delimiter, file.name)
    if header is None:
        return read_word_rows(((n, trim_cells(cells) and cells) for n, cells in rows), context)
    return read_rows(_name_cells(rows, *header, context), context)


def _find_header(
    rows: list[TableRow], suffix: str, delimiter: str, context: ReaderContext
) -> TableRow | None:
    """Return the first row that names the words or the text, or that stands above prose."""
    given, widest, is_table = context.options.word_column, 0, suffix in (".csv", ".tsv")
    content = (names.normalize_name(given),) if given else names.CONTENT_NAMES
    for i, (line, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
        cells = trim_cells(cells)[: MAX_COLUMNS + 1]
        found, below = find_names(cells, content), [row for _, row in rows[i + 1 :]]
        known_count = len({*found[:1], *find_names(cells, _HEADER_NAMES)})
        is_wider, widest = len(cells) > widest, max(widest, len(cells))
        if any(cell == "O" or cell.isdecimal() for cell in cells):
            continue
        # The row of a word such as "text" is no header, and nor is a line of prose.
        fits = delimiter == "\t" or sum(len(r) == len(cells) for r in below) > 0.7 * len(below) > 0
        is_clear = fits and known_count >= max(2, len(cells) * (delimiter == " ")) and is_wider
        is_expected = suffix == ".csv" or (is_table and line == 1 and cells == ["text"])
        is_expected |= bool(given) and (delimiter != " " or len(cells) == 1)
        if found and (is_clear or (is_expected and (known_count > 1 or is_wider))):
            return line, cells
        if is_table and is_wider and not given and not any(is_prose([cell]) for cell in cells):
            columns = [c for c in zip_longest(*below, fillvalue="") if is_prose(c, 3)]
            if columns and 2 * sum(len(trim_cells(row)) <= widest for row in below) > len(below):
                return line, cells
    return None


def _has_tag_column(rows: list[list[str]]) -> bool:
    """Whether a column holds span tags, or one after the first holds the likes of ``NOUN``."""
    columns = list(islice(zip_longest(*rows, fillvalue=""), MAX_COLUMNS))
    is_tag = re.compile(r"[A-Z][A-Z\d$+-]{0,9}").fullmatch
    are_plain = (sum(map(bool, map(is_tag, column))) > 0.6 * len(rows) for column in columns[1:])
    has_words = len(rows) > 1 < len(columns) and not any(is_prose(c, 2) for c in columns)
    return has_words and (any(map(schemes.look_like_span_tags, columns)) or any(are_plain))


def _name_cells(
    rows: Iterable[TableRow], header_line: int, header: list[str], context: ReaderContext
) -> Iterator[tuple[int, Fields]]:
    counts, keys = Counter[str](), []
    for name in header:  # a repeated name gets a number, as in pandas
        while (key := f"{name}.{counts[name]}" if counts[name] else name) in keys:
            counts[name] += 1
        keys.append(key)
    convert = unescape_cell if set(names.CSV_FIELDS) <= set(header) else str
    for line, cells in rows:
        is_empty_text = len(cells) == len(header) == 1  # written as "", unlike an empty row
        if line <= header_line or (cells == header and len(header) > 1):
            context.adjustments["titles and repeated headers"] += line != header_line and any(cells)
        elif not ("".join(cells).strip(" ") or is_empty_text):
            yield line, BLANK_ROW
        else:
            if len(cells) != len(header):
                padding = [""] * len(header) if cells[0] == names.DOCUMENT_START else []
                cells = fit_row((line, cells + padding), len(header), context)
            yield line, dict(zip(keys, map(convert, cells), strict=True))


def read_dataset(dataset: Any, context: ReaderContext) -> Iterator[Record]:
    context.format = "Hugging Face data set"
    return _read_columns(dataset.with_format(None).iter(_BATCH_ROWS), dataset.features, context)


def read_parquet(path: Path, context: ReaderContext) -> Iterator[Record]:
    import datasets
    import pyarrow.parquet

    context.format = "parquet"
    with explain_errors(str(path)):
        file = pyarrow.parquet.ParquetFile(path)
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
    json_fields = datasets.Features({k: v for k, v in features.items() if "Json(" in repr(v)})
    batches = (batch.to_pydict() for batch in file.iter_batches(_BATCH_ROWS))
    decoded = (b | json_fields.decode_batch({k: b[k] for k in json_fields}) for b in batches)
    return _read_columns(decoded, features, context)


def _read_columns(
    batches: Iterable[Fields], features: Any, context: ReaderContext
) -> Iterator[Record]:
    def generate_rows() -> Iterator[Fields]:
        with explain_errors(context.file or context.source):
            for batch in batches:
                for values in zip(*batch.values(), strict=True):
                    yield dict(zip(batch, values, strict=True))

    def collect_names(name: str, feature: Any) -> tuple[str, ...]:
        """Note the ``ClassLabel`` names of a field, or of the first field in it that has some."""
        while hasattr(feature, "feature"):
            feature = feature.feature
        inner = (
            [collect_names(*item) for item in feature.items()] if isinstance(feature, dict) else []
        )
        found = next(filter(None, inner), tuple(getattr(feature, "names", ())))
        context.tag_names[name] = context.tag_names.get(name) or found
        return found

    context.line_unit, context.features = "row", features or {}
    collect_names("", dict(context.features))
    return read_rows(enumerate(generate_rows(), 1), context)


@contextmanager
def explain_errors(name: str) -> Iterator[None]:
    """``datasets``, ``pyarrow`` and spaCy report bad input with exceptions of every type."""
    try:
        yield
    except LeaqiError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        if "scripts are no longer supported" in reason:
            message = f"{name} holds only a loading script. Use a copy that has parquet files."
        elif "Config name is missing" in reason or "BuilderConfig" in reason:
            message = f"{name}: choose one of its configurations with --config. {reason}."
        elif Path(name).exists():
            message = f"Cannot read {name}: {reason}. Save or download it again."
        else:
            message = f"{name} is neither a file here nor a data set that loads ({reason})."
        raise LeaqiError(message) from error


def read_docbin(path: Path, context: ReaderContext) -> Iterator[Record]:
    """The labels are the entities, or else the span groups, or else the tags."""
    try:
        from spacy.tokens import DocBin
        from spacy.vocab import Vocab
    except ImportError:
        raise LeaqiError(f"Reading {path} needs spaCy: pip install 'leaqi-torch[spacy]'") from None
    context.format, context.line_unit = "spaCy", "document"
    with explain_errors(str(path)):
        packed, size, stream = path.read_bytes(), 0, zlib.decompressobj()
        for start in range(0, len(packed), 2**14):
            check_decompressed_size(
                path, size := size + len(stream.decompress(packed[start : start + 2**14]))
            )
        rows = list(map(_convert_doc, DocBin().from_bytes(packed).get_docs(Vocab())))
    kinds = ["ents", "spans", "tag", "pos"]
    filled = {kind for row in rows for kind in kinds if _holds_labels(row[kind])}
    unused = (
        ()
        if context.options.label_column
        else {*kinds} - {min(filled, key=kinds.index, default="ents")}
    )
    kept = ({key: value for key, value in row.items() if key not in unused} for row in rows)
    for record in read_rows(enumerate(kept, 1), context):
        record.fields = None
        yield record


def _holds_labels(value: Any) -> bool:
    return any(value.values()) if isinstance(value, dict) else not {None, "O"}.issuperset(value)


def _convert_doc(doc: Any) -> Fields:
    tokens = [token for token in doc if token.text.strip()]
    indices = [token.i for token in tokens]  # white space may carry the start of a sentence
    ends = sorted({len(tokens), *(bisect_left(indices, t.i) for t in doc if t.is_sent_start)} - {0})
    return {
        "tokens": [token.text for token in tokens],
        "text": doc.text,
        "sentence_ends": ends if len(ends) > 1 else None,
        "ents": [
            f"{t.ent_iob_}-{t.ent_type_}" if t.ent_type_ else (t.ent_iob_ and "O") or None
            for t in tokens
        ],
        "spans": {
            k: [[s.start_char, s.end_char, s.label_] for s in v] for k, v in doc.spans.items()
        },
        "tag": [token.tag_ if token.tag_ not in ("", "-") else None for token in tokens],
        "pos": [token.pos_ or None for token in tokens],
        "offset_unit": "characters",
    }
