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

from ..primitives import interpolation, runtime
from ..primitives.hadamard import transform_tables_
from ..primitives.interpolation import LANES
from .cg import ConvergenceError, LanczosCG
from .covariance import NetCovariance
from .ranks import Ranks

#: Rows of a batch. No batch crosses a multiple of this in the numbering of all ranks' rows.
BATCH_ROWS = 1 << 17
_MAX_LANDMARKS, _WATCHED_ROWS, _MAX_PASSES, _CHECK_EVERY = 4096, 4096, 1000, 3
#: The fall in a squared residual that float32 can follow before it must be recomputed.
_FLOAT32_REACH = 1e-9
#: A coefficient's diagonal entry is scaled up by this, since many nets share each direction.
_OVERLAP = 60


def suits(num_rows: int, freedom: float) -> bool:
    """Whether rows that are in memory, and determine this many parameters, solve quicker here."""
    return num_rows >= 1 << 15 and freedom <= min(num_rows / 5, 6 * _MAX_LANDMARKS)


class Batch(NamedTuple):
    """Rows from number ``first`` on, with their precisions and precisions times targets."""

    first: int
    points: Tensor
    precision: Tensor
    weighted: Tensor


Batches = Callable[[], Iterable[Batch]]


def _times_precision(batch: Batch, values: Tensor) -> Tensor:
    return values.mul_(batch.precision.unsqueeze(1))


