"""A fitted latent function as tables on its nets. It holds no training rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .. import limits
from ..nets.geometry import Geometry
from ..primitives.interpolation import gather
from ..solver.posterior import posterior_draws
from ..solver.system import System

#: The errors, in posterior standard deviations, that solves may leave in the mean and in a draw.
_MEAN_TOLERANCE, _DRAW_TOLERANCE = 0.1, 0.3
#: Data of at most this many rows are cheap, and get more steps, draws and digits.
SMALL = 4000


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
        limits.require_memory(
            4 * (num_draws + 48) * geometry.layout.size + 100 * system.width * len(targets),
            f"The posterior with {num_draws} draws",
            "Lower num_draws, or fit on fewer rows.",
        )
        generator, column = torch.Generator(targets.device).manual_seed(seed), targets.unsqueeze(1)
        blocks, precision, start = posterior_draws(
            system, num_draws, generator, _DRAW_TOLERANCE, column
        )
        tolerance = _MEAN_TOLERANCE if len(targets) > SMALL else _MEAN_TOLERANCE / 10
        solution = system.solve(column, tolerance, start)
        draws = [block.mul_(num_draws**-0.5) for block in blocks]
        surface = cls(geometry, system.covariance.lift(solution).contiguous(), draws)
        return surface, solution[:, 0] * precision.rsqrt()

    def locate(self, x: Tensor) -> Tensor:
        return self.geometry.input_map(x.to(self.mean.device))

    def predict(self, points: Tensor) -> Tensor:
        return (
            self.offset + self.scale * gather(self.geometry.layout, points, self.mean)[:, 0].cpu()
        )

    def _root(self, points: Tensor) -> Tensor:
        """V, (n, S), where the posterior covariance is ``V V^T``."""
        parts = [gather(self.geometry.layout, points, block) for block in self.draws]
        return torch.cat(parts, dim=1).cpu().double().mul_(self.scale)

    def variance(self, points: Tensor) -> Tensor:
        return self._root(points).square_().sum(1)

    def covariance(self, points: Tensor) -> Tensor:
        root = self._root(points)
        return root @ root.T

    def sampler(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        """Fix ``count`` posterior functions, each a random combination of the stored draws."""
        width = sum(block.shape[1] for block in self.draws)
        mix = torch.from_numpy(np.random.default_rng(seed).normal(size=(count, width))).T

        def evaluate(x: Tensor) -> Tensor:
            points = self.locate(x)
            return torch.addmm(self.predict(points).unsqueeze(1), self._root(points), mix)

        return evaluate

    def to_tensors(self) -> dict[str, Tensor]:
        affine = torch.tensor([self.offset, self.scale], dtype=torch.float64)
        own = {"mean": self.mean, "affine": affine} | {
            f"draws{k}": d for k, d in enumerate(self.draws)
        }
        return self.geometry.to_tensors() | own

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
