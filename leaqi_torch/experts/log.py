"""The annotation store, read and written as word tags."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.corpus import Corpus, Ints, TagSet
from leaqi_torch.storage.annotation_index import AnnotationIndex, Answer, TokenLocator
from leaqi_torch.storage.annotation_store import AnnotationStore, Author


@dataclass(frozen=True, kw_only=True, eq=False)
class LoggedAnswers:
    """The current answers that fit a corpus: one row per word, in the order of the entries."""

    positions: Ints
    tags: Ints
    """``NO_TAG`` for a skipped word."""
    first_tags: Ints
    """The answer before a repeated query; elsewhere ``NO_TAG``."""
    kinds: NDArray[np.str_]
    """Compare with a `Kind`, as in ``kinds == Kind.ASKED``."""
    heuristic_tags: Ints
    taste_probabilities: NDArray[np.float64]
    """NaN where none was logged."""
    entries: Ints
    who: list[str | None]
    misfits: int
    """The number of annotations whose words the corpus lacks, or whose label the tag set does."""

    def __len__(self) -> int:
        return len(self.positions)


class AnswerLog(AnnotationStore):
    """An `AnnotationStore` whose entries are lists of `Answer`."""

    _locator: TokenLocator | None = None

    def add(self, corpus: Corpus, answers: Iterable[Answer], who: str | None = None) -> int:
        """Write one entry and return its number. An answer without a tag is a skip."""
        return self._write(corpus, list(answers), who, None, "add")

    def revise(
        self, entry: int, corpus: Corpus, answers: Iterable[Answer], who: str | None = None
    ) -> None:
        """Replace all of an entry's answers. It keeps its number and its rank in the order."""
        self._write(corpus, list(answers), who, entry, "revise")

    def undo(self, entry: int | None = None, who: str | None = None) -> int | None:
        """Undo the last revision of ``entry``, or else the entry, and return its number.

        By default this is the entry last written to. Returns ``None`` if there is none.
        """
        with self.transaction():
            if entry is None and (versions := self.read_versions()):
                entry = max(versions, key=versions.__getitem__)
            return entry and self.write_entry([], Author(who), entry=entry, action="undo")

    def answers(self, corpus: Corpus, tagset: TagSet) -> LoggedAnswers:
        """Return the current answers. Those that do not fit are counted, and stay in the file."""
        labels = dict.fromkeys(tagset.labels, "")
        schema = replace(self.read_schema(), descriptions=labels, dropped=(), spans=tagset.spans)
        index = AnnotationIndex(self, corpus, schema)
        rows = list(index.answers.values())
        return LoggedAnswers(
            positions=np.array([row.position for row in rows], dtype=np.int64),
            tags=tagset.ids(row.tag for row in rows),
            first_tags=tagset.ids(row.first_tag for row in rows),
            kinds=np.array([row.kind.value for row in rows], dtype=np.str_),
            heuristic_tags=tagset.ids(row.heuristic_tag for row in rows),
            taste_probabilities=np.array([row.taste_probability for row in rows], np.float64),
            entries=np.array([row.entry for row in rows], dtype=np.int64),
            who=[row.author for row in rows],
            misfits=index.count_misfits(),
        )

    def _write(
        self, corpus: Corpus, answers: list[Answer], who: str | None, entry: int | None, action: str
    ) -> int:
        tags = [tag for answer in answers for tag in (answer.tag, answer.heuristic_tag) if tag]
        with self.transaction():
            schema = self.read_schema()
            if not schema.names:
                schema = replace(schema, spans=all(t == "O" or t[:2] in ("B-", "I-") for t in tags))
            labels = filter(None, map(schema.get_label, tags))
            schema = schema.add_labels({label: "" for label in labels if label not in schema.ids})
            self.write_schema(schema)
            if self._locator is None or self._locator.corpus is not corpus:
                self._locator = TokenLocator(self, corpus, schema)
            self._locator.schema = schema
            self._locator.write_texts(annotations := self._locator.encode(answers))
            return self.write_entry(annotations, Author(who), entry=entry, action=action)
