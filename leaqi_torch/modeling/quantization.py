"""Faster matrix products and int8 linear layers for x86 CPUs, on PyTorch's oneDNN operators."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from leaqi_torch.modeling.devices import create_probe_matrix, find_mismatch, has_cpu_feature

logger = logging.getLogger(__name__)

_ZERO_POINT = 128


@cache
def has_onednn() -> bool:
    """Its operators are private to PyTorch, so they are probed first."""
    capability = torch.backends.cpu.get_cpu_capability()
    if not (torch.backends.mkldnn.is_available() and capability in ("AVX2", "AVX512")):
        return False
    x = create_probe_matrix()
    if cause := find_mismatch(lambda: _OneDnnProduct.apply(x, x), x @ x.T):
        logger.warning("Not using oneDNN (%s); matrix products will be slower.", cause)
    return not cause


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``. On AMD CPUs, oneDNN takes half the time of PyTorch's default, MKL."""
    is_plain = not (torch.compiler.is_exporting() or torch.is_autocast_enabled("cpu"))
    if is_plain and left.is_cpu and min(*left.shape, len(right)) >= 64 and has_onednn():
        return _OneDnnProduct.apply(left, right)
    return left @ right.T


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        operands = left.contiguous(), right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(*operands, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), (needs_left, needs_right) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            multiply_transposed(gradient, right.T) if needs_left else None,
            multiply_transposed(gradient.T, left.T) if needs_right else None,
        )


class SharedLinear(nn.Module):
    """Another module's linear layers, applied to one input as a single product."""

    def __init__(self, weights: list[Tensor], biases: list[Tensor]) -> None:
        super().__init__()
        self._weights, self._biases = weights, biases

    @property
    def weight(self) -> Tensor:
        return torch.cat(self._weights) if len(self._weights) > 1 else self._weights[0]

    @property
    def bias(self) -> Tensor:
        return torch.cat(self._biases) if len(self._biases) > 1 else self._biases[0]

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32:
            return multiply_transposed(x, self.weight) + self.bias
        return nn.functional.linear(x, self.weight, self.bias)


class Int8Linear(nn.Module):
    """An int8 linear layer with one activation scale per row, so rows never affect each other.

    A few input channels of a transformer are far larger than the rest. Centring each channel and
    moving part of its range into the weights, as measured on ``sample``, evens them out (after
    SmoothQuant, Xiao et al. 2023).
    """

    def __init__(self, linear: Any, sample: Tensor) -> None:
        super().__init__()
        weight, sample = linear.weight, sample.flatten(0, -2)
        self.weight = weight[:0]  # some architectures read its dtype
        mean = sample.mean(0)
        ranges = (sample - mean).abs().amax(0)
        ranges = ranges.clamp_min(ranges.median() + 1e-6).sqrt()
        self.gain, self.shift = 1 / ranges, -mean / ranges
        self.offset = nn.functional.linear(mean, weight, linear.bias)
        weight = weight * ranges
        # Without VNNI, pairs of products are summed in 16 bits, so weights get only seven.
        limit = 127 if has_cpu_feature("avx512_vnni") or has_cpu_feature("avx_vnni") else 63
        self.scales = _compute_max_magnitudes(weight)[:, 0] / limit
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        rounded = weight.div_(self.scales[:, None]).round_().short().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(rounded, [512, weight.shape[1]])

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(self.shift, x, self.gain)
        step = _compute_max_magnitudes(x).div_(127)
        # A cast through int16 takes a quarter of the time of the direct one.
        rounded = x.mul_(step.reciprocal()).add_(_ZERO_POINT + 0.5).short().byte()
        y = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, _ZERO_POINT, self.packed, self.scales, self.zero_points, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return torch.addcmul(self.offset, y, step, out=y)


def _compute_max_magnitudes(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1, True), -rows.amin(-1, True)).clamp_min_(1e-12)


@contextmanager
def record_inputs(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield a dictionary that receives the input of each linear layer, by name."""
    inputs: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if type(layer) in (nn.Linear, SharedLinear):
                record = partial(lambda name, _, args: inputs.update({name: args[0]}), name)
                hooks.enter_context(layer.register_forward_pre_hook(record))
        yield inputs


def quantize(model: nn.Module, samples: dict[str, Tensor]) -> None:
    """Replace each named linear layer in place, calibrated on its sample of inputs."""
    for name, sample in samples.items():
        model.set_submodule(name, Int8Linear(model.get_submodule(name), sample))
