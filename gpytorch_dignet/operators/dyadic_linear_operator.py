from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import RootLinearOperator
from torch import Tensor

from ..primitives.hadamard import fwht
from .direct_solves import DirectSolves


class DyadicLinearOperator(DirectSolves):
    """The matrix ``K[i, j] = column[i ^ j]``: a digitally shift invariant kernel on a net.

    It equals ``H diag(H column) H / M``, so a product, solve, root or log-determinant is exact
    and costs O(M log M). Eigenvalues are computed in float64; a column that was rounded to
    float32 may already have lost the small ones.

    Args:
        column: the first column, of shape (..., M) with M a power of two.

    >>> DyadicLinearOperator(torch.tensor([3.0, 1.0])).to_dense()
    tensor([[3., 1.],
            [1., 3.]])
    """

    def __init__(self, column: Tensor) -> None:
        size = column.shape[-1]
        if size & (size - 1) or not size:
            raise ValueError(f"The first column's length must be a power of two, not {size}.")
        super().__init__(column)
        self.column = column

    @functools.cached_property
    def _root_size(self) -> float:
        return self.column.shape[-1] ** 0.5

    @property
    def eigenvalues(self) -> Tensor:
        """In float64, in the order of the Hadamard matrix's columns."""
        return fwht(self.column.double()) * self._root_size

    def _positive_eigenvalues(self) -> Tensor:
        if not ((values := self.eigenvalues) > 0).all():
            raise torch.linalg.LinAlgError(
                "The dyadic matrix is not positive definite at this precision. "
                "Build its column in float64, or use add_jitter."
            )
        return values

    def _filter(self, eigenvalues: Tensor, rhs: Tensor) -> Tensor:
        scale = eigenvalues.to(rhs.dtype).unsqueeze(-1)
        return fwht(scale * fwht(rhs, dim=-2), dim=-2).contiguous()

    def _root(self, eigenvalues: Tensor) -> RootLinearOperator:
        column = fwht(eigenvalues.sqrt()) / self._root_size
        return RootLinearOperator(DyadicLinearOperator(column.to(self.dtype)))

    def _size(self) -> torch.Size:
        return torch.Size((*self.column.shape, self.column.shape[-1]))

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.ndim == 1:
            return self._matmul(rhs.unsqueeze(-1)).squeeze(-1)
        return self._filter(self.eigenvalues, rhs)

    def _solve_columns(self, rhs: Tensor) -> Tensor:
        return self._filter(self._positive_eigenvalues().reciprocal(), rhs.double()).to(rhs.dtype)

    def _inv_quad_logdet_columns(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        logdet = self._positive_eigenvalues().log().sum(-1).to(self.dtype)
        return (rhs * self._solve_columns(rhs)).sum(-2), logdet

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return self._root(self.eigenvalues.clamp_min(0))

    def root_inv_decomposition(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return self._root(self._positive_eigenvalues().reciprocal())

    def _diagonal(self) -> Tensor:
        return self.column[..., :1].expand_as(self.column)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        size = self.column.shape[-1]
        return self.column[(*batch_indices, (row_index ^ col_index) & (size - 1))]

    def to_dense(self) -> Tensor:
        index = torch.arange(self.column.shape[-1], device=self.device)
        return self.column[..., operator.xor(index.unsqueeze(1), index)]

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        return DyadicLinearOperator(self.column.expand(*batch_shape, -1))

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return DyadicLinearOperator(self.column * other.unsqueeze(-1))

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        if diag.ndim and diag.shape[-1] != 1:
            return super().add_diagonal(diag)
        padding = (0, self.column.shape[-1] - 1)
        return DyadicLinearOperator(
            self.column + torch.nn.functional.pad(torch.atleast_1d(diag), padding)
        )
