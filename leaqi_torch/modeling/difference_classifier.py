"""The difference classifier: the head that predicts whether the expert and the heuristic agree."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from leaqi_torch.modeling.policy import Policy, select_first_tags


class DifferenceClassifier(nn.Module):
    """One logistic regression per heuristic tag, around one that all tags share.

    It reads the word in context and the policy's confidence in the heuristic's tag. Untrained, it
    gives one half everywhere, which is below any threshold of trust.
    """

    scales: Tensor  # [2]: of the confidence and of the bias, relative to the word's features

    def __init__(self, *, weight: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)  # [1 + tag, context feature + 2]
        self.register_buffer("scales", scales)

    @classmethod
    def create(cls, policy: Policy, scales: tuple[float, float] = (0.2, 1.5)) -> Self:
        """Return an untrained classifier for the tags and the features of ``policy``."""
        weight = policy.weight.new_zeros(len(policy.allowed), policy.guide.shape[1] + 2)
        return cls(weight=weight, scales=torch.tensor(scales).to(weight))

    def forward(self, context: Tensor, confidence: Tensor, tags: Tensor) -> Tensor:
        """[word]: the log-odds that the expert agrees with the heuristic's ``tags``.

        ``context`` is from `compute_context`, and ``confidence`` the policy's log-odds of the tags.
        """
        return self.combine_heads(self.compute_inputs(context, confidence) @ self.weight.T, tags)

    def compute_inputs(self, context: Tensor, confidence: Tensor) -> Tensor:
        extra = torch.stack([confidence, torch.ones_like(confidence)], 1) * self.scales
        return torch.cat([context, extra], 1)

    @staticmethod
    def combine_heads(logits: Tensor, tags: Tensor) -> Tensor:
        return logits[:, 0] + (logits[:, 1:] * one_hot(tags, logits.shape[1] - 1)).sum(1)

    def merge_tags(self, tag_map: Tensor) -> Self:
        """Return the classifier for the tags of `Policy.merge_tags`."""
        shared, by_tag = self.weight.detach().split([1, len(tag_map)])
        weight = torch.cat([shared, select_first_tags(tag_map) @ by_tag])
        return type(self)(weight=weight, scales=self.scales)
