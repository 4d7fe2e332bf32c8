"""Losses on a policy's scores, summed over words, and the sampling of words to fit them on."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.corpus import Ints, TagSet
from leaqi_torch.modeling.crf import PackedSequences, compute_log_partition
from leaqi_torch.modeling.policy import Policy

Loss = Callable[[Tensor], Tensor]
"""From [word, tag] scores on the CPU to a number."""


def find_segments(
    positions: Ints, tags: Ints, weights: np.ndarray, sequence_offsets: Ints, tagset: TagSet
) -> Ints:
    """Return the offsets of the segments of ascending ``positions``: spans with their neighbours.

    Neighbours whose tags contradict each other, or whose weights differ, are kept apart.
    """
    is_joined = (np.diff(positions) == 1) & ~np.isin(positions[1:], sequence_offsets)
    is_joined &= (tags[:-1] + tags[1:] > 0) & tagset.transitions[tags[:-1], tags[1:]]
    is_joined &= (weights[:-1] == weights[1:]) & tagset.spans
    return np.flatnonzero(np.concatenate([[True], ~is_joined, [True]]))


class SegmentLoss:
    """The CRF's negative log-likelihood of segments, each of which may begin with any tag.

    Fitted one by one, a span's words would each have to prove it alone, and decoding, which adds
    up their evidence, would then find too many spans, and too long ones.
    """

    def __init__(self, policy: Policy, tags: Ints, weights: np.ndarray, offsets: Ints) -> None:
        self._transitions = policy.transitions.detach().cpu()
        self._transitions[-1] = 0
        previous = np.roll(tags, 1)
        previous[offsets[:-1]] = -1
        self._tags, self._weights = torch.from_numpy(tags), torch.from_numpy(weights).float()
        self._transition_scores = self._transitions[torch.from_numpy(previous), self._tags]
        self._sequences = PackedSequences(offsets)

    def __call__(self, emissions: Tensor) -> Tensor:
        return self.compute_terms(emissions) @ self._weights

    def compute_terms(self, emissions: Tensor) -> Tensor:
        """[word]: unweighted terms whose sum over a segment is its loss."""
        scores = emissions.gather(1, self._tags[:, None])[:, 0] + self._transition_scores
        return compute_log_partition(emissions, self._transitions, self._sequences) - scores


def compute_cross_entropy(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """``targets`` are tag ids, or [word, tag] probabilities."""
    return torch.nn.functional.cross_entropy(scores, targets, reduction="none") @ weights


def compute_inclusion_probabilities(odds: np.ndarray, size: int) -> np.ndarray:
    """Return values of at most 1, otherwise in proportion to ``odds``, that sum to ``size``."""
    for _ in range(10):
        odds = (odds * size / odds.sum()).clip(max=1)
    return odds


def sample_balanced(tags: Ints, size: int, random: np.random.Generator) -> Ints:
    """Return ascending indices of labelled words. A tag's share follows the root of its count."""
    positions = np.flatnonzero(tags >= 0)
    odds = np.bincount(tags[positions])[tags[positions]] ** -0.5
    return np.sort(random.choice(positions, min(size, len(positions)), False, odds / odds.sum()))
