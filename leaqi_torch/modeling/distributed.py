"""Several processes under ``accelerate launch`` or ``torchrun``, through Accelerate.

The main process reads the data, asks the expert and writes every file. The others join it in the
functions that it passes to `call_on_all_processes`.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

from leaqi_torch.modeling.threads import map_parallel

_state: Any = None  # Accelerate's, inside `distributed`
_shared_key: object = None


@contextmanager
def distributed(device: str = "auto") -> Iterator[None]:
    """Under a launcher, only the main process runs the block.

    The others encode and fine-tune with it, and exit when it ends. Alone, this does nothing.
    """
    global _state
    if _state is not None or os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    from accelerate import PartialState

    on_cpu = device == "cpu" or not torch.cuda.is_available()
    _state = state = PartialState(cpu=on_cpu, timeout=timedelta(days=30))  # experts can be slow
    try:
        if state.is_main_process:
            yield
            _broadcast(None)  # after a failure, the launcher stops the others
        else:
            _serve_calls()
        state.destroy_process_group()
    finally:
        _state = None
    if not state.is_main_process:
        sys.exit(0)


def call_on_all_processes[R](
    function: Callable[..., R], module: torch.nn.Module, key: object, *args: object, **local: object
) -> R:
    """Return ``function(module, *args, **local)``; only the main process passes ``local``.

    ``module`` is sent again only if ``key`` is ``None`` or has changed.
    """
    global _shared_key
    if _state is not None:
        _broadcast((function, None if key and key == _shared_key else module, args))
        _shared_key = key
    return function(module, *args, **local)


def get_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this process's share of ``items``. The first repeat, so that all shares are equal."""
    index, count = (_state.process_index, _state.num_processes) if _state else (0, 1)
    return [items[i % len(items)] for i in range(index, len(items) + index, count)]


def average_gradients(parameters: Sequence[torch.Tensor]) -> None:
    if _state is not None:
        from accelerate.utils import reduce

        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = reduce(parameter.grad, "mean")


def map_across_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], *, use_threads: bool
) -> Iterator[R]:
    """``map``. Every process computes a share and receives all the results."""
    apply = map_parallel if use_threads else map
    if _state is None:
        return apply(function, items)
    from accelerate.utils import gather_object

    with _state.split_between_processes(list(items)) as share:
        return iter(gather_object(list(apply(function, share))))


def _broadcast(message: object) -> Any:
    from accelerate.utils import broadcast_object_list

    return broadcast_object_list([message])[0]


def _serve_calls() -> None:
    module = None
    while (call := _broadcast(None)) is not None:
        module = module if call[1] is None else call[1].to(_state.device)
        call[0](module, *call[2])
