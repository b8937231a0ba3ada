"""Solves and log-determinants of ``A = K + diag(noise)``."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..primitives.interpolation import LANES
from .cg import BlockCG, ConvergenceError, LanczosCG, column_dots, is_checked
from .covariance import Covariance
from .preconditioner import Preconditioner

MAX_ITERATIONS = 3000
#: The root mean square residual, in posterior standard deviations, at which a solve is an answer.
SOLVE_TOLERANCE = 1e-4
#: The error allowed in a quadratic form, relative to the smaller of its value and n.
_QUADRATIC_TOLERANCE = 1e-3
#: Rows times probes, which sets the standard error per row of the log-determinant.
_PROBE_BUDGET = 400_000
_FLOAT32_PASS = 300
#: A solve that takes this many steps is worth a stronger preconditioner.
_PATIENCE = 70
#: In few columns, a rough solve with a residual above this goes on for up to so many steps.
#: Its gradient would otherwise starve the fine nets on smooth data.
_RESCUE_TOLERANCE, _RESCUE_STEPS = 3.0, 40


class Terms(NamedTuple):
    """``inv_quad_logdet`` and what its gradient needs: ``A^-1`` is near ``left @ right.T``."""

    inv_quad: Tensor
    logdet: Tensor
    solution: Tensor
    left: Tensor
    right: Tensor


class DenseSystem:
    """Exact, by a Cholesky factor in float64."""

    def __init__(self, covariance: Covariance, noise: Tensor) -> None:
        self.covariance, self.noise = covariance, noise.double()
        self._identity = torch.eye(len(noise), dtype=torch.float64, device=noise.device)
        self.width = LANES
        self.factor = torch.linalg.cholesky(covariance.matmul(self._identity) + self.noise.diag())

    def solve(
        self, rhs: Tensor, tolerance: float = SOLVE_TOLERANCE, start: Tensor | None = None
    ) -> Tensor:
        return torch.cholesky_solve(rhs.double(), self.factor)

    def inv_quad_logdet(self, rhs: Tensor) -> Terms:
        solution, logdet = self.solve(rhs), 2 * self.factor.diagonal().log().sum()
        inverse = torch.cholesky_inverse(self.factor)
        return Terms((solution * rhs).sum(0), logdet, solution, self._identity, inverse)


class IterativeSystem:
    """Preconditioned conjugate gradients, in float32 wherever that reaches the tolerance.

    Everything random is seeded here, so equal inputs give equal results. A ``preconditioner``
    from the same rows with nearby parameters may be lent.
    """

    def __init__(
        self, covariance: Covariance, noise: Tensor, preconditioner: Preconditioner | None = None
    ) -> None:
        self.covariance, self.noise = covariance, noise.double()
        self.preconditioner = preconditioner or Preconditioner(covariance, self.noise)
        self._order = self.preconditioner.order
        if self._order is not None:
            covariance = covariance.take(self._order)
        self._sorted, self._noise = covariance, self._sort(self.noise).unsqueeze(1)
        self._noise32, self._weights = self._noise.float(), 1 / (self._noise[:, 0] * len(noise))
        #: Columns to solve together: sharing saves products, but costs dense arithmetic.
        self.width = LANES if self.preconditioner.is_cheap or len(noise) > 1 << 18 else 4 * LANES
        #: Whether the last call of :meth:`improve` took many steps.
        self.is_stiff = False

    def _matmul(self, values: Tensor) -> Tensor:
        noise = self._noise32 if values.dtype == torch.float32 else self._noise
        return self._sorted.matmul(values).addcmul_(values, noise)

    def _whitened(self, values: Tensor) -> Tensor:
        whitener = self.preconditioner.whitener
        return whitener.t_matmul(self._matmul(whitener.matmul(values)))

    def _sort(self, values: Tensor) -> Tensor:
        return values if self._order is None else values[self._order]

    def _unsort(self, values: Tensor) -> Tensor:
        if self._order is None:
            return values
        return torch.empty_like(values).index_copy_(0, self._order, values)

    def _size(self, residual: Tensor) -> Tensor:
        """Each column's mean square, in units of the noise."""
        return self._weights.to(residual) @ residual.square()

    def _block_cg(self, rhs: Tensor) -> BlockCG:
        return BlockCG(self._matmul, self.preconditioner, rhs, self._weights)

    def solve(
        self, rhs: Tensor, tolerance: float = SOLVE_TOLERANCE, start: Tensor | None = None
    ) -> Tensor:
        """Return ``A^-1 rhs`` in float64, with the residual checked in float64.

        The residual is the error that the solution leaves in predictions at the rows.
        ``tolerance`` bounds its root mean square, in posterior standard deviations or relative to
        the right-hand side, whichever is smaller.
        """
        rhs = self._sort(rhs.double())
        start = torch.zeros_like(rhs) if start is None else self._sort(start).to(rhs)
        blocks = zip(rhs.split(self.width, dim=1), start.split(self.width, dim=1), strict=True)
        return self._unsort(torch.cat([self._refine(*block, tolerance) for block in blocks], dim=1))

    def _refine(self, rhs: Tensor, solution: Tensor, tolerance: float) -> Tensor:
        """Iterative refinement, whose passes move to float64 once float32 stops making progress."""
        whole = self._size(rhs)
        goal = tolerance**2 * whole.clamp_max(self.preconditioner.leverage)
        goal = goal.maximum(1e-22 * whole).clamp_min(1e-300)
        dtype, excess, budget = torch.float32, math.inf, MAX_ITERATIONS
        while True:
            residual = rhs - self._matmul(solution) if solution.any() else rhs
            sizes = self._size(residual)
            previous, excess = excess, float((sizes / goal).max())
            if excess <= 1:
                return solution
            if not excess < previous / 4:
                if dtype == torch.float64:
                    raise _failure()
                dtype = torch.float64
            scale = sizes.sqrt().clamp_min(1e-150)
            target = (0.8 * goal / scale**2).clamp_min(1e-8 if dtype == torch.float32 else 0)
            cg = self._block_cg((residual / scale).to(dtype))
            most = budget if dtype == torch.float64 else min(budget, _FLOAT32_PASS)
            for step in range(most):
                cg.step()
                budget -= 1
                if is_checked(step, rhs) and not (self._size(cg.residual) > target).any():
                    break
                if step == _PATIENCE and self.preconditioner.can_be_stronger:
                    self.preconditioner = Preconditioner(self.covariance, self.noise, strong=True)
                    excess = math.inf
                    break
            solution = solution + cg.solution * scale

    def improve(
        self, rhs: Tensor, start: Tensor, tolerance: float, most: int, smooth: bool = False
    ) -> Tensor:
        """Take float32 steps from ``start``, as a rule at most ``most``, without a check.

        This serves the steps of an optimiser; its results are never answers. Ask for the
        ``smooth`` solution where it is used to predict.
        """
        rhs, start = self._sort(rhs), self._sort(start)
        image = self._matmul(start) if start.any() else start
        gain = (column_dots(rhs, start) / column_dots(image, start)).nan_to_num(0, 0, 0)
        cg = self._block_cg(rhs - image * gain)
        for step in range(max(most, _RESCUE_STEPS * self.preconditioner.is_cheap)):
            cg.step()
            allowed = tolerance if step + 1 < most else _RESCUE_TOLERANCE
            goal = allowed**2 * self.preconditioner.leverage
            if is_checked(step, rhs) and self._size(cg.residual).mean() <= goal:
                break
        self.is_stiff = step >= _RESCUE_STEPS / 2
        return self._unsort(torch.addcmul(cg.solution if smooth else cg.iterate, start, gain))

    def inv_quad_logdet(self, rhs: Tensor) -> Terms:
        """Lanczos quadrature on seeded sign probes, in the same passes as the solves."""
        whitener, power = self.preconditioner.whitener, self.preconditioner.low_rank_power
        n, count = rhs.shape
        columns = count + min(max(_PROBE_BUDGET // n, 3), 255)
        columns = 4 if columns <= 4 else LANES * -(-columns // LANES)
        generator = torch.Generator(rhs.device).manual_seed(1)
        signs = torch.randint(2, (n, columns - count), generator=generator, device=rhs.device)
        probes = power(2.0 * signs.float() - 1, 0.5)
        whitened = whitener.t_matmul(self._sort(rhs.double())) if count else rhs.double()
        scale = whitened.square().mean(0).sqrt().clamp_min(1e-150)
        targets = torch.cat([whitened / scale, probes], dim=1)
        caps = n * torch.cat([scale**-2, scale.new_ones(columns - count)])
        parts = map(self._quadrature, targets.split(LANES, dim=1), caps.split(LANES))
        quadratic, logs, solutions = (torch.cat(part, dim=-1) for part in zip(*parts, strict=True))
        logdet = self.preconditioner.logdet + logs[count:].mean()
        solutions = self._unsort(whitener.matmul(solutions))
        right = self._unsort(whitener.matmul(power(probes))) / probes.shape[1]
        solution = solutions[:, :count] * scale.to(solutions)
        return Terms(quadratic[:count] * scale**2, logdet, solution, solutions[:, count:], right)

    def _quadrature(self, rhs: Tensor, caps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``rhs^T C^-1 rhs``, the log quadrature and ``C^-1 rhs``, for ``C = B^T A B``."""
        power = self.preconditioner.low_rank_power
        for dtype, most in (torch.float32, _FLOAT32_PASS), (torch.float64, MAX_ITERATIONS):
            cg = LanczosCG(self._whitened, power, rhs.to(dtype).contiguous())
            for step in range(most):
                cg.step()
                goal = _QUADRATIC_TOLERANCE * cg.inv_quad.minimum(caps) + 1e-12 * cg.inv_quad
                if is_checked(step, rhs) and not (cg.energy > goal).any():
                    break
            solution = cg.solution.double()
            residual = rhs - self._whitened(solution)
            rounded = residual.to(dtype)
            if (column_dots(rounded, power(rounded)) <= 2 * goal).all():
                return column_dots(solution, rhs + residual), cg.log_quadrature(), cg.solution
        raise _failure()


def _failure() -> ConvergenceError:
    return ConvergenceError(
        "Conjugate gradients did not converge: the noise is too small beside the kernel's "
        "variance. Standardise the targets, or give the likelihood a higher noise floor, such as "
        "noise_constraint=GreaterThan(1e-6 * y.var())."
    )


System = DenseSystem | IterativeSystem


def build_system(
    covariance: Covariance,
    noise: Tensor,
    max_dense_size: int,
    preconditioner: Preconditioner | None = None,
) -> System:
    if not ((noise > 0) & noise.isfinite()).all():
        raise ValueError("Every noise variance must be positive and finite.")
    if len(covariance) <= max_dense_size:
        return DenseSystem(covariance, noise)
    return IterativeSystem(covariance, noise, preconditioner)
