"""A stock ExactGP with one line changed, on the diabetes table that scikit-learn ships."""

import gpytorch
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from gpytorch_dignet import DigitalNetInterpolationKernel

x, y = map(torch.tensor, load_diabetes(return_X_y=True, scaled=False))
centre, spread = y.mean(), y.std()
train_x, test_x, train_y, test_y = train_test_split(x, (y - centre) / spread, random_state=0)


class Model(gpytorch.models.ExactGP):
    def __init__(self) -> None:
        super().__init__(train_x, train_y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        kernel = DigitalNetInterpolationKernel.from_data(train_x, train_y)  # the one line
        self.covar_module = gpytorch.kernels.ScaleKernel(kernel)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


model = Model().double()
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(15):
    optimiser.zero_grad()
    (-mll(model(train_x), train_y)).backward()
    optimiser.step()

with torch.no_grad():
    predicted = model.eval().likelihood(model(test_x))
    mean, std, truth = (
        centre + spread * predicted.mean,
        spread * predicted.stddev,
        centre + spread * test_y,
    )
covered = ((mean - truth).abs() < 1.96 * std).double().mean()
print(f"RMSE {(mean - truth).square().mean().sqrt():.1f}; 95% intervals cover {covered:.1%}")

order = mean.argsort()
figure, axis = plt.subplots(figsize=(8, 4), layout="constrained")
axis.errorbar(
    range(len(order)),
    mean[order],
    1.96 * std[order],
    elinewidth=2,
    ecolor="#c6dbef",
    label="predicted",
)
axis.plot(truth[order], "k.", label="observed", zorder=3)
axis.set(xlabel="held-out patients, by prediction", ylabel="disease progression")
axis.legend()
figure.savefig("table.png", dpi=90)
