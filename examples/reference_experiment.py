"""One digital net of 64 points, against the exact GP on 100 rows. Saves four figures."""

from __future__ import annotations

from dataclasses import dataclass

import matplotlib.pyplot as plt
import qmcpy
import torch
from torch import Tensor

from gpytorch_dignet import (
    DigitalNetInducingPointKernel,
    DigitalNetInterpolationKernel,
    DigitalShiftInvariantKernel,
)


def peaks(unit: Tensor) -> Tensor:
    """MATLAB's peaks, with the unit square stretched over [-3, 3]^2."""
    x, y = (6 * unit - 3).unbind(-1)
    hills = 3 * (1 - x) ** 2 * torch.exp(-(x**2) - (y + 1) ** 2)
    hills -= 10 * (x / 5 - x**3 - y**5) * torch.exp(-(x**2) - y**2)
    return hills - torch.exp(-((x + 1) ** 2) - y**2) / 3


@dataclass
class Result:
    gram: Tensor
    surface: Tensor
    #: Of the Gram matrix, and of the fit with the exact cross-covariance and with its own.
    errors: tuple[float, float, float]


X = torch.rand(100, 2, generator=torch.Generator().manual_seed(11), dtype=torch.float64)
GRID = torch.cartesian_prod(*[torch.arange(1, 100, dtype=torch.float64) / 100] * 2)


@torch.no_grad()
def run() -> tuple[dict[str, Result], Tensor]:
    base = DigitalShiftInvariantKernel(ard_num_dims=2, order=2).double()
    base.weights = 2**0.5 - 1
    net = {"net": qmcpy.DigitalNet(2, seed=11), "net_size": 64}
    nearest = DigitalNetInterpolationKernel(base, interpolation="nearest", **net).double()
    kernels = {
        "exact": base,
        "FITC": DigitalNetInducingPointKernel(base, **net),
        "W K W^T": nearest,
    }
    exact, truth, results = base(X).to_dense(), peaks(GRID), {}
    for name, kernel in kernels.items():
        gram = kernel(X).to_dense()
        weights = torch.linalg.solve(gram + torch.eye(len(X)), peaks(X))
        # The first mixes two kernels, which is not a GP; the package's models give the second.
        mixed, own = (k(GRID, X).to_dense() @ weights for k in (base, kernel))
        pairs = (gram, exact), (mixed, truth), (own, truth)
        results[name] = Result(gram, own, tuple(float((a - b).norm() / b.norm()) for a, b in pairs))
    return results, nearest.inducing_points


def draw_points(net: Tensor, linked: bool) -> plt.Figure:
    figure, axis = plt.subplots(figsize=(5, 5.3), layout="constrained")
    if linked:
        box = (8 * X).long()
        for x, u in zip(X, net[8 * box[:, 0] + box[:, 1]], strict=True):
            axis.plot(*zip(x, u, strict=True), color="0.5", linewidth=0.8)
    axis.scatter(*X.T, s=14, label="rows")
    axis.scatter(*net.T, s=26, marker="s", label="net points")
    ticks = torch.linspace(0, 1, 9)
    axis.set(xlim=(0, 1), ylim=(0, 1), xticks=ticks, yticks=ticks, aspect=1)
    axis.grid(alpha=0.4)
    figure.legend(ncols=2, loc="outside upper center")
    return figure


def draw_images(images: dict[str, Tensor], origin: str) -> plt.Figure:
    figure, axes = plt.subplots(
        1, len(images), figsize=(3.2 * len(images), 3.2), layout="constrained"
    )
    low, high = torch.stack([*images.values()]).aminmax()
    for axis, (title, image) in zip(axes, images.items(), strict=True):
        shown = axis.imshow(image, origin=origin, vmin=low, vmax=high)
        axis.set(title=title, xticks=[], yticks=[])
    figure.colorbar(shown, ax=axes, shrink=0.8)
    return figure


if __name__ == "__main__":
    results, net = run()
    for name, result in results.items():
        print(f"{name:8}", *(f"{error:.7f}" for error in result.errors))
    surfaces = {"peaks": peaks(GRID)} | {name: result.surface for name, result in results.items()}
    figures = {
        "points": draw_points(net, linked=False),
        "nearest": draw_points(net, linked=True),
        "gram": draw_images({name: result.gram for name, result in results.items()}, "upper"),
        "surfaces": draw_images({name: s.view(99, 99).T for name, s in surfaces.items()}, "lower"),
    }
    for name, figure in figures.items():
        figure.savefig(f"reference_{name}.png", dpi=90)
