"""Greedy batch selection: the questions, or the sentences, that say most about the rest."""

import heapq
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.corpus import Corpus, Ints
from leaqi_torch.modeling.quantization import multiply_transposed


def compute_posterior_covariance(candidates: Tensor, answered: Tensor, noise: float) -> Tensor:
    """Return how the scores of these feature rows covary once those of ``answered`` are known."""
    covariance = multiply_transposed(candidates, candidates)
    if len(answered):
        gram = multiply_transposed(answered, answered)
        gram.diagonal().add_(noise)
        root, cross = torch.linalg.cholesky(gram), multiply_transposed(candidates, answered)
        explained = torch.linalg.solve_triangular(root.T, cross, upper=True, left=False)
        covariance -= multiply_transposed(explained, explained)
    return covariance.cpu()


def select_informative(
    covariance: Tensor,
    uncertainty: np.ndarray,
    types: Ints,
    groups: Ints,
    *,
    count: int,
    group_size: int,
    noise: float,
    values: np.ndarray | float = 1.0,
) -> Ints:
    """Pick greedily the candidate that removes most variance from the uncertain candidates.

    Each pick counts as known for the next, so a round covers different kinds of word. A word type
    is picked once while others remain. With ``group_size`` above 1, each pick is followed by the
    best others of its group, and a group is judged by all that it offers. Each candidate's gain is
    multiplied by its entry in ``values``.
    """
    weights, count = torch.from_numpy(uncertainty).float(), min(count, len(uncertainty))
    factors = covariance.new_zeros(count, len(weights))  # subtract factors.T @ factors
    variance, reduction = covariance.diagonal() + noise, covariance.square() @ weights
    priority, picks = uncertainty.astype(np.float64) + 1e-9, np.empty(count, dtype=np.int64)
    group, remaining = -1, 0
    for step in range(count):
        gains = values * priority * ((reduction / variance).numpy().clip(0) + 1e-30)
        if group_size > 1:
            if not (remaining and gains[groups == group].any()):
                group, remaining = int(np.bincount(groups, gains).argmax()), group_size
            gains, remaining = gains * (groups == group), remaining - 1
        picks[step] = pick = int(gains.argmax())
        priority[(types == types[pick]) & (priority > 1e-200)] *= 1e-3  # 0 marks those picked
        priority[pick], known = 0, factors[:step]
        factor = (covariance[pick] - known[:, pick] @ known) / variance[pick].sqrt()
        weighted = weights * factor
        product = covariance @ weighted - (known @ weighted) @ known
        reduction += factor * (factor * (weighted @ factor) - 2 * product)
        variance -= factor.square()
        factors[step] = factor
    return picks


def select_covering_sentences(
    corpus: Corpus, count: int, random: np.random.Generator, length: int = 40, decay: float = 0.2
) -> Ints:
    """Pick greedily the sentences with most words that no earlier one has, frequent words first.

    A word's value is multiplied by ``decay`` each time that it is covered, and a sentence gains
    nothing from more than ``length`` distinct words. A longer selection extends a shorter one.
    """
    ids: dict[str, int] = {}
    types = np.array([ids.setdefault(word, len(ids)) for word in corpus.words])
    values = np.log1p(np.bincount(types)) * [word[:1].isalpha() for word in ids]
    sentences = [np.unique(types[a:b]) for a, b in pairwise(corpus.sentence_offsets.tolist())]
    order = random.permutation(len(sentences)).tolist()

    def compute_key(rank: int) -> tuple[float, int]:
        words = sentences[order[rank]]
        return -float(values[words].sum() / max(len(words), length)), rank

    queue, selected = sorted(map(compute_key, range(len(order)))), list[int]()
    while queue and len(selected) < count:  # gains only fall, so stale ones are upper bounds
        key = compute_key(heapq.heappop(queue)[1])
        if queue and key > queue[0]:
            heapq.heappush(queue, key)
        else:
            selected.append(order[key[1]])
            values[sentences[selected[-1]]] *= decay
    return np.array(selected, dtype=np.int64)
