"""Rows of one word each, from any container: which column holds what, and where sentences end."""

import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

from leaqi_torch.corpus import schemes
from leaqi_torch.corpus.options import SKIP
from leaqi_torch.corpus.readers.records import (
    DOCUMENT_NAMES,
    DOCUMENT_START,
    HEURISTIC_NAMES,
    SENTENCE_NAMES,
    TAG_NAMES,
    WORD_NAMES,
    ReaderContext,
    Record,
    find_names,
    format_names,
    is_prose,
    match_name,
)
from leaqi_torch.corpus.tables import MAX_COLUMNS, SAMPLE_ROWS, TableRow, trim_cells

WORD_INDEX = re.compile(r"[0-9]{1,9}(?:[-.][0-9]{1,9})?")
_SENTENCE_NUMBER = re.compile(r"(?i)(?:sent\D{0,8}|s)?[0-9]{1,9}(?:\.0)?|")
_CHUNK_LABELS = {"NP", "VP", "PP", "ADVP", "ADJP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_MAX_UNDIVIDED_WORDS = 500
_Column = Sequence[str]


def read_word_rows(
    rows: Iterable[TableRow], context: ReaderContext, header: Sequence[str] = ()
) -> Iterator[Record]:
    """A row without cells ends a sentence. Before any document marker, each is a record."""
    rows = iter(rows)
    sample = list(islice(rows, SAMPLE_ROWS))
    filled = [(line, cells) for line, cells in sample if cells and cells[0] != DOCUMENT_START]
    if not filled:
        return read_word_rows(rows, context, header) if sample else iter(())
    widths, given = Counter(len(trim_cells(cells)) for _, cells in filled), context.options.roles
    width = len(header) or max(widths, key=lambda n: (n == len(given), widths[n], n))
    if width > MAX_COLUMNS:
        raise context.make_error(filled[0][0], f"over {MAX_COLUMNS:,} columns. Is it plain text?")
    columns = list(zip(*(fit_row(row, width, context) for row in filled), strict=True))
    columns = [tuple(cell.strip(" ") for cell in column) for column in columns]
    is_indexed = _is_indexed(columns)
    roles = context.columns = _choose_roles(columns, header, is_indexed, filled[0][0], context)
    for i, role in enumerate(roles):
        if role in ("word", "label", "heuristic"):
            name = header[i] if header else ""
            context.note_field(role, name, repr(name) if header else f"column {i + 1}")
    return _gather_records(chain(sample, rows), roles, is_indexed and roles[0] == SKIP, context)


def fit_row(row: TableRow, width: int, context: ReaderContext) -> list[str]:
    line, cells = row
    if len(cells) == width or len(found := trim_cells(cells)) <= width < len(cells):
        return cells[:width]
    raise context.make_error(
        line,
        f"expected {width} columns but found {len(found)} ({' | '.join(found)[:80]!r}). "
        "Give every row the same columns, and put a cell that holds the separator in quotes.",
    )


def _gather_records(
    rows: Iterable[TableRow], roles: Sequence[str], is_indexed: bool, context: ReaderContext
) -> Iterator[Record]:
    lines, table, ends = array("i"), list[list[str]](), [0]
    in_document, is_first = False, True
    if "sentence" in roles or "document" in roles:
        rows = _insert_breaks(rows, roles)
    for line, cells in chain(rows, [(0, [DOCUMENT_START])]):
        if cells and cells[0] != DOCUMENT_START:
            if is_indexed and not cells[0].isdecimal() and WORD_INDEX.fullmatch(cells[0]):
                context.adjustments["ranges and empty nodes, which are not words"] += 1
            else:
                lines.append(line)
                fits = len(cells) == len(roles)
                table.append(cells if fits else fit_row((line, cells), len(roles), context))
            continue
        if len(table) > ends[-1]:
            ends.append(len(table))
        if table and (cells or not in_document):
            values = dict(zip(roles, zip(*table, strict=True), strict=True))
            words = [sys.intern(word.strip(" ") or word) for word in values["word"]]
            if "\n" in "".join(words) and context.format == "table":
                line = next(n for n, word in zip(lines, words, strict=True) if "\n" in word)
                raise context.make_error(line, 'a word runs over several lines. Write " as """".')
            has_periods = context.format != "columns" and words[:-1].count(".") > 1
            limit = _MAX_UNDIVIDED_WORDS * (10 if context.format == "columns" else 1)
            is_long = len(words) > limit or (has_periods and "sentence" not in roles)
            if is_first and len(ends) == 2 and is_long and line == 0:
                raise context.make_error(
                    lines[0],
                    "nothing says where sentences end. Give the column that numbers them the "
                    "role sentence in --columns, or put an empty row after each.",
                )
            unit = "document" if in_document else "sentence"
            yield Record(
                words=words,
                sentence_ends=ends[1:],
                labels=values.get("label") if context.reads_labels else None,
                heuristic=values.get("heuristic"),
                fields={f"{unit}_id": values[unit][0].strip()} if unit in values else None,
                lines=lines,
            )
            lines, table, ends, is_first = array("i"), [], [0], False
        in_document = in_document or bool(cells)


def _insert_breaks(rows: Iterable[TableRow], roles: Sequence[str]) -> Iterator[TableRow]:
    """Add a break wherever the sentence or document id changes. An empty cell changes nothing."""
    breaks = {"document": [DOCUMENT_START], "sentence": []}
    markers = {roles.index(role): cells for role, cells in breaks.items() if role in roles}
    current: dict[int, str] = {}
    for line, cells in rows:
        for i in markers if cells and cells[0] != DOCUMENT_START else ():
            value = cells[i].strip() if i < len(cells) else ""
            if value and value != current.get(i):
                current[i] = value
                yield line, markers[i]
        if cells or "sentence" not in roles:
            yield line, cells


def _is_indexed(columns: Sequence[_Column]) -> bool:
    """Whether the first column numbers the words of each sentence."""
    if len(columns) < 2 or not all(map(WORD_INDEX.fullmatch, columns[0])):
        return False
    numbers = [int(value) for value in columns[0] if value.isdecimal()]
    steps = [b == a + 1 or (b < a and b <= 1) for a, b in pairwise(numbers)]
    are_words = len(columns) == 2 and _are_tags(columns[1])
    return bool(numbers) and not are_words and sum(steps) >= 0.8 * len(steps)


def _choose_roles(
    columns: Sequence[_Column], header: _Column, is_indexed: bool, line: int, context: ReaderContext
) -> tuple[str, ...]:
    """Return the user's roles, or else those that the header and then the values imply."""
    options, width = context.options, len(columns)
    example = " | ".join(column[0][:30] for column in columns[:12])
    if options.roles and len(options.roles) != width:
        message = f"--columns gives {len(options.roles)} roles, but the rows have {width} columns"
        raise context.make_error(line, f"{message} ({example}). Give each a role; _ skips one.")
    if options.roles:
        return options.roles
    found = _find_named_roles(header, line, context) if header or width > 2 else {}
    first, second = columns[0], columns[min(1, width - 1)]
    if "sentence" not in found and 0 not in found.values() and width > 2 and not _are_tags(second):
        repeats = sum(b in (a, "") for a, b in pairwise(first)) > (len(first) - 1) / 3
        if repeats and not is_indexed and all(map(_SENTENCE_NUMBER.fullmatch, set(first))):
            found["sentence"] = 0
    if not header and width == 2 and "O" in first[1:] and _are_tags(first) > _are_tags(second):
        found = {"label": 0, "word": 1}
    if "word" not in found:
        found["word"] = int(is_indexed or "sentence" in found)
        if not _are_words(columns[found["word"] :]):
            raise context.make_error(
                line,
                f"found no column of single words ({example}). Give the roles with --columns. "
                "For a text a row, put a header above it that calls it text, or use --word-column.",
            )
    if "label" not in found:
        unused = [i for i in range(width) if i not in found.values()]
        is_prefixed = {i: any(map(schemes.is_prefixed, set(columns[i]))) for i in unused}
        unused = [i for i in unused if i > found["word"] or (header and is_prefixed[i])]
        tags = _find_tag_roles({i: columns[i] for i in unused}, is_indexed, options.abstain)
        if tags is None and context.reads_labels:
            raise context.make_error(
                line,
                f"cannot tell which column ({example}) holds the labels. Give each a role, as in "
                "--columns word,_,label: word, label, heuristic, sentence, or _ to skip it.",
            )
        found = (tags or {}) | found
    roles = {i: role for role, i in found.items()}
    return tuple(roles.get(i, SKIP) for i in range(width))


def _find_named_roles(header: _Column, line: int, context: ReaderContext) -> dict[str, int]:
    options, found = context.options, dict[str, int]()
    table = {
        "word": (options.word_column, (*WORD_NAMES, "text")),
        "label": (options.label_column if context.reads_labels else None, (*TAG_NAMES, "upos")),
        "heuristic": (options.heuristic_column, HEURISTIC_NAMES),
        "sentence": (None, SENTENCE_NAMES),
        "document": (None, DOCUMENT_NAMES),
    }
    for role, (given, usual) in sorted(table.items(), key=lambda item: not item[1][0]):
        unused = [name for i, name in enumerate(header) if i not in found.values()]
        name = match_name(unused, given) if given else next(iter(find_names(unused, usual)), None)
        if name is not None:
            found[role] = header.index(name)
        elif given:
            advice = f"There are: {format_names(header)}." if header else "Use --columns instead."
            raise context.make_error(line, f"no column is named {given!r}. {advice}")
    return found


def _are_tags(column: _Column) -> bool:
    return all(schemes.parse_tag(tag)[0] for tag in set(column))


def _are_words(columns: Sequence[_Column]) -> bool:
    """Whether the first of ``columns`` holds words, and not texts, ids, tags or nothing."""
    if not columns or is_prose(words := columns[0]) or words.count("") > len(words) / 2:
        return False
    if any(schemes.look_like_span_tags(column[:2_000]) for column in columns[1:]):
        is_other = all(re.fullmatch(r"\d+-\d+", word) for word in words)
    else:  # the first row may be a header
        are_ids = sum(any(map(str.isdigit, word)) for word in words[1:]) > 0.8 * (len(words) - 1)
        is_other = are_ids or any(is_prose(column[1:2_000], 2) for column in columns)
    has_few_types = any(len(set(column)) > 2 * len(set(words)) + 10 for column in columns[1:2])
    return not (is_other or (len(words) >= 12 and (_are_tags(words) or has_few_types)))


def _find_tag_roles(
    columns: dict[int, _Column], is_indexed: bool, abstain: str | None
) -> dict[str, int] | None:
    """Return the indices of the label and heuristic columns, or None if they are ambiguous."""
    blanks = (SKIP, "-", "", abstain)
    counts = {i: Counter(v for v in column if v not in blanks) for i, column in columns.items()}
    labels = {i: schemes.extract_labels(c) for i, c in counts.items() if schemes.are_span_tags(c)}
    are_chunks = {i: "NP" in n and len(n & _CHUNK_LABELS) >= len(n) / 2 for i, n in labels.items()}
    entities = [i for i in labels if counts[i] and not are_chunks[i]]
    candidates = list(columns) if len(columns) == 1 else entities or [*filter(counts.get, columns)]
    if len(candidates) == 1:
        tags = counts[candidates[0]]
        are_notes = is_prose([*tags.elements()], 2) or len(tags) > 0.9 * tags.total() > 48
        return None if are_notes and candidates[0] not in labels else {"label": candidates[0]}
    if len(candidates) != 2:
        return None if candidates else {}
    first, last = candidates
    outer = [(a, a == b) for a, b in zip(columns[first], columns[last], strict=True) if b != "O"]
    is_nested = sum(tag == "O" for tag, _ in outer) <= 0.05 * len(outer)
    if entities and is_nested and sum(is_same for _, is_same in outer) <= len(outer) / 2:
        return {"label": first} if is_indexed else None
    hinted, gold = (labels[i] if entities else set(counts[i]) for i in candidates)
    shares_labels = len(hinted & gold) >= 0.75 * len(hinted)
    return {"heuristic": first, "label": last} if shares_labels and not is_indexed else None
