"""A stopping criterion: what more answers would gain, judged by how much the last ones changed.

It needs no labels, so it works before any sentence of the check is labelled.
"""

import math
from dataclasses import dataclass

from leaqi_torch.corpus.excerpts import sample_sentences
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.token_features import select_offsets
from leaqi_torch.training.task import Task

HORIZON = 1000  # answers
MIN_GAIN = 0.02
"""The gain in F1 over the horizon below which stopping is advised."""
GROWTH = 1.5
"""A model is compared with the one that had so many times fewer answers."""
_FIRST_MILESTONE, _SAMPLE_WORDS, _MIN_SPAN_COUNT = 20, 20_000, 30
_NET_GAIN = 0.4
"""The most that a change in predictions is taken to gain: many trade one mistake for another."""


@dataclass(frozen=True)
class Change:
    """The share of predictions that changed between ``earlier`` and ``later`` answers."""

    earlier: int
    later: int
    share: float

    def forecast_gain(self, answer_count: int) -> float:
        """Return a high estimate for the horizon, if each equal growth gains as much."""
        return (
            _NET_GAIN * self.share * math.log1p(HORIZON / max(1, answer_count)) / math.log(GROWTH)
        )

    def should_stop(self, answer_count: int) -> bool:
        """A few dozen answers can change nothing by chance, so it never extrapolates far."""
        return 4 * answer_count >= HORIZON and self.forecast_gain(answer_count) < MIN_GAIN


def count_milestones(answer_count: int) -> int:
    """Return how many times the change has been due: at 20 answers, then at each `GROWTH`."""
    return max(0, 1 + math.floor(math.log(max(1, answer_count + 0.5) / _FIRST_MILESTONE, GROWTH)))


def measure_change(earlier: Policy, later: Policy, task: Task) -> float:
    """Return one minus the F1 between two policies' spans, on a fixed sample of the text.

    A model that finds next to nothing has not converged, so missing spans count as changed.
    """
    sentences = sample_sentences(task.corpus, _SAMPLE_WORDS, seed=0)
    offsets = select_offsets(task.words.sequence_offsets, task.corpus.get_positions(sentences))
    old, new = (
        set(
            map(
                tuple,
                task.tagset.find_spans(
                    task.predict_tags(policy, None, sentences)[0], offsets
                ).tolist(),
            )
        )
        for policy in (earlier, later)
    )
    missing = max(0, _MIN_SPAN_COUNT - len(new))
    return (len(old ^ new) + missing) / (len(old) + len(new) + missing)
