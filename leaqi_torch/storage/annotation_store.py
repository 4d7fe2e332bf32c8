"""The annotation store: one SQLite file with a project's annotations, texts and settings."""

import json
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from leaqi_torch.errors import LeaqiError
from leaqi_torch.storage.label_schema import EncodedTag, LabelSchema
from leaqi_torch.storage.migrations import APPLICATION_ID, VERSION, migrate


class Kind(StrEnum):
    """Why text was annotated. A word with several answers has the kind that is listed first."""

    ASKED = "asked"
    """The word in question: one query."""
    REPEATED = "repeated"
    """A second query about an answered word, which earlier releases made."""
    CHECK = "check"
    """Held out for estimating the score."""
    VOLUNTEERED = "volunteered"
    SKIPPED = "skipped"
    GIVEN = "given"
    """It came with the text. This kind and those below belong to no entry."""
    TRUSTED = "trusted"
    """The heuristic's tag, which the learner accepted."""
    RESERVED = "reserved"
    """The first word of a check sentence."""
    REPLY = "reply"
    """A language model's label as the heuristic. The author is the model."""


class Annotation(NamedTuple):
    """A labelled character range of a record: a span, a word's tag, or text without a label."""

    digest: bytes
    """The SHA-256 of the record's text."""
    occurrence: int
    """How many records with the same text precede this one."""
    start: int
    end: int
    kind: Kind
    label_id: int | None = None
    """`NO_LABEL` confirms that the range is in no span. ``None`` states nothing, as in a skip."""
    continues: bool = False
    """Whether the range continues a span that starts before it."""
    heuristic_label_id: int | None = None
    heuristic_continues: bool = False
    taste_probability: float | None = None
    confidence: float | None = None
    author: str | None = None
    entry: int = 0

    @property
    def record(self) -> tuple[bytes, int]:
        return self.digest, self.occurrence

    @property
    def location(self) -> tuple[bytes, int, int, int]:
        return self[:4]

    @property
    def tag(self) -> EncodedTag:
        return self.label_id, self.continues


class Author(NamedTuple):
    name: str | None
    tab: str = ""
    """The browser tab. Undo and redo apply per name and tab."""


