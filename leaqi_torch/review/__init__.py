"""Find the labels that are most likely to be wrong."""

from leaqi_torch.review.ranking import Suspect, find_suspects

__all__ = ["Suspect", "find_suspects"]
