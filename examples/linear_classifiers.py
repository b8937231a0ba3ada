"""From a generative classifier, through logistic regression on a basis, to a GP."""

import matplotlib.pyplot as plt
import numpy as np

import gpytorch_dignet as dignet

rng = np.random.default_rng(0)
figure, axes = plt.subplots(1, 4, figsize=(14, 3.6), layout="constrained")

labels = rng.integers(2, size=1000)
x = rng.normal(4 * labels - 2, 2**0.5)[:, None]
generative, line = (
    dignet.GaussianGenerativeClassifier().fit(x, labels),
    np.linspace(-7, 7, 300)[:, None],
)
axes[0].hist(x, 40, density=True, color="0.85")
axes[0].plot(line, np.exp(generative.class_log_densities(line)), label=["p(x | 0)", "p(x | 1)"])
axes[0].plot(line, np.exp(generative.score_samples(line)), "k", label="p(x)")
axes[0].plot(line, generative.predict_proba(line)[:, 1], "--", label="p(1 | x)")
axes[0].axvline(-generative.intercept_[0] / generative.coef_[0, 0], color="k", linestyle=":")
axes[0].set_title("Gaussian generative classifier")
axes[0].legend()

centres = np.array([[0, 0], [1, 1], [0, 0], [-1, -1]] * 40)
x, labels = centres + 0.36 * rng.normal(size=centres.shape), centres[:, 0] == 0
basis = dignet.GaussianBasis([[1, 1], [0, 0]], variance=0.25)
logistic = dignet.NewtonLogisticRegression(basis).fit(x, labels)
axes[1].plot(logistic.weights_history_[:, 0], ".-", label=["bias", "weight 1", "weight 2"])
axes[1].plot(logistic.error_history_ / 10, "k.--", label="error / 10")
axes[1].set(title="Newton-Raphson", xlabel="step")
axes[1].legend()

ticks = np.linspace(-2.5, 2.5, 150)
grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
models = {
    "logistic regression on the basis": logistic,
    "GP": dignet.DigitalNetGPClassifier().fit(x, labels),
}
for axis, (title, model) in zip(axes[2:], models.items(), strict=True):
    chances = model.predict_proba(grid)[:, 1].reshape(150, 150)
    shown = axis.pcolormesh(ticks, ticks, chances, cmap="RdBu_r", vmin=0, vmax=1)
    axis.contour(ticks, ticks, chances, [0.5], colors="k", linewidths=1)
    axis.scatter(*x.T, s=12, c=labels, cmap="RdBu_r", edgecolors="white", linewidths=0.4)
    axis.set_title(title)
figure.colorbar(shown)
figure.savefig("linear_classifiers.png", dpi=85)
