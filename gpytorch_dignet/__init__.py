"""KISS-GP on digital nets, for GPyTorch."""

from . import settings
from .decisions import decide, expected_loss
from .estimators.classifier import DigitalNetGPClassifier
from .estimators.experiment import DigitalNetExperiment
from .estimators.linear import GaussianBasis, GaussianGenerativeClassifier, NewtonLogisticRegression
from .estimators.regressor import DigitalNetGPRegressor
from .kernels.digital_shift_invariant_kernel import DigitalShiftInvariantKernel
from .kernels.inducing_point_kernel import DigitalNetInducingPointKernel
from .kernels.interpolation_kernel import DigitalNetInterpolationKernel
from .likelihoods.classification import CategoricalLikelihood, LogisticBernoulliLikelihood
from .models.design_losses import (
    DigitalNetGeneralizedCrossValidation,
    DigitalNetLeaveOneOutLikelihood,
)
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
    "DigitalNetExperiment",
    "DigitalNetGP",
    "DigitalNetGPClassifier",
    "DigitalNetGPRegressor",
    "DigitalNetGeneralizedCrossValidation",
    "DigitalNetInducingPointKernel",
    "DigitalNetInterpolatedLinearOperator",
    "DigitalNetInterpolationKernel",
    "DigitalNetLaplaceGP",
    "DigitalNetLeaveOneOutLikelihood",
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
