"""Device and number format selection, and the check of a fast path against plain float32."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from leaqi_torch.errors import LeaqiError

logger = logging.getLogger(__name__)

Precision = Literal["fast", "full"]
CPU = torch.device("cpu")
_MIN_SIMILARITY = 0.98


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Only ``auto`` falls back to the CPU when a GPU fails its probe."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    default = next(filter(available.get, available), "cpu")
    device = torch.device(default if name == "auto" else name)
    if not available.get(device.type, True):
        raise LeaqiError(
            f"PyTorch sees no {device.type.upper()} GPU here. Use --device cpu, or leave it out."
        )
    if device == CPU or not (cause := _probe_device(device)):
        return device
    if name != "auto":
        raise LeaqiError(f"The device {device} does not work ({cause}). Use --device cpu.")
    logger.warning("The device %s does not work (%s); using the CPU.", device, cause)
    return CPU


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the half-precision type that ``device`` supports in hardware, if any."""
    if device.type == "cuda":
        supported = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if supported else torch.half
    return torch.bfloat16 if device == CPU and has_cpu_feature("avx512_bf16") else None


def has_cpu_feature(name: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(name))


@torch.no_grad()
def find_mismatch(compute: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Return why ``compute`` fails to give about the rows of ``expected``, or ``None``."""
    try:
        mean, actual = expected.mean(0), compute().cpu().float()
        similarity = torch.cosine_similarity(actual - mean, expected - mean).mean()
    except Exception as error:  # drivers and private operators raise all types
        return str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return None if similarity >= _MIN_SIMILARITY else "it gives other results"


def create_probe_matrix() -> Tensor:
    return torch.randn(64, 64, generator=torch.Generator().manual_seed(0))


@cache
def _probe_device(device: torch.device) -> str | None:
    x = create_probe_matrix()
    return find_mismatch(lambda: (x.to(device) @ x.to(device)).tanh(), (x @ x).tanh())
