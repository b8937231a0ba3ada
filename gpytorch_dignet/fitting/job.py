from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..solver.ranks import Ranks


@dataclass(frozen=True)
class Job:
    """How one call of ``fit`` or ``partial_fit`` is to run.

    Attributes:
        num_draws: as the user gave it; None leaves it to the policy.
        report: called at each step, for the progress bar.
    """

    layout: str
    num_draws: int | None
    device: str | torch.device
    seed: int
    ranks: Ranks
    report: Callable[[], object]
