"""The posterior of very many rows, solved for the nets' Walsh coefficients in passes over them.

With features ``Phi = W H diag(spectrum)^1/2`` and the rows' precisions P, the coefficients solve
``(I + Phi^T P Phi) u = Phi^T P y``. Only tables are kept, so the rows may lie on disk or on other
ranks: each product ends with one sum of a table over the ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..primitives import runtime
from ..primitives.hadamard import transform_tables_
from ..primitives.interpolation import LANES, gather, scatter
from .cg import ConvergenceError, LanczosCG
from .covariance import NetCovariance
from .landmarks import MAX_LANDMARKS, Landmarks, choose_rows
from .ranks import Ranks

#: Rows of a batch. No batch crosses a multiple of this in the numbering of all ranks' rows.
BATCH_ROWS = 1 << 17
_WATCHED_ROWS, _MAX_CHECKS, _CHECK_EVERY = 4096, 300, 3
#: The residual is recomputed once its square falls by this much. Sums of smooth values over many
#: rows round worst, and the first residual is the smoothest.
_FLOAT32_REACH, _FIRST_REACH = 1e-3, 0.1
#: With this many times the sample's rows, so many steps on the sample precondition each pass.
_NESTING_RATIO, _INNER_STEPS = 12, 16


def suits(num_rows: int, freedom: float, is_stiff: bool = False) -> bool:
    """Whether rows that are in memory, and determine this many parameters, solve quicker here.

    Where even the rough solves of training were stiff, a solve for the rows can take minutes.
    """
    if is_stiff and num_rows >= 60_000:
        return freedom <= 0.7 * num_rows
    return num_rows >= 30_000 and freedom <= min(num_rows / 5, 6 * MAX_LANDMARKS)


class Batch(NamedTuple):
    """Rows from number ``first`` on, with their precisions and precisions times targets."""

    first: int
    points: Tensor
    precision: Tensor
    weighted: Tensor


Batches = Callable[[], Iterable[Batch]]


def held_batches(points: Tensor, precision: Tensor, weighted: Tensor) -> Batches:
    """Rows that are in memory."""
    tensors = points, precision.float(), weighted.float()
    pieces = (tensor.split(BATCH_ROWS, -1) for tensor in tensors)
    batches = [
        Batch(number * BATCH_ROWS, *(tensor.contiguous() for tensor in piece))
        for number, piece in enumerate(zip(*pieces, strict=True))
    ]
    return partial(iter, batches)


def _times_precision(batch: Batch, values: Tensor) -> Tensor:
    return values.mul_(batch.precision.unsqueeze(1))


class WeightSpace:
    """Solves for blocks of ``LANES`` columns: posterior draws less the mean, and first the mean.

    Args:
        sample: the prior on a sample of all ranks' rows.
        precision: the total precision of the rows that each of those stands for.
        num_rows: the number of all rows.
    """

    def __init__(
        self, sample: NetCovariance, precision: Tensor, num_rows: int, seed: int, ranks: Ranks
    ) -> None:
        self._layout, self._seed, self._ranks = sample.layout, seed, ranks
        rng = np.random.default_rng(seed)
        watched, counts = choose_rows(sample, precision, _WATCHED_ROWS, rng)
        self._watched, self._groups = watched.points, counts.unsqueeze(0)
        self.landmarks = Landmarks(sample, precision, num_rows, rng)
        self._scale, self._prior = self.landmarks.scale, self.landmarks.prior_precision
        self._sample: Batches | None = None
        if num_rows >= _NESTING_RATIO * len(sample):
            self._sample = held_batches(sample.points, precision, precision)

    def tables(self, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
        out = runtime.empty(coefficients, *coefficients.shape) if out is None else out
        return transform_tables_(torch.mul(coefficients, self._scale, out=out), self._layout.starts)

    def resume(self, tables: Tensor, added: Tensor) -> Tensor:
        """A start for block 0, from the tables that it had before rows were ``added``.

        Those are points of this rank, and from now on they must settle in their own right.
        """
        added = added[:, :: added.shape[1] // _WATCHED_ROWS + 1]
        self._watched = torch.cat([self._watched, added], dim=1)
        self._groups = torch.block_diag(self._groups, self._groups.new_ones(1, added.shape[1]))
        # Coefficients that the rows hardly touch are lost in the tables' rounding.
        starts, known = self._layout.starts, tables.any(0) & (self._prior < 0.999)
        sizes = torch.tensor(np.diff(starts), device=tables.device)
        scale = self._scale * sizes.repeat_interleave(sizes).unsqueeze(1)
        return torch.where(known, transform_tables_(tables, starts) / scale, self._prior_draws(0))

    def _pass(
        self,
        batches: Batches,
        coefficients: Tensor,
        weigh: Callable[[Batch, Tensor], Tensor],
        work: Tensor,
    ) -> Tensor:
        """Return ``Phi^T weigh(Phi @ coefficients)`` in the workspace. Each rank has the sample."""
        tables, sums = self.tables(coefficients, work[0]), work[2].zero_()
        for batch in batches():
            values = weigh(batch, gather(self._layout, batch.points, tables))
            scatter(self._layout, batch.points, values, add_to=sums)
        sums = sums if batches is self._sample else self._ranks.sum_(sums)
        return transform_tables_(sums, self._layout.starts).mul_(self._scale)

    def _normal(self, block: int, stream: int, count: int) -> Tensor:
        """Numbers that do not depend on how the rows are shared among ranks."""
        seed = np.random.SeedSequence([self._seed, block, stream]).generate_state(1)
        generator = torch.Generator(self._scale.device).manual_seed(int(seed[0]))
        white = runtime.empty(self._scale, count, LANES).normal_(generator=generator)
        white[:, 0] *= block > 0
        return white

    def _prior_draws(self, block: int) -> Tensor:
        return self._normal(block, 0, self._layout.size).mul_(self.landmarks.prior_std)

    def _residual(self, batches: Batches, block: int, coefficients: Tensor, work: Tensor) -> Tensor:
        """Each draw is the mean for a perturbed prior and perturbed targets of zero."""

        def weigh(batch: Batch, values: Tensor) -> Tensor:
            number, skip = divmod(batch.first, BATCH_ROWS)
            errors = self._normal(block, 1 + number, BATCH_ROWS)[skip : skip + len(values)]
            errors.mul_(batch.precision.sqrt().unsqueeze(1))
            errors[:, 0] += batch.weighted * (block == 0)
            return errors.addcmul_(values, batch.precision.unsqueeze(1), value=-1)

        residual = self._pass(batches, coefficients, weigh, work)
        return residual.addcmul_(self._prior_draws(block).sub_(coefficients), self._prior)

    def solve(
        self,
        batches: Batches,
        block: int,
        tolerances: tuple[float, float],
        start: Tensor | None = None,
        report: Callable[[], object] = lambda: None,
    ) -> Tensor:
        """Return the coefficients of a block. The first column of block 0 is the mean.

        ``tolerances`` bound the root mean square errors of the mean and of the draws at the rows,
        in posterior standard deviations. The error is estimated by how far the last third of the
        passes, or half of the few nested ones, moved the values at some watched rows.
        """
        work = runtime.empty(self._scale, 3, self._layout.size, LANES)
        by_landmarks = partial(self.landmarks.precondition, work=work)
        nested, is_cold = self._sample is not None, start is None

        def product(rows: Batches, direction: Tensor) -> Tensor:
            report()
            image = self._pass(rows, direction, _times_precision, work)
            return image.addcmul_(direction, self._prior)

        def precondition(residual: Tensor) -> Tensor:
            if self._sample is None:
                return by_landmarks(residual)
            inner = LanczosCG(partial(product, self._sample), by_landmarks, residual)
            for _ in range(_CHECK_EVERY if is_cold else _INNER_STEPS):
                inner.step()
            return inner.solution

        def watch(coefficients: Tensor) -> Tensor:
            return gather(self._layout, self._watched, self.tables(coefficients, work[0]))

        limits = self._scale.new_full((LANES,), tolerances[1] ** 2)
        limits[0] = tolerances[0] ** 2
        solution = self._prior_draws(block) if start is None else start
        seen = [watch(solution)]
        while len(seen) <= _MAX_CHECKS:
            residual = self._residual(batches, block, solution, work)
            cg = LanczosCG(partial(product, batches), precondition, residual, nested)
            reach = cg.energy * (_FIRST_REACH if is_cold else _FLOAT32_REACH)
            base, spent = seen[-1], 0.0
            while len(seen) <= _MAX_CHECKS and not spent:
                for _ in range(1 if nested else _CHECK_EVERY):
                    cg.step()
                is_cold = False
                earlier = seen[(len(seen) - 1) // 2 if nested else 2 * len(seen) // 3]
                seen.append(base + watch(cg.solution))
                variance = self._groups @ seen[-1][:, 1:].square().mean(1, keepdim=True)
                open_ = ~(self._groups @ (seen[-1] - earlier).square() <= limits * variance)
                verdict = torch.stack([open_.any(), (cg.energy < reach).any()])
                unsettled, spent = self._ranks.sum_(verdict.float()).tolist()
                if not unsettled:
                    return cg.solution.add_(solution)
            solution = cg.solution.add_(solution)
            del cg
        raise ConvergenceError(
            "Conjugate gradients did not converge in hundreds of passes. If the targets have no "
            "noise, state a small one with noise=, or fit on fewer rows."
        )

    def further_blocks(
        self,
        batches: Batches,
        num_draws: int,
        tolerance: float,
        report: Callable[[], object] = lambda: None,
    ) -> list[Tensor]:
        """The tables of as many blocks after the first as so many draws need."""
        return [
            self.tables(self.solve(batches, block, (tolerance, tolerance), None, report))
            for block in range(1, num_draws // LANES + 1)
        ]
