"""A linear-chain CRF over many sequences at once.

``emissions`` is [word, tag]. ``transitions`` is [previous tag, tag]; its extra last row is the
start of a sequence, and forbidden transitions are ``-inf``. The recursions are sequential and tiny,
so they run in NumPy on the host: a GPU sees one transfer each way, whatever the sequence length.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.corpus import Ints
from leaqi_torch.corpus.corpus import compute_offsets, concatenate_ranges

EPSILON = 1e-30
_WINDOW_SIZE, _WINDOW_MARGIN = 192, 32  # words


class PackedSequences:
    """A time-major order of words: all first words, then all second words, and so on.

    Longer sequences come first, so each step continues the first rows of the step before. A
    sequence of more than 192 words is read in windows with 32 words of context on each side, which
    bounds the number of steps.
    """

    def __init__(self, offsets: Ints) -> None:
        self.offsets = offsets
        counts = -(-np.diff(offsets) // _WINDOW_SIZE)
        lower, upper = offsets[:-1].repeat(counts), offsets[1:].repeat(counts)
        kept = lower + _WINDOW_SIZE * concatenate_ranges(np.zeros_like(counts), counts)
        starts = np.maximum(lower, kept - _WINDOW_MARGIN)
        lengths = np.minimum(upper, kept + _WINDOW_SIZE + _WINDOW_MARGIN) - starts
        by_length = np.argsort(-lengths, kind="stable")
        sizes = len(lengths) - np.bincount(lengths, minlength=1).cumsum()[:-1]
        step_offsets, kept_counts = compute_offsets(sizes), np.diff(kept, append=offsets[-1])
        ranks = concatenate_ranges(np.zeros_like(sizes), sizes)
        self._words = starts[by_length][ranks] + np.arange(len(sizes)).repeat(sizes)
        steps = np.arange(offsets[-1]) - starts.repeat(kept_counts)
        self._rows = step_offsets[steps] + by_length.argsort().repeat(kept_counts)
        self.steps = list(map(slice, step_offsets[:-1].tolist(), step_offsets[1:].tolist()))
        """The packed rows of each time step."""

    def pack(self, values: Tensor) -> np.ndarray:
        return values.detach().cpu().numpy().take(self._words, 0)

    def unpack(self, packed: np.ndarray) -> Tensor:
        return torch.from_numpy(packed.take(self._rows, 0))


class Posterior(NamedTuple):
    """The result of forward-backward, on the CPU. Each is [word, tag], up to a factor per word."""

    forward: Tensor
    """The weight of each tag given the earlier words."""
    backward: Tensor
    """The likelihood of each tag given this word and the later ones."""

    @property
    def marginals(self) -> Tensor:
        return normalize_rows(self.forward * self.backward)


def normalize_rows(rows: Tensor) -> Tensor:
    return rows / (rows.sum(1, keepdim=True) + EPSILON)


def compute_likelihoods(emissions: Tensor) -> Tensor:
    """The floor keeps a sequence whose fixed tags contradict each other from having no weight."""
    return emissions.softmax(1) + EPSILON**0.5


def run_forward_backward(
    emissions: Tensor, transitions: Tensor, sequences: PackedSequences
) -> Posterior:
    weights = transitions.detach().exp().cpu().numpy()
    backward = sequences.pack(compute_likelihoods(emissions))
    forward, ones = np.empty_like(backward), np.ones_like(weights[:-1, :1])
    message = np.broadcast_to(weights[-1], backward.shape)
    for step in sequences.steps:
        forward[step] = message[: step.stop - step.start]
        joint = forward[step] * backward[step]
        message = joint @ weights[:-1] / (joint @ ones + EPSILON)
    for step, later in zip(sequences.steps[-2::-1], sequences.steps[:0:-1], strict=True):
        continued = backward[step][: later.stop - later.start]
        continued *= backward[later] @ weights[:-1].T
        continued /= continued @ ones + EPSILON
    return Posterior(sequences.unpack(forward), sequences.unpack(backward))


def roll_in(emissions: Tensor, transitions: Tensor, sequences: PackedSequences) -> Tensor:
    """[word]: the previous tag under greedy decoding; the start row for a first word."""
    scores, transition_scores = sequences.pack(emissions), transitions.detach().cpu().numpy()
    tags = np.full(len(scores), len(transitions) - 1)
    previous = np.empty_like(tags)
    for step in sequences.steps:
        previous[step] = tags[: step.stop - step.start]
        tags = (scores[step] + transition_scores[previous[step]]).argmax(1)
    return sequences.unpack(previous)


def compute_log_partition(
    emissions: Tensor, transitions: Tensor, sequences: PackedSequences
) -> Tensor:
    """[word]: terms whose sum over a sequence is the log of the weight of all its tag sequences.

    It is differentiable where the terms of each sequence have equal weight in the loss.
    """
    return _LogPartition.apply(emissions, transitions, sequences)


class _LogPartition(torch.autograd.Function):
    """Its gradients are the marginals of tags and of tag pairs, which forward-backward has."""

    @staticmethod
    def forward(ctx: Any, emissions: Tensor, transitions: Tensor, sequences: Any) -> Tensor:
        scores, ctx.transitions = emissions.cpu(), transitions.cpu()
        ctx.posterior = run_forward_backward(scores, ctx.transitions, sequences)
        ctx.joint, ctx.sequences = ctx.posterior.forward * compute_likelihoods(scores), sequences
        return (ctx.joint.sum(1).log() + scores.logsumexp(1)).to(emissions.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (forward, backward), pair_counts = ctx.posterior, None
        scale = gradient.cpu()[:, None] / ((forward * backward).sum(1, keepdim=True) + EPSILON)
        if ctx.needs_input_grad[1]:
            previous = _shift_to_previous(normalize_rows(ctx.joint), ctx.sequences)
            pair_counts = previous.T @ (backward * scale) * ctx.transitions.exp()
            pair_counts = pair_counts.to(gradient.device)
        return (forward * backward * scale).to(gradient.device), pair_counts, None


def _shift_to_previous(probabilities: Tensor, sequences: PackedSequences) -> Tensor:
    """[word, previous tag or start], from [word, tag] on the CPU."""
    previous = torch.nn.functional.pad(probabilities.roll(1, 0), (0, 1))
    previous[torch.from_numpy(sequences.offsets[:-1])] = torch.eye(previous.shape[1])[-1]
    return previous


def compute_soft_label_loss(
    emissions: Tensor, transitions: Tensor, sequences: PackedSequences, targets: Tensor
) -> Tensor:
    """The cross-entropy per word with independent [word, tag] ``targets``, all on the CPU.

    It has no gradient for ``transitions``, and ignores the forbidden pairs of targets.
    """
    transitions = transitions.detach().cpu()
    pair_scores = _shift_to_previous(targets, sequences) @ transitions.nan_to_num(neginf=0)
    scores = ((emissions + pair_scores) * targets).sum(1)
    return (compute_log_partition(emissions, transitions, sequences) - scores).mean()


def clamp_emissions(emissions: Tensor, tags: Ints) -> Tensor:
    """Leave each word of a known tag only that tag. ``NO_TAG`` marks the other words."""
    known = torch.from_numpy(tags).to(emissions.device)[:, None]
    is_other = (known >= 0) & (known != torch.arange(emissions.shape[1], device=known.device))
    return emissions.masked_fill(is_other, -torch.inf)


def compute_partial_label_loss(
    emissions: Tensor, transitions: Tensor, sequences: PackedSequences, tags: Ints
) -> Tensor:
    """The negative log-likelihood of all sequences that have these tags, per labelled word."""
    clamped = compute_log_partition(clamp_emissions(emissions, tags), transitions, sequences)
    losses = compute_log_partition(emissions, transitions, sequences) - clamped
    return losses.sum() / max(1, int((tags >= 0).sum()))
