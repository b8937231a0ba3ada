"""Fill gaps in real terrain: the USGS elevation model of Jacksboro that matplotlib ships."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook, colors

from gpytorch_dignet import DigitalNetGPRegressor

height = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
places = np.indices(height.shape).reshape(2, -1).T

# Keep a third of the pixels, and none within a dozen discs.
rng = np.random.default_rng(0)
holes = rng.uniform(20, np.subtract(height.shape, 20), (12, 2))
in_hole = (np.linalg.norm(places[:, None] - holes, axis=2) < rng.uniform(8, 24, 12)).any(1)
seen = (rng.random(len(places)) < 1 / 3) & ~in_hole

regressor = DigitalNetGPRegressor().fit(places[seen], height.ravel()[seen])
mean, std = regressor.predict(places, return_std=True)
draws = regressor.sample_y(places, n_samples=2)

error = (mean - height.ravel())[~seen]
rmse, covered = np.sqrt(np.mean(error**2)), np.mean(abs(error) < 1.96 * std[~seen])
print(f"{seen.sum():,} rows; RMSE {rmse:.1f} m; 95% intervals cover {covered:.1%}")

figure, axes = plt.subplots(2, 3, figsize=(12, 6.8), layout="constrained")
light, shared = colors.LightSource(), {"vmin": height.min(), "vmax": height.max()}
reliefs = {"truth": height, "posterior mean": mean, "one draw": draws[:, 0], "another": draws[:, 1]}
for axis, (title, values) in zip(axes.flat[[3, 1, 4, 5]], reliefs.items(), strict=True):
    axis.imshow(
        light.shade(
            values.reshape(height.shape), plt.cm.terrain, blend_mode="soft", dx=90, dy=90, **shared
        )
    )
    axis.set_title(title)
axes[0, 0].imshow(
    np.where(seen.reshape(height.shape), height, np.nan), "terrain", interpolation="none", **shared
)
axes[0, 0].set_title("training rows")
shown = axes[0, 2].imshow(std.reshape(height.shape), "magma", norm="log")
axes[0, 2].set_title("standard deviation (m)")
figure.colorbar(shown, format="%g", ticks=[3, 10, 30, 100]).minorticks_off()
for axis in axes.flat:
    axis.set_axis_off()
figure.savefig("terrain.png", dpi=80)
print("Saved terrain.png")
