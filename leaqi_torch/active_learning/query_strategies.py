"""The query strategies: which states each selects, and whose labels it takes for them."""

from dataclasses import dataclass
from enum import Enum, auto


class Selection(Enum):
    UNCERTAIN_STATES = auto()
    EVERY_STATE = auto()
    SENTENCES = auto()
    """Whole ones, the least confident per word first (MNLP, Shen et al. 2018)."""


@dataclass(frozen=True)
class Strategy:
    """Which states need a label, and whose label they take."""

    selection: Selection
    asks_expert: bool = True
    takes_heuristic_labels: bool = False

    @property
    def learns_difference(self) -> bool:
        """With two sources of labels, the difference classifier chooses between them."""
        return self.asks_expert and self.takes_heuristic_labels

    @property
    def is_selective(self) -> bool:
        return self.selection is not Selection.EVERY_STATE


STRATEGIES = {
    "leaqi": Strategy(Selection.UNCERTAIN_STATES, takes_heuristic_labels=True),
    "active": Strategy(Selection.UNCERTAIN_STATES),
    "dagger": Strategy(Selection.EVERY_STATE),
    "heuristic": Strategy(Selection.EVERY_STATE, asks_expert=False, takes_heuristic_labels=True),
    "sentence": Strategy(Selection.SENTENCES),
}
