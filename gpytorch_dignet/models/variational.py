from __future__ import annotations

from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.models import ApproximateGP
from torch import Tensor

from ..kernels.interpolation_kernel import DigitalNetInterpolationKernel
from ..variational.strategy import DigitalNetVariationalStrategy


class DigitalNetVariationalGP(ApproximateGP):
    """An ordinary ``ApproximateGP`` on the nets, for any likelihood and a minibatch loop.

    Args:
        train_x: training rows, or a sample of them.
        train_y: their targets, which only guide ``from_data``. Pass class labels as integers.
        covar_module: by default, the kernel of ``from_data``, scaled.
        num_latents: the number of classes, for a softmax.
        num_sites: as for :class:`DigitalNetVariationalStrategy`.
    """

    def __init__(
        self,
        train_x: Tensor,
        train_y: Tensor | None = None,
        covar_module: Kernel | None = None,
        num_latents: int | None = None,
        num_sites: int = 64,
    ) -> None:
        train_x = train_x.unsqueeze(-1) if train_x.ndim == 1 else train_x
        if covar_module is None:
            covar_module = ScaleKernel(DigitalNetInterpolationKernel.from_data(train_x, train_y))
        covar_module.to(train_x)
        super().__init__(
            DigitalNetVariationalStrategy(self, covar_module, train_x, num_sites, num_latents)
        )
        self.mean_module, self.covar_module = ConstantMean().to(train_x), covar_module

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))
