"""What annotation tools export, converted to plain rows of words or text, and tags or spans."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from leaqi_torch.corpus.options import SKIP
from leaqi_torch.corpus.readers.labels import get_field, parse_literal, parse_span
from leaqi_torch.corpus.readers.records import (
    CONTENT_NAMES,
    CSV_FIELDS,
    HEURISTIC_NAMES,
    ReaderContext,
    find_names,
    match_name,
    normalize_name,
)
from leaqi_torch.corpus.segmentation import locate_words

Fields = dict[str, Any]
BLANK_ROW: Fields = {}
"""An empty row of a table, which ends a sentence but is no record."""
_TOKEN_KEYS = ("text", "orth", "word", "token", "form")
_TASK_KEYS = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time")
_STORED_FILE = re.compile(r"(/data/(upload|local-files)/|(s3|gs|azure-blob)://).*|[^\s/]*/\S+\.txt")
_WHOLE_TEXT_VIEWS = ("ner_manual", "spans_manual", "pos_manual", "relations", "blocks", "review")


class Row(NamedTuple):
    line: int
    fields: Fields
    own: Fields
    """The fields as the source gave them, for the writers."""


def convert_exports(values: Iterable[tuple[int, Any]], context: ReaderContext) -> Iterator[Row]:
    values, line = iter(values), 0
    try:
        for line, value in values:
            if isinstance(value, str) or value is None:
                value = {"text": value}
            elif is_spacy_pair(value):
                context.format, value = "spaCy", {**value[1], "text": value[0]}
            if isinstance(value, list):
                yield Row(line, {"tokens": value}, {})
            elif not isinstance(value, dict):
                raise context.make_error(line, f"expected a record with fields, not {value}.")
            elif "spans" in value and (fields := _convert_prediction(value, context)):
                yield Row(line, fields, value)
            elif _is_label_studio(value, context):
                context.format = "Label Studio"
                yield from _convert_label_studio(list(chain([(line, value)], values)), context)
            elif "passages" in value and "infons" in str(value["passages"]):
                context.format = "BioC"
                yield from (Row(line, fields, fields) for fields in _convert_bioc(value))
            else:
                yield Row(line, _convert_fields(value, context), value)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        message = f"not a complete {context.format} record ({type(error).__name__}: {error})."
        raise context.make_error(line, f"{message} Export it again.") from error


def is_spacy_pair(value: Any) -> bool:
    """``[text, {"entities": [...]}]``."""
    return isinstance(value, list) and list(map(type, value)) == [str, dict]


def _convert_prediction(row: Fields, context: ReaderContext) -> Fields | None:
    """Return what our writers wrote, without the input's fields, which may hold gold labels."""
    options, is_csv = context.options, all(name in row for name in CSV_FIELDS)
    is_ours = is_csv or all(name in row for name in ("text", "words", "tags"))
    if not is_ours or options.word_column or options.label_column not in (None, SKIP):
        return None
    hints = [match_name(row, options.heuristic_column)]
    hints += () if context.reads_predictions else find_names(row, HEURISTIC_NAMES)
    kept = ("text", "spans", *hints, *(() if is_csv else ("words", "tags", "sentence_ends")))
    fields = {name: row[name] for name in kept if name and name in row}
    spans, tags = get_field(row, "spans"), get_field(row, "tags")
    if not is_csv and context.reads_labels and spans and isinstance(spans[0], dict):
        edges = [span[key] for span in spans for key in ("start", "end") if key in span]
        words = locate_words(row["text"], get_field(row, "words")) or edges
        if any(a > b for a, b in pairwise(edges)) or not set(edges) <= set(words):
            outside = [None if tag in (None, -1) else "O" for tag in tags]
            fields |= {"tags": spans, "outside_tags": outside}  # the tags cannot hold these spans
    return fields


def _convert_fields(row: Fields, context: ReaderContext) -> Fields:
    if "tokenized_text" in row:
        context.format, row = "GLiNER", {"offset_unit": "inclusive-words", **row}
    if "paragraphs" in row and "text" not in row:
        sentences = [s["tokens"] for p in row["paragraphs"] for s in p["sentences"] if s["tokens"]]
        ends = list(accumulate(map(len, sentences)))
        context.format, row = "spaCy", {"tokens": list(chain(*sentences)), "sentence_ends": ends}
    if "answer" in row and ("_task_hash" in row or "spans" in row):
        context.format, row = "Prodigy", _convert_prodigy(row, context)
    if type(get_field(row, "fields")) is dict or ".responses" in " ".join(row):
        context.format, row = "Argilla", _convert_argilla(row, context)
    tokens = row.get("tokens")
    if not (isinstance(tokens, list) and tokens and isinstance(tokens[0], dict)):
        return row
    words = [next((token[key] for key in _TOKEN_KEYS if key in token), None) for token in tokens]
    if None in words:  # spaCy's Doc.to_json
        words = [row["text"][token["start"] : token["end"]] for token in tokens]
    keys = sorted({key for token in tokens for key in token} - {*_TOKEN_KEYS, "id", "start", "end"})
    if ("spans" in row or "ents" in row) and context.options.label_column not in keys:
        return {**row, "tokens": [word for word in words if str(word).strip()]}
    return {**{key: [token.get(key) for token in tokens] for key in keys}, **row, "tokens": words}


