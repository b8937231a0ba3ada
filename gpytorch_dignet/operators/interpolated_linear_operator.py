from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DiagLinearOperator, RootLinearOperator, SumLinearOperator
from torch import Tensor

from .. import limits
from ..nets.geometry import Geometry
from ..primitives import interpolation
from ..solver.covariance import NetCovariance
from .noisy_linear_operator import NoisyLinearOperator
from .structure import Index, NetOperator, pick, prior_samples


class DigitalNetInterpolatedLinearOperator(NetOperator):
    """``W1 K_UU W2^T``, where W interpolates the nets and ``K_UU = H diag(spectrum) H``.

    A product costs O(n + M log M) for each net. Adding a diagonal gives an operator that solves
    with this package's preconditioner.

    Args:
        spectrum: the nets' Walsh coefficients, (..., points of all nets).
        x1, x2: rows in the user's units, (..., n, d). Batch dimensions broadcast.
        geometry: the input map and the nets.
    """

    def __init__(self, spectrum: Tensor, x1: Tensor, x2: Tensor, geometry: Geometry) -> None:
        depth = max(spectrum.ndim + 1, x1.ndim, x2.ndim)
        self.spectrum, self.x1, self.x2 = (
            tensor[(None,) * missing] if (missing := ndim - tensor.ndim) else tensor
            for tensor, ndim in ((spectrum, depth - 1), (x1, depth), (x2, depth))
        )
        self.geometry = geometry
        super().__init__(self.spectrum, self.x1, self.x2, geometry=geometry)

    def _like(
        self, spectrum: Tensor, x1: Tensor, x2: Tensor
    ) -> DigitalNetInterpolatedLinearOperator:
        return type(self)(spectrum, x1, x2, self.geometry)

    def _size(self) -> torch.Size:
        batch = np.broadcast_shapes(
            self.spectrum.shape[:-1], self.x1.shape[:-2], self.x2.shape[:-2]
        )
        return torch.Size((*batch, self.x1.shape[-2], self.x2.shape[-2]))

    @property
    def is_covariance(self) -> bool:
        same_size = self.x1.shape[-2] == self.x2.shape[-2]
        return same_size and torch.equal(*torch.broadcast_tensors(self.x1, self.x2))

    def _on(self, x: Tensor, spectrum: Tensor) -> NetCovariance:
        return NetCovariance(self.geometry.layout, self.geometry.input_map(x), spectrum)

    def covariance(self, members: list[Index]) -> NetCovariance:
        x = torch.cat([pick(self.x1, index, 2) for index in members])
        return self._on(x, pick(self.spectrum, members[0], 1))

    def _sides(self, batch: torch.Size) -> Iterator[tuple[Index, NetCovariance, NetCovariance]]:
        for index in np.ndindex(*batch):
            spectrum = pick(self.spectrum, index, 1)
            left, right = (self._on(pick(x, index, 2), spectrum) for x in (self.x1, self.x2))
            yield index, left, right

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.ndim == 1:
            return self._matmul(rhs.unsqueeze(-1)).squeeze(-1)
        if torch.is_grad_enabled() and (self.requires_grad or rhs.requires_grad):
            return self.matmul(rhs)  # upstream's autograd function, which calls back without grad
        batch = torch.broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        out = rhs.new_empty(*batch, self.shape[-2], rhs.shape[-1])
        for index, left, right in self._sides(batch):
            out[index] = right.matmul(pick(rhs, index, 2), left)
        return out

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Any, ...]:
        u, v = (vecs.unsqueeze(-1) if vecs.ndim == 1 else vecs for vecs in (left_vecs, right_vecs))
        args = [arg.detach().requires_grad_(arg.requires_grad) for arg in self._args]
        wanted = [arg for arg in args if arg.requires_grad]
        if not wanted:
            return None, None, None
        batch = torch.broadcast_shapes(self.batch_shape, u.shape[:-2], v.shape[:-2])
        with torch.enable_grad():
            for index, left, right in self._like(*args)._sides(batch):
                right.bilinear(pick(u, index, 2), pick(v, index, 2), left).backward(inputs=wanted)
        return tuple(arg.grad for arg in args)

    def _paired(self, x1: Tensor, x2: Tensor, owners: Tensor) -> Tensor:
        """The kernel of paired rows (..., d), each under the spectrum that ``owners`` names."""
        shape = torch.broadcast_shapes(x1.shape[:-1], x2.shape[:-1], owners.shape)
        x1, x2 = (x.expand(*shape, -1).reshape(-1, x.shape[-1]) for x in (x1, x2))
        out = self.spectrum.new_empty(len(x1))
        for owner, spectrum in enumerate(self.spectrum.reshape(-1, self.spectrum.shape[-1])):
            rows = (owners == owner).expand(shape).flatten()
            left, right = self._on(x1[rows], spectrum), self.geometry.input_map(x2[rows])
            values = interpolation.entries(left.layout, left.points, right, left.first_column)
            out[rows] = values.to(out.dtype)
        return out.view(shape)

    @property
    def _owners(self) -> Tensor:
        shape = self.spectrum.shape[:-1]
        return torch.arange(shape.numel(), device=self.device).view(shape)

    def _diagonal(self) -> Tensor:
        return self._paired(self.x1, self.x2, self._owners.unsqueeze(-1))

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        x1, x2 = (x.expand(*self.batch_shape, -1, -1) for x in (self.x1, self.x2))
        owners = self._owners.expand(self.batch_shape)[batch_indices]
        return self._paired(
            x1[(*batch_indices, row_index)], x2[(*batch_indices, col_index)], owners
        )

    def to_dense(self) -> Tensor:
        layout = self.geometry.layout
        if self.matrix_shape.numel() * (layout.num_corners**2).sum() <= 4 * layout.size:
            owners = self._owners[..., None, None]
            return self._paired(self.x1.unsqueeze(-2), self.x2.unsqueeze(-3), owners)
        limits.require_memory(
            4 * self.shape.numel() * self.spectrum.element_size(),
            f"A dense {' x '.join(map(str, self.shape))} kernel matrix",
            "Keep it lazy: products of kernels, Cholesky factors and leave-one-out losses are not.",
        )
        return super().to_dense()

    def _transpose_nonbatch(self) -> LinearOperator:
        return self._like(self.spectrum, self.x2, self.x1)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        spectrum, x1, x2 = self._args
        if not all(isinstance(index, slice) and index == slice(None) for index in batch_indices):
            x1, x2 = (x.expand(*self.batch_shape, -1, -1)[batch_indices] for x in (x1, x2))
            if spectrum.shape[:-1].numel() == 1:
                spectrum = spectrum.flatten()
            else:
                spectrum = spectrum.expand(*self.batch_shape, -1)[batch_indices]
        return self._like(spectrum, x1[..., row_index, :], x2[..., col_index, :])

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return self._like(self.spectrum, self.x1.expand(*batch_shape, -1, -1), self.x2)

    def _set_requires_grad(self, val: bool) -> None:
        self.spectrum.requires_grad_(val)  # the rows are the user's own tensors

    def mul(self, other: Any) -> LinearOperator:
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):  # also when batches differ
            return self._mul_constant(other[..., 0, 0])
        return super().mul(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self._like(self.spectrum * other.unsqueeze(-1), self.x1, self.x2)

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        if self.shape.numel() > limits.MAX_PRODUCT_ENTRIES:
            raise ValueError(
                f"A product of kernels is dense, and {tuple(self.shape)} is too large for that. "
                "Use one DigitalNetInterpolationKernel on all the columns, or a sum of kernels."
            )
        return to_linear_operator(self.to_dense() * other.to_dense())

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator) and self.is_covariance:
            return NoisyLinearOperator(self, other)
        if isinstance(other, RootLinearOperator):  # upstream would multiply the root out
            return SumLinearOperator(self, other)
        return super().__add__(other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return super().add_diagonal(diag).evaluate_kernel()

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return prior_samples(self, num_samples)

    def _choose_root_method(self) -> str:
        return "cholesky"  # a truncated Lanczos root would lose most of the variance