class AnnotationStore:
    """Shared by threads, and held by one process. Each write is on disk when it returns.

    Answers given together form a numbered *entry*, the unit of revision, undo and redo. Entries
    are only appended. Without a ``path`` the store is in memory; so is a ``read_only`` copy.
    """

    def __init__(self, path: str | Path | None, *, read_only: bool = False) -> None:
        self.path, self._mutex = Path(path or "the answer log"), threading.RLock()
        is_writable = path and not read_only
        with ExitStack() as resources, self._translate_errors():
            if is_writable:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                resources.enter_context(FileLock(self.lock_path, timeout=0, thread_local=False))
            target = self.path if is_writable else ":memory:"
            self._db = sqlite3.connect(target, check_same_thread=False, autocommit=True)
            resources.callback(self._db.close)
            if read_only:
                uri = f"{self.path.resolve().as_uri()}?mode=ro"
                with closing(sqlite3.connect(uri, uri=True)) as original:
                    original.execute("PRAGMA user_version")  # backup() never times out on a lock
                    original.backup(self._db)
            # With the default rollback journal, a committed answer is in this one file.
            self._db.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
            with self.transaction():
                migrate(self._db, self._read_version() if path else 0, self.path.parent)
            self._resources = resources.pop_all()

    @property
    def lock_path(self) -> Path:
        return Path(f"{self.path.resolve()}.lock")

    def close(self) -> None:
        with self._mutex:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Commit all writes of the block, or none. Transactions nest, and exclude other threads."""
        with self._mutex, self._translate_errors():
            if self._db.in_transaction:  # the outermost one commits or rolls back
                yield self._db
                return
            self._db.execute("BEGIN")
            try:
                yield self._db
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    def defer_writes(self, is_deferred: bool) -> None:
        """Start or commit a transaction for all threads. Closing before the commit discards it."""
        with self._mutex, self._translate_errors():
            if is_deferred != self._db.in_transaction:
                self._db.execute("BEGIN" if is_deferred else "COMMIT")

    def write_entry(
        self,
        annotations: Iterable[Annotation],
        author: Author,
        *,
        via: str | None = None,
        entry: int | None = None,
        action: str = "add",
    ) -> int:
        """Append a new entry, or an ``add``, ``revise`` or ``undo`` event of ``entry``.

        Returns the entry's number. ``via`` names the part of the page that wrote it.
        """
        with self.transaction() as db:
            if action != "add" and entry not in self.read_versions():
                raise LeaqiError(f"{self.path} has no entry {entry}, or it has been undone.")
            (event,) = db.execute("SELECT coalesce(max(id), 0) + 1 FROM events").fetchone()
            db.execute(
                "INSERT INTO events (id, entry, action, who, tab, via) VALUES (?, ?, ?, ?, ?, ?)",
                (event, entry := int(entry or event), action, author.name, author.tab or None, via),
            )
            self.write_annotations(annotations, author.name, event)
            return entry

    def write_annotations(
        self, annotations: Iterable[Annotation], author: str | None = None, event: int | None = None
    ) -> None:
        rows = ((*a[:4], a.kind.value, *a[5:-2], author, event) for a in annotations)
        with self.transaction() as db:
            db.executemany(f"REPLACE INTO annotations VALUES ({'?, ' * 13}NULL)", rows)

    def delete_annotations(self, kind: Kind, records: set[tuple[bytes, int]]) -> None:
        """Delete those of a ``kind`` that has no entries, by digest and occurrence."""
        query = "SELECT id, digest, occurrence FROM annotations WHERE event ISNULL AND kind = ?"
        with self.transaction() as db:
            ids = [row[:1] for row in db.execute(query, [kind.value]) if row[1:] in records]
            db.executemany("DELETE FROM annotations WHERE id = ?", ids)

    def read_versions(self) -> dict[int, int]:
        """Return the event with the current version of each entry that is not undone."""
        versions: dict[int, list[int]] = {}
        for event, entry, action in self._query("SELECT id, entry, action FROM events ORDER BY id"):
            if action == "undo":
                versions[entry].pop()
            else:
                versions.setdefault(entry, []).append(event)
        return {entry: events[-1] for entry, events in versions.items() if events}

    def read_answers(self) -> list[Annotation]:
        """Return the annotations of each entry's current version, in the order written."""
        with self.transaction():
            entries = {event: entry for entry, event in self.read_versions().items()}
            return self._read("event NOTNULL", entries)

    def read_entry(self, entry: int) -> list[Annotation]:
        """Return the entry as first written, even if it was revised or undone."""
        return self._read("event = ?", {entry: entry}, entry)

    def read_annotations(self, kind: Kind | None = None) -> list[Annotation]:
        """Return those without an entry, of one ``kind`` or of all."""
        condition = "event ISNULL AND kind = coalesce(?, kind)"
        return self._read(condition, {None: 0}, kind and kind.value)

    def read_origins(self) -> dict[int, str]:
        """Return ``via`` for each entry that the page wrote."""
        return dict(self._query("SELECT entry, via FROM events WHERE via NOTNULL"))

    def read_undo_stacks(self, author: Author) -> tuple[list[int], list[int]]:
        """Return the entries that ``author`` can undo, and those to redo. The next one is last."""
        done, undone = dict[int, None](), list[int]()
        query = "SELECT entry, action FROM events WHERE who = ? AND tab = ? ORDER BY id"
        for entry, action in self._query(query, *author):
            if action == "undo":
                del done[entry]
                undone.append(entry)
            else:
                done[entry] = None
                undone = undone[:-1] if entry in undone[-1:] else []
        return list(done), undone

    def reopen_final_skips(self) -> None:
        """Undo an expert's skips after its last answer, which suggest that the expert failed."""
        with self.transaction():
            answers = self.read_answers()
            kept = [*self.read_origins(), *(a.entry for a in answers if a.kind is not Kind.SKIPPED)]
            last_kept = max(kept, default=0)
            for entry in {a.entry for a in answers if a.entry > last_kept}:
                self.write_entry([], Author(None), entry=entry, action="undo")

    def write_texts(
        self, digests: Iterable[bytes], describe: Callable[[bytes], tuple[str, str]]
    ) -> None:
        """Store the text and the layout that ``describe`` gives for each digest that is new."""
        with self.transaction() as db:
            for digest in digests:
                query = "SELECT 1 FROM texts WHERE digest = ? AND layout NOTNULL"
                if not db.execute(query, [digest]).fetchone():
                    row = digest, *describe(digest)
                    db.execute("REPLACE INTO texts VALUES (NULL, ?, ?, ?)", row)

    def read_texts(self) -> list[tuple[bytes, str, str | None, int]]:
        """Return each annotated text's digest, text and layout, and its number of copies."""
        return self._query(
            "SELECT digest, text, layout, max(occurrence) + 1 FROM texts JOIN annotations"
            " USING (digest) GROUP BY digest ORDER BY texts.id"
        )

    def is_empty(self) -> bool:
        return not self._query("SELECT 1 FROM annotations LIMIT 1")

    def get_setting(self, key: str, default: Any = None) -> Any:
        rows = self._query("SELECT value FROM settings WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else default

    def set_setting(self, key: str, value: Any) -> None:
        """Store any JSON value, replacing the earlier one of ``key``."""
        self._query("REPLACE INTO settings VALUES (?, ?)", key, json.dumps(value))

    def read_schema(self) -> LabelSchema:
        return LabelSchema(**self.get_setting("project.schema", {}))

    def write_schema(self, schema: LabelSchema) -> None:
        self.set_setting("project.schema", asdict(schema))

    def _query(self, statement: str, *parameters: object) -> list[Any]:
        with self.transaction() as db:
            return db.execute(statement, parameters).fetchall()

    def _read(self, condition: str, entries: dict[Any, int], *values: object) -> list[Annotation]:
        rows = self._query(f"SELECT * FROM annotations WHERE {condition} ORDER BY id", *values)
        return [
            Annotation._make((*row[:4], Kind(row[4]), *row[5:-2], entries[row[-2]]))
            for row in rows
            if row[-2] in entries
        ]

    def _read_version(self) -> int:
        def read_pragma(name: str) -> Any:
            return self._db.execute(f"PRAGMA {name}").fetchone()[0]

        application_id = read_pragma("application_id")  # also rolls back an interrupted write
        if (size := self.path.stat().st_size) == 0:
            return 0
        if application_id != APPLICATION_ID:
            raise sqlite3.DatabaseError("it lacks the signature")
        if (version := read_pragma("user_version")) > VERSION:
            raise LeaqiError(
                f"{self.path} is an answer log of version {version}, and this leaqi-torch reads "
                f"up to version {VERSION}. Upgrade leaqi-torch."
            )
        if size < read_pragma("page_count") * read_pragma("page_size"):
            raise sqlite3.DatabaseError("it is truncated")
        if read_pragma("integrity_check") != "ok":
            raise sqlite3.DatabaseError("it fails SQLite's integrity check")
        return int(version)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            message = f"{self.path} is in use by another run. Stop it, or use another directory."
            raise LeaqiError(message) from None
        except (OSError, sqlite3.OperationalError) as error:
            raise LeaqiError(
                f"Cannot use the answer log {self.path} ({error}). "
                "Check the path, its permissions and the free disk space."
            ) from error
        except (sqlite3.ProgrammingError, sqlite3.IntegrityError):
            raise
        except sqlite3.DatabaseError as error:
            raise LeaqiError(
                f"{self.path} is damaged or is not an answer log ({error}). "
                "Restore a copy, or move it away to start again."
            ) from error