def _convert_prodigy(task: Fields, context: ReaderContext) -> Fields:
    """An accepted suggestion labels only its span. A manual task labels the whole text."""
    if task["answer"] != "accept":
        context.adjustments["rejected or ignored tasks, read without labels"] += 1
        return {**task, "spans": None}
    offered = get_field(task, "spans") or []
    spans = [s for s in offered if not isinstance(s, dict) or s.get("answer", "accept") == "accept"]
    is_partial = "score" in (task.get("meta") or ()) or len(spans) < len(offered)
    is_partial = task["_view_id"] not in _WHOLE_TEXT_VIEWS if "_view_id" in task else is_partial
    context.adjustments["accept-or-reject tasks, of which only the span is labelled"] += is_partial
    return {**task, "spans": spans, "outside_tags": None if is_partial else "O"}


def _convert_argilla(record: Fields, context: ReaderContext) -> Fields:
    """Each span question gets its last submitted response. A suggestion is only a prediction."""
    row = {k: v for k, v in record.items() if not re.search(r"responses|suggestion|^fields$", k)}
    questions = dict(get_field(record, "responses") or {})
    for key in [key for key in record if key.endswith(".responses")]:
        values, statuses = get_field(record, key) or [], get_field(record, f"{key}.status")
        statuses = statuses or [None] * len(values)
        responses = [{"value": v, "status": s} for v, s in zip(values, statuses, strict=False)]
        questions[key.removesuffix(".responses")] = responses
    row = {"spans": None, **row, **(get_field(record, "fields") or {})}
    for name, responses in questions.items():
        values = [r["value"] for r in responses if r.get("status") in (None, "submitted")]
        row[name] = last = values[-1] if values else None
        if isinstance(last, list) and all(isinstance(s, dict) and "start" in s for s in last):
            row["spans"] = (row["spans"] or []) + last
    return row


def _convert_bioc(document: Fields) -> Iterator[Fields]:
    """Yield a row for each passage. BioC counts offsets from the start of the document."""
    for passage in get_field(document, "passages"):
        for part in [passage] if passage.get("text") else passage.get("sentences") or []:
            spans = [
                {
                    "offset": int(location["offset"]) - int(part["offset"]),
                    "length": location["length"],
                    "type": annotation["infons"].get("type"),
                    "text": annotation.get("text") if len(annotation["locations"]) == 1 else None,
                }
                for annotation in part.get("annotations") or ()
                for location in annotation["locations"]
            ]
            yield {"id": document.get("id"), "text": part["text"], "spans": spans}


def _is_label_studio(task: Fields, context: ReaderContext) -> bool:
    """A full task has its text in ``data``. Other records may have ``data`` beside their text."""
    if not isinstance(task.get("data"), dict):
        return "annotator" in task and ("annotation_id" in task or "lead_time" in task)
    versions = _get_versions(task, context)
    if any(isinstance(version, dict) and "result" in version for version in versions or ()):
        return True
    given = context.options.word_column
    usual = (normalize_name(given),) if given else CONTENT_NAMES
    is_task = versions is not None or set(task) <= {"data", "id", "meta"}
    has_text = set(find_names(task, usual)) - {"data"}
    return not has_text and (is_task or bool(find_names(task["data"], usual)))


def _get_versions(task: Fields, context: ReaderContext) -> Any:
    """Unless they are requested, predictions count only in a file of pre-annotations."""
    predictions = [p for p in task.get("predictions") or () if isinstance(p, dict)]
    if predictions and context.reads_predictions:
        return predictions
    keys = ("annotations", "completions", "predictions")
    return next((task[key] or [] for key in keys if key in task), None)


