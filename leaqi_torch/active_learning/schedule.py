"""The interface between the learner and the stream and pool schedules."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.active_learning.settings import Settings
from leaqi_torch.corpus import Ints
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.training.finetuning import OnlineFinetuner
from leaqi_torch.training.label_buffer import LabelBuffer
from leaqi_torch.training.task import Mask, Task


class RollIn(NamedTuple):
    """The states that the policy reached in some sentences."""

    sentences: Ints
    positions: Ints
    probabilities: Tensor  # [position, tag], on the CPU; empty if the strategy ignores them


@dataclass(kw_only=True)
class Schedule(ABC):
    """Decides which states need a label, and keeps a policy up to date to decide that with."""

    task: Task
    settings: Settings
    labels: LabelBuffer
    is_open: Mask
    """The words that are neither labelled nor already asked about."""
    start: Policy
    random: np.random.Generator
    finetuner: OnlineFinetuner | None = None

    def __post_init__(self) -> None:
        self.policy, self.strategy = self.start, self.settings.query_strategy
        self.is_read = np.zeros(self.task.corpus.sentence_count, dtype=bool)
        """The sentences that the policy has rolled in over."""

    @abstractmethod
    def roll_in(self) -> RollIn | None:
        """Run the policy over the round's sentences. ``None`` when there are no more."""

    @abstractmethod
    def select(self, states: RollIn) -> Ints:
        """Return the open words among these that need a label."""

    @abstractmethod
    def update(self) -> None:
        """Let the policy learn from the labels so far."""

    def partition(self, selected: Ints, agreement: np.ndarray) -> tuple[Ints, Ints]:
        """Return the words to ask about and those to trust, given the probability of agreement."""
        agrees = agreement > self.settings.trust
        return selected[~agrees], selected[agrees]

    @property
    def max_taste_count(self) -> int | None:
        return None


def compute_margins(probabilities: Tensor) -> np.ndarray:
    """Return the gap between each row's two highest probabilities."""
    best = torch.nn.functional.pad(probabilities, (0, 1)).topk(2).values
    return (best[:, 0] - best[:, 1]).numpy()
