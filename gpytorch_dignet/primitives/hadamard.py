"""The fast Walsh-Hadamard transform."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import compiled_hadamard, runtime


def fwht(x: Tensor, dim: int = -1) -> Tensor:
    """Apply the orthonormal Walsh-Hadamard transform, in Sylvester's order, along ``dim``.

    The result is ``H x / sqrt(M)`` with ``H[i, j] = (-1) ** popcount(i & j)``, so the transform
    is its own inverse. It costs O(M log M) for a length M, which must be a power of two.

    >>> fwht(torch.tensor([1.0, 1.0, 0.0, 0.0]))
    tensor([1., 0., 1., 0.])
    """
    size = x.shape[dim]
    if size & (size - 1) or not size:
        raise ValueError(f"fwht needs a length that is a power of two, not {size}. Pad the input.")
    if dim != -1 and dim != x.ndim - 1:
        return fwht(x.movedim(dim, -1)).movedim(-1, dim)
    return _Transform.apply(x) if x.requires_grad else _transform(x, size)


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: Tensor) -> Tensor:
        return _transform(x.detach(), x.shape[-1])

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return fwht(grad)


def _transform(x: Tensor, size: int) -> Tensor:
    if not runtime.is_compiled(x):
        return _torch_transform(x.unsqueeze(-1) * size**-0.5).squeeze(-1)
    array = x.numpy()
    source = array.ravel()
    if len(source) < runtime.PARALLEL_WORK:  # here the call itself is most of the cost
        return torch.from_numpy(compiled_hadamard.rows(source, size).reshape(array.shape))
    out, starts = runtime.empty(x, *x.shape), np.arange(0, len(source) + 1, size)
    arguments = source, out.numpy().ravel(), starts, 1, size**-0.5, runtime.lanes(source.dtype)
    runtime.launch(compiled_hadamard.transform, len(source), *arguments)
    return out


def _torch_transform(x: Tensor) -> Tensor:
    """The unnormalised transform along the last dimension but one."""
    shape = x.shape
    for bit in range(shape[-2].bit_length() - 1):
        low, high = x.reshape(-1, 2, shape[-1] << bit).unbind(1)
        x = torch.stack([low + high, low - high], dim=1)
    return x.reshape(shape)


def transform_tables_(tables: Tensor, starts: np.ndarray) -> Tensor:
    """Multiply each net's rows ``starts[r]:starts[r + 1]`` by its unnormalised H, in place.

    ``tables`` is contiguous, with 1, 2, 4, 8 or 16 columns.
    """
    if runtime.is_compiled(tables):
        flat = tables.numpy().ravel()
        arguments = flat, flat, starts, tables.shape[1], 1.0, runtime.lanes(flat.dtype)
        runtime.launch(compiled_hadamard.transform, flat.size, *arguments)
    else:
        for start, stop in itertools.pairwise(starts):
            tables[start:stop] = _torch_transform(tables[start:stop])
    return tables


class _TransformTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tables: Tensor, starts: np.ndarray) -> Tensor:
        ctx.starts = starts
        return transform_tables_(
            tables.detach().clone(memory_format=torch.contiguous_format), starts
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return transform_tables(grad, ctx.starts), None


def transform_tables(tables: Tensor, starts: np.ndarray) -> Tensor:
    """The differentiable form of :func:`transform_tables_`, on a copy."""
    return _TransformTables.apply(tables, starts)
