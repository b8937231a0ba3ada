"""KISS-GP on digital nets, for GPyTorch."""

from . import settings
from .decisions import decide, expected_loss
from .estimators.classifier import DigitalNetGPClassifier
from .estimators.linear import GaussianBasis, GaussianGenerativeClassifier, NewtonLogisticRegression
from .estimators.regressor import DigitalNetGPRegressor
from .kernels.digital_shift_invariant_kernel import DigitalShiftInvariantKernel
from .kernels.inducing_point_kernel import DigitalNetInducingPointKernel
from .kernels.interpolation_kernel import DigitalNetInterpolationKernel
from .likelihoods.classification import CategoricalLikelihood, LogisticBernoulliLikelihood
from .models.exact import DigitalNetDirichletGP, DigitalNetGP
from .models.laplace import DigitalNetLaplaceGP
from .models.variational import DigitalNetVariationalGP
from .operators.dyadic_linear_operator import DyadicLinearOperator
from .operators.interpolated_linear_operator import DigitalNetInterpolatedLinearOperator
from .primitives.hadamard import fwht
from .solver.cg import ConvergenceError
from .variational.strategy import DigitalNetVariationalStrategy

__all__ = [
    "CategoricalLikelihood",
    "ConvergenceError",
    "DigitalNetDirichletGP",
    "DigitalNetGP",
    "DigitalNetGPClassifier",
    "DigitalNetGPRegressor",
    "DigitalNetInducingPointKernel",
    "DigitalNetInterpolatedLinearOperator",
    "DigitalNetInterpolationKernel",
    "DigitalNetLaplaceGP",
    "DigitalNetVariationalGP",
    "DigitalNetVariationalStrategy",
    "DigitalShiftInvariantKernel",
    "DyadicLinearOperator",
    "GaussianBasis",
    "GaussianGenerativeClassifier",
    "LogisticBernoulliLikelihood",
    "NewtonLogisticRegression",
    "decide",
    "expected_loss",
    "fwht",
    "settings",
]
