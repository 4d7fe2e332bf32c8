"""The likelihood of scattered labels, against a sum over every tag sequence."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch

from leaqi_torch import TagSet
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.token_features import TokenFeatures
from leaqi_torch.training.losses import SegmentLoss, find_segments

TAGSET = TagSet(("A", "B"))
POLICY = Policy.create(TokenFeatures(torch.zeros(1, 8), np.arange(2), np.arange(2)), TAGSET)
TAGS, STARTS = TAGSET.ids(["O", "B-A", "I-A", "O", "I-B", "B-B", "B-A"]), np.array([0, 4, 5])


@pytest.mark.parametrize(
    ("tags", "positions", "weights", "starts"),
    [
        ("O O B-A I-A O O", [0, 1, 2, 3, 4, 5], 1, [0, 1, 5]),
        ("B-A I-A I-A", [0, 1, 3], 1, [0, 2]),
        ("B-A O", [9, 10], 1, [0, 1]),  # a sentence ends between them
        ("O I-A I-B", [0, 1, 2], 1, [0, 1, 2]),
        ("B-A I-A O", [0, 1, 2], [1, 0.3, 0.3], [0, 1]),
    ],
)
def test_segments(tags, positions, weights, starts):
    tags, weights = TAGSET.ids(tags.split()), np.ones(len(positions)) * weights
    found = find_segments(np.array(positions), tags, weights, np.array([0, 10, 20]), TAGSET)
    assert found.tolist() == [*starts, len(tags)]


def score_path(emissions, tags):
    transitions = sum(POLICY.transitions[a, b] for a, b in pairwise(tags))
    return transitions + emissions[range(len(tags)), tags].sum()


def test_the_loss_and_its_gradient():
    emissions, weights = torch.randn(7, 5, requires_grad=True), np.array([1.0] * 4 + [0.3, 2, 2])
    expected = 0
    for a, b in pairwise([*STARTS, 7]):
        every = torch.stack(
            [score_path(emissions[a:b], t) for t in product(range(5), repeat=b - a)]
        )
        expected += weights[a] * (every.logsumexp(0) - score_path(emissions[a:b], TAGS[a:b]))
    loss = SegmentLoss(POLICY, TAGS, weights, np.append(STARTS, 7))(emissions)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, emissions) for value in (loss, expected))
    )
