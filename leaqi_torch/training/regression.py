"""The one fitter of frozen features: a linear layer under a Gaussian prior, by L-BFGS."""

from collections.abc import Callable

import torch
from torch import Tensor

from leaqi_torch.corpus import TagSet
from leaqi_torch.modeling.quantization import multiply_transposed
from leaqi_torch.training.configuration import FitConfig
from leaqi_torch.training.losses import Loss

_JITTER = 0.01


def minimize(compute_loss: Callable[[Tensor], Tensor], start: Tensor, step_count: int) -> Tensor:
    """Return the parameters with the least loss under a standard normal prior.

    They stay on the CPU: the line search branches on values, and would wait for a GPU each time.
    """
    parameters = start.detach().cpu().contiguous().clone().requires_grad_()
    options = {"history_size": 10, "tolerance_change": 1e-4, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS([parameters], max_iter=step_count, **options)  # type: ignore[arg-type]

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        (loss := compute_loss(parameters) + parameters.square().sum() / 2).backward()
        return loss.detach()

    optimizer.step(evaluate)
    return parameters.detach()


def fit_linear(features: Tensor, loss: Loss, prior_root: Tensor, step_count: int) -> Tensor:
    """[output, feature]: the most probable weights, if each column's covariance is the square of
    the symmetric ``prior_root``."""
    inputs, is_dual = features, len(features) < 0.75 * features.shape[1]
    if is_dual:  # the weights lie in the span of the rows, in whose basis they are fewer
        gram = multiply_transposed(features, features)
        gram.diagonal().add_(_JITTER)
        inputs = torch.linalg.cholesky(gram)

    def compute_loss(parameters: Tensor) -> Tensor:
        return loss(((prior_root @ parameters).to(inputs.device) @ inputs.T).cpu().T)

    start = torch.zeros(len(prior_root), inputs.shape[1])
    weights = (prior_root @ minimize(compute_loss, start, step_count)).to(inputs.device)
    if not is_dual:
        return weights
    return torch.linalg.solve_triangular(inputs, weights, upper=False, left=False) @ features


def compute_tag_prior(tagset: TagSet, config: FitConfig) -> Tensor:
    """Return the root of the tags' prior covariance, by which an answer teaches related tags.

    ``B-X`` and ``I-X`` share what X looks like, and all labels share where spans begin.
    """
    identity, labels = torch.eye(len(tagset)), torch.from_numpy(tagset.label_ids)
    if not tagset.spans:
        return identity
    begins = torch.zeros(len(tagset))
    begins[tagset.begin_ids], begins[tagset.inside_ids] = 0.5, -0.5
    covariance = config.label_covariance * (labels[:, None] == labels)
    covariance += config.position_covariance * begins.outer(begins) + config.tag_variance * identity
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.sqrt() @ vectors.T
