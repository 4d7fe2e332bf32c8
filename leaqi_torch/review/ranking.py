"""Rank labels by how strongly a model that did not see their sentence prefers something else."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from leaqi_torch.corpus import NO_TAG, Ints, TagSet
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.evaluation.differences import WordSpan, extent
from leaqi_torch.modeling.configuration import PolicyConfig
from leaqi_torch.modeling.crf import PackedSequences, run_forward_backward
from leaqi_torch.modeling.decoding import find_likely_spans
from leaqi_torch.modeling.policy import gather_context
from leaqi_torch.modeling.quantization import multiply_transposed
from leaqi_torch.training.task import Task

_CHUNK_SIZE = 2048  # words
Spans = list[list[int]]
Dispute = tuple[float, Spans, Spans]
"""A score, the given spans and the suggested ones, each as start, end and label index."""


class ReviewConfig(NamedTuple):
    """Tuned on other text than the benchmark reports on."""

    fold_count: int = 20
    ridge_penalty: float = 0.3
    evidence_weights: tuple[float, ...] = (4.0, 0.5, 0.5, 0.5)
    """The prior weights of the ridge scores, and of the tag counts of a word and its bigrams."""
    calibration_size: int = 20_000
    continuation_score: float = 1.0
    """This and ``adjacency_score`` are the CRF's transition scores within and between spans."""
    adjacency_score: float = -1.0
    spurious_span_odds: float = 0.05
    """This and ``wrong_end_odds`` are relative to the odds that an annotator misses a span."""
    wrong_end_odds: float = 0.3
    min_probability: float = 0.05
    min_score: float = 0.2


class Suspect(NamedTuple):
    """The words of one sentence that cover both the given and the suggested spans."""

    start: int
    end: int
    given: str | None
    suggested: str | None
    score: float
    """Between 0 and 1. It ranks, and is no probability."""
    given_spans: tuple[WordSpan, ...]
    suggested_spans: tuple[WordSpan, ...]


@torch.no_grad()
def find_suspects(task: Task, tags: Ints, config: ReviewConfig | None = None) -> list[Suspect]:
    """Return disjoint suspects among ``tags``, the most doubtful first."""
    corpus, tagset, config = task.corpus, task.tagset, config or ReviewConfig()
    sentences = np.unique(corpus.find_sentences(np.flatnonzero(tags != NO_TAG)))
    if len(sentences) < 2 or len(tagset) < 2:
        return []
    positions = corpus.get_positions(sentences)
    lengths, tags = np.diff(corpus.sentence_offsets)[sentences], tags[positions]
    folds = np.repeat(np.arange(len(sentences)) % config.fold_count, lengths)
    emissions = _calibrate(compute_evidence(task, positions, tags, folds, config), tags, config)
    if tagset.spans:
        disputes = _dispute_spans(emissions, tags, compute_offsets(lengths), tagset, config)
    else:
        disputes = _dispute_words(emissions, tags, config)
    is_taken, suspects = np.zeros(len(positions), dtype=bool), []
    for score, *sides in sorted(disputes, key=lambda dispute: -dispute[0]):
        start, end = extent(sides[0] + sides[1])
        if score >= config.min_score and not is_taken[start:end].any():
            is_taken[start:end], shift = True, int(positions[start]) - start
            old, new = (
                tuple((a + shift, b + shift, tagset.labels[i]) for a, b, i in s) for s in sides
            )
            labels = old[0][2] if old else None, new[0][2] if new else None
            suspects.append(Suspect(start + shift, end + shift, *labels, score, old, new))
    return suspects


def compute_evidence(
    task: Task, positions: Ints, tags: Ints, folds: Ints, config: ReviewConfig
) -> Tensor:
    """[kind of evidence, word, tag], from the other folds: ridge scores, and the log counts of the
    tags of the same word: anywhere, after the same word, and before the same word."""
    targets = one_hot(torch.from_numpy(tags - NO_TAG), len(task.tagset) + 1)[:, 1:].float()

    def count_tags(groups: Ints) -> Tensor:
        index = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
        return torch.zeros_like(targets).index_add_(0, index, targets)[index]

    ids: dict[str, int] = {}
    words = np.array(
        [ids.setdefault(task.corpus.words[p].casefold(), len(ids) + 1) for p in positions]
    )
    _, exists = task.words.find_neighbours(positions)
    neighbours = 0, np.roll(words, 1) * exists[1], np.roll(words, -1) * exists[2]
    forms = (words * (len(ids) + 1) + neighbour for neighbour in neighbours)
    counts = [(count_tags(f) - count_tags(f * config.fold_count + folds)).log1p() for f in forms]
    return torch.stack([_cross_validate_ridge(task, positions, targets, folds, config), *counts])


