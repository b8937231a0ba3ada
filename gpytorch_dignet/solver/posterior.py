"""The posterior as weights, so that a query costs nothing in the number of training rows."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..primitives import runtime
from ..primitives.interpolation import LANES
from .covariance import Covariance, NetCovariance
from .preconditioner import has_cheap_entries
from .ranks import Ranks
from .system import DenseSystem, System, build_system
from .weight_space import Batches, WeightSpace, held_batches

#: The errors, in posterior standard deviations, that solves may leave in a mean and in a draw.
MEAN_TOLERANCE, DRAW_TOLERANCE = 0.005, 0.15
#: Tables of this many rows are solved in weight space, unless that would soften their prior.
_WEIGHT_SPACE_ROWS, _MEAN_TOLERANCE_IN_PASSES = 1 << 17, 0.03
_draw_lock = threading.Lock()


class Draws(NamedTuple):
    blocks: list[Tensor]
    #: An estimate of the diagonal of ``A^-1``: each row's precision given the other rows.
    precision: Tensor
    companion: Tensor | None


@torch.no_grad()
def posterior_draws(
    system: System,
    count: int,
    generator: torch.Generator | None,
    tolerance: float = DRAW_TOLERANCE,
    companion: Tensor | None = None,
    companion_tolerance: float = MEAN_TOLERANCE,
) -> Draws:
    """Draw float32 weights from the posterior less its mean, by Matheron's rule, in blocks.

    A ``companion`` column is solved along with the first draws. Sharing their search space is
    quicker than a solve of its own.
    """
    covariance, root_noise = system.covariance, system.noise.sqrt().float().unsqueeze(1)
    blocks: list[Tensor] = []
    precision, share = torch.zeros_like(system.noise), 1 / count
    extra = [] if companion is None else [companion.double()]
    while count:
        total = min(count, system.width - len(extra))
        sizes = [min(LANES, total - done) for done in range(0, total, LANES)]
        whites = (runtime.empty(root_noise, covariance.num_weights, LANES) for _ in sizes)
        drawn = [covariance.colour_(white.normal_(generator=generator)) for white in whites]
        observed = torch.cat([covariance.evaluate(block) for block in drawn], dim=1)[:, :total]
        observed += root_noise * root_noise.new_empty(observed.shape).normal_(generator=generator)
        solution = system.solve(
            torch.cat([observed, *extra], dim=1), companion_tolerance if extra else tolerance
        )
        for block, part in zip(drawn, solution[:, :total].split(LANES, dim=1), strict=True):
            block[:, : part.shape[1]] -= covariance.lift(part)
            block[:, part.shape[1] :] = 0
        precision += share * solution[:, :total].square().sum(1)
        companion = solution[:, total:] if extra else companion
        blocks, count, extra = blocks + drawn, count - total, []
    return Draws(blocks, precision, companion)


class Posterior(ABC):
    """``mean`` holds the weights of the mean, as one float64 column.

    On test rows with features F the covariance is ``V V^T``, or ``K - V V^T`` if ``is_exact``,
    where V is F times the concatenated ``roots()``.
    """

    is_exact: bool
    mean: Tensor

    @abstractmethod
    def roots(self) -> Iterator[Tensor]:
        """Yield blocks of weights."""

    @abstractmethod
    def draw(self, count: int) -> Tensor:
        """Return the weights of at most ``LANES`` zero-mean draws, from torch's generator."""

    def __deepcopy__(self, memo: Any) -> Posterior:
        return self

    def root_squares(self, test: Covariance) -> Tensor:
        """The diagonal of ``V V^T``."""
        squares = (test.evaluate(root).square().sum(1) for root in self.roots())
        return sum(squares, start=self.mean.new_zeros(()))


class ExactPosterior(Posterior):
    """For few rows: a query costs O(n), with n bounded by the size of a Cholesky factor."""

    is_exact = True

    def __init__(self, system: DenseSystem, mean: Tensor) -> None:
        self._system, self.mean = system, mean
        identity = torch.eye(len(system.factor)).to(system.factor)
        self._inverse_root = torch.linalg.solve_triangular(system.factor.T, identity, upper=True)
        self._kept: list[Tensor] = []
        if len(identity) * len(mean) <= 1 << 24:
            self._kept = list(self.roots())

    def roots(self) -> Iterator[Tensor]:
        if self._kept:
            return iter(self._kept)
        return map(self._system.covariance.lift, self._inverse_root.split(LANES, dim=1))

    def draw(self, count: int) -> Tensor:
        return posterior_draws(self._system, count, None).blocks[0][:, :count]


class SampledPosterior(Posterior):
    """For many rows: the covariance of a fixed set of posterior draws, made when first needed.

    A standard deviation from S draws has a relative standard error of ``1 / sqrt(2 S)``.
    """

    is_exact = False

    def __init__(self, make_draws: Callable[[int], list[Tensor]], mean: Tensor, count: int) -> None:
        self._make_draws: Callable[[int], list[Tensor]] | None = make_draws
        self.mean, self.count = mean, count
        self.blocks: list[Tensor] = []

    def roots(self) -> Iterator[Tensor]:
        with _draw_lock:
            if self._make_draws is not None:
                self.blocks = [b.mul_(self.count**-0.5) for b in self._make_draws(self.count)]
                self._make_draws = None
        return iter(self.blocks)

    def draw(self, count: int) -> Tensor:
        mixes = (root @ root.new_empty(root.shape[1], count).normal_() for root in self.roots())
        return sum(mixes, start=self.mean.new_zeros((), dtype=torch.float32))


def _draws_by_rows(system: System, count: int) -> list[Tensor]:
    return posterior_draws(
        system, count, torch.Generator(system.noise.device).manual_seed(3)
    ).blocks


def keep_draws_(blocks: list[Tensor], count: int) -> list[Tensor]:
    """Clear all but ``count`` draws from blocks whose first column is the mean."""
    blocks[0][:, 0] = blocks[-1][:, count % LANES + 1 :] = 0
    return blocks


@torch.no_grad()
def _draws_in_passes(
    space: WeightSpace, batches: Batches, first: Tensor, count: int
) -> list[Tensor]:
    return keep_draws_([first, *space.further_blocks(batches, count, DRAW_TOLERANCE)], count)


def around(mean: Tensor, system: System, num_draws: int) -> Posterior:
    """The posterior with these mean weights, and the covariance that the system implies."""
    if isinstance(system, DenseSystem):
        return ExactPosterior(system, mean)
    return SampledPosterior(partial(_draws_by_rows, system), mean, num_draws)


@torch.no_grad()
def condition(
    covariance: Covariance, noise: Tensor, residual: Tensor, num_draws: int, max_dense_size: int
) -> Posterior:
    """Condition on observations less their prior mean, (n,)."""
    large_table = len(noise) >= _WEIGHT_SPACE_ROWS and not has_cheap_entries(covariance)
    if large_table and isinstance(covariance, NetCovariance) and (noise > 0).all():
        space = WeightSpace(covariance, 1 / noise, len(noise), 0, Ranks())
        if space.landmarks.is_exact:
            batches = held_batches(covariance.points, 1 / noise, residual / noise)
            tolerances = _MEAN_TOLERANCE_IN_PASSES, DRAW_TOLERANCE
            first = space.tables(space.solve(batches, 0, tolerances))
            draws = partial(_draws_in_passes, space, batches, first)
            return SampledPosterior(draws, first[:, :1].double(), num_draws)
    system = build_system(covariance, noise, max_dense_size)
    solution = system.solve(residual.unsqueeze(1), MEAN_TOLERANCE)
    return around(covariance.lift(solution), system, num_draws)
