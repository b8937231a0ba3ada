"""Products over columns of a series in the digits of ``x ^ z``, tabulated a byte at a time.

``tables[j, c, byte]`` holds a pair (S, P), and column j's factor is
``S_0 + P_0 (S_1 + P_1 (S_2 + ...))`` over the leading bytes c of the difference, of which
there are an even number.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import compiled_series, runtime
from .compiled_series import TOP_SHIFT


def factors(differences: Tensor, tables: Tensor) -> Tensor:
    """One column's factors, in torch, for differences (..., N) and tables (..., bytes, 256, 2)."""
    value = tables.new_zeros(())
    for c in reversed(range(tables.shape[-3])):
        byte = ((differences << 11) >> (TOP_SHIFT - 8 * c)) & 255
        first, rest = (
            part.take_along_dim(byte, dim=-1) for part in tables[..., c, :, :].unbind(-1)
        )
        value = first + rest * value
    return value


def products(left: Tensor, right: Tensor, tables: Tensor) -> Tensor:
    """The matrix (q, n) for digits (d, q) and (d, n), differentiably in float64 tables."""
    if runtime.is_compiled(tables):
        return _Products.apply(left.contiguous(), right.contiguous(), tables.contiguous())
    product = tables.new_ones(())
    for ours, theirs, table in zip(left, right, tables, strict=True):
        product = product * factors((ours.unsqueeze(1) ^ theirs).flatten(), table)
    return product.view(left.shape[1], right.shape[1])


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, tables: Tensor) -> Tensor:
        ctx.arrays = left.numpy(), right.numpy(), tables.numpy(force=True)
        out = runtime.empty(tables, left.shape[1], right.shape[1])
        runtime.launch(
            compiled_series.products, 8 * out.numel() * len(left), *ctx.arrays, out.numpy()
        )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        shape = ctx.arrays[2].shape
        out = grad.new_zeros(torch.get_num_threads(), *shape)
        arrays = *ctx.arrays, grad.contiguous().numpy(), out.numpy()
        runtime.launch(compiled_series.adjoint, 32 * grad.numel() * shape[0], *arrays)
        return None, None, out.sum(0)
