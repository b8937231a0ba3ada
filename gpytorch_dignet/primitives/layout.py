"""The shapes and placements of a set of nets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_DIGITS = 24
NO_GAIN = -1
#: Tables are handled in groups of about this many rows for each thread, to stay in cache.
_GROUP_ROWS = 1 << 17


@dataclass(frozen=True)
class Net:
    """One net in box order: the digits of its axes, first axis first, spell a point's index.

    Axis ``a`` has ``digits[a]`` binary digits. It places a point ``z`` at
    ``placement[a, :-1] @ z[columns] + placement[a, -1]``, clamped to [0, 1]; by default at
    ``z[columns[a]]``. If ``gain`` names a column, the point's weights are multiplied by it.
    """

    columns: Sequence[int]
    digits: Sequence[int]
    placement: np.ndarray | None = None
    gain: int = NO_GAIN


@dataclass(frozen=True, eq=False)
class Layout:
    """R nets as arrays, padded with zero-digit axes to k axes each. Never modified.

    A *table* holds one row for each point of each net, net after net.
    """

    columns: np.ndarray  # (R, k)
    digits: np.ndarray  # (R, k)
    placements: np.ndarray  # (R, k, k + 1)
    gains: np.ndarray  # (R,)
    linear: bool
    _groups: dict[int, list[tuple[slice, Layout]]] = field(default_factory=dict, init=False)
    _tensors: dict[torch.device, list[Tensor]] = field(default_factory=dict, init=False)

    @classmethod
    def from_nets(cls, nets: Sequence[Net], linear: bool = True) -> Layout:
        width = max(len(net.digits) for net in nets)
        columns, digits = np.zeros((2, len(nets), width), dtype=np.int64)
        placements = np.zeros((len(nets), width, width + 1))
        for r, net in enumerate(nets):
            k = len(net.digits)
            placement = np.eye(k, k + 1) if net.placement is None else net.placement
            columns[r, :k], digits[r, :k] = net.columns, net.digits
            placements[r, :k, :k], placements[r, :k, -1] = placement[:, :-1], placement[:, -1]
        return cls(columns, digits, placements, np.array([net.gain for net in nets]), linear)

    def __len__(self) -> int:
        return len(self.digits)

    def __getitem__(self, nets: slice | np.ndarray) -> Layout:
        per_axis = self.columns[nets], self.digits[nets], self.placements[nets]
        return Layout(*per_axis, self.gains[nets], self.linear)

    def __getstate__(self) -> dict[str, Any]:
        state = {f.name: getattr(self, f.name) for f in fields(self)}
        return state | {"_groups": {}, "_tensors": {}}

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each net's rows start in a table, followed by the table's length."""
        return np.concatenate([[0], np.cumsum(1 << self.digits.sum(1))])

    @property
    def size(self) -> int:
        """The number of points in all nets."""
        return int(self.starts[-1])

    @cached_property
    def num_axes(self) -> np.ndarray:
        return (self.digits > 0).sum(1)

    @cached_property
    def num_corners(self) -> np.ndarray:
        """How many points of each net one row of W touches."""
        return self.num_axes * self.linear + 1

    @cached_property
    def shifts(self) -> np.ndarray:
        """The position of each axis's last digit in a point's index."""
        return self.digits.sum(1, keepdims=True) - self.digits.cumsum(1)

    @cached_property
    def arrays(self) -> tuple[Any, ...]:
        """Everything that compiled code needs, as one argument."""
        per_axis = self.columns, self.digits, self.shifts, self.placements
        return *per_axis, self.gains, self.num_axes, self.starts, bool(self.linear)

    @torch.inference_mode(False)
    def on(self, device: torch.device) -> list[Tensor]:
        """The first seven of ``arrays`` for the torch forms, copied to each device once."""
        if device not in self._tensors:
            self._tensors[device] = [torch.tensor(a, device=device) for a in self.arrays[:7]]
        return self._tensors[device]

    def groups(self, like: Tensor) -> list[tuple[slice, Layout]]:
        """Split the nets into runs that are handled together, with their rows of a table."""
        rows = _GROUP_ROWS * (torch.get_num_threads() if like.is_cpu else 64)
        if rows not in self._groups:
            firsts = np.unique((self.starts[1:] - 1) // rows, return_index=True)[1]
            self._groups[rows] = [
                (slice(int(self.starts[a]), int(self.starts[b])), self[a:b])
                for a, b in zip(firsts, [*firsts[1:], len(self)], strict=True)
            ]
        return self._groups[rows]
