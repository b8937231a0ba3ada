from __future__ import annotations

from abc import abstractmethod

import torch
from linear_operator import LinearOperator
from torch import Tensor


class DirectSolves(LinearOperator):
    """Routes the public solves to two methods of a subclass, whatever the size and settings.

    Upstream's private ``_solve`` hook is skipped for small matrices and when fast solves are off.
    """

    @abstractmethod
    def _solve_columns(self, rhs: Tensor) -> Tensor:
        """Solve, differentiably, for (..., n, t)."""

    @abstractmethod
    def _inv_quad_logdet_columns(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quadratic form of each column, and the log-determinant."""

    def _columns(self, rhs: Tensor) -> Tensor:
        columns = rhs.unsqueeze(-1) if rhs.ndim == 1 else rhs
        if columns.shape[-2] != self.shape[-1]:
            raise RuntimeError(f"Cannot solve a {tuple(self.shape)} system for {tuple(rhs.shape)}.")
        return columns

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        solution = self._solve_columns(self._columns(right_tensor))
        solution = solution if left_tensor is None else left_tensor @ solution
        return solution.squeeze(-1) if right_tensor.ndim == 1 else solution

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        rhs = self._columns(inv_quad_rhs)
        values = (rhs * self._solve_columns(rhs)).sum(-2)
        return values.sum(-1) if reduce_inv_quad else values

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor, Tensor]:
        if inv_quad_rhs is None:
            inv_quad_rhs = torch.empty(self.shape[-1], 0, dtype=self.dtype, device=self.device)
        if not logdet:
            return self.inv_quad(inv_quad_rhs, reduce_inv_quad), inv_quad_rhs.new_zeros(())
        values, log_determinant = self._inv_quad_logdet_columns(self._columns(inv_quad_rhs))
        return values.sum(-1) if reduce_inv_quad else values, log_determinant
