"""What trusting the heuristic cost, estimated from the tastes alone."""

import math
from dataclasses import dataclass

import numpy as np

from leaqi_torch.corpus import Ints
from leaqi_torch.training.label_buffer import LabelBuffer, Origin

ALL_TAGS = "all"
MIN_TASTE_COUNT = 8
"""With a smaller effective sample the estimate is unknown."""


@dataclass(frozen=True)
class Estimate:
    """A number of wrong labels, and its 95% interval."""

    wrong: float
    low: int
    high: int

    def __str__(self) -> str:
        return f"about {self.wrong:,.0f} ({self.low:,} to {self.high:,})"


@dataclass(frozen=True)
class Audit:
    tag: str
    """``all``, except in some stored comparisons, which have a row for each tag."""
    trusted: int
    tastes: int
    estimate: Estimate | None
    """``None`` if there were too few tastes."""

    def __str__(self) -> str:
        wrong = f"wrong: {self.estimate}" if self.estimate else "too few tastes to audit them"
        return f"{self.trusted:,}; {wrong}"


def audit_labels(labels: LabelBuffer, heuristic: Ints) -> list[Audit]:
    """One row for the trusted labels of all tags, or none if nothing was trusted."""
    if not (trusted := len(labels.find_positions(Origin.HEURISTIC))):
        return []
    tastes = labels.answered.positions
    tastes = tastes[~np.isnan(labels.taste_probabilities[tastes])]
    wrong, probabilities = (
        labels.tags[tastes] != heuristic[tastes],
        labels.taste_probabilities[tastes],
    )
    return [Audit(ALL_TAGS, trusted, len(tastes), estimate_errors(trusted, wrong, probabilities))]


def estimate_errors(trusted: int, wrong: np.ndarray, probabilities: np.ndarray) -> Estimate | None:
    """How many of the untasted labels are wrong, given each taste's outcome and probability.

    A taste drawn with probability p stands for (1 - p) / p untasted labels. The interval is Clopper
    and Pearson's at the effective sample size of those weights (Korn and Graubard 1998), widened
    because the untasted labels are themselves a finite sample.
    """
    from scipy.special import betaincinv

    weights = (1 - probabilities) / probabilities
    size = weights.sum() ** 2 / max(np.square(weights).sum(), 1e-12)
    if size < MIN_TASTE_COUNT - 1e-6:
        return None
    rate = float(weights[wrong].sum() / weights.sum())
    size = 1 / (1 / size + 1 / trusted)
    bad, good = rate * size, (1 - rate) * size
    low = betaincinv(bad, good + 1, 0.025) if bad > 0 else 0
    high = betaincinv(bad + 1, good, 0.975) if good > 0 else 1
    return Estimate(rate * trusted, math.floor(low * trusted), math.ceil(high * trusted))
