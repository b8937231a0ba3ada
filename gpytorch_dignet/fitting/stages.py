"""How regression and classification lay out their nets and spend their steps of training."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from ..data.training_set import TrainingSet
from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..planning.pilot import Pilot
from ..planning.proposals import training_rows
from .job import Job
from .surface import SMALL

#: Rows, most steps and step size. The first stage moves far, and the last adjusts to more rows.
STAGES = ((16_000, 6, 0.45), (120_000, 3, 0.25))


def plan(
    whole: TrainingSet, x: Tensor, targets: Tensor | None, trust: Tensor, bounds: Any, job: Job
) -> Pilot:
    """Lay out nets for a training set, given its ``rows`` with standardised targets."""
    bounds, layout = whole.plan_options(bounds, job.layout)
    return DigitalNetInterpolationKernel.plan(
        x, targets, bounds, layout, "linear", job.seed, trust, whole.num_planned
    )


def stages(pilot: Pilot, x: Tensor, seed: int) -> list[tuple[np.ndarray, int, float]]:
    """The rows, most steps and step size of each stage of training."""
    rng, input_map = np.random.default_rng(seed), pilot.kernel.geometry.input_map
    (first, steps, rate), (last, more, slower) = STAGES
    if len(x) <= 1.25 * first:
        return [(np.arange(len(x)), (steps + more) * (3 if len(x) <= SMALL else 1), rate)]
    patches = input_map if pilot.is_ladder else None
    subsets = (
        training_rows(rng, patches, x, count) for count in (first * (1 + pilot.is_ladder), last)
    )
    return list(zip(subsets, (steps, more), (rate, slower), strict=True))
