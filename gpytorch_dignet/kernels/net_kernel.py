from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..nets import walsh
from ..nets.geometry import Geometry
from ..primitives.hadamard import fwht
from .base import ResizableKernel
from .digital_shift_invariant_kernel import DigitalShiftInvariantKernel


class NetKernel(ResizableKernel):
    """A digitally shift invariant base kernel with the nets that carry it.

    The geometry goes into the ``state_dict``, but is not made of buffers: those would be cast by
    ``float()`` and indexed as batches, and could not change shape when loaded.
    """

    def __init__(self, base_kernel: Kernel, geometry: Geometry, **kwargs: Any) -> None:
        if not isinstance(base_kernel, DigitalShiftInvariantKernel):
            raise ValueError(
                f"{type(base_kernel).__name__} is not digitally shift invariant, so a net does not "
                "diagonalise it. Use DigitalShiftInvariantKernel as the base kernel, with any "
                "ScaleKernel outside, or DigitalNetInterpolationKernel.from_data(train_x, train_y)."
            )
        if base_kernel.bounds is not None:
            raise ValueError(f"Give the bounds to {type(self).__name__}, not to its base kernel.")
        if base_kernel.ard_num_dims not in (None, width := geometry.input_map.num_features):
            raise ValueError(
                f"The nets have {width} columns, but ard_num_dims is {base_kernel.ard_num_dims}."
            )
        if kwargs.get("active_dims") is None:
            kwargs["active_dims"] = base_kernel.active_dims
        super().__init__(**kwargs)
        self.base_kernel, self.geometry = base_kernel, geometry

    @property
    def inducing_points(self) -> Tensor:
        """A given net's points in the unit cube and in box order, (M, d); empty for other nets."""
        return torch.tensor(self.geometry.net_points, device=self.device)

    def net_spectrum(self) -> Tensor:
        """The eigenvalues over M of the base kernel on the given net, in float64."""
        digits = walsh.to_digits(self.inducing_points).T
        column = self.base_kernel.first_column(digits)
        spectrum = fwht(column) * column.shape[-1] ** -0.5
        return spectrum.maximum(1e-17 * column[..., :1])  # what rounding has pushed below zero

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        for name, tensor in self.geometry.to_tensors().items():
            destination[f"{prefix}geometry_{name}"] = tensor

    def _adopt_state(self, state: dict[str, Any], prefix: str) -> None:
        start = f"{prefix}geometry_"
        saved = {
            key.removeprefix(start): state.pop(key) for key in [*state] if key.startswith(start)
        }
        current = self.geometry.to_tensors()
        if not all(torch.equal(tensor.cpu(), current[name]) for name, tensor in saved.items()):
            self.geometry = Geometry.from_tensors(saved)
