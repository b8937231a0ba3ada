"""GPyTorch's own kernel suite."""

import unittest

import qmcpy
import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

from gpytorch_dignet import DigitalNetInducingPointKernel, DigitalShiftInvariantKernel
from tests.reference import small_kernel


class TestFixedOrder(BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **kwargs):
        return DigitalShiftInvariantKernel(**kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        return self.create_kernel_no_ard(ard_num_dims=num_dims, **kwargs)

    def create_data_no_batch(self):
        return torch.rand(50, 10)

    def create_data_single_batch(self):
        return torch.rand(2, 3, 2)

    def create_data_double_batch(self):
        return torch.rand(3, 2, 50, 2)


class TestLearned(TestFixedOrder):
    def create_kernel_no_ard(self, **kwargs):
        return DigitalShiftInvariantKernel(order="learned", **kwargs)


class TestInterpolation(TestFixedOrder):
    """These kernels have a fixed width, which the suite's tests of active_dims vary."""

    def build(self, width, **kwargs):
        return small_kernel(width, **kwargs)

    def create_kernel_no_ard(self, ard_num_dims=None, **kwargs):
        widths = {"test_active_dims_list": 4, "test_active_dims_range": 6}
        return self.build(widths.get(self._testMethodName, 2), **kwargs)


class TestInducingPoint(TestInterpolation):
    def build(self, width, **kwargs):
        base = DigitalShiftInvariantKernel(width, batch_shape=kwargs.get("batch_shape"))
        return DigitalNetInducingPointKernel(base, qmcpy.DigitalNetB2(width, seed=0), 256, **kwargs)
