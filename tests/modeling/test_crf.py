from itertools import pairwise, product

import numpy as np
import pytest
import torch

from leaqi_torch import TagSet
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.modeling.crf import (
    PackedSequences,
    compute_partial_label_loss,
    compute_soft_label_loss,
    roll_in,
    run_forward_backward,
)
from leaqi_torch.modeling.decoding import decode, find_likely_spans

TAGSET = TagSet(("LOC", "PER"))
START = len(TAGSET)


def random_scores(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    emissions = 2 * torch.randn(sum(lengths), START, generator=generator)
    transitions = torch.randn(START + 1, START, generator=generator)
    transitions[~TAGSET.transitions] = -torch.inf
    return emissions, transitions, PackedSequences(compute_offsets(lengths))


@pytest.mark.parametrize("seed", range(4))
def test_batched_roll_in_equals_word_by_word(seed):
    lengths = np.random.default_rng(seed).integers(1, 15, 12).tolist()
    emissions, transitions, packed = random_scores(lengths, seed)
    expected = []
    for sentence in emissions.split(lengths):
        previous = START
        for scores in sentence:
            expected.append(previous)
            valid = np.flatnonzero(TAGSET.transitions[previous])
            previous = max(valid, key=lambda tag: scores[tag] + transitions[expected[-1], tag])
    assert roll_in(emissions, transitions, packed).tolist() == expected


@pytest.mark.parametrize("seed", range(3))
def test_marginals_and_span_probabilities_equal_brute_force(seed):
    lengths = [3, 1, 4, 2]
    emissions, transitions, packed = random_scores(lengths, seed)
    offsets = compute_offsets(lengths)
    marginals, spans = np.zeros(emissions.shape), {}
    e, t = emissions.numpy(), transitions.numpy()
    for start, stop in pairwise(offsets):
        paths = np.array(list(product(range(START), repeat=stop - start)))
        at = np.arange(start, stop)
        odds = np.exp([(e[at, p] + t[[START, *p[:-1]], p]).sum() for p in paths])
        for path, p in zip(paths, odds / odds.sum(), strict=True):
            marginals[at, path] += p
            for a, b, label in TAGSET.find_spans(path, np.array([0, len(path)])).tolist():
                spans[a + start, b + start, label] = spans.get((a + start, b + start, label), 0) + p

    posterior = run_forward_backward(emissions, transitions, packed)
    np.testing.assert_allclose(posterior.marginals, marginals, atol=1e-5)
    found, probabilities = find_likely_spans(posterior, transitions, offsets, TAGSET, 0.05)
    expected = {span: p for span, p in spans.items() if p > 0.05}
    found = dict(zip(map(tuple, found.tolist()), probabilities, strict=True))
    assert found == pytest.approx(expected, abs=1e-5)


def test_decoded_tags_are_valid_and_adjacent_spans_stay_apart():
    _, transitions, _ = random_scores([1], 0)
    expected = TAGSET.ids(["B-PER", "I-PER", "B-PER", "O", "B-LOC", "I-LOC"])
    emissions = 30 * torch.eye(START)[expected]
    emissions[5, expected[4]] = 15
    ids, scores = decode(emissions, transitions, np.array([0, 5, 6]), TAGSET, 0.35)
    assert TAGSET.names(ids) == ["B-PER", "I-PER", "B-PER", "O", "B-LOC", "B-LOC"]
    assert scores[[0, 2, 4, 5]].min() > 0.99


def test_the_likelihood_of_partial_tags_equals_brute_force():
    torch.manual_seed(0)
    emissions, known = 3 * torch.randn(5, 5), torch.tensor([1, -1, 0, -1, 4])
    transitions = torch.randn(6, 5).masked_fill(
        ~torch.from_numpy(TagSet(("A", "B")).transitions), -torch.inf
    )
    inputs, expected = [emissions.requires_grad_(), transitions.requires_grad_()], 0
    for words in [0, 1, 2], [3, 4]:
        paths = torch.cartesian_prod(*[torch.arange(5)] * len(words))
        before = torch.cat([torch.full((len(paths), 1), 5), paths[:, :-1]], 1)
        scores = (emissions[words, paths] + transitions[before, paths]).sum(1)
        fits = ((paths == known[words]) | (known[words] < 0)).all(1)
        expected += scores.logsumexp(0) - scores[fits].logsumexp(0)
    packed = PackedSequences(compute_offsets([3, 2]))
    loss = 3 * compute_partial_label_loss(emissions, transitions, packed, known.numpy())
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs) for value in (loss, expected)))


def test_a_long_sequence_takes_bounded_steps_and_keeps_its_marginals():
    emissions, transitions, packed = random_scores([1000, 3], 0)
    weights, likelihoods = transitions.double().exp(), emissions[:1000].double().softmax(1)
    forward, backward = [weights[-1] * likelihoods[0]], [torch.ones(START).double()]
    for earlier, later in zip(likelihoods[1:], likelihoods.flip(0), strict=False):
        forward.append(forward[-1] / forward[-1].sum() @ weights[:-1] * earlier)
        backward.append(weights[:-1] @ (backward[-1] / backward[-1].sum() * later))
    expected = torch.stack(forward) * torch.stack(backward[::-1])
    marginals = run_forward_backward(emissions, transitions, packed).marginals[:1000]
    assert len(packed.steps) == 256
    torch.testing.assert_close(marginals, (expected / expected.sum(1, keepdim=True)).float())


def test_a_fixed_span_is_kept_exactly_whatever_the_scores():
    _, transitions, _ = random_scores([1], 0)
    emissions = 20 * torch.eye(START)[TAGSET.ids(["B-PER", "O", "I-LOC", "I-LOC"])]
    fixed = TAGSET.ids([None, "B-LOC", "I-LOC", None])
    ids, _ = decode(emissions, transitions, np.array([0, 4]), TAGSET, 0.35, fixed=fixed)
    assert TAGSET.names(ids)[:3] == ["B-PER", "B-LOC", "I-LOC"]
    assert TAGSET.names(ids)[3] != "I-LOC"


def test_covering_keeps_a_word_whose_label_is_uncertain():
    transitions = torch.zeros(START + 1, START).masked_fill(
        ~torch.tensor(TAGSET.transitions), -torch.inf
    )
    emissions = torch.tensor([[0.4, 0.31, 0, 0.29, 0], [0.99, 0.01, 0, 0, 0]]).log()
    arguments = emissions, transitions, np.array([0, 2]), TAGSET, 0.35
    assert TAGSET.names(decode(*arguments)[0]) == ["O", "O"]
    assert TAGSET.names(decode(*arguments, cover=True)[0]) == ["B-LOC", "O"]


def test_the_soft_loss_of_certain_targets_is_the_labelled_loss():
    emissions, transitions, packed = random_scores([3, 2], seed=0)
    tags = TAGSET.ids(["B-LOC", "I-LOC", "O", "B-PER", "B-LOC"])
    soft = compute_soft_label_loss(emissions, transitions, packed, torch.eye(START)[tags])
    assert soft == pytest.approx(compute_partial_label_loss(emissions, transitions, packed, tags))
