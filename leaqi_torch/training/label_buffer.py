"""The aggregated data set: every label collected so far, and where it came from."""

from enum import IntEnum

import numpy as np

from leaqi_torch.corpus import NO_TAG, Ints


class Origin(IntEnum):
    NONE = 0
    EXPERT = 1
    """An answer to a question: one query."""
    HEURISTIC = 2
    GIVEN = 3
    """Supplied or volunteered by the user."""


class ReplayBuffer:
    """Positions in the order first added, with cheap appends and random draws."""

    def __init__(self, word_count: int) -> None:
        self._positions = np.empty(word_count, dtype=np.int64)
        self._is_present = np.zeros(word_count, dtype=bool)
        self._size = self._replayed_count = 0

    @property
    def positions(self) -> Ints:
        return self._positions[: self._size]

    def add(self, positions: Ints) -> None:
        new = positions[~self._is_present[positions]]
        new = new[np.sort(np.unique(new, return_index=True)[1])]
        self._is_present[new] = True
        self._positions[self._size : self._size + len(new)] = new
        self._size += len(new)

    def sample(self, size: int, random: np.random.Generator) -> Ints:
        """At most ``size`` positions: up to half are new since the last call, the rest random."""
        first_new = max(self._replayed_count, self._size - size // 2)
        new, self._replayed_count = self.positions[first_new:], self._size
        old = random.choice(first_new, min(first_new, size - len(new)), replace=False)
        return np.concatenate([new, self.positions[old]])


class LabelBuffer:
    """Arrays over the corpus's words."""

    def __init__(self, word_count: int) -> None:
        self.tags = np.full(word_count, NO_TAG, dtype=np.int64)
        self.origins = np.zeros(word_count, dtype=np.int8)
        self.taste_probabilities = np.full(word_count, np.nan)
        """For a word that was tasted, the probability that it would be."""
        self.previous_tags = np.zeros(word_count, dtype=np.int64)
        """The tag that the policy gave the word before, when this word was selected."""
        self.confidence = np.zeros(word_count, dtype=np.float32)
        """The policy's log-odds of the heuristic's tag, when this word was selected."""
        self.labelled, self.answered = ReplayBuffer(word_count), ReplayBuffer(word_count)

    def add(self, positions: Ints, tags: Ints, origin: Origin) -> None:
        """A word that was answered stays a query when its tag is corrected."""
        self.tags[positions] = tags
        self.origins[positions[self.origins[positions] != Origin.EXPERT]] = origin
        self.labelled.add(positions)
        if origin is Origin.EXPERT:
            self.answered.add(positions)

    @property
    def certain_tags(self) -> Ints:
        """The tags that came from the expert or the user, and elsewhere ``NO_TAG``."""
        return np.where(self.origins == Origin.HEURISTIC, NO_TAG, self.tags)

    def count_agreements(self, heuristic: Ints, *, spans: bool) -> tuple[int, int]:
        """Return how many answers agree with ``heuristic``, and how many were compared.

        Agreeing on ``O`` does not count, or a heuristic that never fires would look faultless.
        """
        expert, heuristic = self.tags[self.answered.positions], heuristic[self.answered.positions]
        is_compared = (heuristic != NO_TAG) & ((expert > 0) | (heuristic > 0) | (not spans))
        return int((expert == heuristic)[is_compared].sum()), int(is_compared.sum())

    def find_positions(self, origin: Origin) -> Ints:
        return np.flatnonzero(self.origins == origin)
