"""Preconditioned conjugate gradients: a block form for solves, and a Lanczos form for quadrature.

Both start from zero and leave it to the caller to decide when to stop.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..primitives import runtime

Map = Callable[[Tensor], Tensor]
_STEPS_PER_CHECK = 8


class ConvergenceError(RuntimeError):
    """An iterative solve did not reach its tolerance, so there is no answer to return."""


def column_dots(u: Tensor, v: Tensor) -> Tensor:
    """In pieces, so that the products stay in cache."""
    pieces = zip(u.split(1 << 15), v.split(1 << 15), strict=True)
    return torch.stack([torch.linalg.vecdot(a, b, dim=0) for a, b in pieces]).sum(0)


class BlockCG:
    """Solves ``A x = rhs`` with one search space shared by all columns.

    Conjugate gradients minimise the error in A's norm, which neglects the smooth directions that
    predictions depend on most. ``solution`` is therefore the running combination of the iterates
    that has the least ``residual``, in the norm with the given row ``weights``.
    """

    def __init__(self, matmul: Map, precondition: Map, rhs: Tensor, weights: Tensor) -> None:
        self._matmul, self._precondition = matmul, precondition
        self._weights = weights.to(rhs).unsqueeze(1)
        self.iterate, self._remainder = torch.zeros_like(rhs), rhs.clone()
        self.solution, self.residual = torch.zeros_like(rhs), rhs.clone()
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def step(self) -> None:
        direction = self._precondition(self._remainder)
        if self._last:
            before, product, inverse = self._last
            turn = inverse @ (product.T @ direction).double()
            direction = torch.addmm(direction, before, turn.to(before), alpha=-1)
        product = self._matmul(direction)
        inverse = _pseudo_inverse(direction.T @ product)
        step = (inverse @ (direction.T @ self._remainder).double()).to(direction)
        self.iterate.addmm_(direction, step)
        self._remainder.addmm_(product, step, alpha=-1)
        self._last = direction, product, inverse
        change = self.residual - self._remainder
        weighted = (change * self._weights).T
        share = _pseudo_inverse(weighted @ change) @ (weighted @ self.residual).double()
        share = share.to(change)
        self.solution.addmm_(self.iterate - self.solution, share)
        self.residual.addmm_(change, share, alpha=-1)


def _pseudo_inverse(gram: Tensor) -> Tensor:
    """Invert in float64, leaving out the directions that are zero or have become dependent.

    The real part of ``(G + i c)^-1`` is ``G / (G^2 + c^2)``. Unlike an eigendecomposition, it
    makes no device report to the host.
    """
    scale = gram.diagonal().double().rsqrt().nan_to_num(0, 0, 0)
    scale = scale * scale.unsqueeze(1)
    unit = ((gram + gram.T) / 2 * scale).nan_to_num(0).to(torch.complex128)
    unit.diagonal().add_(10j * torch.finfo(gram.dtype).eps * unit.norm().clamp_min(1))
    return scale * torch.linalg.inv_ex(unit).inverse.real


def is_checked(step: int, like: Tensor) -> bool:
    """Whether to test for convergence after this step. Off the CPU, each test stalls the device."""
    return runtime.is_compiled(like) or step % _STEPS_PER_CHECK == _STEPS_PER_CHECK - 1


class LanczosCG:
    """Solves ``A x = rhs`` column by column, and keeps the coefficients that quadrature needs.

    A ``flexible`` solve allows a preconditioner that is not linear, but has no quadrature.

    Attributes:
        energy: ``r^T P^-1 r`` for the residual r, near the squared error in A's norm.
        inv_quad: the current value of ``rhs^T A^-1 rhs``.
    """

    def __init__(self, matmul: Map, precondition: Map, rhs: Tensor, flexible: bool = False) -> None:
        self._matmul, self._precondition, self._flexible = matmul, precondition, flexible
        self.solution, self._residual = torch.zeros_like(rhs), rhs.clone()
        self._direction = precondition(self._residual).clone()
        self.energy = self._initial_energy = column_dots(self._residual, self._direction)
        self.inv_quad = torch.zeros_like(self.energy)
        self._history: list[Tensor] = []

    def step(self) -> None:
        product = self._matmul(self._direction)
        curvature = column_dots(self._direction, product)
        # A column that has converged to rounding error, or was zero, stands still.
        active = (curvature > 0) & (self.energy > 1e-24 * self._initial_energy)
        step = torch.where(active, self.energy / curvature, 0)
        self.solution.addcmul_(self._direction, step)
        self._residual.addcmul_(product, -step)
        product = product.clone() if self._flexible else product  # it may lie in a shared buffer
        scaled = self._precondition(self._residual)
        energy = column_dots(self._residual, scaled)
        turn = -column_dots(scaled, product) / curvature if self._flexible else energy / self.energy
        turn = torch.where(active, turn, 0).clamp_min(0)
        torch.addcmul(scaled, self._direction, turn, out=self._direction)
        self.inv_quad, self.energy = self.inv_quad + step * self.energy, energy
        self._history.append(torch.stack([step, turn]))

    def log_quadrature(self) -> Tensor:
        """Estimate ``z^T log(P^-1/2 A P^-1/2) z`` in float64, where ``rhs = P^1/2 z``."""
        steps, turns = torch.stack(self._history, dim=-1).double()
        inverse = torch.where(steps > 0, steps, 1).reciprocal()
        turns = turns[:, :-1] * (steps[:, 1:] > 0)
        diagonal = inverse + torch.nn.functional.pad(turns * inverse[:, :-1], (1, 0))
        lower = torch.diag_embed(turns.sqrt() * inverse[:, :-1], offset=-1)
        nodes, vectors = torch.linalg.eigh(torch.diag_embed(diagonal) + lower)
        return self._initial_energy * (vectors[:, 0].square() * nodes.log()).sum(1)
