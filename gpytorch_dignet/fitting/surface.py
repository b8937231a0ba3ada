"""A fitted latent function as tables on its nets. It holds no training rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import scipy.stats
import torch
from scipy.stats import qmc
from torch import Tensor

from .. import limits
from ..nets.geometry import Geometry
from ..primitives.interpolation import LANES, gather
from ..solver.posterior import keep_draws_, posterior_draws
from ..solver.system import IterativeSystem, System
from ..solver.weight_space import Batches, WeightSpace
from .job import Job

#: The errors, in posterior standard deviations, that solves may leave in a draw, and in the mean:
#: of small data, of most data, and of huge or noiseless data, where each digit takes seconds.
DRAW_TOLERANCE, _SMALL_TOLERANCE, _MEAN_TOLERANCE, _SLOW_TOLERANCE = 0.3, 0.02, 0.07, 0.2
#: Data of at most this many rows are cheap, and get more steps, draws and digits.
SMALL = 4000
#: Systems of up to this many rows are solved with a Cholesky factor.
DENSE_SIZE = 400
_RULES, _SOBOL_POINTS, _SOBOL_DRAWS = 8, 1 << 12, 48


def _require_memory(geometry: Geometry, num_draws: int, workspace: int) -> None:
    limits.require_memory(
        4 * (num_draws + 48) * geometry.layout.size + workspace,
        f"The posterior with {num_draws} draws",
        "Lower num_draws, or fit on fewer rows.",
    )


@dataclass(eq=False)
class Surface:
    """``offset + scale * W @ table``, for the posterior mean and for draws about it.

    Attributes:
        mean: one float64 column.
        draws: blocks of float32 columns, scaled so that their squares sum to the variance.
    """

    geometry: Geometry
    mean: Tensor
    draws: list[Tensor]
    offset: float = 0.0
    scale: float = 1.0

    @classmethod
    def condition(
        cls, geometry: Geometry, system: System, targets: Tensor, num_draws: int, seed: int
    ) -> tuple[Surface, Tensor]:
        """Also returns the standardised leave-one-out residuals."""
        _require_memory(geometry, num_draws, 100 * system.width * len(targets))
        generator, column = torch.Generator(targets.device).manual_seed(seed), targets.unsqueeze(1)
        tolerance = _SMALL_TOLERANCE if len(targets) <= SMALL else _MEAN_TOLERANCE
        is_slow = isinstance(system, IterativeSystem) and system.preconditioner.is_slow
        if is_slow and len(targets) > SMALL:
            tolerance = _SLOW_TOLERANCE
        tolerances = DRAW_TOLERANCE, column, tolerance
        blocks, precision, solution = posterior_draws(system, num_draws, generator, *tolerances)
        assert solution is not None
        draws = [block.mul_(num_draws**-0.5) for block in blocks]
        surface = cls(geometry, system.covariance.lift(solution).contiguous(), draws)
        return surface, solution[:, 0] * precision.rsqrt()

    @classmethod
    def in_passes(
        cls,
        geometry: Geometry,
        space: WeightSpace,
        batches: Batches,
        job: Job,
        start: Tensor | None = None,
    ) -> Surface:
        """Condition on rows that come in batches. ``start`` is near the first block's solution."""
        num_draws, tolerances = job.num_draws or LANES - 1, (_SLOW_TOLERANCE, DRAW_TOLERANCE)
        _require_memory(geometry, num_draws, 400 * geometry.layout.size)
        first = space.tables(space.solve(batches, 0, tolerances, start, job.report))
        rest = space.further_blocks(batches, num_draws, DRAW_TOLERANCE, job.report)
        return cls.from_blocks(geometry, [first, *rest], num_draws)

    @classmethod
    def from_blocks(cls, geometry: Geometry, blocks: list[Tensor], num_draws: int) -> Surface:
        """Take over tables whose first column is the mean, and whose next ones are draws."""
        mean = blocks[0][:, :1].double().contiguous()
        draws = [block.mul_(num_draws**-0.5) for block in keep_draws_(blocks, num_draws)]
        return cls(geometry, mean, draws)

    def first_block(self) -> Tensor:
        """A copy of the first of the tables that :meth:`from_blocks` took."""
        num_draws = sum(int(block.any(0).sum()) for block in self.draws)
        block = self.draws[0] * num_draws**0.5
        block[:, :1] = self.mean
        return block

    def locate(self, x: Tensor) -> Tensor:
        return self.geometry.input_map(x.to(self.mean.device))

    def mean_at(self, points: Tensor) -> Tensor:
        values = gather(self.geometry.layout, points, self.mean)
        return self.offset + self.scale * values[:, 0].cpu()

    def _root(self, points: Tensor) -> Tensor:
        """V, (n, S), where the posterior covariance is ``V V^T``."""
        parts = [gather(self.geometry.layout, points, block) for block in self.draws]
        return torch.cat(parts, dim=1).cpu().double().mul_(self.scale)

    def variance_at(self, points: Tensor) -> Tensor:
        parts = (gather(self.geometry.layout, points, block) for block in self.draws)
        lengths = torch.stack([torch.linalg.vector_norm(part, dim=1) for part in parts])
        return (self.scale * lengths.cpu().double()).square().sum(0)

    def moments(self, points: Tensor, with_variance: bool) -> tuple[Tensor, Tensor | None]:
        return self.mean_at(points), self.variance_at(points) if with_variance else None

    def covariance(self, points: Tensor) -> Tensor:
        root = self._root(points)
        return root @ root.T

    def sampler(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        """Fix ``count`` posterior functions, each a random combination of the stored draws."""
        width = sum(block.shape[1] for block in self.draws)
        mix = torch.from_numpy(np.random.default_rng(seed).normal(size=(count, width))).T

        def evaluate(x: Tensor) -> Tensor:
            points = self.locate(x)
            return torch.addmm(self.mean_at(points).unsqueeze(1), self._root(points), mix)

        return evaluate

    def _values(self, x: Tensor) -> Tensor:
        """The mean, and then the deviations from it, (n, 1 + S)."""
        points = self.locate(x)
        return torch.cat([self.mean_at(points).unsqueeze(1), self._root(points)], dim=1)

    def average(self, box: Tensor, effort: int) -> tuple[float, float]:
        """The mean and standard deviation of the average over a box (2, d).

        Each of several Sobol' rules has ``2 ** effort`` points, and their spread adds to the error.
        """
        rules = (qmc.Sobol(box.shape[1], rng=seed).random_base2(effort) for seed in range(_RULES))
        averages = torch.stack(
            [self._values(box[0].lerp(box[1], torch.from_numpy(u))).mean(0) for u in rules]
        )
        variance = averages[:, 1:].mean(0).square().sum() + averages[:, 0].var() / _RULES
        return float(averages[:, 0].mean()), float(variance) ** 0.5

    def sobol_indices(self, box: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """First-order and total indices (2, d) over posterior draws, and their 95% half-widths."""
        width = sum(block.shape[1] for block in self.draws)
        used = torch.cat([block.any(0) for block in self.draws]).cpu()
        count, uniform = int(used.sum()), [scipy.stats.uniform()] * box.shape[1]
        columns = 1 + torch.arange(width)[used][:_SOBOL_DRAWS]

        def draws(u: np.ndarray) -> np.ndarray:
            values = self._values(box[0].lerp(box[1], torch.from_numpy(u.T)))
            return (values[:, :1] + count**0.5 * values[:, columns]).T.numpy()

        if len(columns) < 2:  # the function is constant
            return np.zeros((2, box.shape[1])), np.zeros((2, box.shape[1]))
        runs = [
            scipy.stats.sobol_indices(func=draws, n=_SOBOL_POINTS, dists=uniform, rng=k)
            for k in range(_RULES)
        ]
        found = np.reshape(
            [(run.first_order, run.total_order) for run in runs], (_RULES, 2, len(columns), -1)
        )
        variance = found.mean(0).var(1, ddof=1) + found.mean(2).var(0, ddof=1) / _RULES
        return found.mean((0, 2)), scipy.stats.t.ppf(0.975, _RULES - 1) * variance**0.5

    def to_tensors(self) -> dict[str, Tensor]:
        affine = torch.tensor([self.offset, self.scale], dtype=torch.float64)
        draws = {f"draws{k}": block for k, block in enumerate(self.draws)}
        return self.geometry.to_tensors() | {"mean": self.mean, "affine": affine} | draws

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Surface:
        count = sum(name.startswith("draws") for name in tensors)
        geometry = Geometry.from_tensors(
            {k: v for k, v in tensors.items() if not k.startswith("draws")}
        )
        draws = [tensors[f"draws{k}"] for k in range(count)]
        if any(len(table) != geometry.layout.size for table in (tensors["mean"], *draws)):
            raise ValueError("its tables do not match its nets")
        return cls(geometry, tensors["mean"], draws, *tensors["affine"].tolist())
