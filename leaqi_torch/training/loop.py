"""Gradient descent for fine-tuning and distillation: AdamW, clipping and mixed precision."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from leaqi_torch.modeling.devices import get_autocast_dtype
from leaqi_torch.modeling.distributed import average_gradients, get_shard
from leaqi_torch.progress import progress_bar

OnStep = Callable[[int, int, float], object]
"""Receives the steps done, their total and the loss. It may raise, to stop the training."""
OnEpoch = Callable[[int, float], object]
"""Receives the epoch, counted from 1, and its mean loss."""


@contextmanager
def seed_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Dropout and new layers take no generator, so PyTorch's own is seeded and then restored."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


class Optimizer:
    """Updates the unfrozen parameters of each module at its learning rate."""

    def __init__(self, learning_rates: Mapping[nn.Module, float]) -> None:
        self._rates = list(learning_rates.values())
        groups = [[p for p in module.parameters() if p.requires_grad] for module in learning_rates]
        self._parameters = [parameter for group in groups for parameter in group]
        self._adam = torch.optim.AdamW([{"params": group} for group in groups], fused=True)
        device = self._parameters[0].device
        dtype = get_autocast_dtype(device)
        self.autocast = partial(torch.autocast, device.type, dtype, enabled=dtype is not None)
        self._scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.half)

    @torch.enable_grad()
    def step(self, compute_loss: Callable[[], Tensor], rate_factor: float = 1.0) -> float:
        with self.autocast():
            loss = compute_loss()
        value = loss.item()  # now, so that the GPU runs the backward pass while the CPU goes on
        self._scaler.scale(loss).backward()
        average_gradients(self._parameters)
        self._scaler.unscale_(self._adam)
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor
        self._scaler.step(self._adam)
        self._scaler.update()
        self._adam.zero_grad()
        return value


def run_training_loop[T](
    compute_loss: Callable[[T], Tensor],
    epochs: Sequence[Sequence[T]],
    learning_rates: Mapping[nn.Module, float],
    *,
    title: str,
    warmup_share: float = 0.1,
    on_step: OnStep | None = None,
    on_epoch: OnEpoch | None = None,
) -> None:
    """Take one step per batch, with linear warm-up and decay. Processes share each epoch."""
    optimizer, shards = Optimizer(learning_rates), list(map(get_shard, epochs))
    step, total = 0, sum(map(len, shards))
    with progress_bar(title, total, "steps") as bar:
        for epoch, batches in enumerate(shards, 1):
            losses = []
            for batch in batches:
                factor = min((step + 1) / (warmup_share * total + 1), 1 - step / total)
                losses.append(optimizer.step(partial(compute_loss, batch), factor))
                step += 1
                bar.update()
                if on_step:
                    on_step(step, total, losses[-1])
            if on_epoch and losses:
                on_epoch(epoch, sum(losses) / len(losses))
