from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils._param_validation import StrOptions
from torch import Tensor

from .. import limits
from ..data import training_set
from ..data.columns import read_table, to_numpy
from ..data.source import Data, Source
from ..data.training_set import Output
from ..designs.recognition import Design
from ..fitting.design_surface import DesignSurface, recognise
from ..fitting.job import Job
from ..fitting.regression import RegressionFit
from ..fitting.surface import Surface
from ..models.exact import DigitalNetGP
from ..nets.construction import as_bounds
from .base import DigitalNetEstimator
from .labels import read_weights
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
            4,000 rows, 31 beyond, and 15 where very many rows are solved in passes.
        design_loss: on rows that are a digital net, whether to fit by the ``"marginal"``
            likelihood or by cross-validation, ``"loo"`` or ``"gcv"``, which agree there.
        device: where torch computes.
        distributed: whether every rank of ``torch.distributed`` calls ``fit`` with its own rows.
            Each then holds the fit to all of them.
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
        distributed: bool = False,
        progress: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.bounds, self.layout, self.num_draws = bounds, layout, num_draws
        self.design_loss, self.distributed = design_loss, distributed
        self.device, self.progress, self.random_state = device, progress, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, noise: Any = None) -> Self:
        """Fit to rows ``X`` and targets ``y``, (n,) or (n, T).

        Args:
            X: may also be a ``DataLoader`` of batches ``(X, y)`` or ``(X, y, sample_weight)``.
            sample_weight: a row of weight w counts as w rows.
            noise: known noise variances, one number or one per row (and target), in the squared
                units of y. Any further noise is learned.
        """
        return self._commit(lambda draft, job: draft._fit(job, X, y, sample_weight, noise))

    def _read_data(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> Data:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        floats = [np.float64, np.float32]
        targets = check_array(to_numpy(y), ensure_2d=False, dtype=floats, input_name="y")
        table, weights = read_table(X, self), read_weights(sample_weight, targets)
        check_consistent_length(table.columns[0], targets)
        self._single_target, targets = targets.ndim == 1, targets.reshape(len(targets), -1)
        known = np.asarray(0.0 if noise is None else to_numpy(noise), dtype=np.float64)
        shapes = (), targets.shape[:1], targets.shape
        if known.shape not in shapes or not 0 <= known.min() <= known.max() < np.inf:
            raise ValueError("noise must hold finite variances of at least 0: one, or one per row.")
        return Data(table, targets, weights, np.broadcast_to(known.T, targets.T.shape).T)

    def _prepare(self, data: Data) -> Data:
        y, weights = data.y.astype(np.float64), data.weights.astype(np.float64)
        return Data(data.table, y, weights, data.known / weights[:, None])

    def _fit(self, job: Job, X: Any, y: Any, sample_weight: Any, noise: Any) -> None:
        source = self._source(job, X, y, sample_weight, noise)
        shapes = job.ranks.each(lambda: self._single_target if source.data else True)
        self._single_target = all(shapes)
        for whole in (True, False) if self._may_be_large_design(source) else (False,):
            sample = source.sample(source.num_rows if whole else training_set.SAMPLE_ROWS, job.seed)
            self._fit_encoder(job, self._prepare(sample), rescale=True)
            self._absorb(job, None, source, self._encode(sample), whole)
            if design := self._design():
                break
        self._box = self._extent(sample)
        self._train(job, design)

    def _extent(self, sample: Data) -> np.ndarray:
        if self.bounds is None:
            return self._align(sample.table).range()
        return as_bounds(self.bounds, self.n_features_in_)

    def _may_be_large_design(self, source: Source) -> bool:
        """Half of a net lies in the lower half of each column, which is quick to check."""
        n, data = source.num_rows, source.data
        if self.distributed or n <= training_set.SAMPLE_ROWS or n & (n - 1) or data is None:
            return False
        middles = as_bounds(self.bounds, len(data.table.kinds)).mean(0)
        return any(
            kind != "category" and abs(np.count_nonzero(column < middle) - n / 2) <= 1 + n / 2**18
            for column, kind, middle in zip(
                data.table.columns, data.table.kinds, middles, strict=True
            )
        )

    def _design(self) -> tuple[Design, Tensor] | None:
        """The net that the rows form within the bounds, or the unit cube, and those bounds."""
        if self.layout != "auto" or not self.encoder_.is_numeric or self._set.bulk:
            return None
        if self.bounds is None and len(self.encoder_.kept) == 1:
            return None  # any even grid of 2^m points is a net, but was hardly meant as a design
        box = as_bounds(self.bounds, self.n_features_in_)
        bounds = torch.tensor(self.encoder_.encode_bounds(box).T)
        design = recognise(self._set.sample, bounds)
        return None if design is None else (design, bounds)

    def _outputs(self) -> list[Output]:
        count = self._set.sample.targets.shape[1]
        return [Output(self._set, number, self.device) for number in range(count)]

    def _train(self, job: Job, design: tuple[Design, Tensor] | None) -> None:
        self._fits, self.surfaces_, steps = [], [], []
        if design:
            self._box = as_bounds(self.bounds, self.n_features_in_)
        surface: Surface | DesignSurface
        for output in self._outputs():
            if design:
                surface, count = DesignSurface.fit(output.rows, *design, self.design_loss, job)
            else:
                fit, surface = RegressionFit.fit(output, self._encoded_bounds(), job)
                self._fits.append(fit)
                count = fit.num_steps
            self.surfaces_.append(surface)
            steps.append(count)
        self.n_iter_ = max(steps)
        self._summarise()

    def _summarise(self) -> None:
        if self.is_design_:
            noises = [surface.noise_variance for surface in self.surfaces_]
        else:
            fitted = zip(self._fits, self._outputs(), self.surfaces_, strict=True)
            noises = [fit.noise_variance(output, surface) for fit, output, surface in fitted]
        self.noise_variance_ = np.array(noises)

    @property
    def is_design_(self) -> bool:
        """Whether the training rows were a digital net, so that inference was exact."""
        return isinstance(self.surfaces_[0], DesignSurface)

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, noise: Any = None
    ) -> Self:
        """Add rows, keeping the nets and hyperparameters.

        The first call is a full fit, and fixes how columns are encoded. If over 1% of the rows
        come to lie well outside the nets, those are laid out and trained again.
        """
        if not hasattr(self, "surfaces_"):
            return self.fit(X, y, sample_weight, noise)
        self._require_rows()
        return self._commit(lambda draft, job: draft._add(job, X, y, sample_weight, noise))

    def _add(self, job: Job, X: Any, y: Any, sample_weight: Any, noise: Any) -> None:
        single = self._single_target
        source, self._single_target = self._source(job, X, y, sample_weight, noise), single
        total = self._set.num_rows + source.num_rows
        whole = self.is_design_ and not total & (total - 1)
        sample = source.sample(source.num_rows if whole else training_set.SAMPLE_ROWS, job.seed)
        if sample.y.shape[1] != len(self.surfaces_):
            raise ValueError(
                f"y has {sample.y.shape[1]} targets, but the fit has {len(self.surfaces_)}."
            )
        low, high = self._extent(sample)
        self._box = np.stack([np.fmin(self._box[0], low), np.fmax(self._box[1], high)])
        earlier = self.surfaces_ if self._set.shards else [None] * len(self.surfaces_)
        self._absorb(job, self._set, source, self._encode(sample), whole)
        rows = self._set.sample
        if self._fits and all(rows.mostly_within(fit.kernel.geometry) for fit in self._fits):
            self.surfaces_ = [
                fit.condition(output, job, surface)[0]
                for fit, output, surface in zip(self._fits, self._outputs(), earlier, strict=True)
            ]
        elif (design := self._design()) and self.is_design_:
            outputs = zip(self.surfaces_, rows.targets.T.to(self.device), strict=True)
            self.surfaces_ = [surface.on(design[0], y) for surface, y in outputs]
        else:  # the rows have outgrown the nets, or are no longer a net themselves
            self._train(job, design)
            return
        self._summarise()

    def to_gpytorch(self, target: int = 0) -> DigitalNetGP:
        """The fitted ``ExactGP`` of one target, on encoded columns and standardised targets.

        Its rows are those that were solved for, so very many coordinates come pooled.
        """
        self._require_rows()
        output = self._outputs()[target]
        if self.is_design_:
            return self.surfaces_[target].model(output.rows)
        return self._fits[target].model(output.all_rows())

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
        table, noise = self._read(X), torch.tensor(self.noise_variance_) * include_noise
        if return_cov:
            size, remedy = 24 * len(noise) * len(table) ** 2, "Ask for return_std or use sample_y."
            limits.require_memory(size, "The joint covariance", remedy)
        parts = [
            [surface.moments(surface.locate(x), return_std) for surface in self.surfaces_]
            for x in self._chunks(table)
        ]

        def collect(k: int) -> Tensor:
            return torch.cat([torch.stack([moments[k] for moments in part], 1) for part in parts])

        mean = self._squeeze(collect(0))
        if return_std:
            return mean, self._squeeze(collect(1).add_(noise).sqrt_())
        if not return_cov:
            return mean
        x = self.encoder_(table)
        covariance = torch.stack([s.covariance(s.locate(x)) for s in self.surfaces_], dim=-1)
        covariance.diagonal().add_(noise.unsqueeze(1))
        return mean, self._squeeze(covariance)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draw functions from the posterior, without noise: (n, n_samples) or (n, T, n_samples).

        The same ``random_state`` gives the same functions, whatever rows they are evaluated at.
        """
        chunks = self._chunks(self._read(X))
        seeds = check_random_state(random_state).randint(1 << 31, size=len(self.surfaces_)).tolist()
        samplers = [s.sampler(n_samples, k) for s, k in zip(self.surfaces_, seeds, strict=True)]
        draws = [torch.stack([sampler(x) for sampler in samplers], 1) for x in chunks]
        return self._squeeze(torch.cat(draws), 1)
