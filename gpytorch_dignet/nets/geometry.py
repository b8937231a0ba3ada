"""Everything about a kernel's nets that training leaves fixed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..primitives.layout import Layout, Net
from .input_map import InputMap, Warp
from .spectrum import KroneckerSpectrum

_OUTER_DIGITS = 6


@dataclass(frozen=True, eq=False)
class Geometry:
    """An input map with the nets that read it. The last net of the layout is the outer one.

    Nets with the same number in ``groups`` share one learned weight.
    ``net_points`` holds a given net's points (M, d) in box order, and is empty otherwise.
    It is never modified, so kernels, operators and their copies share one instance.
    """

    input_map: InputMap
    layout: Layout
    groups: np.ndarray
    net_points: np.ndarray

    @classmethod
    def from_nets(
        cls,
        input_map: InputMap,
        nets: Sequence[Net],
        linear: bool = True,
        groups: np.ndarray | None = None,
        net_points: np.ndarray | None = None,
    ) -> Geometry:
        row = input_map.num_features
        inner = [dataclasses.replace(net, gain=row + 1) for net in nets]
        layout = Layout.from_nets([*inner, Net([row], [_OUTER_DIGITS], gain=row + 2)], linear)
        groups = np.arange(len(nets)) if groups is None else groups
        net_points = np.empty((0, row)) if net_points is None else net_points
        return cls(input_map, layout, groups, net_points)

    def __deepcopy__(self, memo: object) -> Geometry:
        return self

    @property
    def num_nets(self) -> int:
        return len(self.layout) - 1

    @cached_property
    def kronecker_spectrum(self) -> KroneckerSpectrum:
        return KroneckerSpectrum(self.layout[:-1])

    def with_outer_net(self, spectra: Sequence[Tensor], variance: Tensor) -> Tensor:
        """Join the nets' spectra and that of the outer net, a rough process of this variance."""
        index = torch.arange(1 << _OUTER_DIGITS, device=variance.device)
        shape = (index & -index).masked_fill(index == 0, len(index)).square().to(variance.dtype)
        return torch.cat([*spectra, variance.unsqueeze(-1) * shape / shape.sum()], dim=-1)

    def to_tensors(self) -> dict[str, Tensor]:
        input_map, layout = self.input_map, self.layout
        arrays = {
            "knots": input_map.warp.knots,
            "levels": input_map.warp.levels,
            "directions": input_map.directions,
            "oblique_knots": input_map.oblique_warp.knots,
            "oblique_levels": input_map.oblique_warp.levels,
            "fade_rates": input_map.fade_rates,
            "columns": layout.columns,
            "digits": layout.digits,
            "placements": layout.placements,
            "gains": layout.gains,
            "linear": layout.linear,
            "groups": self.groups,
            "net_points": self.net_points,
        }
        return {name: torch.tensor(array).contiguous() for name, array in arrays.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Geometry:
        a = {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}
        warp, oblique = Warp(a["knots"], a["levels"]), Warp(a["oblique_knots"], a["oblique_levels"])
        input_map = InputMap(warp, a["directions"], oblique, a["fade_rates"])
        layout = Layout(a["columns"], a["digits"], a["placements"], a["gains"], bool(a["linear"]))
        return cls(input_map, layout, a["groups"], a["net_points"])
