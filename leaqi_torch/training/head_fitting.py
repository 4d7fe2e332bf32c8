"""Fit the policy and the difference classifier on frozen features."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from leaqi_torch.corpus import NO_TAG, Ints
from leaqi_torch.corpus.excerpts import take_sentences
from leaqi_torch.modeling.configuration import PolicyConfig
from leaqi_torch.modeling.crf import PackedSequences, compute_partial_label_loss
from leaqi_torch.modeling.difference_classifier import DifferenceClassifier
from leaqi_torch.modeling.policy import Policy, States, gather_context
from leaqi_torch.modeling.token_features import select_offsets
from leaqi_torch.training.label_buffer import LabelBuffer, Origin
from leaqi_torch.training.losses import (
    SegmentLoss,
    compute_cross_entropy,
    compute_inclusion_probabilities,
    find_segments,
    sample_balanced,
)
from leaqi_torch.training.regression import compute_tag_prior, fit_linear, minimize
from leaqi_torch.training.task import Task, ZeroShotLabels

_MAX_TRANSITION_PRODUCTS = 10**9  # a pass multiplies each word by every pair of tags


class SoftTargets(NamedTuple):
    """More rows to fit, beside the labels."""

    states: States
    probabilities: Tensor  # [row, tag]
    weights: Tensor  # [row]


def fit_guide(task: Task) -> Policy:
    """Return an untrained policy that starts from the zero-shot labels, or else the heuristic."""
    if task.zero_shot_labels is None:
        hinted = PolicyConfig(guide_weight=task.config.fit.hinted_guide_weight)
        config = PolicyConfig() if task.words.hints is None else hinted
        return Policy.create(task.words, task.tagset, _fit_heuristic_guide(task), config)
    config = PolicyConfig(outside_hint_weight=0)  # a short list's O says nothing
    guide = _fit_zero_shot_guide(task, task.zero_shot_labels)
    return Policy.create(task.words, task.tagset, guide, config)


@torch.no_grad()
def fit_policy(
    start: Policy, task: Task, labels: LabelBuffer, step_count: int, soft: SoftTargets | None = None
) -> Policy:
    """Return the untrained ``start``, fitted to the labels. It keeps its transitions."""
    config, positions = task.config.fit, np.sort(labels.labelled.positions)
    start = _weigh_hints(start, task, labels)
    if not (len(positions) or soft):
        return start
    if task.zero_shot_labels is not None:
        weight = start.config.guide_weight / (1 + len(positions) / config.zero_shot_half_life)
        start = start.replace(replace(start.config, guide_weight=weight))
    weights = np.where(labels.origins[positions] == Origin.HEURISTIC, config.trusted_weight, 1.0)
    # Later labels lie nearer the boundary and contradict each other more, so each counts for less.
    scale = config.prior_scale * (1 + len(positions) / config.decay_count) ** -config.decay
    prior_root = scale * compute_tag_prior(task.tagset, config)

    def create_loss(rows: Ints, weights: np.ndarray) -> tuple[SegmentLoss, Ints]:
        tags = labels.tags[rows]
        offsets = find_segments(rows, tags, weights, task.words.sequence_offsets, task.tagset)
        return SegmentLoss(start, tags, weights, offsets), offsets

    def fit(policy: Policy, rows: Ints, weights: np.ndarray, soft: SoftTargets | None) -> Policy:
        parts = [policy.gather_states(task.words, rows), *([soft.states] if soft else [])]
        inputs, prior = map(torch.cat, zip(*parts, strict=True))
        prior, loss = prior.cpu(), create_loss(rows, weights)[0] if len(rows) else torch.sum

        def compute_loss(scores: Tensor) -> Tensor:
            labelled, rest = (prior + scores).tensor_split([len(rows)])
            return loss(labelled) + (compute_cross_entropy(rest, *soft[1:]) if soft else 0)

        features = torch.cat([inputs, policy.compute_hidden(inputs)], 1)
        fitted = fit_linear(features, compute_loss, prior_root, step_count)
        weight, hidden_weight = fitted.tensor_split([inputs.shape[1]], 1)
        return policy.replace(weight=weight.contiguous(), hidden_weight=hidden_weight.contiguous())

    if len(positions) > config.max_row_count:
        random, (loss, offsets) = np.random.default_rng(0), create_loss(positions, weights)
        rows = sample_balanced(labels.tags, config.max_row_count // 2, random)
        linear = fit(start.with_hidden_layer(0), rows, np.ones(len(rows)), None)
        terms = loss.compute_terms(linear(task.words, positions).cpu()).numpy()
        errors = 1 - np.exp(-np.add.reduceat(terms, offsets[:-1]).clip(0))
        odds = (errors**0.5 + 1e-2).repeat(lengths := np.diff(offsets))
        probabilities = compute_inclusion_probabilities(odds, config.max_row_count)
        is_drawn = random.random(len(lengths)).repeat(lengths) < probabilities
        positions, weights = positions[is_drawn], (weights / probabilities)[is_drawn]
    return fit(start, positions, weights, soft)


@torch.no_grad()
def fit_final_policy(start: Policy, task: Task, labels: LabelBuffer) -> Policy:
    """Return the policy to save, with a hidden layer and learnt transitions."""
    config, random = task.config.fit, np.random.default_rng(0)
    if not len(labels.labelled.positions):
        return _weigh_hints(start, task, labels)
    start = start.with_hidden_layer(config.hidden_ratio * start.dimension)
    policy = fit_policy(start, task, labels, config.step_count)
    if isolated := task.encode_isolated():  # learn to give a lone sentence its tags in context
        targets = policy(task.words, isolated.positions).softmax(1).cpu()
        gaps = (targets - policy(isolated.words).softmax(1).cpu()).abs().sum(1).numpy()
        rows = np.argsort(-gaps, kind="stable")[: min(2000, len(gaps) // 4)]
        weights = torch.full((len(rows),), config.isolated_weight)
        soft = SoftTargets(policy.gather_states(isolated.words, rows), targets[rows], weights)
        policy = fit_policy(start, task, labels, config.step_count, soft)
    policy = _fit_transitions(policy, task, labels.certain_tags, random)
    return _apply_logit_adjustment(policy, task, labels, random)


def fit_difference_classifier(
    earlier: DifferenceClassifier, task: Task, labels: LabelBuffer, positions: Ints
) -> DifferenceClassifier:
    """Continue from ``earlier``, which stays as it was, on the answers at ``positions``."""
    positions = positions[task.heuristic[positions] != NO_TAG]
    context = gather_context(PolicyConfig(), task.words, positions)
    inputs = earlier.compute_inputs(
        context, torch.from_numpy(labels.confidence[positions]).to(context)
    )
    tags = torch.from_numpy(task.heuristic[positions])
    agreed = (torch.from_numpy(labels.tags[positions]) == tags).float()

    def compute_loss(weight: Tensor) -> Tensor:
        logits = earlier.combine_heads((inputs @ weight.to(inputs).T).cpu(), tags)
        return binary_cross_entropy_with_logits(logits, agreed, reduction="sum")

    weight = minimize(compute_loss, earlier.weight, task.config.fit.difference_step_count)
    return DifferenceClassifier(weight=weight.to(inputs), scales=earlier.scales)


def _weigh_hints(policy: Policy, task: Task, labels: LabelBuffer) -> Policy:
    """Return a policy that follows its hints as far as the answers agree with them."""
    if not task.follows_hints or task.words.hints is None:
        return policy
    config, prior_count = task.config.fit, task.config.fit.prior_agreement_count
    agreed, compared = labels.count_agreements(task.words.hints, spans=task.tagset.spans)
    rate = (agreed + prior_count) / (compared + prior_count)
    weight = config.max_hint_weight * rate**config.hint_exponent
    outside = weight if policy.config.outside_hint_weight else 0
    return policy.replace(replace(policy.config, hint_weight=weight, outside_hint_weight=outside))


def _fit_heuristic_guide(task: Task) -> Tensor | None:
    """Rare tags are oversampled, so the guide also finds words like those the heuristic finds.

    It is dropped unless it predicts held-out tags better than their frequencies do.
    """
    config, random = task.config.fit, np.random.default_rng(0)
    if len(np.setdiff1d(task.heuristic, [NO_TAG])) < 2:
        return None
    positions = random.permutation(sample_balanced(task.heuristic, config.guide_row_count, random))
    inputs = gather_context(PolicyConfig(), task.words, positions)
    tags, is_held_out = (
        torch.from_numpy(task.heuristic[positions]),
        torch.arange(len(inputs)) % 10 == 0,
    )
    loss = partial(compute_cross_entropy, targets=tags, weights=1.0 * ~is_held_out)
    prior_root = config.guide_scale * compute_tag_prior(task.tagset, config)
    guide = fit_linear(inputs, loss, prior_root, config.step_count)
    baseline = -(tags.bincount() / len(tags))[tags[is_held_out]].log().mean()
    held_out_loss = cross_entropy((inputs @ guide.T).cpu()[is_held_out], tags[is_held_out])
    return guide if held_out_loss < (1 - config.min_guide_gain) * baseline else None


def _fit_zero_shot_guide(task: Task, labels: ZeroShotLabels) -> Tensor:
    """It smooths the soft labels, and carries them to unseen text.

    Words in spans are oversampled and then weighted down, so rare labels are not lost and the
    probabilities stay those of the corpus.
    """
    config, inside = task.config.fit, (1 - labels.tags[:, 0]).double().numpy()
    odds = inside + inside.mean() + 1e-6
    probabilities = (config.guide_row_count * odds / odds.sum()).clip(max=1)
    rows = np.flatnonzero(np.random.default_rng(0).random(len(odds)) < probabilities)
    weights = torch.from_numpy(1 / probabilities[rows]).float()
    loss = partial(
        compute_cross_entropy,
        targets=labels.tags[torch.from_numpy(rows)],
        weights=weights / weights.mean(),
    )
    inputs = gather_context(PolicyConfig(), task.words, labels.positions[rows])
    prior_root = config.zero_shot_scale * compute_tag_prior(task.tagset, config)
    return fit_linear(inputs, loss, prior_root, config.step_count)


def _fit_transitions(policy: Policy, task: Task, tags: Ints, random: np.random.Generator) -> Policy:
    """Return the policy with the transitions that make ``tags`` likeliest, near its own."""
    corpus, config = task.corpus, task.config.fit
    if not len(sentences := np.unique(corpus.find_sentences(np.flatnonzero(tags != NO_TAG)))):
        return policy
    limit = min(config.transition_word_count, _MAX_TRANSITION_PRODUCTS // len(task.tagset) ** 2)
    sentences = np.sort(take_sentences(corpus, random.permutation(sentences), limit))
    positions = corpus.get_positions(sentences)
    emissions, known = policy(task.words, positions).cpu(), tags[positions]
    sequences = PackedSequences(select_offsets(task.words.sequence_offsets, positions))

    def compute_loss(change: Tensor) -> Tensor:
        transitions = policy.transitions.cpu() + config.transition_scale * change
        loss = compute_partial_label_loss(emissions, transitions, sequences, known)
        return loss * int((known != NO_TAG).sum())

    scores = policy.transition_scores
    change = minimize(compute_loss, torch.zeros_like(scores), step_count=8).to(scores)
    return policy.replace(transition_scores=scores + config.transition_scale * change)


def _apply_logit_adjustment(
    policy: Policy, task: Task, labels: LabelBuffer, random: np.random.Generator
) -> Policy:
    """Lower the score of ``O`` if the policy expects few spans in the corpus.

    A fit to a few spans among many ``O`` ranks unseen spans well, but below one half. A shift by
    the log of their rate undoes that (after Menon et al. 2021).
    """
    tags, corpus, config = labels.certain_tags, task.corpus, task.config.fit
    if not (task.tagset.spans and (tags > 0).any()):
        return policy
    order = random.permutation(corpus.sentence_count)
    sentences = take_sentences(corpus, order, task.config.pool.scored_word_count)
    marginals = task.compute_marginals(policy, labels.tags, sentences)
    rate = max(1e-9, float(marginals[:, task.tagset.begin_ids].sum(1).mean()))
    shift = config.adjustment_scale * np.log(config.typical_span_rate / rate)
    count, scores = (tags != NO_TAG).sum(), policy.transition_scores.clone()
    scores[:, 0] -= (
        shift.clip(0, config.max_adjustment) * count / (count + config.adjustment_half_count)
    )
    return policy.replace(transition_scores=scores)
