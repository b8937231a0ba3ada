"""BoTorch's usual loop on the Branin function, with the nets as its kernel."""

import matplotlib.pyplot as plt
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from gpytorch.kernels import ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior

from gpytorch_dignet import DigitalNetInterpolationKernel, DigitalShiftInvariantKernel

torch.manual_seed(0)
branin = Branin()
low, high = bounds = branin.bounds
x = low + (high - low) * torch.rand(12, 2, dtype=torch.float64)

for _ in range(18):
    base = DigitalShiftInvariantKernel(2, order=2, weights_prior=LogNormalPrior(0.0, 1.0))
    kernel = ScaleKernel(DigitalNetInterpolationKernel(base, net_size=1024, bounds=bounds.T))
    y = -branin(x).log1p().unsqueeze(1)
    model = SingleTaskGP(x, y, covar_module=kernel)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 25}})
    # The surface is piecewise linear, so a line search may end on a kink; that is no failure.
    options = {
        "num_restarts": 2,
        "raw_samples": 256,
        "options": {"maxiter": 15},
        "retry_on_optimization_warning": False,
    }
    candidate, _ = optimize_acqf(LogExpectedImprovement(model, y.max()), bounds, q=1, **options)
    x = torch.cat([x, candidate])
print(f"Best of {len(x)} runs: {branin(x).min():.3f}; the minimum is {branin.optimal_value:.3f}")

grid = low + (high - low) * torch.cartesian_prod(*[torch.linspace(0, 1, 100)] * 2)
with torch.no_grad():
    surfaces = {
        "log(1 + Branin)": branin(grid).log1p(),
        "posterior mean": -model.posterior(grid).mean,
    }
figure, axes = plt.subplots(1, 2, figsize=(9, 4.5), layout="constrained")
for axis, (title, values) in zip(axes, surfaces.items(), strict=True):
    axis.contourf(
        *grid.T.view(2, 100, 100), values.view(100, 100), torch.linspace(0, 6, 19), extend="both"
    )
    axis.plot(*x[:12].T, "wo", markeredgecolor="k", label="initial")
    axis.plot(*x[12:].T, "r*", markersize=9, label="chosen")
    axis.set_title(title)
axes[0].legend()
figure.savefig("bayesian_optimisation.png", dpi=85)
