"""How compiled code is built, cached and launched."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

compiled: Any = functools.partial(numba.njit, cache=True, nogil=True, error_model="numpy")

#: Below this many operations, waking other threads costs more than they save.
PARALLEL_WORK = 1 << 17
# numba's fallback thread pool aborts the process if two Python threads enter it at once.
_pool_lock = threading.Lock()


def is_compiled(tensor: torch.Tensor) -> bool:
    """Whether the compiled form of a primitive serves this tensor, rather than the torch form."""
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


def empty(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Allocate like ``like.new_empty``, but large CPU arrays through NumPy.

    NumPy asks for huge pages, which make first writes and random access several times faster.
    """
    size = math.prod(shape) * like.element_size()
    if size < 1 << 22 or not like.is_cpu:
        return like.new_empty(shape)
    memory = torch.from_numpy(np.empty(size + 64, np.uint8))
    skip = -memory.data_ptr() % 64
    return memory[skip : skip + size].view(like.dtype).view(shape).detach()


@functools.cache
def lanes(dtype: np.dtype[Any], count: int | None = None) -> tuple[Any, ...]:
    """The tuple that selects a vector type; by default, one cache line wide."""
    return (dtype.type(1),) * (count or 64 // dtype.itemsize)


@functools.cache
def _pool_size() -> int:
    # Starting numba's pool overwrites the OpenMP thread count, which torch shares.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


def launch(kernel: Callable[..., None], work: int, *args: Any) -> None:
    """Call ``kernel(threads, *args)`` on as many of torch's threads as ``work`` operations merit.

    With one thread a kernel must not enter ``prange``, which keeps forked workers safe.
    """
    limit = _pool_size()
    threads = min(torch.get_num_threads(), limit) if work >= PARALLEL_WORK else 1
    if threads == 1:
        kernel(1, *args)
        return
    with _pool_lock:
        users = numba.get_num_threads()
        numba.set_num_threads(threads)
        try:
            kernel(threads, *args)
        finally:
            numba.set_num_threads(users)
