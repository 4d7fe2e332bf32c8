"""Heuristics as plain data in a checkpoint, and how heuristics follow a change of labels."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from leaqi_torch.corpus import Corpus, Tags, TagSet
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.base import Heuristic, ScoringHeuristic, get_name, run_heuristic
from leaqi_torch.heuristics.gazetteer import Gazetteer, Lexicon
from leaqi_torch.heuristics.language_model import LanguageModelHeuristic, Replies
from leaqi_torch.heuristics.patterns import Regexes, SpacyPatterns
from leaqi_torch.heuristics.pretrained import ModelHeuristic
from leaqi_torch.heuristics.rules import BindingRules
from leaqi_torch.heuristics.simple import ColumnHeuristic, Keyphrases, RandomHeuristic

# A closed table: nothing that a file names is ever imported or executed.
_CLASSES: dict[str, Any] = {
    "rule": BindingRules,
    "spacy": SpacyPatterns,
    "regex": Regexes,
    "gazetteer": Gazetteer,
    "lexicon": Lexicon,
    "model": ModelHeuristic,
}
KINDS = tuple(_CLASSES)
"""In their default order of precedence."""


def get_kind(heuristic: Heuristic) -> str | None:
    return next((kind for kind, cls in _CLASSES.items() if type(heuristic) is cls), None)


def is_portable(heuristic: Heuristic) -> bool:
    """Whether `to_json` can save it. A subclass has code of its own, so it is not portable."""
    return get_kind(heuristic) is not None


def is_lightweight(heuristic: Heuristic) -> bool:
    """Whether it is portable and also cheap enough to run at prediction by default."""
    return get_kind(heuristic) not in (None, "model")


def to_json(heuristic: Heuristic) -> dict[str, Any]:
    if (kind := get_kind(heuristic)) is None:
        name = type(heuristic).__name__
        raise LeaqiError(f"A {name} cannot be saved; these kinds can: {', '.join(KINDS)}.")
    return {"kind": kind, **_CLASSES[kind].to_data(heuristic)}


def from_json(data: Mapping[str, Any], *, device: str = "auto") -> Heuristic:
    """A model is loaded on first use, onto ``device``."""
    arguments = dict(data) | ({"device": device, "lazy": True} if "model" in data else {})
    if (kind := str(arguments.pop("kind", None))) not in _CLASSES:
        raise LeaqiError(f"Unknown kind of saved heuristic {kind!r}. Upgrade leaqi-torch.")
    try:
        return _CLASSES[kind](**arguments)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise LeaqiError(f"The saved {kind} heuristic is damaged ({error}).") from error


def relabelled(heuristic: Heuristic, changes: Relabelling, tagset: TagSet) -> Heuristic:
    """Apply ``changes`` to a heuristic that was made for ``tagset``. It stays portable if it is.

    The implied label of a one-label task becomes explicit, so that labels can be added later.
    """
    implied = tagset.labels[0] if len(tagset.labels) == 1 else ""
    if isinstance(heuristic, Keyphrases) and heuristic.label is None:
        heuristic = copy(heuristic)
        heuristic.label = implied or None
    if type(heuristic) is ModelHeuristic:
        heuristic, label_map = copy(heuristic), {k: k for k in changes.names} | heuristic.label_map
        heuristic.label_map = {name: changes.tag(tag) or "O" for name, tag in label_map.items()}
        return heuristic
    if is_portable(heuristic) and (changes.names or (implied and type(heuristic) is Gazetteer)):
        data = to_json(heuristic)
        changed = from_json(data | _relabel_fields(data, changes, implied))
        vars(changed)["name"] = get_name(heuristic)
        return changed
    uses_task_labels = ColumnHeuristic | RandomHeuristic | LanguageModelHeuristic | Replies
    if changes.names and not isinstance(heuristic, uses_task_labels):
        return _RelabelledHeuristic(heuristic, changes, get_name(heuristic))
    return heuristic


def _relabel_fields(data: dict[str, Any], changes: Relabelling, implied: str) -> dict[str, Any]:
    match data["kind"]:
        case "lexicon":
            return {"entries": {word: changes.tag(tag) for word, tag in data["entries"].items()}}
        case "gazetteer":
            entries = ((k, changes.label(label or implied)) for k, label in data["entries"].items())
            return {"entries": {key: label for key, label in entries if label is not None}}
        case "spacy":
            rules = (rule | {"label": changes.label(rule["label"])} for rule in data["patterns"])
            return {"patterns": [rule for rule in rules if rule["label"]]}
    return {"rules": [[p, new] for p, label in data["rules"] if (new := changes.label(label))]}


@dataclass(frozen=True)
class _RelabelledHeuristic(ScoringHeuristic):
    heuristic: Heuristic
    changes: Relabelling
    name: str

    def tag_with_confidence(self, corpus: Corpus, tagset: TagSet) -> tuple[Tags, Any]:
        tags, confidence = run_heuristic(self.heuristic, corpus, tagset)
        return self.changes.tags(tags), confidence
