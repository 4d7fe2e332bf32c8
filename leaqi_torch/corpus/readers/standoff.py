"""Formats that list annotations apart from the text: brat, keyphrase files, PubTator, WebAnno."""

import re
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from leaqi_torch.corpus.files import TextFile
from leaqi_torch.corpus.readers.labels import find_keyphrases
from leaqi_torch.corpus.readers.offsets import UTF16
from leaqi_torch.corpus.readers.records import (
    Annotation,
    Annotations,
    Labels,
    ReaderContext,
    Record,
    format_names,
    normalize_name,
)

ANNOTATION_SUFFIXES = (".ann", ".key")
PUBTATOR_START = re.compile(r"\s*([^\s|]{1,40})\|t\|.*\n\s*\1(\|a\||\t\d)")
WEBANNO_START = "#FORMAT=WebAnno TSV 3"
_SKIPPED = "relations, attributes and notes, left out"
_BRAT_ENTRY_START = re.compile(r"^(?=(?:[TREAMN#]\d\S*|\*)\t)", re.MULTILINE)
_BRAT_SPAN = re.compile(r"T\S*\t(\S+) (\d{1,10} \d{1,10}(?:;\d{1,10} \d{1,10})*)(?:\t(.*))?", re.S)
_PUBTATOR_PASSAGE = re.compile(r"([^\s|]{1,40})\|([ta])\|(.*)")
_PUBTATOR_MENTION = re.compile(r"(?m)^([^\s|]{1,40})\t(\d{1,10})\t(\d{1,10})\t(.*?)\t([^\t\n]+)")
_WEBANNO_ROW = re.compile(r"(\d{1,9})-\d{1,9}(\.\d{1,9})?\t(\d{1,10})-(\d{1,10})\t(.*)")
_WEBANNO_VALUE = re.compile(r"((?:\\.|[^|\\[])+)(?:\[(\d+)\])?")
_WEBANNO_ESCAPE = re.compile(r"\\(->|[][\\|_;*])")
_WORD_LAYER = re.compile(r"dkpro\.core\.api\.(lexmorph|segmentation|syntax|pdf|transform)\.")
_MAX_TOKEN_GAP = 1_000


def find_annotation_file(path: Path) -> Path | None:
    return next(filter(Path.is_file, map(path.with_suffix, ANNOTATION_SUFFIXES)), None)


def read_document(path: Path, context: ReaderContext) -> Record:
    """Read a text file as one record, with the annotation file beside it if there is one."""
    text, root = TextFile(path, context.options.encoding).read(), Path(context.source)
    name = path.relative_to(root).as_posix() if root in path.parents else path.name
    record, context.origins["text"] = Record(text, fields={"file": name}), "each .txt file"
    if context.reads_labels and (other := find_annotation_file(path)):
        context.file, context.origins["labels"] = str(other), f"the {other.suffix} file beside it"
        lines = [line for _, line in TextFile(other, context.options.encoding).read_lines()]
        if other.suffix == ".key":
            context.format, record.labels = "keyphrases", find_keyphrases(text, lines, context)
        else:
            context.format, record.labels = "brat", Annotations([*_parse_brat(lines, context)])
    return record


def _parse_brat(lines: list[str], context: ReaderContext) -> Iterator[Annotation]:
    """An entry continues on the next line if its quote holds a line break."""
    number = 1
    for entry in _BRAT_ENTRY_START.split("\n".join(lines)):
        if match := _BRAT_SPAN.fullmatch(entry.rstrip("\n")):
            label, offsets, quote = match.groups()
            pieces = [(int(a), int(b)) for a, b in map(str.split, offsets.split(";"))]
            cuts = [0, *accumulate(end - start + 1 for start, end in pieces)]
            quotes = [quote] if len(pieces) == 1 else [None] * len(pieces)
            if quote and len(quote) == cuts[-1] - 1:  # the pieces' texts, joined by spaces
                quotes = [quote[a : b - 1] for a, b in pairwise(cuts)]
            for i, ((start, end), text) in enumerate(sorted(zip(pieces, quotes, strict=True))):
                yield Annotation(start, end, label, text, context.locate(number), continues=i > 0)
        elif re.match(r"([REAMN#]\S*|\*)\t", entry):
            context.adjustments[_SKIPPED] += 1
        elif entry.strip():
            message = "not a brat annotation. A span reads T1<TAB>Label start end<TAB>its text."
            raise context.make_error(number, message)
        number += entry.count("\n")


def read_pubtator(file: TextFile, context: ReaderContext) -> Iterator[Record]:
    """Offsets count from the title's start, with one character between it and the abstract."""
    context.format = "PubTator"
    context.origins = {"text": "titles and abstracts", "labels": "the mentions' types"}
    is_annotated = bool(_PUBTATOR_MENTION.search("".join(file.head)))
    record, mentions, current_id = None, list[Annotation](), None
    for number, line in file.read_lines():
        if passage := _PUBTATOR_PASSAGE.fullmatch(line):
            if record and passage.group(1, 2) == (current_id, "a"):
                record.text = f"{record.text} {passage[3]}"
                continue
            yield from filter(None, [record])
            current_id, mentions = passage[1], []
            record = Record(passage[3], fields={"id": current_id})
        elif (mention := _PUBTATOR_MENTION.match(line)) and mention[1] == current_id:
            _, start, end, quote, label = mention.groups()
            location, is_annotated = context.locate(number), True
            mentions.append(Annotation(int(start), int(end), label.strip(), quote, location))
        elif re.match(r"[^\s|]{1,40}\t[^\W\d][^\t]*\t", line):
            context.adjustments[_SKIPPED] += 1
        elif line.strip():
            raise context.make_error(
                number,
                "not a PubTator line. Below ID|t|title and ID|a|abstract, a mention has the same "
                "ID, its start, end, text and type, with tabs between them.",
            )
        if record and is_annotated and context.reads_labels:
            record.labels = Annotations(mentions)
    yield from filter(None, [record])


