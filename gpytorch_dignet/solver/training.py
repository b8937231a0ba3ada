"""Fitting hyperparameters quickly: Adam on the marginal likelihood, with warm-started solves.

With ``a = A^-1 y``, the gradient in a Walsh coefficient is half of ``(H W^T a)^2``, less its mean
when y is drawn from the model. The draws are fixed, so each solve starts from the last one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from ..primitives import runtime
from ..primitives.interpolation import LANES
from ..primitives.layout import Layout
from .covariance import NetCovariance
from .preconditioner import Preconditioner, has_cheap_entries
from .system import IterativeSystem

#: Iterations and tolerance of the solve within one step.
_INNER_STEPS, _INNER_TOLERANCE = 6, 0.5
_PILOT_TOLERANCE = 1.0
#: Steps that one preconditioner serves.
_REFRESH = 6
#: Training stops once two steps gain less than this log-likelihood per row.
_GAIN_TOLERANCE = 0.003
#: The variance of the prior that holds each log hyperparameter near its start.
_PRIOR_VARIANCE = 4.0
#: On larger tables, the noise is kept above this share of the variance of a row given the
#: others. Less noise than that hardly changes predictions, but slows every solve.
_FREE_NOISE_ROWS, _LEAST_NOISE_SHARE = 4000, 0.2


def noise_floor(num_rows: int) -> float:
    """The least noise variance for standardised targets, which bounds the condition number."""
    return min(max(1e-9 * num_rows, 1e-6), 2e-5)


class Objective(Protocol):
    parameters: list[Tensor]
    num_observations: int

    def loss(self, spectrum: Tensor) -> Tensor:
        """Return something with the gradient of the negative log marginal likelihood."""


class PriorDraws:
    """Fixed random numbers that become draws of the function and of the noise."""

    def __init__(self, layout: Layout, points: Tensor, count: int, seed: int) -> None:
        generator = torch.Generator(points.device).manual_seed(seed)
        self._white, self.errors = (
            points.new_empty(size, count, dtype=torch.float32).normal_(generator=generator)
            for size in (layout.size, points.shape[1])
        )

    def tables(self, covariance: NetCovariance) -> Tensor:
        return covariance.colour_(runtime.empty(self._white, *self._white.shape).copy_(self._white))

    def functions(self, covariance: NetCovariance) -> Tensor:
        return covariance.evaluate(self.tables(covariance))


class WarmSolver:
    """Tracks ``A^-1 [targets, draws]`` as the hyperparameters move."""

    def __init__(self) -> None:
        self.solution: Tensor | None = None
        self.preconditioner: Preconditioner | None = None
        self._calls, self.is_stiff = 0, False

    def __call__(self, covariance: NetCovariance, noise: Tensor, rhs: Tensor) -> Tensor:
        lent = self.preconditioner if self._calls % _REFRESH else None
        system = IterativeSystem(covariance, noise, lent)
        start = torch.zeros_like(rhs) if self.solution is None else self.solution
        self.solution = system.improve(rhs, start, _INNER_TOLERANCE, _INNER_STEPS)
        self.preconditioner, self._calls = system.preconditioner, self._calls + 1
        self.is_stiff = system.is_stiff
        return self.solution


class Regression:
    """Standardised targets (n, T) that share a kernel and a learned noise level.

    Row i has the noise variance ``known[i] + level / weights[i]``. Where rows are means of
    ``replicates``, give the sum of squares about those means and its degrees of freedom.
    """

    def __init__(
        self,
        layout: Layout,
        points: Tensor,
        targets: Tensor,
        level: float,
        seed: int,
        weights: Tensor | float = 1.0,
        known: Tensor | float = 0.0,
        replicates: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        self._layout, self._points, self._targets = layout, points, targets.float()
        self._known, self._weights, self._replicates = known, weights, replicates
        n, self._outputs = targets.shape
        columns = LANES * -(-(self._outputs + (8 if n > 4000 else 24)) // LANES)
        self._draws, self.solver = PriorDraws(layout, points, columns, seed), WarmSolver()
        self._probe_weights = self._targets.new_full((columns,), 1 / (columns - self._outputs))
        self._probe_weights[: self._outputs] = 0
        self._floor = noise_floor(n)
        self._raw_level = self._targets.new_tensor(max(level, self._floor)).log().requires_grad_()
        self.parameters, self.num_observations = [self._raw_level], targets.numel()

    @property
    def level(self) -> Tensor:
        free = self._raw_level.exp()
        return free + (self._floor - free.detach()).relu()

    @property
    def noise(self) -> Tensor:
        return (self._known + self.level / self._weights).float().expand(len(self._targets))

    def loss(self, spectrum: Tensor) -> Tensor:
        noise, level, (squares, freedom) = self.noise, self.level, self._replicates
        with torch.no_grad():
            covariance = NetCovariance(self._layout, self._points, spectrum.detach())
            rhs = self._draws.functions(covariance)
            rhs.addcmul_(self._draws.errors, noise.sqrt()[:, None])
            rhs[:, : self._outputs] = self._targets
            solution = self.solver(covariance, noise.detach(), rhs)
            signs = self._outputs * self._probe_weights
            signs[: self._outputs] = -1
            by_spectrum, by_noise = covariance.energy(solution, signs), solution.square() @ signs
            if len(noise) > _FREE_NOISE_ROWS and not has_cheap_entries(covariance):
                share = float(noise @ solution.square() @ self._probe_weights) / len(noise)
                least = min(_LEAST_NOISE_SHARE / share, 1) * float(level)
                self._floor = max(noise_floor(len(noise)), least)
        by_replicates = squares / level + freedom * level.log()
        return (spectrum @ by_spectrum + noise @ by_noise + by_replicates) / 2

    @torch.no_grad()
    def mean_tables(self, spectrum: Tensor) -> Tensor:
        """The posterior mean, to the accuracy that comparing pilots needs."""
        assert self.solver.solution is not None
        covariance = NetCovariance(self._layout, self._points, spectrum.detach())
        start = self.solver.solution[:, : self._outputs]
        system = IterativeSystem(covariance, self.noise.detach())
        return covariance.lift(system.solve(self._targets, _PILOT_TOLERANCE, start))

    @torch.no_grad()
    def degrees_of_freedom(self, spectrum: Tensor) -> Tensor:
        """How many parameters the data determine in each net, as of the last step."""
        assert self.solver.solution is not None
        covariance = NetCovariance(self._layout, self._points, spectrum)
        shares = spectrum * covariance.energy(self.solver.solution, self._probe_weights)
        sizes = (self._layout.starts[1:] - self._layout.starts[:-1]).tolist()
        return torch.stack([part.sum() for part in shares.split(sizes)])


@torch.enable_grad()
def optimise(
    objective: Objective,
    spectrum: Callable[[], Tensor],
    parameters: Iterable[tuple[Tensor, float]],
    rate: float,
    most: int,
    report: Callable[[], object] = lambda: None,
) -> int:
    """Take at most ``most`` steps, and return how many. Each parameter comes with its step size.

    The gain of a step is measured by the trapezoid rule on its two gradients.
    """
    pairs = [*parameters, *((parameter, 1.0) for parameter in objective.parameters)]
    tensors = [parameter for parameter, _ in pairs]
    flatten = torch.nn.utils.parameters_to_vector
    sizes = flatten([torch.full_like(parameter, size) for parameter, size in pairs])
    start = flatten(tensors).detach()
    position, momentum, power, move, gradient = start.clone(), *torch.zeros(4, len(start)).to(start)
    gains = []
    for step in range(1, most + 1):
        slopes = torch.autograd.grad(objective.loss(spectrum()), tensors, materialize_grads=True)
        previous = gradient
        pull = (position - start) / _PRIOR_VARIANCE
        gradient = (flatten(slopes) + pull) / objective.num_observations
        gains.append(abs(float((previous + gradient) @ move)) / 2)
        report()
        if step > 3 and sum(gains[-2:]) < _GAIN_TOLERANCE:
            break
        momentum, power = momentum.lerp(gradient, 0.4), power.lerp(gradient.square(), 0.2)
        scale = (power / (1 - 0.8**step)).sqrt() + 0.1 / objective.num_observations
        move = -rate / (1 + (step - 1) / 6) * sizes * momentum / (1 - 0.6**step) / scale
        position = position + move
        torch.nn.utils.vector_to_parameters(position, tensors)
    return step
