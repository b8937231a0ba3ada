"""linear_operator's own suites."""

import unittest

import numpy as np
import pytest
import torch
from linear_operator.operators import DiagLinearOperator
from linear_operator.test import linear_operator_test_case as suites

from gpytorch_dignet import DigitalNetInterpolatedLinearOperator, DyadicLinearOperator, fwht
from gpytorch_dignet.operators.structure import pick
from tests.reference import dense_features, small_kernel

GEOMETRY = small_kernel(net_size=16, num_nets=2).geometry
# The suites call deprecated torch functions, and take roots of matrices that are nearly singular.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:linear_operator")


class OwnSolver:
    seed = 0
    should_test_sample = True
    should_call_cg = should_call_lanczos = False


class TestDyadic(OwnSolver, suites.LinearOperatorTestCase, unittest.TestCase):
    batch = ()

    def create_linear_op(self):
        eigenvalues = torch.linspace(1, 4, 8 * int(np.prod(self.batch))).view(*self.batch, 8)
        return DyadicLinearOperator((fwht(eigenvalues**2) / 8**0.5).requires_grad_())

    def evaluate_linear_op(self, linear_op):
        return torch.stack([linear_op.column[..., [i ^ j for j in range(8)]] for i in range(8)], -2)


class TestDyadicBatch(TestDyadic):
    batch = (3,)


class TestDyadicMultiBatch(TestDyadic):
    batch = (2, 3)


def interpolated(batch, rows, columns=None):
    generator = torch.Generator().manual_seed(1)
    spectrum = torch.rand(*batch[-1:], GEOMETRY.layout.size, generator=generator) / 8
    x1 = torch.rand(*batch, rows, 2, generator=generator)
    x2 = torch.rand(columns, 2, generator=generator) if columns else x1
    return DigitalNetInterpolatedLinearOperator(spectrum.requires_grad_(), x1, x2, GEOMETRY)


def evaluate(operator):
    def one(index):
        left, right = (
            dense_features(GEOMETRY, pick(x, index, 2)) for x in (operator.x1, operator.x2)
        )
        return (left * pick(operator.spectrum, index, 1) @ right.T).to(operator.dtype)

    return torch.stack([one(index) for index in np.ndindex(*operator.batch_shape)]).view(
        operator.shape
    )


class TestInterpolated(suites.RectangularLinearOperatorTestCase, unittest.TestCase):
    seed, batch = 0, ()

    def create_linear_op(self):
        return interpolated(self.batch, 5, 7)

    def evaluate_linear_op(self, linear_op):
        return evaluate(linear_op)


class TestInterpolatedBatch(TestInterpolated):
    batch = (3,)


class TestInterpolatedMultiBatch(TestInterpolated):
    batch = (2, 3)


class TestNoisy(OwnSolver, suites.LinearOperatorTestCase, unittest.TestCase):
    batch = ()

    def create_linear_op(self):
        noise = torch.linspace(1, 3, 5).repeat(*self.batch, 1).requires_grad_()
        return interpolated(self.batch, 5) + DiagLinearOperator(noise)

    def evaluate_linear_op(self, linear_op):
        return evaluate(linear_op._linear_op) + torch.diag_embed(linear_op._diag_tensor._diag)


class TestNoisyBatch(TestNoisy):
    batch = (3,)


class TestNoisyMultiBatch(TestNoisy):
    batch = (2, 3)
