"""A run directory: the annotation store, the checkpoint, the metrics and the labelled text."""

import json
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from leaqi_torch.corpus import Tagged, TagSet
from leaqi_torch.corpus.outputs import (
    compute_fingerprint,
    make_directory,
    remove_leftovers,
    replace_atomically,
)
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.corpus.writers import write_format
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts.labels import get_case_warning, validate_label
from leaqi_torch.heuristics import from_json, relabelled, to_json
from leaqi_torch.modeling.checkpoint import MANIFEST, list_weight_files
from leaqi_torch.modeling.model import LeaqiModel
from leaqi_torch.storage.annotation_store import AnnotationStore
from leaqi_torch.tagger import Tagger

logger = logging.getLogger(__name__)

METRICS, ANSWERS = "metrics.json", "answers.sqlite"
LABEL_FILES = {
    "dataset": "labels",
    "jsonl": "labels.jsonl",
    "columns": "labels.conll",
    "doccano": "labels.doccano.jsonl",
    "label-studio": "labels.label-studio.json",
}
Json = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ProjectState:
    """What a project remembers between runs. Each field is a setting of the store."""

    arguments: Json = field(default_factory=dict)
    encoder: Json | None = None
    splitter: Json | None = None
    """Without learnt boundaries, which each run derives from the annotations."""
    heuristics: Sequence[Json] = ()
    unsaved_heuristics: Sequence[str] = ()
    """The names of those that cannot be saved, and must be given again."""
    language_model: Json | None = None
    """The ``model`` whose stored replies are a heuristic, and its ``budget``."""
    annotating: bool = False
    exports: Mapping[str, Json] = field(default_factory=dict)
    """By format, the ``name`` and ``fingerprint`` of the labelled text that was last written."""
    finetuned: Json | None = None
    """A ``fingerprint`` of all that the checkpoint was fine-tuned from, and that run's ``log``."""
    label_change: Json | None = None
    """A change of ``names`` that has yet to reach the checkpoint with this ``fingerprint``."""

    @classmethod
    def read(cls, store: AnnotationStore) -> Self:
        stored = {f.name: store.get_setting(f"project.{f.name}") for f in fields(cls)}
        return cls(**{name: value for name, value in stored.items() if value is not None})


