"""The Laplace approximation, for L latent functions that share one covariance K.

With ``S S^T`` the likelihood's curvature, everything goes through ``B = I + S^T K S``, which is
a regression system with unit noise. The mode is ``f = prior mean + K a``.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..likelihoods.links import Link
from .composites import TaskCovariance
from .covariance import Covariance
from .newton import newton
from .system import System, build_system

#: Past this, a larger scale only flattens the probabilities of separable classes.
MAX_PRIOR_VARIANCE = 100.0
_STEP_TOLERANCE = 0.02


def _mix(root: Tensor, values: Tensor) -> Tensor:
    """Multiply each row's L values by its own matrix; ``values`` is (n L, t)."""
    grouped = values.unflatten(0, root.shape[:2])
    root = root.to(values.dtype)
    return (root * grouped if root.shape[1] == 1 else root @ grouped).flatten(0, 1)


@dataclass(eq=False)
class CurvatureCovariance(Covariance):
    """``S^T K S``. Its weights are those of ``latents``."""

    latents: TaskCovariance
    root: Tensor  # (n, L, L)

    def __len__(self) -> int:
        return len(self.latents)

    @property
    def num_weights(self) -> int:
        return self.latents.num_weights

    def evaluate(self, weights: Tensor) -> Tensor:
        return _mix(self.root.mT, self.latents.evaluate(weights))

    def lift(self, values: Tensor) -> Tensor:
        return self.latents.lift(_mix(self.root, values))

    def colour_(self, white: Tensor) -> Tensor:
        return self.latents.colour_(white)

    def matmul(self, values: Tensor) -> Tensor:
        return _mix(self.root.mT, self.latents.matmul(_mix(self.root, values)))


class Laplace:
    """Finds the mode for ``counts`` (n, C) and a ``prior_mean`` (n, L), from an earlier one if any.

    Attributes:
        coefficients: a, (n, L).
        mode: f, (n, L).
    """

    def __init__(
        self,
        covariance: Covariance,
        link: Link,
        counts: Tensor,
        prior_mean: Tensor,
        max_dense_size: int,
        start: Tensor | None = None,
    ) -> None:
        self._covariance, self._link, self._max_dense_size = covariance, link, max_dense_size
        self._counts, self._prior_mean = counts.double(), prior_mean.double()
        self.latents = TaskCovariance(covariance, torch.eye(prior_mean.shape[1]).to(self._counts))
        state = self._state(torch.zeros_like(self._prior_mean))
        if start is not None:  # the kernel's scale has changed, and a changes inversely
            warm = self._state(start)
            state = min([state, *(warm * 2.0 ** (k / 4) for k in range(-8, 5))], key=self._error)
        tolerance = (1e-12 if len(self.latents) <= max_dense_size else 1e-4) * float(counts.sum())
        steps = newton(self._error, self._direction, state, tolerance)
        (self.coefficients, shift), self._final_error = collections.deque(steps, maxlen=1)[0]
        self.mode = self._prior_mean + shift

    def _state(self, coefficients: Tensor) -> Tensor:
        return torch.stack([coefficients, self._covariance.matmul(coefficients)])

    def _error(self, state: Tensor) -> float:
        likelihood = self._link.log_likelihood(self._prior_mean + state[1], self._counts)
        return float(state.prod(0).sum() / 2 - likelihood)

    def system(self, latent: Tensor) -> System:
        """B, with the curvature at ``latent``."""
        covariance = CurvatureCovariance(
            self.latents, self._link.curvature_root(latent, self._counts)
        )
        return build_system(covariance, latent.new_ones(latent.numel()), self._max_dense_size)

    def _solve(self, system: System, latent: Tensor, slope: Tensor, tolerance: float) -> Tensor:
        """Return ``(I + S S^T K)^-1 slope`` as ``S B^-1 S^-1 slope``.

        The textbook form subtracts two large terms, and fails under an inexact solve.
        """
        rhs = self._link.divide_by_root(latent, self._counts, slope).reshape(-1, 1)
        root = self._link.curvature_root(latent, self._counts)
        return _mix(root, system.solve(rhs, tolerance)).view_as(slope)

    def _direction(self, state: Tensor) -> tuple[Tensor, float]:
        latent = self._prior_mean + state[1]
        slope = self._link.derivatives(latent, self._counts)[0] - state[0]
        step = self._state(self._solve(self.system(latent), latent, slope, _STEP_TOLERANCE))
        return step, float((slope * step[1]).sum())

    def log_marginal_likelihood(
        self, matmul: Callable[[Tensor], Tensor], prior_mean: Tensor
    ) -> Tensor:
        """Return the approximation, with its whole gradient, also the part through the mode.

        ``matmul`` multiplies by K, and carries its gradient as ``prior_mean`` does the mean's.
        """
        (n, count), a = self.mode.shape, self.coefficients
        with torch.no_grad():
            system = self.system(self.mode)
            terms = system.inv_quad_logdet(a.new_empty(n * count, 0))
        value = -self._final_error - terms.logdet / 2
        if not torch.is_grad_enabled():
            return value
        mode = self.mode.detach().requires_grad_()
        root = self._link.curvature_root(mode, self._counts)
        left, right = (_mix(root, part).view(n, -1) for part in (terms.left, terms.right))
        images = [self._covariance.matmul(part.detach()) for part in (right, left)]
        (pull,) = torch.autograd.grad(
            -((left * images[0]).sum() + (right * images[1]).sum()) / 2, mode
        )
        adjoint = self._solve(system, self.mode, pull, _STEP_TOLERANCE)
        u = torch.cat([a / 2 + adjoint, -left.detach() / 2], dim=1)
        tracked = (u * matmul(torch.cat([a, right.detach()], dim=1))).sum()
        tracked = tracked + ((a + adjoint) * prior_mean).sum()
        return value + (tracked - tracked.detach())
