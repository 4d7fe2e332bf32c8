"""Run batches on separate threads, which suits small batches better than intra-op parallelism."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

_QUEUE_SIZE = 6

if hasattr(os, "register_at_fork"):  # a fork lacks its parent's OpenMP threads, and waits for them
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def map_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """``map``, with PyTorch's threads divided between two items at a time."""
    thread_count = torch.get_num_threads()
    if thread_count % 2 or len(items) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(2, initializer=_limit_threads, initargs=(thread_count // 2,))
    pending: deque[Future[R]] = deque()
    try:
        _limit_threads(1)  # or the caller's own operations would wait for the busy cores
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _QUEUE_SIZE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        _limit_threads(thread_count)


def prefetch[T](items: Iterator[T]) -> Iterator[T]:
    """Yield the same items, none of which is ``None``, producing each one step ahead."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = pool.submit(next, items, None)
            yield item


def _limit_threads(count: int) -> None:
    """For the calling thread alone: ``torch.set_num_threads`` also sets every later thread's."""
    torch.get_num_threads()  # a thread's first call would overwrite the limit
    _find_openmp().limit(limits=count)
    _find_mkl_limit()(count)


@cache
def _find_openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


@cache
def _find_mkl_limit() -> Callable[[int], object]:
    """MKL counts its own threads, and is linked into PyTorch where threadpoolctl cannot see it."""
    try:
        return ctypes.CDLL(torch._C.__file__).MKL_Set_Num_Threads_Local
    except (OSError, AttributeError):
        return lambda _: None