def _convert_label_studio(tasks: list[tuple[int, Any]], context: ReaderContext) -> Iterator[Row]:
    """Yield a row for each task, or for each of its texts if the project labels several."""
    tasks = tasks if "data" in tasks[0][1] else _expand_json_min(tasks, context)
    options, converted = context.options, []
    for line, task in tasks:
        data = {key: value for key, value in task["data"].items() if isinstance(value, str | None)}
        if _STORED_FILE.fullmatch(text := (data.get("text") or "")[:2_000]):
            message = f"the task holds the path {text[:80]!r} where its text should be."
            raise context.make_error(line, f'{message} Import the texts with valueType="text".')
        versions = [] if task.get("skipped") else _get_versions(task, context) or []
        versions = [v for v in versions if not (v.get("was_cancelled") or v.get("skipped"))]
        context.adjustments["further annotations of one task, left out"] += len(versions[1:])
        version = max(reversed(versions), key=lambda v: bool(v.get("ground_truth")), default=None)
        spans = version and list(_find_regions(version["result"], data, context))
        own = ({"id": task["id"]} if "id" in task else {}) | task["data"]
        converted.append((line, data, spans, own))
    targets = list({key: None for _, _, spans, _ in converted for key, _ in spans or ()})
    if options.label_column not in (None, SKIP, "spans") and not targets:
        raise context.make_error(line, f"no control named {options.label_column!r} has spans.")
    for line, data, spans, own in converted:
        if given := match_name(data, options.word_column):
            keys = [given]
        else:
            keys = [key for key in targets if key in data] or (list(data) if len(data) == 1 else [])
        for key in keys if len(keys) == 1 or (keys and context.reads_labels) else [""]:
            own_spans = spans and [span for target, span in spans if target == key]
            fields = {options.word_column or "text": data[key]} if key else data
            fields |= {name: own[name] for name in own if name == options.heuristic_column}
            yield Row(line, {**fields, options.label_column or "spans": own_spans}, own)


def _find_regions(
    results: list[Fields], data: Fields, context: ReaderContext
) -> Iterator[tuple[str, Fields]]:
    """Yield each labelled region as a span, with the key of the text that it is on."""
    control, seen = context.options.label_column, set()
    for result in sorted(results, key=lambda result: "taxonomy" in result.get("value", ())):
        value, quote = result.get("value", {}), str(result.get("value", {}).get("text", ""))
        kinds = [key for key in value if key.endswith(("labels", "taxonomy")) and value[key]]
        is_repeated = "taxonomy" in value and result.get("id", object()) in seen
        if "start" not in value or not kinds or is_repeated:
            context.adjustments["results other than labelled spans, left out"] += 1
        elif control in (None, SKIP, "spans", result.get("from_name")):
            seen.add(result.get("id"))
            names = [path[-1] if isinstance(path, list) else path for path in value[kinds[0]]]
            ranks = {
                key: (
                    quote in text,
                    key == result.get("to_name"),
                    text[slice(*parse_span(value)[:2])] == quote,
                    normalize_name(key) in CONTENT_NAMES,
                    len(text),
                )
                for key, text in data.items()
                if text
            }
            span = {**value, "labels": names, "score": result.get("score", value.get("score"))}
            yield max(ranks, key=ranks.__getitem__, default=""), span


def _expand_json_min(
    rows: list[tuple[int, Fields]], context: ReaderContext
) -> list[tuple[int, Fields]]:
    """JSON-MIN and CSV have a row for each annotation, and a field for each control."""
    tasks: dict[object, tuple[int, Fields]] = {}
    hints = context.options.heuristic_column
    for line, row in rows:
        values = {key: parse_literal(value) for key, value in row.items() if key not in _TASK_KEYS}
        results = [
            {"from_name": key, "value": region}
            for key, regions in values.items()
            for region in (regions if isinstance(regions, list) else ())
            if isinstance(region, dict) and "start" in region and key != hints
        ]
        controls = {result["from_name"] for result in results}
        data = {key: row[key] for key in values if key not in controls}
        task: Fields = {"id": row.get("id"), "data": data, "annotations": []}
        task = tasks.setdefault(str(row.get("id", [len(tasks)])), (line, task))[1]
        if row.get("annotator") not in (None, "") or row.get("annotation_id") not in (None, ""):
            order = str(row.get("annotation_id")).zfill(20)
            task["annotations"].append({**row, "result": results, "order": order})
            task["annotations"].sort(key=lambda annotation: annotation["order"])
    annotations = [one for _, task in tasks.values() for one in task["annotations"]]
    if not any(annotation["result"] for annotation in annotations):
        for _, task in tasks.values():  # a second field may be the choice of a classification
            task["annotations"] = task["annotations"] if len(task["data"]) == 1 else []
    return list(tasks.values())
