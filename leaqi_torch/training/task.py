"""All that a learner may know before it asks, and a policy's predictions for that text."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leaqi_torch.corpus import Corpus, Ints, TagSet
from leaqi_torch.modeling.crf import PackedSequences, clamp_emissions, run_forward_backward
from leaqi_torch.modeling.decoding import Floats, decode
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.token_features import TokenFeatures, select_offsets
from leaqi_torch.training.configuration import LearnerConfig

Mask = NDArray[np.bool_]


class ZeroShotLabels(NamedTuple):
    """Soft tags from the labels' names, descriptions and examples. They cost no query."""

    positions: Ints
    tags: Tensor  # [position, tag]


class IsolatedSentences(NamedTuple):
    """Some of a corpus's sentences, each encoded without the rest of its record."""

    positions: Ints
    words: TokenFeatures


@dataclass(frozen=True, kw_only=True)
class Task:
    corpus: Corpus
    """It has no gold tags."""
    tagset: TagSet
    words: TokenFeatures
    heuristic: Ints
    """The heuristic's tag id for each word, or ``NO_TAG``."""
    heuristic_confidence: NDArray[np.float32] | None = None
    """The probability that the heuristic gives its own tag; NaN where it gives none."""
    follows_hints: bool = False
    """Whether the hints are a full tagger's, which the policy copies until answers disagree."""
    askable: Mask | None = None
    """The words that may be asked about or take the heuristic's tag; by default all."""
    zero_shot_labels: ZeroShotLabels | None = None
    encode_isolated: Callable[[], IsolatedSentences | None] = lambda: None
    """Only the final fit calls it."""
    config: LearnerConfig = field(default_factory=LearnerConfig)

    def __post_init__(self) -> None:
        if self.corpus.tags is not None:
            raise ValueError("A learner must not see gold tags: pass corpus.unlabelled().")

    @torch.no_grad()
    def compute_marginals(self, policy: Policy, known: Ints, sentences: Ints) -> Tensor:
        """[word of ``sentences``, tag], on the CPU, given the tags ``known`` for the corpus."""
        emissions, offsets = self._compute_emissions(policy, known, sentences)
        return run_forward_backward(
            emissions, policy.transitions, PackedSequences(offsets)
        ).marginals

    @torch.no_grad()
    def predict_tags(
        self, policy: Policy, known: Ints | None, sentences: Ints
    ) -> tuple[Ints, Floats]:
        """Return the sentences' tags and span scores, given the tags ``known`` for the corpus."""
        emissions, offsets = self._compute_emissions(policy, known, sentences)
        return decode(
            emissions, policy.transitions, offsets, self.tagset, policy.config.span_threshold
        )

    def _compute_emissions(
        self, policy: Policy, known: Ints | None, sentences: Ints
    ) -> tuple[Tensor, Ints]:
        positions = self.corpus.get_positions(sentences)
        emissions = policy(self.words, positions).cpu()
        if known is not None:
            emissions = clamp_emissions(emissions, known[positions])
        return emissions, select_offsets(self.words.sequence_offsets, positions)


def split_batches(sentences: Ints, size: int = 2000) -> list[Ints]:
    """So that memory does not grow with the corpus times its tags."""
    return np.split(sentences, range(size, len(sentences), size))
