"""From the policy's scores to tags, with the probability of each span."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from leaqi_torch.corpus import Ints, TagSet
from leaqi_torch.corpus.corpus import concatenate_ranges
from leaqi_torch.modeling.crf import (
    EPSILON,
    PackedSequences,
    Posterior,
    clamp_emissions,
    run_forward_backward,
)

Floats = NDArray[np.float32]


def decode(
    emissions: Tensor,
    transitions: Tensor,
    sequence_offsets: Ints,
    tagset: TagSet,
    threshold: float,
    *,
    fixed: Ints | None = None,
    cover: bool = False,
) -> tuple[Ints, Floats]:
    """Return each word's tag id, and at each span's first word the probability of that span.

    Spans more probable than ``threshold`` are kept. With ``cover``, the spans instead cover every
    word that is so likely to be in some span, and a score is that probability. The spans in
    the ``fixed`` tag ids are kept exactly; ``NO_TAG`` marks the other words.
    """
    emissions, transitions = emissions.cpu(), transitions.detach().cpu()
    if fixed is not None:
        emissions = clamp_emissions(emissions, fixed)
        emissions[1:, tagset.inside_ids].numpy()[(fixed[:-1] >= 0) & (fixed[1:] < 0)] = -np.inf
    posterior = run_forward_backward(emissions, transitions, PackedSequences(sequence_offsets))
    if not (tagset.spans and tagset.labels):
        best = posterior.marginals.max(1)
        return best.indices.numpy(), best.values.numpy()
    if cover:
        marginals = posterior.marginals[:, 1:].numpy()
        inside = marginals.sum(1)
        spans = tagset.find_spans(
            (1 + marginals.argmax(1)) * (inside > threshold), sequence_offsets
        )
        return tagset.encode_spans(spans, len(inside)), inside.clip(max=1)
    spans, probabilities = find_likely_spans(
        posterior, transitions, sequence_offsets, tagset, threshold
    )
    kept, scores = _suppress_overlaps(spans, probabilities), np.zeros(len(emissions), np.float32)
    scores[spans[kept, 0]] = probabilities[kept]
    return tagset.encode_spans(spans[kept], len(emissions)), scores


def find_likely_spans(
    posterior: Posterior,
    transitions: Tensor,
    sequence_offsets: Ints,
    tagset: TagSet,
    threshold: float,
) -> tuple[Ints, Floats]:
    """Return the spans above ``threshold`` as [start, end, label], and their probabilities."""
    continuation, after_inside = (
        rates.numpy() for rates in compute_continuations(posterior, transitions, tagset)
    )
    continuation[sequence_offsets[1:] - 1] = after_inside[sequence_offsets[1:] - 1] = 0
    begins = posterior.marginals[:, tagset.begin_ids].numpy()
    starts, labels = np.nonzero(begins > threshold)
    prefixes, mass = np.stack([starts, starts + 1, labels], axis=1), begins[starts, labels]
    spans, probabilities = [prefixes[:0]], [mass[:0]]
    while len(prefixes):  # once per word of the longest span
        longer = mass * continuation[prefixes[:, 1] - 1, prefixes[:, 2]]
        is_likely = mass - longer > threshold
        spans.append(prefixes[is_likely])
        probabilities.append((mass - longer)[is_likely])
        prefixes, mass = prefixes[longer > threshold] + (0, 1, 0), longer[longer > threshold]
        continuation = after_inside
    return np.concatenate(spans), np.concatenate(probabilities)


def compute_continuations(
    posterior: Posterior, transitions: Tensor, tagset: TagSet
) -> list[Tensor]:
    """[word, label] twice: the probability that a span continues, given B- and given I- here.

    A sequence's last row is meaningless.
    """
    weights, inside = transitions[:-1].exp(), tagset.inside_ids
    following = posterior.backward.roll(-1, 0)
    totals = following @ weights.T + EPSILON
    return [
        following[:, inside] * weights[tags, inside].diagonal() / totals[:, tags]
        for tags in (tagset.begin_ids, inside)
    ]


def _suppress_overlaps(spans: Ints, probabilities: Floats) -> NDArray[np.bool_]:
    """Of overlapping spans, the more probable is kept."""
    counts = np.bincount(concatenate_ranges(spans[:, 0], spans[:, 1]), minlength=1)
    shared_counts = np.append(0, (counts > 1).cumsum())
    kept = shared_counts[spans[:, 0]] == shared_counts[spans[:, 1]]
    contested, is_taken = np.flatnonzero(~kept), bytearray(len(counts))
    contested = contested[np.argsort(-probabilities[contested], kind="stable")]
    for index, (start, end, _) in zip(contested.tolist(), spans[contested].tolist(), strict=True):
        if not any(is_taken[start:end]):
            is_taken[start:end], kept[index] = b"\1" * (end - start), True
    return kept
