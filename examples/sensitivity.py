"""A designed study of water flow through a borehole: its average, indices and main effects."""

import numpy as np

from gpytorch_dignet import DigitalNetExperiment

INPUTS = {
    "borehole radius": (0.05, 0.15),
    "radius of influence": (100, 50_000),
    "upper transmissivity": (63_070, 115_600),
    "upper head": (990, 1110),
    "lower transmissivity": (63.1, 116),
    "lower head": (700, 820),
    "length": (1120, 1680),
    "conductivity": (9855, 12_045),
}


def flow(x: np.ndarray) -> np.ndarray:
    rw, r, tu, hu, tl, hl, length, kw = x.T
    log = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log * (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl))


experiment = DigitalNetExperiment(list(INPUTS.values()))
std = np.inf
while std > 0.005:
    regressor = experiment.tell(flow(experiment.ask()))
    (mean, std), runs = regressor.average(), len(experiment.x)
    hope = experiment.forecast(2 * runs).average_std
    print(f"{runs:6} runs: average {mean:.4f} +- {std:.4f}; twice as many would give +- {hope:.4f}")

indices, effects = regressor.sobol_indices(), regressor.main_effects()
figure = effects.plot()
for axis, name, first, total in zip(
    figure.axes, INPUTS, indices.first_order, indices.total_order, strict=True
):
    axis.set(xlabel=name, title=f"first {first:.3f}, total {total:.3f}")
figure.savefig("sensitivity.png", dpi=85)
