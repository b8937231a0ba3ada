"""Three kinds of inference in GPyTorch loops, and the estimator, on three noisy spirals."""

from collections.abc import Callable

import gpytorch
import matplotlib.pyplot as plt
import torch

import gpytorch_dignet as dignet

torch.manual_seed(0)
labels, radius = torch.arange(1500) % 3, 0.15 + torch.rand(1500)
angle = 4 * radius + 2 * torch.pi * labels / 3 + 0.4 * torch.randn(1500)
x = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
grid = torch.cartesian_prod(*[torch.linspace(-2, 2, 120)] * 2)


def train(
    model: torch.nn.Module, loss: Callable[[], torch.Tensor], steps: int, rate: float
) -> None:
    optimiser = torch.optim.Adam(model.parameters(), lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    model.eval()


laplace = dignet.DigitalNetLaplaceGP(x, labels)
train(laplace, laplace.loss, steps=8, rate=0.2)

variational = dignet.DigitalNetVariationalGP(x, labels, num_latents=3)
likelihood = dignet.CategoricalLikelihood()
elbo = gpytorch.mlls.VariationalELBO(likelihood, variational, num_data=len(x))


def minibatch_loss() -> torch.Tensor:
    rows = torch.randint(len(x), (256,))
    return -elbo(variational(x[rows]), labels[rows])


train(variational, minibatch_loss, steps=150, rate=0.05)

dirichlet = dignet.DigitalNetDirichletGP(x, labels)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(dirichlet.likelihood, dirichlet)
train(dirichlet, lambda: -mll(dirichlet(x), dirichlet.train_targets).sum(), steps=5, rate=0.2)

with torch.no_grad():
    tables = {
        "Laplace": laplace.predict_proba(grid).numpy(),
        "variational, minibatch": likelihood(variational(grid)).probs.numpy(),
        "Dirichlet": dirichlet.predict_proba(grid).numpy(),
        "DigitalNetGPClassifier": dignet.DigitalNetGPClassifier()
        .fit(x, labels)
        .predict_proba(grid),
    }

palette = plt.get_cmap("tab10")(range(3))[:, :3]
figure, axes = plt.subplots(1, 4, figsize=(13, 3.7), layout="constrained")
for axis, (title, table) in zip(axes, tables.items(), strict=True):
    image = (table @ palette).clip(0, 1).reshape(120, 120, 3).swapaxes(0, 1)
    axis.imshow(image, extent=(-2, 2, -2, 2), origin="lower", alpha=0.7)
    rejected = dignet.decide(table, reject_cost=0.2).mask.reshape(120, 120).T
    axis.contour(rejected, [0.5], colors="white", linewidths=0.8, extent=(-2, 2, -2, 2))
    axis.scatter(*x.T, s=1.5, c=0.7 * palette[labels])
    axis.set(title=title, xticks=[], yticks=[])
figure.supxlabel(
    "Beyond the white lines no class reaches 80%, and decide() rejects.", fontsize="medium"
)
figure.savefig("classification.png", dpi=85)
