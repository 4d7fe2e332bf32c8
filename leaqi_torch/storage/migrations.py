"""The annotation store's tables, and the migration from format versions 1 and 2."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from leaqi_torch.corpus.outputs import compute_fingerprint
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.storage.label_schema import LabelSchema

VERSION = 3
APPLICATION_ID = int.from_bytes(b"LeaQ")
_TABLES = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE IF NOT EXISTS texts (
    id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, text TEXT NOT NULL, layout TEXT
);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, entry INTEGER NOT NULL,
    action TEXT NOT NULL CHECK (action IN ('add', 'revise', 'undo')),
    time TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')), who TEXT, tab TEXT, via TEXT
);
CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE annotations (
    digest BLOB NOT NULL, occurrence INTEGER NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL,
    kind TEXT NOT NULL, label_id INTEGER, continues INTEGER NOT NULL,
    heuristic_label_id INTEGER, heuristic_continues INTEGER NOT NULL,
    taste_probability REAL, confidence REAL, author TEXT, event INTEGER REFERENCES events,
    id INTEGER PRIMARY KEY
);
CREATE INDEX annotations_by_event ON annotations (event, kind);
CREATE UNIQUE INDEX trusted ON annotations (digest, occurrence, start) WHERE kind = 'trusted';
"""
_VERSION_1_TO_2 = """
ALTER TABLE events ADD COLUMN who TEXT;
ALTER TABLE events ADD COLUMN tab TEXT;
ALTER TABLE events ADD COLUMN via TEXT;
ALTER TABLE answers ADD COLUMN confidence REAL;
ALTER TABLE texts ADD COLUMN layout TEXT;
CREATE TABLE kept (id, role, digest, occurrence, start, end, tag);
"""
_VERSION_2_ROWS = """
SELECT digest, occurrence, start, end, kind, tag, heuristic_tag, taste_probability, confidence,
    who, event, answers.id AS row_id
FROM answers JOIN texts ON texts.id = answers.text JOIN events ON events.id = event
UNION ALL
SELECT digest, occurrence, start, end, iif(role LIKE 'reply from %', 'reply', role), tag, NULL,
    NULL, NULL, iif(role LIKE 'reply from %', substr(role, 12), NULL), NULL, id
FROM kept ORDER BY row_id
"""


def migrate(db: Connection, version: int, directory: Path) -> None:
    """Upgrade a store of ``version``, 0 if it is new. ``directory`` holds its checkpoint."""
    if version == VERSION:
        return
    db.executescript(_VERSION_1_TO_2 * (version == 1) + _TABLES)
    if version == 0:
        return
    settings = {key: json.loads(value) for key, value in db.execute("SELECT * FROM settings")}
    if "project.schema" not in settings:
        settings |= _convert_version_1_settings(db, settings, directory)
    rows, old_schema = db.execute(_VERSION_2_ROWS).fetchall(), settings["project.schema"]
    schema = _convert_schema({row[5] for row in rows}, **old_schema)
    encode, renames = schema.encode_tag, Relabelling(old_schema["former"], schema.spans)
    db.executemany(
        f"REPLACE INTO annotations VALUES ({'?, ' * 13}NULL)",
        ((*row[:5], *encode(row[5]), *encode(row[6]), *row[7:11]) for row in rows),
    )
    for text_id, value in db.execute("SELECT id, layout FROM texts").fetchall():
        if (layout := json.loads(value or "{}")).get("heuristic"):
            layout["heuristic"] = list(map(encode, renames.tags(layout["heuristic"])))
            db.execute("UPDATE texts SET layout = ? WHERE id = ?", (json.dumps(layout), text_id))
    db.executescript("DROP TABLE answers; DROP TABLE kept; DELETE FROM settings")
    arguments = settings.pop("project.choices", {})
    arguments["budget"] = settings.pop("project.budget", None)
    if plan := settings.pop("project.finetuning", None):
        arguments |= {"finetune": True, "refresh_at": plan.get("refresh_at")}
        arguments |= {"finetune_layers": plan.get("layers"), "epoch_count": plan.get("epochs")}
    settings |= {"project.schema": asdict(schema), "project.arguments": arguments}
    rows = [(key, json.dumps(value)) for key, value in settings.items()]
    db.executemany("REPLACE INTO settings VALUES (?, ?)", rows)


def _convert_schema(tags: set[str | None], former: dict[str, Any], **fields: Any) -> LabelSchema:
    """``former`` has the current name of each renamed label, and ``None`` for a dropped one."""
    schema = LabelSchema(**fields, dropped=[old for old, new in former.items() if new is None])
    used = sorted(filter(None, map(schema.get_label, tags)))
    names = list(dict.fromkeys([*schema.descriptions, *schema.dropped, *used]))
    former_ids = {old: names.index(new) + 1 for old, new in former.items() if new in names}
    return replace(schema, names=names, former_ids=former_ids)


def _convert_version_1_settings(
    db: Connection, settings: dict[str, Any], directory: Path
) -> dict[str, Any]:
    """Version 1 kept a few values in the settings, and the rest only in the checkpoint."""
    run, added, manifest = settings.get("train", {}), settings.get("added labels", {}), {}
    with suppress(OSError, ValueError):  # resuming is how a damaged checkpoint is rebuilt
        manifest = json.loads((directory / "tagger.json").read_bytes())
    for role, key in ("reserved", "check"), ("trusted", "trusted"):
        rows = [(i, role, bytes.fromhex(r[0]), *r[1:]) for i, r in enumerate(settings.get(key, ()))]
        db.executemany("REPLACE INTO kept VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
    tags = {tag for (tag,) in db.execute("SELECT tag FROM answers WHERE tag NOTNULL")}
    page = run.get("annotation")
    spans = (page or manifest).get("spans", all(tag == "O" or tag[1:2] == "-" for tag in tags))
    answered = sorted({tag[2:] for tag in tags - {"O"}} if spans else tags)
    named = page["labels"] if page else dict.fromkeys(manifest.get("labels", answered), "")
    encoder = run.get("encoder") and {"name": run["encoder"]}
    if manifest.get("encoder", {}).get("name") == run.get("encoder"):
        encoder = manifest.get("encoder")
    descriptions = dict.fromkeys((*named, *added, *answered), "") | named | added
    declared = [name for name in named if name not in added]
    schema = {"descriptions": descriptions, "spans": spans, "declared": declared, "former": {}}
    state = {
        "schema": schema,
        "splitter": manifest.get("splitter", {}),
        "heuristics": [h for h in manifest.get("heuristics", ()) if h["kind"] != "column"],
        "encoder": encoder,
        "annotating": bool(page),
        "exports": _find_version_1_export(directory / "labels"),
    } | {name: run[name] for name in ("choices", "budget", "finetuning") if name in run}
    return {f"project.{name}": value for name, value in state.items()}


def _find_version_1_export(dataset: Path) -> dict[str, Any]:
    """Of the files that Finish wrote, only the data set is certain not to be the user's."""
    with suppress(OSError, ValueError, LookupError):
        files = {path.name for path in dataset.iterdir() if not path.match("data-*.arrow")}
        features = json.loads((dataset / "dataset_info.json").read_bytes())["features"]
        if files == {"dataset_info.json", "state.json"} and "sources" in features:
            return {"dataset": {"name": dataset.name, "fingerprint": compute_fingerprint(dataset)}}
    return {}
