from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import ConstantDiagLinearOperator, DiagLinearOperator
from torch import Tensor

from ..designs.recognition import Design
from ..primitives.hadamard import fwht
from .direct_solves import DirectSolves
from .dyadic_linear_operator import DyadicLinearOperator

#: Entries of the largest dense block of cross-covariances.
_BLOCK = 1 << 20


class DesignLinearOperator(DirectSolves):
    """A dyadic matrix whose rows are shuffled: a DSI kernel on rows that are a net.

    Args:
        scale: a factor (..., 1), which also gives the operator its dtype.
        column: the first column in net order (..., n), kept in float64 for its small eigenvalues.
        design: the order of the rows.
    """

    def __init__(self, scale: Tensor, column: Tensor, design: Design) -> None:
        batch = torch.broadcast_shapes(scale.shape[:-1], column.shape[:-1])
        self.scale, self.column = scale.expand(*batch, 1), column.expand(*batch, -1)
        super().__init__(self.scale, self.column, design=design)
        self.design = design

    @property
    def dyadic(self) -> DyadicLinearOperator:
        return DyadicLinearOperator(self.scale.double() * self.column)

    @property
    def _positions(self) -> Tensor:
        order = self.design.order
        rows = torch.arange(len(order), device=order.device)
        return torch.empty_like(order).index_copy_(0, order, rows)

    def transform(self, values: Tensor) -> Tensor:
        """The coordinates of vectors (..., n) in the basis of eigenvectors."""
        return fwht(values.double()[..., self.design.order])

    def _through(self, method: str, rhs: Tensor) -> Tensor:
        result = getattr(self.dyadic, method)(rhs.double()[..., self.design.order, :])
        return result[..., self._positions, :].to(rhs.dtype)

    def _size(self) -> torch.Size:
        return torch.Size((*self.column.shape, self.column.shape[-1]))

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return type(self)(self.scale.expand(*batch_shape, 1), self.column, self.design)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._through("_matmul", self._columns(rhs)).squeeze(-1 if rhs.ndim == 1 else ())

    def _solve_columns(self, rhs: Tensor) -> Tensor:
        return self._through("solve", rhs)

    def _inv_quad_logdet_columns(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        terms = self.dyadic._inv_quad_logdet_columns(rhs.double()[..., self.design.order, :])
        return terms[0].to(rhs.dtype), terms[1].to(rhs.dtype)

    def _diagonal(self) -> Tensor:
        return self.dyadic._diagonal().to(self.dtype)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        rows, columns = (self._positions[index] for index in (row_index, col_index))
        return self.dyadic._get_indices(rows, columns, *batch_indices).to(self.dtype)

    def to_dense(self) -> Tensor:
        differences = self._positions.unsqueeze(1) ^ self._positions
        return self.dyadic.column.to(self.dtype)[..., differences]

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return self.dyadic.zero_mean_mvn_samples(num_samples)[..., self._positions].to(self.dtype)

    def mul(self, other: Any) -> LinearOperator:
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):  # also when batches differ
            return self._mul_constant(other[..., 0, 0])
        return super().mul(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return type(self)(self.scale * other.unsqueeze(-1), self.column, self.design)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            noise = other._diagonal()
            equal = isinstance(other, ConstantDiagLinearOperator)
            if equal or (not noise.requires_grad and (noise == noise[..., :1]).all()):
                column = self.dyadic.add_diagonal(noise[..., :1].double()).column
                return type(self)(torch.ones_like(self.scale), column, self.design)
        return super().__add__(other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return super().add_diagonal(diag).evaluate_kernel()


class DesignPosteriorLinearOperator(LinearOperator):
    """``prior - cross train^-1 cross^T``, which never holds all of ``cross`` for its diagonal."""

    def __init__(
        self, prior: LinearOperator, cross: LinearOperator, train: DesignLinearOperator
    ) -> None:
        batch = torch.broadcast_shapes(prior.batch_shape, cross.batch_shape, train.batch_shape)
        self.prior, self.cross, self.train = (
            part if part.batch_shape == batch else part._expand_batch(batch)
            for part in (prior, cross, train)
        )
        super().__init__(self.prior, self.cross, self.train)

    def blocks(self) -> Iterator[Tensor]:
        """Yield the dense cross-covariance, a few test rows at a time."""
        size = max(_BLOCK // (self.cross.shape[-1] * self.batch_shape.numel()), 1)
        return (
            self.cross[..., at : at + size, :].to_dense() for at in range(0, self.shape[-1], size)
        )

    def _roots(self) -> Iterator[Tensor]:
        scale = self.train.dyadic.eigenvalues.rsqrt().unsqueeze(-2)
        return (self.train.transform(block) * scale for block in self.blocks())

    def _size(self) -> torch.Size:
        return self.prior.shape

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _diagonal(self) -> Tensor:
        explained = torch.cat([root.square().sum(-1) for root in self._roots()], dim=-1)
        return (self.prior._diagonal() - explained).clamp_min(0).to(self.dtype)

    def to_dense(self) -> Tensor:
        root = torch.cat(list(self._roots()), dim=-2)
        return (self.prior.to_dense() - root @ root.mT).to(self.dtype)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def _choose_root_method(self) -> str:
        return "cholesky"
