"""MatrixFreeKernel against the dense kernel, and under GPyTorch's and linear_operator's own suites."""

import contextlib
import unittest

import naive
import pytest
import torch
from footprint import peak_mib
from gp_models import STOCK, Model, data, predictions, scrambled, value_and_gradients
from gpytorch import kernels, settings
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from linear_operator.test import linear_operator_test_case as suites
from torch.testing import assert_close

from pairkit.gpytorch import ExactMarginalLogLikelihood, MatrixFreeKernel, accelerate
from pairkit.gpytorch._matrix_free import KernelOperator


def product(**options):
    return kernels.PeriodicKernel(**options) * kernels.RQKernel()


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("make", [kernels.RBFKernel, kernels.MaternKernel, product])
def test_conjugate_gradients_agree_with_the_dense_kernel(make, batch, monkeypatch):
    base = scrambled(make(ard_num_dims=2, active_dims=[0, 2], batch_shape=torch.Size(batch)))
    (x, y), new = data(*batch, 60, 3), data(5, 3)[0]
    monkeypatch.setattr(KernelOperator, "to_dense", lambda self: pytest.fail("it was built"))

    def run(kernel, mll_class):
        torch.manual_seed(1)  # the same probe vectors
        model = Model(x, y, kernels.ScaleKernel(kernel))
        with settings.max_cholesky_size(0), settings.min_preconditioning_size(0), settings.max_preconditioner_size(5):
            return value_and_gradients(model, mll_class)

    # The stock periodic diagonal is 1 only up to rounding, which picks other pivots, and so other probe vectors.
    with accelerate() if make is product else contextlib.nullcontext():
        expected = run(base, STOCK)
    for mll_class in (STOCK, ExactMarginalLogLikelihood):
        assert_close(run(MatrixFreeKernel(base), mll_class), expected, rtol=1e-4, atol=1e-6)
    monkeypatch.undo()
    with settings.max_cholesky_size(0), settings.eval_cg_tolerance(1e-5):
        ours = predictions(Model(x, y, kernels.ScaleKernel(MatrixFreeKernel(base))), new)
    assert_close(ours, predictions(Model(x, y, kernels.ScaleKernel(base)), new), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("last_dim_is_batch", [False, True])
@pytest.mark.parametrize("diag", [False, True])
def test_forward_options(diag, last_dim_is_batch):
    base = scrambled(kernels.MaternKernel(ard_num_dims=3, batch_shape=torch.Size([2]))).double()
    x1, x2 = torch.rand(2, 4, 1, 5, 3, dtype=torch.float64)
    ours, expected = (
        kernel.forward(x1, x2, diag=diag, last_dim_is_batch=last_dim_is_batch).to_dense()
        for kernel in (MatrixFreeKernel(base), base)
    )
    assert_close(ours, expected)


def training_and_prediction(rows):
    def run(n):
        x, y = data(n, 2, dtype=torch.float32)
        model = Model(x, y, kernels.ScaleKernel(MatrixFreeKernel(kernels.RBFKernel())))
        with settings.fast_pred_var(), settings.max_root_decomposition_size(10):
            value_and_gradients(model)
            predictions(model, x + 0.01)

    run(2000)
    return lambda: run(rows)


def test_training_and_prediction_never_build_the_matrix():
    assert peak_mib(training_and_prediction, 8000) < 8000**2 * 4 / 2**20 / 5


def operations_on_a_product(rows):
    def run(n):
        matrix = MatrixFreeKernel(kernels.ScaleKernel(product()))(torch.rand(n, 2)).evaluate_kernel()
        (matrix @ matrix.pivoted_cholesky(3)).sum().backward()

    run(100)
    return lambda: run(rows)


def test_a_product_never_builds_the_matrix():
    assert peak_mib(operations_on_a_product, 6000) < 6000**2 * 4 / 2**20 / 5


def test_other_kernels_are_refused():
    for kernel in (kernels.ScaleKernel(kernels.CosineKernel()), kernels.RBFKernelGrad(), "rbf"):
        with pytest.raises(TypeError, match="base_kernel is a"):
            MatrixFreeKernel(kernel)


class TestKernelConformance(unittest.TestCase, BaseKernelTestCase):
    def create_kernel_no_ard(self, **options):
        return MatrixFreeKernel(kernels.MaternKernel(**options))

    def create_kernel_ard(self, num_dims, **options):
        return MatrixFreeKernel(kernels.RBFKernel(ard_num_dims=num_dims, **options))


class Operators:
    seed = 0
    batch = ()
    columns = None

    def create_linear_op(self):
        # Spread out, as the suite solves with the matrix and adds no noise.
        generator = torch.Generator().manual_seed(0)
        x1 = torch.arange(5.0).unsqueeze(-1) + 0.3 * torch.rand(*self.batch, 5, 2, generator=generator)
        x2 = x1.clone() if self.columns is None else 4 * torch.rand(*self.batch, self.columns, 2, generator=generator)
        lengthscale = 1 + torch.rand(*self.batch, 1, 2, generator=generator)
        return KernelOperator(x1, x2, lengthscale.requires_grad_(), formula=("matern", 2.5, ()))

    def evaluate_linear_op(self, operator):
        return naive.matern52(operator.x1, operator.x2, operator.parameters[0].unsqueeze(-2))


class TestRectangularOperator(Operators, suites.RectangularLinearOperatorTestCase, unittest.TestCase):
    batch, columns = (2, 3), 7


class TestOperator(Operators, suites.LinearOperatorTestCase, unittest.TestCase):
    pass


class TestBatchOperator(Operators, suites.LinearOperatorTestCase, unittest.TestCase):
    batch = (3,)