class _Token(NamedTuple):
    line: int
    sentence: str
    is_subtoken: bool
    start: int
    end: int
    cells: list[str]
    """The token's text, and then its features."""


def read_webanno(file: TextFile, context: ReaderContext) -> Iterator[Record]:
    """Read WebAnno TSV 3, as INCEpTION exports it. Several exports may be joined in one file."""
    context.format, context.origins["text"] = "WebAnno TSV", "the tokens"
    features: dict[int, tuple[str, str]] = {}  # each column's layer and name
    tokens, width = list[_Token](), 0
    for number, line in file.read_lines():
        row = _WEBANNO_ROW.fullmatch(line.rstrip("\t"))
        if line.startswith(WEBANNO_START):
            yield from [_build_document(tokens, features, context)] if tokens else ()
            features, tokens, width = {}, [], 0
        elif line.startswith("#T_") and not tokens:
            layer, _, declared = line.partition("=")[2].strip().partition("|")
            names = declared.split("|")
            for previous, name in zip(["", *names], names, strict=False):
                width += 1
                is_slot = name.startswith("ROLE_") or previous.startswith("ROLE_")
                if line.startswith("#T_SP=") and not is_slot:
                    features[width] = layer, name
        elif row and len(cells := row[5].split("\t")) > width:
            tokens.append(_Token(number, row[1], bool(row[2]), int(row[3]), int(row[4]), cells))
        elif line.strip() and not line.startswith("#"):
            raise context.make_error(
                number,
                "not a WebAnno row. It needs an id such as 1-1, offsets, the token and "
                f"{width} features, with tabs between them. Export it again.",
            )
    yield from [_build_document(tokens, features, context)] if tokens else ()


def _build_document(
    tokens: list[_Token], features: dict[int, tuple[str, str]], context: ReaderContext
) -> Record:
    """The text is rebuilt from the tokens, with spaces in the gaps between their offsets."""
    column = _choose_feature(tokens, features, context) if context.reads_labels else None
    words, pieces, offsets, tags = [], list[str](), [0], []
    spans: dict[object, Annotation] = {}
    previous_end = utf16_length = shift = 0
    for token in tokens:
        values = _parse_values(token.cells[column]) if column else []
        if not token.is_subtoken:
            words.append(word := _WEBANNO_ESCAPE.sub(r"\1", token.cells[0]))
            gap = min(max(token.start - previous_end, 0), _MAX_TOKEN_GAP)
            pieces += " " * gap, word
            offsets += offsets[-1] + gap, offsets[-1] + gap + len(word)
            shift, previous_end = utf16_length + gap - token.start, token.end
            utf16_length += gap + len(word.encode("utf-16-le")) // 2
            tags.append(values[0][0] or None if values else None)
        for i, (label, span_id) in enumerate(values):
            start, end = (
                token.start + shift,
                token.end + shift if token.is_subtoken else utf16_length,
            )
            span = Annotation(start, end, label, None, context.locate(token.line))
            span = spans.get(key := span_id or (token.line, i), span)
            spans[key] = span._replace(start=min(span.start, start), end=max(span.end, end))
    labels: Labels = Annotations([*spans.values()], UTF16) if features else None
    labels = tags if column and _WORD_LAYER.search(features[column][0]) else labels
    sentences = groupby(token.sentence for token in tokens if not token.is_subtoken)
    ends = list(accumulate(len(list(group)) for _, group in sentences))
    labels = labels if context.reads_labels else None
    return Record("".join(pieces), words, offsets[1:], ends, True, labels, lines=[tokens[0].line])


def _choose_feature(
    tokens: list[_Token], features: dict[int, tuple[str, str]], context: ReaderContext
) -> int | None:
    """Return the column of the user's feature, or the only labelled one, or the part of speech."""
    titles = {i: f"{layer.split('.')[-1]}.{n}".rstrip(".") for i, (layer, n) in features.items()}
    columns = [i for i, (layer, _) in features.items() if not _WORD_LAYER.search(layer)]
    columns = columns or [i for i, (_, name) in features.items() if name == "PosValue"]
    if given := context.options.label_column:
        aliases = {i: map(normalize_name, [t, *t.split(".")]) for i, t in titles.items()}
        if not (columns := [i for i in titles if normalize_name(given) in aliases[i]]):
            message = f"no feature {given!r}. There are: {format_names(titles.values())}."
            raise context.make_error(tokens[0].line, message)
    columns = [i for i in columns if features[i][1] != "identifier"] or columns  # entity links
    filled = [i for i in columns if any(v for t in tokens for v, _ in _parse_values(t.cells[i]))]
    if len(filled) > 1:
        message = f"the labels may be in {format_names(titles[i] for i in filled)}."
        raise context.make_error(tokens[0].line, f"{message} Choose with --label-column.")
    if column := next(iter(filled or columns), None):
        context.origins["labels"] = titles[column]
    return column


def _parse_values(cell: str) -> list[tuple[str, str]]:
    """Return each stacked label, empty for ``*``, and the id that ties it to other tokens."""
    values = [pair for pair in _WEBANNO_VALUE.findall(cell.strip()) if pair[0] != "_"]
    return [("" if label == "*" else _WEBANNO_ESCAPE.sub(r"\1", label), i) for label, i in values]
