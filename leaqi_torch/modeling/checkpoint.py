"""A model on disk: one JSON manifest, and the safetensors files that it names.

Weights are named after their digest and the manifest is replaced last, so a directory holds a whole
checkpoint at every moment, and a damaged file is detected.
"""

import hashlib
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from leaqi_torch.corpus import TagSet, WordSplitter
from leaqi_torch.corpus.outputs import replace_atomically
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import ColumnHeuristic, from_json, to_json
from leaqi_torch.modeling.backbone import Backbone
from leaqi_torch.modeling.configuration import BackboneConfig, PolicyConfig
from leaqi_torch.modeling.difference_classifier import DifferenceClassifier
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.hub import ModelRevision, download_checkpoint
from leaqi_torch.modeling.migrations import migrate_manifest, migrate_tensors
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.token_features import Projection

MANIFEST = "tagger.json"
FORMAT, VERSION = "leaqi-tagger", 3
_WEIGHTS_NAME = re.compile(r"heads-[0-9a-f]{16}\.safetensors|encoder-[0-9a-f]{16}")
_COLUMN = {"kind": "column"}


def write_checkpoint(model: Any, directory: Path, *, with_encoder: bool) -> None:
    config, backbones = model.config, model.encoder.backbones
    modules = {name: module for name, module in model.named_children() if name != "encoder"}
    modules |= {f"network{i}": b.network for i, b in enumerate(backbones) if b.network}
    weights = safetensors.torch.save({
        f"{owner}.{name}": tensor.cpu().contiguous().clone()
        for owner, module in modules.items()
        for name, tensor in module.state_dict().items()
    })  # fmt: skip
    with replace_atomically(directory / MANIFEST) as draft:
        heads_name, entries = _name_heads(weights), []
        _write_durably(draft.with_name("heads"), weights).replace(directory / heads_name)
        for backbone in backbones:
            entry: dict[str, Any] = {
                "name": backbone.source.name,
                "revision": backbone.source.revision,
            }
            if with_encoder or backbone.source.local:
                entry = {
                    "directory": _copy_backbone(backbone, directory, draft.with_name("encoder"))
                }
            entries.append(entry | {"config": asdict(backbone.config)})
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "labels": config.tagset.labels,
            "spans": config.tagset.spans,
            "heads": heads_name,
            "policy": asdict(model.policy.config),
            "backbones": entries,
            "context": config.context,
            "spans_cross_sentences": config.spans_cross_sentences,
            "splitter": config.splitter.to_json(),
            "heuristics": [
                _COLUMN if isinstance(h, ColumnHeuristic) else to_json(h) for h in config.heuristics
            ],
        }
        _write_durably(draft, json.dumps(manifest, indent=1).encode())
    for path in list_weight_files(directory):
        if path.name not in (heads_name, *(entry.get("directory") for entry in entries)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def read_checkpoint(
    source: str | Path, **options: Any
) -> tuple[dict[str, Any], Encoder, dict[str, Any]]:
    """Return the fields of a ``LeaqiConfig``, the encoder with these options, and the heads."""
    directory = (
        Path(source) if Path(source).exists() else download_checkpoint(str(source), MANIFEST)
    )
    manifest = read_manifest(directory)
    with _report_damage(directory / MANIFEST):
        backbones = [_read_backbone(directory, entry) for entry in manifest["backbones"]]
        path = _find_weights(directory, manifest["heads"])
        if _name_heads(data := path.read_bytes()) != path.name:
            raise _create_error(path, "is truncated or modified")
        tensors = migrate_tensors(safetensors.torch.load(data), manifest["version"], backbones[0])
        encoder, parts = Encoder(backbones, **options), defaultdict[str, dict[str, Tensor]](dict)
        for key, tensor in tensors.items():
            owner, _, name = key.partition(".")
            parts[owner][name] = tensor.to(encoder.device, copy=True)
        for index, backbone in enumerate(backbones):
            if backbone.network:
                backbone.network.load_state_dict(parts[f"network{index}"])
        policy = Policy(PolicyConfig(**manifest["policy"]), **parts["policy"])
        heads = {"projection": Projection(**parts["projection"]), "policy": policy}
        if difference := parts["difference_classifier"]:
            heads["difference_classifier"] = DifferenceClassifier(**difference)
        tagset = TagSet(tuple(manifest["labels"]), manifest["spans"])
        if len(tagset) != policy.allowed.shape[1]:
            raise ValueError("its labels do not match its weights")
        config = {
            "tagset": tagset,
            "splitter": WordSplitter.from_json(manifest["splitter"]),
            "heuristics": tuple(
                ColumnHeuristic()
                if entry == _COLUMN
                else from_json(entry, device=str(encoder.device))
                for entry in manifest["heuristics"]
            ),
        }
        return (
            config | {k: manifest[k] for k in ("context", "spans_cross_sentences")},
            encoder,
            heads,
        )


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest with the current version's fields. ``version`` stays as stored."""
    path = directory / MANIFEST
    if not path.is_file():
        raise LeaqiError(f"{directory} holds no {MANIFEST}. Give the --out of a finished run.")
    with _report_damage(path):
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT or manifest["version"] > VERSION:
            raise LeaqiError(
                f"{path} has format {manifest['format']} {manifest['version']}, and this release "
                f"reads up to {FORMAT} {VERSION}. Upgrade leaqi-torch."
            )
        return migrate_manifest(manifest)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the files and directories that a manifest may name."""
    return [path for path in directory.iterdir() if _WEIGHTS_NAME.fullmatch(path.name)]


def list_backbone_copies(directory: Path) -> list[Path | None]:
    """For each backbone, return where the checkpoint has a copy of it; none if it is unreadable."""
    with suppress(LeaqiError):
        names = [entry.get("directory") for entry in read_manifest(directory)["backbones"]]
        return [name and _find_weights(directory, name) for name in names]
    return []


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise _create_error(path, f"cannot be read ({type(error).__name__}: {error})") from error


def _create_error(path: Path, problem: str) -> LeaqiError:
    return LeaqiError(
        f"The checkpoint is damaged: {path} {problem}. Copy it again, or rebuild it from the run's "
        "answers with `leaqi train --resume`."
    )


def _name_heads(weights: bytes) -> str:
    return f"heads-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _name_backbone(source: ModelRevision) -> str:
    return f"encoder-{source.revision[:16]}"


def _write_durably(path: Path, data: bytes) -> Path:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return path


def _copy_backbone(backbone: Backbone, directory: Path, draft: Path) -> str:
    name = _name_backbone(backbone.source)
    if Path(backbone.source.name).resolve() != (directory / name).resolve():  # else it is there
        backbone.save(draft)
        name = _name_backbone(ModelRevision.resolve(draft))
        (directory / name).mkdir(exist_ok=True)
        for path in draft.iterdir():
            path.replace(directory / name / path.name)
    return name


def _find_weights(directory: Path, name: str) -> Path:
    if not _WEIGHTS_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a checkpoint's weights")
    if not (directory / name).exists():
        raise _create_error(directory / name, "is missing")
    return directory / name


def _read_backbone(directory: Path, entry: dict[str, Any]) -> Backbone:
    config = BackboneConfig.from_json(entry["config"])
    if "directory" not in entry:
        return Backbone(ModelRevision(entry["name"], entry["revision"]), config)
    path = _find_weights(directory, entry["directory"])
    if _name_backbone(source := ModelRevision.resolve(path)) != path.name:
        raise _create_error(path, "is truncated or modified")
    return Backbone(source, config)