class RunDirectory:
    """Entering locks it. Exiting before `commit` restores it. Without a path, nothing is saved."""

    def __init__(
        self,
        path: str | Path | None,
        resume: bool,
        overwrite: bool = False,
        annotating: bool = False,
    ) -> None:
        """``annotating`` resumes an annotation even without ``resume``."""
        self.path = None if path is None else Path(path)
        self._resume, self._overwrite, self._annotating = resume, overwrite, annotating
        if resume and overwrite:
            raise LeaqiError("Give either --resume or --overwrite, not both.")
        if self.path is None and resume:
            raise LeaqiError("To resume a run, give its output directory.")
        if self.path and self.path.exists() and not self.path.is_dir():
            raise LeaqiError(f"{path} is a file. Give --out the name of a directory.")
        self.root, self._is_new = self.path or Path(), False
        self._replaced_store: Path | None = None

    def __enter__(self) -> Self:
        if (path := self.path) is None:
            self.store, self.state = AnnotationStore(None), ProjectState()
            return self
        has_store = (path / ANSWERS).exists()
        has_results = any((path / name).exists() for name in (MANIFEST, METRICS))
        occupied = LeaqiError(
            f"{path} already holds a run. Continue it with --resume, replace it with --overwrite, "
            "or choose another --out."
        )
        if has_results and not (has_store or self._overwrite):
            missing = LeaqiError(f"{path} has no {ANSWERS} to resume from. Use --overwrite.")
            raise missing if self._resume else occupied
        self._new_directories = [p for p in (path, *path.parents) if not p.exists()]
        make_directory(path)
        self.store = AnnotationStore(path / ANSWERS)
        try:
            self.state, is_empty = ProjectState.read(self.store), self.store.is_empty()
            self._is_new = is_empty and not has_store  # another process may have been faster
            resumes = self._resume or (self._annotating and self.state.annotating)
            if (has_results or not is_empty) and not (resumes or self._overwrite):
                raise occupied
            if self._overwrite or not resumes:
                self._start_again(is_empty)
            self.store.defer_writes(True)
            remove_leftovers(path)
            self.interrupted_change = (self.state.label_change or {}).get("names")
            self._finish_label_change()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start_again(self, is_empty: bool) -> None:
        """The replaced run's answers were paid for, so its store is renamed and not deleted."""
        path, exports = self.store.path, self.state.exports
        if not is_empty:
            self.store.close()
            self._replaced_store = path.rename(find_free_name(path))
            self.store, self._is_new = AnnotationStore(path), True
        self.store.defer_writes(True)
        self.store.set_setting("project.schema", {})
        self.update_state(**vars(ProjectState(exports=exports)))

    def commit(self) -> None:
        """Keep what was written since entering. Later writes are on disk at once."""
        self.store.defer_writes(False)
        if self._is_new and self._replaced_store:
            logger.info("The earlier run's answers are now in %s.", self._replaced_store)
        self._is_new = False

    def __exit__(self, *exception: object) -> None:
        self.store.close()
        if self._is_new and self._replaced_store:
            self._replaced_store.replace(self.store.path)
        elif self._is_new:
            with suppress(OSError):
                self.store.path.unlink()
                self.store.lock_path.unlink(missing_ok=True)
                for directory in self._new_directories:
                    directory.rmdir()

    def update_state(self, **changes: Any) -> None:
        with self.store.transaction():
            for name, value in changes.items():
                self.store.set_setting(f"project.{name}", value)
        self.state = replace(self.state, **changes)

    def find_exports(self, inputs: Iterable[object] = ()) -> dict[str, Path]:
        """Return, by format, the exports that are unmodified and not among ``inputs``."""
        read = [Path(s).expanduser().resolve() for s in inputs if isinstance(s, str | Path)]
        return {
            file_format: path
            for file_format, export in self.state.exports.items()
            for path in [self.root / Path(export["name"]).name]
            if compute_fingerprint(path) == export["fingerprint"]
            and not any(source.is_relative_to(path.resolve()) for source in read)
        }

    def write_export(self, batches: Iterable[Tagged], file_format: str, path: Path | None) -> Path:
        """Replace our earlier export at ``path``, or else take a name that is free."""
        if path is None:
            path = default = self.root / LABEL_FILES[file_format]
            if os.path.lexists(default):
                path = find_free_name(default)
                logger.warning("%s is yours, and is kept. The labels are in %s.", default, path)
        write_format(batches, path, file_format)
        export = {"name": path.name, "fingerprint": compute_fingerprint(path)}
        self.update_state(exports={**self.state.exports, file_format: export})
        return path

    def save_tagger(
        self, tagger: Tagger, exports: Iterable[Path], with_encoder: bool, finetuned: Json | None
    ) -> None:
        """Replace the checkpoint, after archiving it with its metrics and its ``exports``."""
        self.archive_results(*exports)
        self.update_state(finetuned=None)
        tagger.save(self.root, with_encoder=with_encoder)
        self.update_state(finetuned=finetuned)
        with suppress(OSError):
            (self.root / METRICS).unlink()

    def write_metrics(self, metrics: Json) -> None:
        with replace_atomically(self.root / METRICS) as draft:
            draft.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")

    def archive_results(self, *more: Path) -> None:
        """Copy the checkpoint, the metrics and ``more`` into a new directory ``earlier-N``."""
        root = self.root
        results = [root / MANIFEST, root / METRICS, *list_weight_files(root), *more]
        if results := [path for path in results if path.exists()]:
            archive = find_free_name(root / "earlier")
            with replace_atomically(archive) as draft, self.store.transaction():
                draft.mkdir()
                for path in results:
                    if path.is_dir():
                        shutil.copytree(path, draft / path.name, copy_function=_link_or_copy)
                    else:
                        _link_or_copy(path, draft / path.name)
            logger.info("The replaced results are kept in %s.", archive)

    def change_labels(self, renames: Mapping[str, str], drops: Collection[str]) -> Relabelling:
        """Change the labels in one transaction. The checkpoint follows, after a crash too."""
        before = self.store.read_schema()
        schema = before.change_labels(renames, drops)
        for name in set(renames.values()) - set(before.descriptions):
            if list(validate_label(name)) != [name]:
                raise LeaqiError(f"The label name {name!r} has extra spaces.")
            if warning := get_case_warning(name, schema.descriptions):
                logger.warning("%s", warning)
        changes = Relabelling({**renames, **dict.fromkeys(drops)}, schema.spans)
        declared = TagSet(tuple(before.declared), schema.spans)
        heuristics = map(from_json, self.state.heuristics)
        saved = [to_json(relabelled(heuristic, changes, declared)) for heuristic in heuristics]
        self.archive_results(self.store.path)
        fingerprint = compute_fingerprint(self.root / MANIFEST)
        with self.store.transaction():
            self.store.write_schema(schema)
            change = {"names": changes.names, "fingerprint": fingerprint}
            self.update_state(heuristics=saved, label_change=change)
        self._finish_label_change()
        return changes

    def _finish_label_change(self) -> None:
        """It is idempotent, because a checkpoint that was changed has another fingerprint."""
        if not (change := self.state.label_change):
            return
        root = self.root
        if change["fingerprint"] and change["fingerprint"] == compute_fingerprint(root / MANIFEST):
            try:
                model = LeaqiModel.from_pretrained(root, device="cpu", lazy=True)
            except LeaqiError as error:  # it must not block the resume that rebuilds it
                logger.warning("The checkpoint keeps its old labels. %s", error)
            else:
                changes = Relabelling(change["names"], model.config.tagset.spans)
                model.relabel(changes).save_pretrained(root)
        with suppress(FileNotFoundError, ValueError):
            metrics = json.loads((root / METRICS).read_bytes())
            names = ", ".join([METRICS, *(path.name for path in self.find_exports().values())])
            message = (
                f"Out of date since the labels changed: {names}. To renew them, run `leaqi train` "
                "with --resume, or press Finish in `leaqi annotate`."
            )
            self.write_metrics(metrics | {"score": None, "outdated": message})
            logger.warning("%s", message)
        self.update_state(label_change=None)


