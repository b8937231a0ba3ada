from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils._param_validation import StrOptions
from torch import Tensor

from .. import limits
from ..designs.recognition import Design
from ..models.exact import DigitalNetGP
from ..nets.construction import as_bounds
from .base import DigitalNetEstimator
from .columns import Table, read_table, to_numpy
from .design_surface import DesignSurface, recognise
from .encoder import Encoder
from .labels import read_weights
from .regression_fit import RegressionFit
from .rows import Rows
from .sensitivity import Sensitivity


class DigitalNetGPRegressor(MultiOutputMixin, RegressorMixin, Sensitivity, DigitalNetEstimator):
    """Gaussian process regression on digital nets, with nothing to tune.

    X may be an array, a list, a tensor, or a pandas or polars frame with numeric, categorical,
    string and datetime columns and missing values. Several targets get one GP each.
    Rows that are a digital net within ``bounds`` get exact inference, unless ``layout`` is set.

    Args:
        bounds: ``(low, high)`` for each column: where predictions and averages are wanted.
            By default, the range of the training rows.
        layout: ``"coordinates"``, ``"table"`` or ``"auto"``, as in
            :meth:`DigitalNetInterpolationKernel.from_data`.
        num_draws: the posterior draws S behind every variance and sample. The latent standard
            deviation has a relative standard error of ``1 / sqrt(2 S)``. By default 127 up to
            4,000 rows, and 31 beyond.
        design_loss: on rows that are a digital net, whether to fit by the ``"marginal"``
            likelihood or by cross-validation, ``"loo"`` or ``"gcv"``, which agree there.
        device: where torch computes.
        progress: whether a fit that lasts over five seconds shows its progress.
        random_state: seeds the nets and the draws.

    Attributes:
        noise_variance_: the noise variance of a new observation, for each target.
        n_iter_: the optimiser's steps after the pilot fits.

    >>> x = np.linspace(0, 6, 50)[:, None]
    >>> regressor = DigitalNetGPRegressor().fit(x, np.sin(x[:, 0]))
    >>> mean, std = regressor.predict([[np.pi / 2]], return_std=True)
    >>> bool(abs(mean[0] - 1) < 3 * std[0] < 0.1)
    True
    """

    _saved_attributes = ("noise_variance_", "n_iter_", "_single_target", "_box")
    _parameter_constraints: ClassVar[dict[str, Any]] = (
        DigitalNetEstimator._parameter_constraints
        | {"design_loss": [StrOptions({"marginal", "loo", "gcv"})]}
    )

    def __init__(
        self,
        bounds: Any = None,
        *,
        layout: str = "auto",
        num_draws: int | None = None,
        design_loss: str = "marginal",
        device: str | torch.device = "cpu",
        progress: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.bounds, self.layout, self.num_draws = bounds, layout, num_draws
        self.design_loss = design_loss
        self.device, self.progress, self.random_state = device, progress, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, noise: Any = None) -> Self:
        """Fit to rows ``X`` and targets ``y``, (n,) or (n, T).

        Args:
            sample_weight: a row of weight w counts as w rows.
            noise: known noise variances, one number or one per row (and target), in the squared
                units of y. Any further noise is learned.
        """
        return self._commit(lambda draft, report: draft._fit(X, y, sample_weight, noise, report))

    def _read_data(
        self, data: Any, y: Any, sample_weight: Any, noise: Any
    ) -> tuple[Table, np.ndarray, np.ndarray, np.ndarray]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        targets = check_array(to_numpy(y), ensure_2d=False, dtype=np.float64, input_name="y")
        table, weights = read_table(data, self), read_weights(sample_weight, targets)
        check_consistent_length(table.columns[0], targets)
        self._single_target, targets = targets.ndim == 1, targets.reshape(len(targets), -1)
        known = np.asarray(0.0 if noise is None else to_numpy(noise), dtype=np.float64)
        if (
            known.shape not in ((), targets.shape[:1], targets.shape)
            or not (known >= 0).all()
            or np.isinf(known).any()
        ):
            raise ValueError("noise must hold finite variances of at least 0: one, or one per row.")
        known = np.broadcast_to(known.T, targets.T.shape).T
        used = slice(None) if weights.all() else weights > 0
        return table[used], targets[used], weights[used], known[used] / weights[used, None]

    def _fit(
        self, data: Any, y: Any, sample_weight: Any, noise: Any, report: Callable[[], object]
    ) -> None:
        table, targets, weights, known = self._read_data(data, y, sample_weight, noise)
        table, centred = (
            table.with_text_parsed(),
            targets - np.average(targets, axis=0, weights=weights),
        )
        spread = np.average(centred**2, axis=0, weights=weights) ** 0.5
        self.encoder_ = Encoder.fit(table, centred / np.where(spread > 0, spread, 1), weights)
        self._keep(Rows.single(self.encoder_(table), *map(torch.tensor, (targets, weights))), known)
        self._box = (
            table.range() if self.bounds is None else as_bounds(self.bounds, self.n_features_in_)
        )
        self._train(report)

    def _design(self) -> tuple[Design, Tensor] | None:
        """The net that the rows form within the bounds, or the unit cube, if they do."""
        if self.layout != "auto" or not self.encoder_.is_numeric:
            return None
        if self.bounds is None and len(self.encoder_.kept) == 1:
            return None  # any even grid of 2^m points is a net, but was hardly meant as a design
        box = as_bounds(self.bounds, self.n_features_in_)
        bounds = torch.tensor(self.encoder_.encode_bounds(box).T)
        if (design := recognise(self._rows, self._known, bounds)) is None:
            return None
        self._box = box
        return design, bounds

    def _train(self, report: Callable[[], object]) -> None:
        self._fits, self.surfaces_, steps = [], [], []
        seed, bounds, found = self._seed(), self._encoded_bounds(), self._design()
        for rows, known in self._targets():
            if found:
                arguments = rows.targets[:, 0], float(known[0]), found[1], self.design_loss, report
                surface, count = DesignSurface.fit(found[0], *arguments)
                self.surfaces_.append(surface)
                steps.append(count)
                continue
            fit, lent = RegressionFit.train(rows, known, bounds, self.layout, seed, report)
            self._fits.append(fit)
            self.surfaces_.append(fit.condition(rows, known, self.num_draws, seed, lent, True))
            steps.append(fit.num_steps)
        self.n_iter_ = max(steps)
        self._summarise()

    def _keep(self, rows: Rows, known: np.ndarray) -> None:
        """Rows with their own noise cannot be merged."""
        self._rows = rows if known.any() else rows.merged()
        self._known = torch.tensor(known) if known.any() else None

    def _targets(self) -> list[tuple[Rows, Tensor]]:
        rows = self._rows.to(self.device)
        known = (
            torch.zeros_like(rows.targets) if self._known is None else self._known.to(self.device)
        )
        columns = zip(rows.targets.split(1, 1), rows.squares.split(1, 1), known.T, strict=True)
        return [(dataclasses.replace(rows, targets=t, squares=s), k) for t, s, k in columns]

    def _summarise(self) -> None:
        if self.is_design_:
            noises = [surface.noise_variance for surface in self.surfaces_]
        else:
            pairs = zip(self._fits, self._targets(), strict=True)
            noises = [fit.noise_variance(*target) for fit, target in pairs]
        self.noise_variance_ = np.array(noises)

    @property
    def is_design_(self) -> bool:
        """Whether the training rows were a digital net, so that inference was exact."""
        return isinstance(self.surfaces_[0], DesignSurface)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, noise: Any = None) -> Self:
        """Add rows, keeping the nets and hyperparameters.

        The first call is a full fit, and fixes how columns are encoded. If over 1% of the rows
        come to lie well outside the nets, those are laid out and trained again.
        """
        if not hasattr(self, "surfaces_"):
            return self.fit(X, y, sample_weight, noise)
        self._require_rows()
        return self._commit(lambda draft, report: draft._add(X, y, sample_weight, noise, report))

    def _add(
        self, data: Any, y: Any, sample_weight: Any, noise: Any, report: Callable[[], object]
    ) -> None:
        single = self._single_target
        table, targets, weights, known = self._read_data(data, y, sample_weight, noise)
        table = self.encoder_.align(table, type(self).__name__)
        x = self.encoder_(table)
        if self.bounds is None:
            low, high = table.range()
            self._box = np.stack([np.fmin(self._box[0], low), np.fmax(self._box[1], high)])
        if targets.shape[1] != len(self.surfaces_):
            raise ValueError(
                f"y has {targets.shape[1]} targets, but the fit has {len(self.surfaces_)}."
            )
        before = torch.zeros_like(self._rows.targets) if self._known is None else self._known
        rows = self._rows + Rows.single(x, *map(torch.tensor, (targets, weights)))
        self._keep(rows, np.concatenate([before.numpy(), known]))
        self._single_target, seed = single, self._seed()
        if self._fits and all(self._rows.mostly_within(fit.kernel.geometry) for fit in self._fits):
            pairs = zip(self._fits, self._targets(), strict=True)
            self.surfaces_ = [fit.condition(*target, self.num_draws, seed) for fit, target in pairs]
        elif self.is_design_ and (found := self._design()):
            outputs = zip(self.surfaces_, self._rows.targets.T.to(self.device), strict=True)
            self.surfaces_ = [surface.on(found[0], y) for surface, y in outputs]
        else:  # the rows have outgrown the nets, or are no longer a net themselves
            self._train(report)
        self._summarise()

    def to_gpytorch(self, target: int = 0) -> DigitalNetGP:
        """The fitted ``ExactGP`` of one target, on encoded columns and standardised targets."""
        self._require_rows()
        rows, known = self._targets()[target]
        if self.is_design_:
            return self.surfaces_[target].model(rows)
        return self._fits[target].model(rows, known)

    def _squeeze(self, values: Tensor, axis: int = -1) -> np.ndarray:
        return (values.squeeze(axis) if self._single_target else values).numpy()

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, include_noise: bool = True
    ) -> Any:
        """Return the posterior mean, and on request its standard deviation or joint covariance.

        They describe a new observation, or with ``include_noise=False`` the function itself.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or for return_cov, not both.")
        parts = [
            [surface.moments(surface.locate(x), return_std) for surface in self.surfaces_]
            for x in self._chunks(X)
        ]

        def collect(k: int) -> Tensor:
            return torch.cat([torch.stack([moments[k] for moments in part], 1) for part in parts])

        mean, noise = self._squeeze(collect(0)), torch.tensor(self.noise_variance_) * include_noise
        if return_std:
            return mean, self._squeeze(collect(1).add_(noise).sqrt_())
        if not return_cov:
            return mean
        remedy = "Ask for return_std or use sample_y."
        limits.require_memory(24 * len(noise) * len(mean) ** 2, "The joint covariance", remedy)
        x = self.encoder_(self._read(X))
        covariance = torch.stack([s.covariance(s.locate(x)) for s in self.surfaces_], dim=-1)
        covariance.diagonal().add_(noise.unsqueeze(1))
        return mean, self._squeeze(covariance)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draw functions from the posterior, without noise: (n, n_samples) or (n, T, n_samples).

        The same ``random_state`` gives the same functions, whatever rows they are evaluated at.
        """
        chunks, seeds = (
            self._chunks(X),
            check_random_state(random_state).randint(1 << 31, size=len(self.surfaces_)),
        )
        samplers = [
            s.sampler(n_samples, int(seed)) for s, seed in zip(self.surfaces_, seeds, strict=True)
        ]
        return self._squeeze(
            torch.cat([torch.stack([f(x) for f in samplers], 1) for x in chunks]), 1
        )
