"""Readers turn a source into records. This module chooses one by a file's name and first lines.

``containers`` yields rows with named fields to ``rows``, after ``exports`` has undone each tool's
layout. Rows of one word each go to ``word_rows``. ``assembly`` joins the records into a corpus.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from leaqi_torch.corpus.files import TextFile, get_suffix
from leaqi_torch.corpus.readers import containers, standoff
from leaqi_torch.corpus.readers.columns import ColumnFile, read_tagged_text
from leaqi_torch.corpus.readers.records import COLUMN_SUFFIXES, ReaderContext, Record
from leaqi_torch.errors import LeaqiError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (
    ".txt",
    ".csv",
    ".parquet",
    ".spacy",
    ".pubtator",
    *COLUMN_SUFFIXES,
    *_JSON_SUFFIXES,
)
_CONVERSION_ADVICE = {
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "Save the sheet as CSV"),
    **dict.fromkeys([".docx", ".doc", ".pdf", ".rtf"], "Save its text as .txt"),
    **dict.fromkeys([".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z"], "Unpack it first"),
    ".xml": "Convert it to JSON Lines or a column file",
    ".arrow": "Give the data set's directory",
}
_ENTITY = r"(?:per|person|loc|location|org|organi[sz]ation|gpe|misc)"
_HTML = "HTML|HEAD|BODY|TITLE|DIV|SPAN|FONT|STRONG|CODE|PRE|SUB|SUP|SMALL|CENTER|URL|QUOTE|IMG"
_POS = r"O|NN\w*|DT|IN|VB\w?|JJ|NOUN|VERB|DET|ADP"
_MARKUP = re.compile(
    rf"""<(?: (?i:enamex|timex\d?|numex|entity|ne|{_ENTITY})[ >][^<]{{1,200}}</ | START[:>]
        | [BIESLU]-[A-Za-z_]{{2,30}}> )
    | [<\[](?!(?:{_HTML})\b)(?P<name>[A-Z][A-Z_]{{2,30}}|{_ENTITY})[]>]
        .{{1,100}}?[<\[]/(?P=name)[]>]
    | \[(?: [^][\n]{{1,100}}\](?:\([A-Za-z_]{{2,30}}\)|\{{"entity")
        | {_ENTITY.upper()}[ :][^][\n]{{1,100}}\] )
    | [/|](?<=\w\w.)
        (?: {_ENTITY.upper()}\b | [BI]-[A-Z]\w+ | (?:{_POS})\s\S{{1,40}}[/|](?:{_POS})\b )""",
    re.VERBOSE,
)


def find_data_files(directory: Path) -> list[Path]:
    files = [
        path
        for path in sorted(directory.rglob("*"))
        if get_suffix(path) in (*DATA_SUFFIXES, *standoff.ANNOTATION_SUFFIXES)
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and path.stem.lower() not in ("readme", "license", "licence", "dataset_infos")
        and path.is_file()
        and not containers.read_tag_names(path)
    ]
    # A .spacy file beside other data was converted from it.
    return [path for path in files if path.suffix != ".spacy"] or files


def read_files(paths: Sequence[Path], context: ReaderContext) -> Iterator[Record]:
    """Read the files of a directory. Each plain text among them is one record."""
    annotated = {_find_text_file(p) for p in paths if p.suffix in standoff.ANNOTATION_SUFFIXES}
    files = [path for path in paths if path.suffix not in standoff.ANNOTATION_SUFFIXES]
    if len(suffixes := sorted(set(map(get_suffix, files)))) > 1:
        raise LeaqiError(f"{context.source} mixes {' and '.join(suffixes)} files. Name one file.")
    for path in files:
        if annotated:
            context.adjustments["texts without an annotation file"] += path not in annotated
            context.format = context.format.replace("memory", "text")
            yield standoff.read_document(path, context)
        else:
            yield from read_file(path, context, is_document=True)


def read_file(path: Path, context: ReaderContext, *, is_document: bool = False) -> Iterator[Record]:
    """Plain text is one record per line, unless ``is_document``."""
    suffix, file = get_suffix(path), TextFile(path, context.options.encoding)
    context.file, context.line_unit, context.format = file.name, "line", "text"
    if suffix in _CONVERSION_ADVICE:
        raise LeaqiError(f"{path}: cannot read {suffix} files. {_CONVERSION_ADVICE[suffix]}.")
    if suffix in standoff.ANNOTATION_SUFFIXES:
        path, is_document = _find_text_file(path), True
    elif suffix == ".txt" and context.reads_labels and standoff.find_annotation_file(path):
        is_document = True
    elif suffix in (".spacy", ".parquet"):
        reader = containers.read_docbin if suffix == ".spacy" else containers.read_parquet
        return reader(path, context)
    elif context.options.roles != ("text",) and (records := _read_structure(file, context)):
        return records
    if is_document:
        return iter([standoff.read_document(path, context)])
    context.origins["text"] = "each line"
    return (Record(line) for _, line in file.read_lines())


def _read_structure(file: TextFile, context: ReaderContext) -> Iterator[Record] | None:
    """Return None if the file is plain text."""
    suffix, head = get_suffix(file.path), "".join(file.head[:50]).lstrip()
    if suffix in _JSON_SUFFIXES or re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return containers.read_json(file, context)
    if head.startswith(standoff.WEBANNO_START):
        return standoff.read_webanno(file, context)
    if suffix == ".pubtator" or standoff.PUBTATOR_START.match(head):
        return standoff.read_pubtator(file, context)
    if suffix != ".csv" and (records := read_tagged_text(file, context)):
        return records
    if records := containers.read_table(file, context):
        return records
    columns, is_declared = ColumnFile(file), suffix in COLUMN_SUFFIXES
    is_certain = context.options.roles or (is_declared and columns.has_tabs)
    is_likely = (is_declared or columns.looks_like_columns()) and not columns.discards_prose()
    return columns.read_records(context) if is_certain or is_likely else None


def _find_text_file(annotations: Path) -> Path:
    if not (text := annotations.with_suffix(".txt")).is_file():
        raise LeaqiError(f"{annotations} needs its text beside it, as {text.name}.")
    return text


def check_markup(texts: Sequence[str], source: str) -> None:
    """Refuse texts in which no labels were found, but which are full of inline markup."""
    sample = list(islice(filter(str.strip, texts), 200))
    found = [match[0] for text in sample if (match := _MARKUP.search(text, 0, 10_000))]
    if len(found) > len(sample) / 10:
        raise LeaqiError(
            f"{source}: the text seems to hold labels, such as {found[0][:80]!r}, in a form that "
            "cannot be read. Convert them to spans in JSON Lines or to a column file, or give "
            "--label-column _ to read the text as it is."
        )
