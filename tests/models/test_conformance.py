"""GPyTorch's own model and variational suites."""

import unittest

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.test.model_test_case import BaseModelTestCase, VariationalModelTestCase
from gpytorch.test.variational_test_case import VariationalTestCase

from gpytorch_dignet import DigitalNetGP, DigitalNetVariationalGP
from tests.reference import small_kernel

# The suites predict at the training rows, and return values from their tests.
pytestmark = pytest.mark.filterwarnings(
    "ignore:The input matches", "ignore:It is deprecated to return"
)


def kernel(batch_shape=()):
    return ScaleKernel(small_kernel(bounds=[(-4, 4)] * 2), batch_shape=torch.Size(batch_shape))


class Data:
    def create_test_data(self):
        return torch.randn(50, 2)

    def create_likelihood_and_labels(self):
        return gpytorch.likelihoods.GaussianLikelihood(), torch.randn(50) + 2

    def create_batch_test_data(self, batch_shape=(3,)):
        return torch.randn(*batch_shape, 50, 2)

    def create_batch_likelihood_and_labels(self, batch_shape=(3,)):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=torch.Size(batch_shape))
        return likelihood, torch.randn(*batch_shape, 50) + 2


class TestExact(Data, BaseModelTestCase, unittest.TestCase):
    def create_model(self, train_x, train_y, likelihood):
        return DigitalNetGP(train_x, train_y, likelihood, kernel())


class TestVariational(Data, VariationalModelTestCase, unittest.TestCase):
    def create_model(self, train_x, train_y, likelihood):
        return DigitalNetVariationalGP(train_x.reshape(-1, 2), covar_module=kernel(), num_sites=8)


class TestStrategy(VariationalTestCase, unittest.TestCase):
    batch_shape, learn_inducing_locations = torch.Size(), False
    distribution_cls = strategy_cls = None
    mll_cls = gpytorch.mlls.VariationalELBO

    def _make_model_and_likelihood(self, batch_shape=(), **_):
        model = DigitalNetVariationalGP(torch.randn(16, 2), covar_module=kernel(batch_shape))
        return model, self.likelihood_cls()

    def test_fantasy_call(self, **_):
        model, _ = self._make_model_and_likelihood()
        with self.assertRaises(NotImplementedError):
            model.get_fantasy_model(torch.randn(3, 2), torch.randn(3))
