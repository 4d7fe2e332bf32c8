"""The heuristic protocol, and how several heuristics combine into one tag id per word."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.corpus import NO_TAG, Corpus, Ints, Tags, TagSet
from leaqi_torch.corpus.corpus import concatenate_ranges
from leaqi_torch.corpus.schemes import extract_labels, to_bio
from leaqi_torch.errors import LeaqiError

logger = logging.getLogger(__name__)

Confidence = NDArray[np.float32]
"""[word]: the probability that a heuristic reports for its tag; NaN where it reports none."""


class Heuristic(Protocol):
    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        """One tag per word, BIO or plain like ``tagset``. ``None`` abstains, which is not ``O``."""
        ...


class ScoringHeuristic(ABC):
    """A heuristic that also reports its confidence."""

    @abstractmethod
    def tag_with_confidence(self, corpus: Corpus, tagset: TagSet) -> tuple[Tags, Confidence]: ...

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        return self.tag_with_confidence(corpus, tagset)[0]


def run_heuristic(heuristic: Heuristic, corpus: Corpus, tagset: TagSet) -> tuple[Tags, Confidence]:
    if isinstance(heuristic, ScoringHeuristic):
        return heuristic.tag_with_confidence(corpus, tagset)
    return heuristic.tag(corpus, tagset), np.full(len(corpus), np.nan, np.float32)


def heuristic_ids(
    heuristics: Sequence[Heuristic], corpus: Corpus, tagset: TagSet, *, quiet: bool = False
) -> Ints:
    """Run the heuristics on the unlabelled text and combine them; ``NO_TAG`` is an abstention.

    A span is dropped whole if it overlaps one of an earlier heuristic. A span overrides ``O``,
    and ``O`` overrides abstention. ``quiet`` disables the validation of each heuristic's labels.
    """
    return run_heuristics(heuristics, corpus, tagset, quiet=quiet)[0]


def run_heuristics(
    heuristics: Sequence[Heuristic], corpus: Corpus, tagset: TagSet, *, quiet: bool = False
) -> tuple[Ints, Confidence]:
    """`heuristic_ids`, with the confidence of the heuristic that produced each id."""
    corpus, outside_id = corpus.unlabelled(), tagset.ids(["O"])[0]
    combined = np.full(len(corpus), NO_TAG, np.int64)
    confidence = np.full(len(corpus), np.nan, np.float32)
    for heuristic in heuristics:
        tags, scores = run_heuristic(heuristic, corpus, tagset)
        tags = _normalize_tags(tags, corpus, tagset, get_name(heuristic))
        if not quiet:
            _validate_labels(heuristic, tags, corpus, tagset)
        ids = tagset.ids(tags)
        occupied_counts = np.append(0, ((combined != NO_TAG) & (combined != outside_id)).cumsum())
        spans = tagset.find_spans(ids, corpus.sequence_offsets)
        spans = spans[occupied_counts[spans[:, 0]] == occupied_counts[spans[:, 1]]]
        inside = concatenate_ranges(spans[:, 0], spans[:, 1])
        combined[inside] = tagset.encode_spans(spans, len(corpus))[inside]
        outside = (combined == NO_TAG) & (ids == outside_id) & (ids != NO_TAG)
        combined[outside] = outside_id
        confidence[inside], confidence[outside] = scores[inside], scores[outside]
    return combined, confidence


def _normalize_tags(tags: Tags, corpus: Corpus, tagset: TagSet, name: str) -> Tags:
    if len(tags) != len(corpus):
        raise LeaqiError(f"{name} returned {len(tags):,} tags for {len(corpus):,} words.")
    distinct = set(tags)
    if invalid := [tag for tag in distinct if not isinstance(tag, str | None)]:
        raise LeaqiError(f"{name} returned the tag {invalid[0]!r}. Tags are strings or None.")
    if not tagset.spans or distinct <= {*tagset.tags, None}:
        return tags
    # Bare labels get a prefix first, because a label such as E-mail can parse as a tag.
    tags = [f"I-{tag}" if tag in tagset.labels else tag for tag in tags]
    return to_bio(tags, corpus.sequence_offsets).tags


def _validate_labels(heuristic: Heuristic, tags: Tags, corpus: Corpus, tagset: TagSet) -> None:
    name, matched = get_name(heuristic), {tag for tag in set(tags) if tag and tag != "O"}
    labels = {*(extract_labels(matched) if tagset.spans else matched)}
    labels.update(getattr(heuristic, "labels", ()))
    if unknown := sorted(labels.difference(tagset.labels)):
        listed = ", ".join(unknown[:10]) + (", ..." if unknown[10:] else "")
        if tagset.labels and len(unknown) == len(labels):
            raise LeaqiError(
                f"None of the labels of {name} ({listed}) is one of the task's "
                f"({', '.join(tagset.labels)}). Rename them to match."
            )
        logger.warning("The task has no label %s, so %s abstains there.", listed, name)
    if not matched:
        logger.warning("Nothing in %s is matched by %s.", corpus.reading.source, name)


def get_name(heuristic: Heuristic) -> str:
    return getattr(heuristic, "name", type(heuristic).__name__)


def get_implied_label(tagset: TagSet, name: str, advice: str) -> str:
    """The label of a heuristic that names none: the task's only label."""
    if len(tagset.labels) != 1:
        labels = ", ".join(tagset.labels)
        raise LeaqiError(f"{name} names no label, and the task's labels are {labels}. {advice}")
    return tagset.labels[0]


def import_optional(module: str, feature: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise LeaqiError(f"{feature} need the {module} package: pip install {module}") from error
