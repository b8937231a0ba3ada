"""W, the sparse matrix that interpolates the nets: gather, scatter and entries of W K_UU W^T.

``points`` has shape (columns, n), so that the compiled loops read it contiguously.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import compiled_interpolation, runtime
from .layout import NO_GAIN, Layout

#: The most columns that one pass over W serves: a cache line of float32.
LANES = 16
#: Elements of the largest temporary in the torch forms.
_CHUNK = 1 << 23


def pad_to_lanes(values: Tensor) -> Tensor:
    """Pad at most ``LANES`` columns with zeros to a width that has compiled code."""
    width = values.shape[1]
    missing = (4 if width <= 4 else LANES) - width
    return torch.nn.functional.pad(values, (0, missing)) if missing else values.contiguous()


def stencil(layout: Layout, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return W's indices within each net and its weights, both (n, R, corners), in torch."""
    columns, digits, shifts, placements, gains = layout.on(points.device)[:5]
    place = torch.einsum("rab,rbn->nra", placements[..., :-1], points.double()[columns])
    extent = (1 << digits) - int(layout.linear)
    place = (place + placements[..., -1]).clamp(0, 1) * extent
    cell = place.detach().long().minimum((extent - 1).clamp_min(0))
    index = (cell << shifts).sum(-1, keepdim=True)
    weight = torch.ones_like(place[..., :1])
    if layout.linear:
        fraction, order = (place - cell).sort(dim=-1, descending=True, stable=True)
        steps = ((digits > 0).long() << shifts).expand_as(order).gather(-1, order)
        index = torch.cat([index, index + steps.cumsum(-1)], dim=-1)
        weight = -fraction.diff(dim=-1, prepend=weight, append=torch.zeros_like(weight))
    return index, weight * torch.where(gains == NO_GAIN, 1, points[gains].T).unsqueeze(-1)


def _chunks(layout: Layout, count: int, cost: int) -> Iterator[slice]:
    size = max(1, _CHUNK // (len(layout) * (layout.digits.shape[1] + 1) * cost))
    return (slice(start, start + size) for start in range(0, count, size))


def _starts(layout: Layout, like: Tensor) -> Tensor:
    return layout.on(like.device)[6][:-1, None]


def table_stencil(layout: Layout, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of a table that each point touches, and their weights, as matrices."""
    index, weight = stencil(layout, points)
    return (index + _starts(layout, index)).flatten(1), weight.flatten(1)


def _torch_gather(layout: Layout, points: Tensor, tables: Tensor) -> Tensor:
    index, weight = table_stencil(layout, points)
    return torch.einsum("nc,nct->nt", weight.to(tables.dtype), tables[index])


def _launch(
    kernel: Any, layout: Layout, points: Tensor, source: Tensor, out: Tensor, *rest: Any
) -> None:
    work = (points.shape[1] * int(layout.num_corners.sum()) + layout.size // 8) * 8
    arrays = points.numpy(force=True), layout.arrays, source.numpy(force=True), out.numpy()
    runtime.launch(kernel, work, *arrays, runtime.lanes(arrays[-1].dtype, out.shape[1]), *rest)


def gather_(layout: Layout, points: Tensor, tables: Tensor, out: Tensor) -> Tensor:
    """Add ``W @ tables`` to ``out``. Both have one column, or are padded to the lanes."""
    if runtime.is_compiled(out):
        _launch(compiled_interpolation.gather, layout, points, tables, out)
    else:
        for rows in _chunks(layout, len(out), out.shape[1]):
            out[rows] += _torch_gather(layout, points[:, rows], tables)
    return out


def scatter(layout: Layout, points: Tensor, values: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Return ``W.T @ values``, for contiguous values that are padded to the lanes."""
    out = runtime.empty(values, layout.size, values.shape[1]) if add_to is None else add_to
    if runtime.is_compiled(out):
        _launch(compiled_interpolation.scatter, layout, points, values, out, add_to is None)
        return out
    if add_to is None:
        out.zero_()
    for rows in _chunks(layout, len(values), out.shape[1]):
        index, weight = table_stencil(layout, points[:, rows])
        terms = weight.to(out.dtype).unsqueeze(-1) * values[rows, None]
        out.index_add_(0, index.flatten(), terms.flatten(0, 1))
    return out


def point_gradient(layout: Layout, points: Tensor, tables: Tensor, values: Tensor) -> Tensor:
    """Differentiate ``(values * (W @ tables)).sum()`` with respect to the points."""
    if not layout.linear:
        raise RuntimeError(
            "With interpolation='nearest' the kernel is piecewise constant, so it has no useful "
            "gradient in its inputs. Build it with interpolation='linear'."
        )
    gradient = torch.empty_like(points)
    for rows in _chunks(layout, len(values), values.shape[1]):
        with torch.enable_grad():
            chunk = points[:, rows].detach().requires_grad_()
            gathered = _torch_gather(layout, chunk, tables.detach())
            (gradient[:, rows],) = torch.autograd.grad(gathered, chunk, values[rows])
    return gradient


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, points: Tensor, tables: Tensor) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(points, tables)
        # Padding a mean's one column would cost a query more than its gather does.
        padded = tables.contiguous() if tables.shape[1] == 1 else pad_to_lanes(tables)
        out = padded.new_zeros(points.shape[1], padded.shape[1])
        return gather_(layout, points, padded, out)[:, : tables.shape[1]]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        points, tables = ctx.saved_tensors
        by_points = by_tables = None
        if ctx.needs_input_grad[1]:
            by_points = point_gradient(ctx.layout, points, tables, grad)
        if ctx.needs_input_grad[2]:
            by_tables = scatter(ctx.layout, points, pad_to_lanes(grad))[:, : grad.shape[1]]
        return None, by_points, by_tables


def gather(layout: Layout, points: Tensor, tables: Tensor) -> Tensor:
    """Return ``W @ tables`` for any number of columns, differentiably in both tensors."""
    points = points.contiguous()
    parts = [_Gather.apply(layout, points, part) for part in tables.split(LANES, dim=1)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def entries(layout: Layout, left: Tensor, right: Tensor, column: Tensor) -> Tensor:
    """Return the kernel between paired points, where ``K_UU[i, j] = column[i ^ j]`` in each net.

    The result is differentiable, through the torch form.
    """
    count, corners = left.shape[1], layout.digits.shape[1] + 1
    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (left, right, column))
    out = column.new_zeros(count)
    if runtime.is_compiled(column) and not tracked:
        x, z, table = (t.contiguous().numpy(force=True) for t in (left, right, column))
        work = count * int((layout.num_corners**2).sum())
        runtime.launch(
            compiled_interpolation.entries, work, x, z, layout.arrays, table, out.numpy()
        )
        return out
    for rows in _chunks(layout, count, corners):
        (i, v), (j, w) = stencil(layout, left[:, rows]), stencil(layout, right[:, rows])
        block = column[(i[..., None] ^ j[..., None, :]) + _starts(layout, i)[..., None]]
        out[rows] = ((block * w.to(out.dtype)[..., None, :]).sum(-1) * v.to(out.dtype)).sum((1, 2))
    return out