def check_disk_space(path: Path, byte_count: int, purpose: str, advice: str = "Free some.") -> None:
    """Raise if the disk of ``path``, which need not exist, has under ``byte_count`` bytes free."""
    free = shutil.disk_usage(next(p for p in (path, *path.absolute().parents) if p.exists())).free
    if byte_count > free:
        raise LeaqiError(
            f"This needs {byte_count / 1e9:.2f} GB in {path} for {purpose}, but the disk has "
            f"{free / 1e9:.2f} GB free. {advice}"
        )


def check_output_space(source: Path, output: Path) -> None:
    """Estimate the size of uncompressed predictions as four times that of their ``source`` file."""
    if source.is_file() and output.suffix.lower() not in (".gz", ".parquet"):
        check_disk_space(output.parent, 4 * source.stat().st_size, "the output")


def find_free_name(path: Path) -> Path:
    """Return the first of ``name-1.suffix``, ``name-2.suffix`` and so on that does not exist."""
    stem, dot, suffix = path.name.partition(".")
    names = (path.with_name(f"{stem}-{n}{dot}{suffix}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    """Weights are never modified in place, so they can be hard-linked."""
    with suppress(OSError):
        if Path(source).suffix == ".safetensors":
            os.link(source, target)
            return
    shutil.copy2(source, target)
