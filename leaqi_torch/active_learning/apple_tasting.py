"""Apple tasting: asking at times where the heuristic is trusted, to detect misplaced trust."""

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.active_learning.settings import Tasting
from leaqi_torch.corpus import Ints

Floats = NDArray[np.float64]


class Taster:
    """STAP (Helmbold, Littlestone and Long 2000), with counters per heuristic tag."""

    def __init__(self, tag_count: int, rule: Tasting, random: np.random.Generator) -> None:
        self._rule, self._random = rule, random
        self._agreement_counts, self._mistake_counts, self._answer_counts = np.zeros(
            (3, tag_count), np.int64
        )

    def draw(self, tags: Ints, max_count: int | None = None) -> tuple[NDArray[np.bool_], Floats]:
        """Return which of these predicted agreements to taste, and each one's probability."""
        probabilities = self._compute_probabilities(tags)
        self.count_agreements(tags)
        if max_count is None:
            return self._random.random(len(tags)) < probabilities, probabilities
        # Systematic sampling in random order keeps each probability, and caps the number drawn.
        probabilities = probabilities * min(1, max_count / max(probabilities.sum(), 1e-9))
        order = self._random.permutation(len(tags))
        counts = np.floor(self._random.random() + np.append(0, probabilities[order].cumsum()))
        return (np.diff(counts) > 0)[np.argsort(order)], probabilities

    def count_agreements(self, tags: Ints) -> None:
        np.add.at(self._agreement_counts, tags, 1)

    def count_answers(self, tags: Ints, is_mistake: NDArray[np.bool_]) -> None:
        """Count expert answers by their heuristic tag, and the tastes that disagreed."""
        np.add.at(self._answer_counts, tags, 1)
        np.add.at(self._mistake_counts, tags[is_mistake], 1)

    def _compute_probabilities(self, tags: Ints) -> Floats:
        if self._rule == "none":
            return np.zeros(len(tags))
        counts, exponent = self._agreement_counts[tags] + count_prior_duplicates(tags), np.ones(1)
        if self._rule == "skewed":  # r <= rate for r ~ Beta(1 - w, 1), whose CDF is x ** (1 - w)
            counts = self._answer_counts[tags]
            share = counts / max(1, int(self._answer_counts.sum()))
            exponent = np.where(share == 1, 1, 1 - share)
        rates = np.sqrt((self._mistake_counts[tags] + 1) / np.maximum(counts, 1))
        return np.minimum(1, rates) ** exponent


def count_prior_duplicates(values: Ints) -> Ints:
    """For each entry, return how many entries before it are equal to it."""
    order = np.argsort(values, kind="stable")
    ranks = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks[np.argsort(order)]
