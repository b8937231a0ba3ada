"""Log loss and calibration of the default classifier, beside SVGP, GPBoost and LightGBM."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import gpytorch
import harness
import matplotlib.pyplot as plt
import numpy as np
import peers
import torch
from sklearn.calibration import calibration_curve

import gpytorch_dignet as dignet

BINARY = ["banana", "magic", "electricity", "skin"]
MULTICLASS = ["pendigits", "letter", "covertype50k", "shuttle"]


def classifier(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, inference: str, seed: int
) -> peers.Run:
    dignet.DigitalNetGPClassifier().fit(x[:500], np.arange(500) % 2)  # loads the compiled code
    start = time.perf_counter()
    model = dignet.DigitalNetGPClassifier(inference, random_state=seed, progress=False).fit(x, y)
    probabilities = model.predict_proba(x_test)
    yield time.perf_counter() - start, probabilities


def minibatch(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, steps: list[int]) -> peers.Run:
    inputs, labels, start = torch.tensor(x), torch.tensor(y).long(), time.perf_counter()
    model, likelihood = (
        dignet.DigitalNetVariationalGP(inputs, labels),
        dignet.LogisticBernoulliLikelihood(),
    )
    elbo, planning = (
        gpytorch.mlls.VariationalELBO(likelihood, model, len(x)),
        time.perf_counter() - start,
    )
    batches = (torch.randint(len(x), (peers.BATCH_SIZE,)) for _ in itertools.count())

    def predict() -> np.ndarray:
        positive = likelihood(model(torch.tensor(x_test))).probs
        return torch.stack([1 - positive, positive], dim=1).numpy()

    losses = (-elbo(model(inputs[rows]), labels[rows]) for rows in batches)
    for seconds, probabilities in peers.train(elbo, losses, predict, steps, rate=0.05):
        yield planning + seconds, probabilities


def methods(name: str) -> dict[str, tuple]:
    steps = [100, 400, 1600 if name == "electricity" else 1000] if name in BINARY else [75]
    found: dict[str, tuple] = {"SVGP": (peers.svgp, steps), "LightGBM": (peers.lightgbm,)}
    if name in BINARY[:3]:
        found["dignet, Laplace"] = classifier, "laplace", 0
        found["dignet, minibatch loop"] = minibatch, [120]
    if name == "banana":
        found["GPBoost"] = (peers.gpboost,)
    return found


def evaluate(folder: Path, name: str, method: object, *options: object) -> Iterator[harness.Record]:
    x, y, x_test, y_test = harness.load(folder, name)
    for seconds, table in method(x, y, x_test, *options):
        truth = np.eye(table.shape[1])[y_test]
        curve = calibration_curve(truth.ravel(), table.ravel().clip(0, 1), n_bins=10)
        yield {
            "seconds": seconds,
            "log loss": float(-np.log((table * truth).sum(1).clip(1e-15)).mean()),
            "error": float(np.mean(table.argmax(1) != y_test)),
            "calibration": [part.tolist() for part in curve],
        }


def plot_calibration(path: Path, results: dict[str, dict[str, list[harness.Record]]]) -> None:
    figure, axes = plt.subplots(
        2, 4, figsize=(12, 6.3), sharex=True, sharey=True, layout="constrained"
    )
    for axis, (name, found) in zip(axes.flat, results.items(), strict=False):
        axis.plot([0, 1], [0, 1], color="0.7")
        for label in (harness.OURS, "SVGP", "LightGBM"):
            if label in found:
                observed, predicted = found[label][-1]["calibration"]
                axis.plot(predicted, observed, ".-", label=label)
        axis.set_title(name)
    axes[0, 0].legend()
    figure.supxlabel("predicted probability of a class")
    figure.supylabel("observed frequency")
    figure.savefig(path, dpi=80)


def main() -> None:
    args = harness.comparison_parser(__doc__, BINARY + MULTICLASS, seeds=1).parse_args()
    results = {
        name: harness.compare(args, name, evaluate, (classifier, "variational"), methods(name))
        for name in args.sets
    }
    columns = {"log loss": ".4f", "error": ".2%", "seconds": ".1f", "peak GB": ".2f"}
    harness.report(args.out / "classification", results, columns)
    plot_calibration(args.out / "calibration.png", results)


if __name__ == "__main__":
    main()
