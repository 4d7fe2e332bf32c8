"""Rows with named fields to records: the one path for JSON, CSV, parquet and data sets."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from typing import Any

import numpy as np

from leaqi_torch.corpus import schemes
from leaqi_torch.corpus.options import OFFSET_UNITS
from leaqi_torch.corpus.readers import labels, records
from leaqi_torch.corpus.readers.exports import BLANK_ROW, Fields, Row, convert_exports
from leaqi_torch.corpus.readers.labels import get_field, parse_literal
from leaqi_torch.corpus.readers.records import (
    Annotation,
    Annotations,
    ReaderContext,
    Record,
    find_names,
    format_names,
    is_prose,
    normalize_name,
)
from leaqi_torch.corpus.readers.word_rows import read_word_rows
from leaqi_torch.corpus.segmentation import guess_sentences, is_missing, locate_words

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 1_000
_SKIP_ADVICE = "or give --label-column _ to read the text alone"
_UNREADABLE = (
    "{!r} looks like labels, but holds {!s:.80}. Give spans, each with integers start and end "
    f"and a label, or a tag for each space-separated word, {_SKIP_ADVICE}."
)
_SINGLE_WORD = re.compile(r"""(?!\[['"\]])[^ ]{0,30}""")
_FILE_PATH = re.compile(r"(\w+://|/|[A-Z]:\\)\S+|\S+\.(txt|html?|pdf|docx?|xml|json)")
_NOT_GOLD = re.compile(r"(?i)pred|suggest|model|guess|^entities\.")
"""A model's output, or the hashtags and mentions of a tweet."""


def read_rows(values: Iterable[tuple[int, Any]], context: ReaderContext) -> Iterator[Record]:
    """``values`` are each row's line number and its fields."""
    rows = convert_exports(values := iter(values), context)
    sample = list(islice(rows, _SAMPLE_ROWS))
    filled = [row for row in sample if row.fields is not BLANK_ROW]
    if filled:
        reader = _RowReader(filled, context)
        if reader.has_word_rows(has_blank_rows=len(filled) < len(sample)):
            header = list(reader.columns)
            # Cells of a table need no conversion, which would double the time per word.
            rest = values if context.format == "table" else (row[:2] for row in rows)
            table = ((n, _to_cells(row, header)) for n, row in chain((r[:2] for r in sample), rest))
            yield from read_word_rows(table, context, header)
        else:
            yield from reader.read_records(
                chain(filled, (r for r in rows if r.fields is not BLANK_ROW))
            )


class _RowReader:
    """Chooses the fields of text and labels from a sample, and converts each row to a record."""

    def __init__(self, sample: list[Row], context: ReaderContext) -> None:
        self._context, self._options, self._line = context, context.options, sample[0].line
        keys = islice({key: None for row in sample for key in row.fields}, _SAMPLE_ROWS)
        self.columns = {key: [row.fields.get(key) for row in sample] for key in keys}
        given = self._options.word_column
        self._contents = [self._match_field(given)] if given else self._guess_content_fields()

    def _make_error(self, message: str) -> Exception:
        return self._context.make_error(self._line, message)

    def _match_field(self, given: str) -> str:
        if name := records.match_name(self.columns, given):
            return name
        raise self._make_error(f"no field {given!r}. There are: {format_names(self.columns)}.")

    def _guess_content_fields(self) -> list[str]:
        """Return the fields that hold the words or the text, in order of preference."""
        columns = {name: list(map(parse_literal, v[:100])) for name, v in self.columns.items()}
        texts = {name: [v for v in columns[name] if v and type(v) is str] for name in columns}
        prose = [name for name in texts if is_prose(texts[name])]
        phrases = [name for name in texts if is_prose(texts[name], min_words=2)]
        text_names, contents = find_names(columns, records.TEXT_NAMES), list[str]()
        for name in find_names(columns, records.CONTENT_NAMES):
            values = [value for value in columns[name] if isinstance(value, str | list)]
            is_text = name in prose or (values and normalize_name(name) == "text")
            rivals = [] if is_text else prose
            if name not in text_names:
                is_list = any(isinstance(value, list) for value in values)
                rivals = [n for n in text_names if n in phrases or n == "text"]
                rivals += [] if is_list else [other for other in prose if other != name]
                rivals, is_text = [] if _have_tags(self.columns, name) else rivals, False
            kept = ("".join(map(str, value)) for value in values)
            if records.discards_prose(kept, (text for rival in rivals for text in texts[rival])):
                continue
            if is_text or (not contents and (values or all(map(is_missing, columns[name])))):
                contents.append(name)
        if not contents and "pattern" in columns:
            raise self._make_error("these are patterns, not texts. Give them to --patterns.")
        if not contents and len(contents := prose or phrases) != 1:
            names = format_names(contents or columns)
            raise self._make_error(f"the text may be in {names}. Name it with --word-column.")
        if contents in (prose, phrases) and not find_names(contents, records.CONTENT_NAMES):
            logger.info("%s: reading %r, its only field of prose.", self._context.source, *contents)
        paths = [text for text in texts[contents[0]] if _FILE_PATH.fullmatch(text[:2_000])]
        if 2 * len(paths) > len(texts[contents[0]]):
            message = f"{contents[0]!r} holds paths, such as {paths[0][:80]!r}, and not texts."
            raise self._make_error(f"{message} Name the field to tag with --word-column.")
        return contents

    def has_word_rows(self, *, has_blank_rows: bool) -> bool:
        if self._options.roles and self._context.format == "table":
            return True
        name, columns = self._contents[0], self.columns
        words = [c for c in columns[name] if type(c) is str and _SINGLE_WORD.fullmatch(c.strip())]
        if len(words) < len(columns[name]) * 2 / 3 or is_prose(words, min_words=4):
            return False
        has_labels = self._options.word_column or find_names(columns, records.TAG_NAMES)
        has_ids = {*find_names(columns, records.SENTENCE_NAMES)} - {name, "sentence"}
        is_grouped = has_labels and (has_blank_rows or has_ids or _have_tags(columns, name))
        return normalize_name(name) in records.WORD_NAMES or bool(is_grouped)

    def read_records(self, rows: Iterator[Row]) -> Iterator[Record]:
        context, given = self._context, self._options.heuristic_column
        hints = self._match_field(given) if given else None
        hints = hints or next(iter(find_names(self.columns, records.HEURISTIC_NAMES)), None)
        rows, lookahead = tee(rows)
        label = self._choose_label_field(lookahead, hints) if context.reads_labels else None
        del lookahead  # else tee would keep every row for it
        chosen = {"word": self._contents[0], "heuristic": hints, "label": label}
        for role, name in chosen.items():
            if name:
                context.note_field(role, name, repr(name))
        context.columns = tuple(f"{role}={name}" for role, name in chosen.items() if name)
        for self._line, fields, own in rows:
            record = self._build_record(fields, label)
            record.fields, record.lines = own, [self._line]
            if hints:
                record.heuristic = self._read_labels(fields, hints, "heuristic", record)
            if label:
                record.labels = self._read_labels(fields, label, "label", record)
            if record.words != [records.DOCUMENT_START]:
                yield record

    def _get_content(self, fields: Fields) -> tuple[str, Any]:
        """Return the name and the value of a row's words or text."""
        present = [name for name in self._contents if name in fields]
        if not (present := present or [*find_names(fields, records.CONTENT_NAMES)]):
            raise self._make_error(f"found no words or text among {format_names(fields)}.")
        name = next((name for name in present if not is_missing(fields[name])), present[0])
        if not isinstance(value := fields[name], str):
            return name, None if is_missing(value) else value
        if normalize_name(name) in records.WORD_NAMES:
            return name, words if type(words := parse_literal(value)) is list else value.split()
        is_list = value.startswith("[") and _have_tags({k: [v] for k, v in fields.items()}, name)
        return name, parse_literal(value) if is_list else value

    def _choose_label_field(self, rows: Iterator[Row], hints: str | None) -> str | None:
        """Return the user's field, or a usual one that holds labels, or the only one that does."""
        if given := self._options.label_column:
            is_found = any(get_field(row.fields, given) is not None for row in rows)
            return given if is_found else self._match_field(given)
        empty: dict[str, None] = {}  # usual names that have held only empty lists
        unusual: dict[str, int] = {}  # the line at which each first looked like labels
        classes: Counter[str] = Counter()  # usual names that hold a class of the whole text
        for self._line, fields, _ in rows:
            content, words = self._get_content(fields)
            has_words = isinstance(words, list)
            order = records.LABEL_NAMES if has_words else records.SPAN_NAMES + records.LABEL_NAMES
            for name in dict.fromkeys(n for n in find_names(fields, order) if n != hints):
                if _holds_labels(name, value := get_field(fields, name), words):
                    if value:
                        return name
                    empty[name] = None
                elif "start" in fields and "end" in fields:
                    message = "each row seems to be one span. Gather each text's spans in one field"
                    raise self._make_error(f"{message}, {_SKIP_ADVICE}.")
                elif value not in (None, ""):
                    classes[name] += 1
            for name in labels.find_label_fields(fields, (content, hints), has_words):
                unusual.setdefault(name, self._line)
            if unusual and not empty and self._line > min(unusual.values()) + _SAMPLE_ROWS:
                break
        usual = [name for name in empty if name not in classes]
        if not (unusual or usual):
            message = "records whose field {!r} holds neither word tags nor spans"
            self._context.adjustments.update({message.format(k): n for k, n in classes.items()})
        if not unusual:
            return next(iter(usual), None)
        name, *rivals = unusual
        if rivals or (not name.startswith("spans.") and (usual or _NOT_GOLD.search(name))):
            self._line, names = unusual[name], format_names([*unusual, *usual])
            raise self._make_error(
                f"the labels may be in {names}. Use --label-column, {_SKIP_ADVICE}."
            )
        return name

    def _build_record(self, fields: Fields, label: str | None) -> Record:
        _, words = self._get_content(fields)
        if (
            isinstance(words, str)
            and label
            and _has_word_tags(label, get_field(fields, label), words)
        ):
            words = words.split()
        if words is None:
            self._context.adjustments["records without a text"] += 1
        if words is None or isinstance(words, str | int | float):
            return Record("" if words is None else str(words))
        if not isinstance(words, list) or set(map(type, words)) - {str}:
            raise self._make_error(f"expected a text or a list of strings: {words!s:.60}")
        record = Record(words=list(map(sys.intern, words)))
        text = next((fields[n] for n in find_names(fields, records.TEXT_NAMES) if fields[n]), None)
        if isinstance(text, str) and (offsets := locate_words(text, words)) is not None:
            record.text, record.offsets = text, offsets
            record.sentences_are_guessed = bool(find_names(fields, records.SPAN_NAMES))
        ends = get_field(fields, "sentence_ends")
        if ends is None and record.sentences_are_guessed:
            starts, is_prodigy = np.array(record.offsets[::2]), self._context.format == "Prodigy"
            inner = guess_sentences(str(text), starts, trust_words=is_prodigy).tolist()
        else:
            inner = [end for end in ends if type(end) is int] if type(ends) is list else []
        record.sentence_ends = sorted({e for e in [*inner, len(words)] if 0 < e <= len(words)})
        if ends not in (None, record.sentence_ends):
            raise self._make_error("sentence_ends must rise to the number of words.")
        return record

    def _read_labels(self, fields: Fields, name: str, role: str, record: Record) -> records.Labels:
        """Return the keyphrases, the spans or the word tags that the field ``name`` holds."""
        value, words, normalized = get_field(fields, name), record.words, normalize_name(name)
        if value is None and role == "label":
            self._context.adjustments["records without labels"] += 1
            usual = {n: fields[n] for n in find_names(fields, records.LABEL_NAMES)}
            other = next(labels.find_label_fields(usual, [name.split(".")[0]], False), None)
            if other and name not in fields and not self._options.label_column:
                message = f"this record has its labels in {other!r}, and others in {name!r}."
                raise self._make_error(f"{message} Choose with --label-column.")
        if value is None or not (value or record.text or words is not None):
            return None if value is None else Annotations([])
        has_label_name = normalized in records.SPAN_NAMES or labels.TAG_FIELD.search(normalized)
        is_chosen = (role == "heuristic" or self._options.label_column) and not has_label_name
        are_phrases = normalized in records.PHRASE_NAMES or (is_chosen and words is None)
        if isinstance(value, str):
            separator = r"[;|\n]" if re.search(r"[;|\n]", value) else ","
            value = re.split(separator, value) if are_phrases else value.split()
        kinds = set(map(type, value)) if isinstance(value, list) else {object}
        if are_phrases and kinds <= {str}:
            record.text = record.text or " ".join(words or ())
            record.offsets = record.offsets or locate_words(record.text, words or ()) or ()
            return labels.find_keyphrases(record.text, value, self._context)
        unit = fields["offset_unit"] if fields.get("offset_unit") in OFFSET_UNITS else None
        if kinds & {dict, list, tuple} or not (kinds or (words and self._expects_tags(name))):
            spans = [self._build_annotation(span, name, role, record.text or "") for span in value]
            return Annotations(spans, unit, fields.get("outside_tags", "O"))
        if words is None or kinds - {str, int, type(None)}:
            raise self._make_error(_UNREADABLE.format(name, value))
        if len(value) != len(words):
            raise self._make_error(f"{len(words)} words, but {len(value)} items in {name!r}.")
        return [tag if tag is None else str(tag) for tag in value] if int in kinds else value

    def _expects_tags(self, name: str) -> bool:
        """Whether an empty list in this field means missing tags, and not a text without spans."""
        values = (get_field({name: value}, name) for value in self.columns.get(name, ()))
        example = next((value for value in values if value and type(value) is list), None)
        return not _are_spans(example) if example else normalize_name(name).endswith("tags")

    def _build_annotation(self, span: Any, name: str, role: str, text: str) -> Annotation:
        start, end, label, quote, score = labels.parse_span(span, text)
        if isinstance(label, list):
            self._context.adjustments["further labels of one span, left out"] += len(label[1:])
            label = label[0] if label else ""
        if start is None or end is None or type(label) not in (str, int):
            raise self._make_error(_UNREADABLE.format(name, span))
        if isinstance(label, int):
            if not 0 <= label < len(names := self._context.get_tag_names(role)):
                raise self._make_error(f"the span label {label} has no name. Use --label-names.")
            label = names[label]
        location = self._context.locate(self._line)
        return Annotation(start, end, label.strip(), quote, location, score=score)


def _to_cells(fields: Fields, header: list[str]) -> list[str]:
    cells = map(fields.get, header) if fields else ()
    return [cell if type(cell) is str else "" if is_missing(cell) else str(cell) for cell in cells]


def _have_tags(columns: Fields, words_name: str) -> bool:
    """Whether a column has a span tag for each single word, or tags for each list of words."""
    words = parse_literal(columns[words_name][0])
    if not isinstance(words, list):
        cells = ([v if " " not in str(v) else "" for v in values] for values in columns.values())
        return any(map(labels.are_span_tags, cells))
    return any(_has_word_tags(k, parse_literal(v[0]), words) for k, v in columns.items())


def _holds_labels(name: str, value: Any, words: Any) -> bool:
    """Whether a field with a usual name holds labels, and not a class of the whole text."""
    if isinstance(value, list) and (isinstance(words, list) or _are_spans(value)):
        return True
    if normalize_name(name) in records.PHRASE_NAMES:
        return value is not None
    tags = value.split() if isinstance(value, str) else value
    return _has_word_tags(name, tags, words) and all(schemes.parse_tag(str(t))[0] for t in tags)


def _has_word_tags(name: str, value: Any, words: Any) -> bool:
    """Whether ``value`` has a tag for each of ``words``. Either may be separated by spaces."""
    tags = value.split() if isinstance(value, str) else value
    if type(tags) is not list or _are_spans(tags) or not isinstance(words, str | list):
        return False
    is_aligned = len(tags) == len(words.split() if isinstance(words, str) else words)
    return is_aligned and bool(labels.TAG_FIELD.search(name.lower()) or labels.are_span_tags(tags))


def _are_spans(value: list[Any]) -> bool:
    return not value or isinstance(value[0], dict | list | tuple)