def _inverse_with_ridge(covariance: NetCovariance, ridge: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(len(ridge), len(ridge), device=ridge.device)
    lower = torch.diag(ridge.double())
    for i, j in zip(rows.split(BATCH_ROWS), columns.split(BATCH_ROWS), strict=True):
        lower[i, j] += covariance.entries(i, j)
    lower.diagonal().mul_(1 + 1e-7)
    return torch.cholesky_inverse(torch.linalg.cholesky(lower))


class WeightSpace:
    """Solves for blocks of ``LANES`` columns: posterior draws less the mean, and first the mean.

    The preconditioner puts a few *landmark* rows in the place of all (as FALKON does; Rudi,
    Carratino and Rosasco 2017), and a diagonal D in the place of what they miss. Coefficients are
    kept multiplied by ``D^1/2``.

    Args:
        sample: the prior on a sample of all ranks' rows.
        precision: the total precision of the rows that each of those stands for.
        num_rows: the number of all rows, which sets that of the landmarks.
    """

    def __init__(
        self, sample: NetCovariance, precision: Tensor, num_rows: int, seed: int, ranks: Ranks
    ) -> None:
        self._layout, self._seed, self._ranks = sample.layout, seed, ranks
        rng, total = np.random.default_rng(seed), float(precision.double().sum())
        shares = precision.double().numpy(force=True) / total

        def choose(count: int) -> tuple[NetCovariance, Tensor]:
            """Rows drawn by their precision, and how often each was."""
            counts = torch.tensor(rng.multinomial(count, shares), device=precision.device)
            rows = counts.nonzero()[:, 0]
            return sample.take(rows), counts[rows].float()

        self._watched, draws = choose(_WATCHED_ROWS), min(int(2.5 * num_rows**0.5), _MAX_LANDMARKS)
        landmarks, counts = choose(draws)
        ridge = draws / total / counts
        few = torch.arange(0, len(ridge), 3, device=ridge.device)
        unexplained = 1 / _inverse_with_ridge(landmarks.take(few), ridge[few]).diagonal()
        # No direction that the landmarks miss is much larger than this.
        cap, spectrum = float(unexplained.mean()) * total / draws, sample.spectrum.float()
        diagonal = 1 + 1 / (1 / (_OVERLAP * total * spectrum) + 1 / cap)
        self._landmarks = NetCovariance(self._layout, landmarks.points, spectrum / diagonal)
        self._inverse = _inverse_with_ridge(self._landmarks, ridge)
        self._prior = 1 / diagonal.unsqueeze(1)
        self._scale = self._landmarks.spectrum.sqrt().unsqueeze(1)

    def tables(self, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
        out = runtime.empty(coefficients, *coefficients.shape) if out is None else out
        return transform_tables_(torch.mul(coefficients, self._scale, out=out), self._layout.starts)

    def _gather(self, points: Tensor, tables: Tensor) -> Tensor:
        out = tables.new_zeros(points.shape[1], LANES)
        return interpolation.gather_(self._layout, points, tables, out)

    def _pass(
        self,
        batches: Batches,
        coefficients: Tensor,
        weigh: Callable[[Batch, Tensor], Tensor],
        work: Tensor,
    ) -> Tensor:
        """Return ``Phi^T weigh(Phi @ coefficients)`` over all ranks' rows, in the workspace."""
        tables, sums = self.tables(coefficients, work[0]), work[1].zero_()
        for batch in batches():
            values = weigh(batch, self._gather(batch.points, tables))
            interpolation.scatter(self._layout, batch.points, values, add_to=sums)
        return transform_tables_(self._ranks.sum_(sums), self._layout.starts).mul_(self._scale)

    def _precondition(self, residual: Tensor, work: Tensor) -> Tensor:
        points = self._landmarks.points
        values = self._inverse @ self._gather(points, self.tables(residual, work[0])).double()
        sums = interpolation.scatter(self._layout, points, values.float(), work[0].zero_())
        transform_tables_(sums, self._layout.starts)
        return torch.addcmul(residual, sums, self._scale, value=-1, out=sums)

    def _normal(self, block: int, stream: int, count: int) -> Tensor:
        """Numbers that do not depend on how the rows are shared among ranks."""
        seed = np.random.SeedSequence([self._seed, block, stream]).generate_state(1)
        generator = torch.Generator(self._scale.device).manual_seed(int(seed[0]))
        white = runtime.empty(self._scale, count, LANES).normal_(generator=generator)
        white[:, 0] *= block > 0
        return white

    def _prior_draws(self, block: int) -> Tensor:
        return self._normal(block, 0, self._layout.size).mul_(self._prior.rsqrt())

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
        passes moved the values at some watched rows.
        """
        work, (watched, counts) = (
            runtime.empty(self._scale, 2, self._layout.size, LANES),
            self._watched,
        )

        def product(direction: Tensor) -> Tensor:
            report()
            image = self._pass(batches, direction, _times_precision, work)
            return image.addcmul_(direction, self._prior)

        def watch(coefficients: Tensor) -> Tensor:
            return self._gather(watched.points, self.tables(coefficients, work[0]))

        limits = self._scale.new_full((LANES,), tolerances[1] ** 2)
        limits[0] = tolerances[block > 0] ** 2
        solution, passes = self._prior_draws(block) if start is None else start, 0
        while passes < _MAX_PASSES:
            residual = self._residual(batches, block, solution, work)
            cg = LanczosCG(product, partial(self._precondition, work=work), residual)
            base, reach, spent = watch(solution), _FLOAT32_REACH * cg.energy, 0.0
            moves = [torch.zeros_like(base)]
            while passes < _MAX_PASSES and not spent:
                for _ in range(_CHECK_EVERY):
                    cg.step()
                passes += _CHECK_EVERY
                earlier = moves[2 * len(moves) // 3]
                moves.append(watch(cg.solution))
                variance = counts @ (base + moves[-1])[:, 1:].square().mean(1)
                open_ = ~(counts @ (moves[-1] - earlier).square() <= limits * variance)
                verdict = torch.stack([open_.any(), (open_ & (cg.energy < reach)).any()])
                unsettled, spent = self._ranks.sum_(verdict.float()).tolist()
                if not unsettled:
                    return cg.solution.add_(solution)
            solution = cg.solution.add_(solution)
            del cg
        raise ConvergenceError(
            f"Conjugate gradients did not converge in {_MAX_PASSES} passes over the rows. If the "
            "targets have no noise, state a small one with noise=, or fit on fewer rows."
        )