def _cross_validate_ridge(
    task: Task, positions: Ints, targets: Tensor, folds: Ints, config: ReviewConfig
) -> Tensor:
    """Each fold's normal equations are those of all words, minus its own terms."""

    def iterate_inputs(is_selected: np.ndarray) -> Iterator[tuple[Ints, Tensor]]:
        for rows in np.split(
            np.flatnonzero(is_selected), range(_CHUNK_SIZE, is_selected.sum(), _CHUNK_SIZE)
        ):
            yield rows, gather_context(PolicyConfig(), task.words, positions[rows])

    def compute_moments(is_selected: np.ndarray) -> Tensor:
        pairs = iterate_inputs(is_selected & targets.any(1).numpy())
        terms = (
            multiply_transposed(torch.cat([x.T, targets[rows].T.to(x)]), x.T) for rows, x in pairs
        )
        return reduce(torch.add, terms)

    tag_count, scores = targets.shape[1], torch.empty_like(targets)
    moments = torch.stack([compute_moments(folds == fold) for fold in range(folds.max() + 1)])
    total = moments.sum(0)
    total.diagonal().add_(config.ridge_penalty)
    for fold, others in enumerate(total - moments):
        weights = torch.cholesky_solve(
            others[-tag_count:].T, torch.linalg.cholesky(others[:-tag_count])
        )
        for rows, inputs in iterate_inputs(folds == fold):
            scores[rows] = (inputs @ weights).cpu()
    return scores


def _calibrate(evidence: Tensor, tags: Ints, config: ReviewConfig) -> Tensor:
    """Return logits from a weight per kind of evidence and a bias per tag: too few parameters to
    memorise a label."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(tags != NO_TAG))
    rows = rows[: config.calibration_size]
    sample, targets = evidence[:, torch.from_numpy(rows)], torch.from_numpy(tags[rows])
    prior = torch.tensor(config.evidence_weights)
    weights, biases = (torch.zeros(size, requires_grad=True) for size in evidence.shape[::2])
    optimiser = torch.optim.LBFGS([weights, biases], max_iter=30, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        loss = cross_entropy(
            torch.tensordot(prior + weights, sample, 1) + biases, targets, reduction="sum"
        )
        (loss := loss + (weights @ weights + biases @ biases) / 2).backward()
        return loss

    optimiser.step(compute_loss)
    return torch.tensordot(prior + weights, evidence, 1) + biases


def _dispute_words(emissions: Tensor, tags: Ints, config: ReviewConfig) -> Iterator[Dispute]:
    for i, probabilities in enumerate(emissions.softmax(1).numpy()):
        given, probabilities[tags[i]] = float(probabilities[tags[i]]), 0
        if tags[i] != NO_TAG and (best := float(probabilities.max())) > config.min_probability:
            best_tag = int(probabilities.argmax())
            yield best / (best + given), [[i, i + 1, tags[i]]], [[i, i + 1, best_tag]]


def _dispute_spans(
    emissions: Tensor, tags: Ints, offsets: Ints, tagset: TagSet, config: ReviewConfig
) -> Iterator[Dispute]:
    """Under a CRF, weigh each likely span against those that it overlaps, and each given span
    against none."""
    prefixes = np.array([tag[0] for tag in tagset.tags])
    scores = config.continuation_score * (prefixes == "I") + config.adjacency_score * np.outer(
        np.isin([*prefixes, "O"], ["B", "I"]), prefixes == "B"
    )
    transitions = torch.from_numpy(np.where(tagset.transitions, scores, -np.inf)).float()
    posterior = run_forward_backward(emissions, transitions, PackedSequences(offsets))
    likely, _ = find_likely_spans(posterior, transitions, offsets, tagset, config.min_probability)
    marginals, after = posterior.marginals.numpy(), posterior.backward.numpy()
    factors = transitions[:-1].exp().numpy()
    given, tags = tagset.find_spans(tags, offsets), tags.copy()
    starts = given[(tags[given[:, 0] - 1] != NO_TAG) | np.isin(given[:, 0], offsets), 0]
    tags[starts] = tagset.encode_spans(given, len(tags))[starts]  # an I- that continues nothing

    def compute_probability(start: int, sequence: Ints) -> float:
        """Marginalise over the words whose tag is ``NO_TAG``."""
        mass = marginals[start]
        for i, tag in enumerate(sequence.tolist(), start):
            mass = (mass / (factors @ after[i] + 1e-30)) @ factors * after[i] if i > start else mass
            mass = mass if tag == NO_TAG else mass * (np.arange(len(mass)) == tag)
        return float(mass.sum())

    firsts = given[:, 1].searchsorted(likely[:, 0], "right")
    stops = given[:, 0].searchsorted(likely[:, 1])
    pairs = [
        (given[a:b].tolist(), [span])
        for span, a, b in zip(likely.tolist(), firsts, stops, strict=True)
    ]
    for old_spans, new_spans in pairs + [([span], []) for span in given.tolist()]:
        start, end = extent(old_spans + new_spans)
        shifted = np.array(new_spans, np.int64).reshape(-1, 3) - [start, start, 0]
        old, new = tags[start:end], tagset.encode_spans(shifted, end - start)
        if old_spans != new_spans and (changed := (old != new) & (old != NO_TAG)).any():
            moves_end = old_spans and (prefixes[old] != prefixes[new])[changed].any()
            odds = config.wrong_end_odds if moves_end else 1
            odds = odds if new_spans else config.spurious_span_odds
            suggested = odds * compute_probability(start, new)
            # A geometric mean, or else every long span would be suspect.
            support = compute_probability(start, old) ** (1 / changed.sum())
            yield float(suggested / (suggested + support + 1e-30)), old_spans, new_spans
