"""A network maps handwritten digits (UCI, shipped by scikit-learn) to a plane, under a GP."""

import gpytorch
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gpytorch_dignet as dignet

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
train_x, test_x, train_y, test_y = train_test_split(pixels.float() / 16, digits, random_state=0)


class Model(gpytorch.models.ApproximateGP):
    def __init__(self) -> None:
        base = dignet.DigitalShiftInvariantKernel(ard_num_dims=2, order="learned")
        nets = dignet.DigitalNetInterpolationKernel(
            base, net_size=256, num_nets=6, bounds=[(-1, 1)] * 2
        )
        kernel = gpytorch.kernels.ScaleKernel(nets)
        kernel.outputscale = 30.0
        super().__init__(
            dignet.DigitalNetVariationalStrategy(self, kernel, train_x, num_latents=10)
        )
        self.covar_module = kernel
        layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2), torch.nn.Tanh()
        self.network = torch.nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        covariance = self.covar_module(self.network(x))
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), covariance)


model, likelihood = Model(), dignet.CategoricalLikelihood()
elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(train_x))
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(500):
    rows = torch.randint(len(train_x), (128,))
    optimiser.zero_grad()
    (-elbo(model(train_x[rows]), train_y[rows])).backward()
    optimiser.step()

with torch.no_grad():
    probabilities, features = likelihood(model.eval()(test_x)).probs, model.network(test_x)
title = f"Held-out digits: {(probabilities.argmax(1) == test_y).float().mean():.1%} right"
print(title)

figure, axis = plt.subplots(figsize=(6, 6), layout="constrained")
for (u, v), digit, sure in zip(
    features, test_y.tolist(), probabilities.amax(1).tolist(), strict=True
):
    axis.text(u, v, digit, color=f"C{digit}", fontsize=4 + 8 * sure, ha="center", va="center")
axis.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), title=f"{title}; larger is surer")
figure.savefig("deep_kernel.png", dpi=85)
