"""Context managers in the manner of ``gpytorch.settings``."""

from __future__ import annotations

from linear_operator.settings import _value_context


class num_posterior_draws(_value_context):
    """The number S of posterior draws behind an ``ExactGP``'s predictive covariance.

    Standard deviations have a relative standard error of ``1 / sqrt(2 S)``; time and memory grow
    in proportion to S. The default, None, takes 256 up to 20,000 rows, 128 up to 250,000 and 31
    beyond. It is read at the first prediction. Up to ``max_cholesky_size`` rows the covariance
    is exact.
    """

    _global_value: int | None = None
