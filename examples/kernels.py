"""The covariance with one point, under the base kernel, under one net and under many."""

from __future__ import annotations

import matplotlib.pyplot as plt
import qmcpy
import torch

from gpytorch_dignet import DigitalNetInterpolationKernel, DigitalShiftInvariantKernel


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    x = torch.rand(3000, 2)
    y = torch.sin(14 * x[:, 0]) * torch.cos(14 * x[:, 1]) + 0.1 * torch.randn(len(x))
    base, net = DigitalShiftInvariantKernel(2, order=2), qmcpy.DigitalNet(2, seed=11)
    kernels = {
        "the base kernel, order 2": base,
        "one net of 64 points": DigitalNetInterpolationKernel(
            base, net, 64, interpolation="nearest"
        ),
        "many nets, from data": DigitalNetInterpolationKernel.from_data(x, y),
    }
    ticks, point = (torch.arange(256) + 0.5) / 256, torch.tensor([[0.4, 0.6]])
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), sharey=True, layout="constrained")
    for axis, (title, kernel) in zip(axes, kernels.items(), strict=True):
        values = kernel(torch.cartesian_prod(ticks, ticks), point).to_dense()
        axis.imshow(values.view(len(ticks), -1).T, origin="lower", extent=(0, 1, 0, 1))
        axis.plot(*point.T, "r+")
        axis.set_title(title)
    figure.savefig("kernels.png", dpi=90)


if __name__ == "__main__":
    main()
