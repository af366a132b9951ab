"""Each kernel that translates against stock GPyTorch in float64, on every route, and those that must not translate."""

import math
import pickle

import pytest
import torch
from gp_models import Model, data, mauna_loa, scrambled, value_and_gradients
from gpytorch import kernels
from gpytorch.constraints import Interval
from gpytorch.kernels import (
    AdditiveKernel,
    ConstantKernel,
    LinearKernel,
    MaternKernel,
    PeriodicKernel,
    PolynomialKernel,
    ProductKernel,
    RBFKernel,
    RQKernel,
    ScaleKernel,
)
from linear_operator.operators import MulLinearOperator
from torch.testing import assert_close

from pairkit.gpytorch import ExactMarginalLogLikelihood, MatrixFreeKernel, _likelihood, accelerate

TWO = torch.Size([2])


def columns_set_late():
    """A ScaleKernel copies its base's active_dims when it is made, and never looks again."""
    scaled = ScaleKernel(RBFKernel())
    scaled.base_kernel.active_dims = torch.tensor([1])
    return scaled * RQKernel()


ON_ALL_COLUMNS = {
    "periodic": lambda: PeriodicKernel(ard_num_dims=3, batch_shape=TWO),
    "RQ": lambda: RQKernel(ard_num_dims=3, batch_shape=TWO),
    "Mauna Loa": mauna_loa,
    "nested": lambda: (
        ScaleKernel(MaternKernel(1.5, ard_num_dims=3) + RQKernel() * PeriodicKernel(), batch_shape=TWO)
        * (PeriodicKernel(batch_shape=TWO) + RBFKernel())
    ),
    "dot products": lambda: (LinearKernel() + ConstantKernel()) * PolynomialKernel(2) * RBFKernel(),
    "columns set late": columns_set_late,
}
KERNELS = {
    **ON_ALL_COLUMNS,
    "batched dot products": lambda: (
        (ConstantKernel(TWO) + PolynomialKernel(3, batch_shape=TWO)) * LinearKernel(batch_shape=TWO)
    ),
    "columns of parts": lambda: (
        ScaleKernel(PeriodicKernel(ard_num_dims=2, active_dims=[2, 0])) * RQKernel(active_dims=[1])
    ),
    "columns of columns": lambda: (
        ScaleKernel(RBFKernel(active_dims=[1]) * PeriodicKernel(active_dims=[0]), active_dims=[2, 0]) * MaternKernel()
    ),
}


def forbid_stock_kernels(monkeypatch):
    def fail(*args, **kwargs):
        pytest.fail("GPyTorch evaluated a kernel")

    for family in (ScaleKernel, AdditiveKernel, ConstantKernel, LinearKernel, PolynomialKernel):
        monkeypatch.setattr(family, "forward", fail)
    monkeypatch.setattr(kernels.Kernel, "covar_dist", fail)


def evaluated(kernel, x1, x2, **options):
    value = kernel.forward(x1, x2, **options).to_dense()
    return value, torch.autograd.grad(value.sin().sum(), [x1, x2, *kernel.parameters()], materialize_grads=True)


@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize(
    ("name", "last_dim_is_batch"), [*((name, False) for name in KERNELS), *((name, True) for name in ON_ALL_COLUMNS)]
)
@pytest.mark.filterwarnings("ignore:The last_dim_is_batch")
def test_forward(name, last_dim_is_batch, diag, monkeypatch):
    kernel = scrambled(KERNELS[name]()).double()
    kernel = ProductKernel(kernel) if type(kernel) is AdditiveKernel else kernel
    x1, x2 = (torch.randn(4, 2, 5, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    options = {"diag": diag, "last_dim_is_batch": last_dim_is_batch}
    expected = evaluated(kernel, x1, x2, **options)
    forbid_stock_kernels(monkeypatch)
    assert_close(evaluated(MatrixFreeKernel(kernel), x1, x2, **options), expected)
    with accelerate():
        assert_close(evaluated(kernel, x1, x2, **options), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_likelihood_builds_no_dense_matrix(name, monkeypatch):
    model = scrambled(Model(*data(2, 12, 3), KERNELS[name]()))
    expected = value_and_gradients(model)
    forbid_stock_kernels(monkeypatch)
    monkeypatch.delattr(_likelihood, "_from_dense")
    assert_close(value_and_gradients(model, ExactMarginalLogLikelihood), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_matrix_free_products_and_entries(name):
    kernel = scrambled(KERNELS[name]()).double()
    x, v = torch.randn(2, 2, 6, 3, dtype=torch.float64)

    def used(kernel):
        matrix = kernel(x).evaluate_kernel()
        product, entries = matrix @ v, matrix[:, [0, 3, 5], [4, 3, 1]]
        gradients = torch.autograd.grad(product.sin().sum() + entries.sum(), list(kernel.parameters()))
        return product, entries, matrix.diagonal(), matrix[1, 2:, :3].to_dense(), gradients

    assert_close(used(MatrixFreeKernel(kernel)), used(kernel))


def test_a_matrix_free_product_pickles():
    with torch.no_grad():
        matrix = MatrixFreeKernel(KERNELS["columns of columns"]())(torch.rand(4, 3)).evaluate_kernel()
    assert torch.equal(pickle.loads(pickle.dumps(matrix)).to_dense(), matrix.to_dense())


class Doubled(PeriodicKernel):
    def forward(self, x1, x2, **params):
        return 2 * super().forward(x1, x2, **params)


@pytest.mark.parametrize(
    "make",
    [Doubled, lambda: kernels.RFFKernel(4, 3), lambda: LinearKernel(ard_num_dims=3), lambda: PolynomialKernel(1.5)],
    ids=["subclass", "unknown", "ARD linear", "fractional power"],
)
def test_other_parts_stay_with_gpytorch(make):
    model = scrambled(Model(*data(8, 3), ScaleKernel(RQKernel() * make())))
    expected = value_and_gradients(model)
    with accelerate(likelihood=True):
        assert_close(value_and_gradients(model), expected)
    with pytest.raises(TypeError, match="base_kernel is a ScaleKernel that pairkit cannot compute"):
        MatrixFreeKernel(model.kernel)


@pytest.mark.parametrize("options", [{"ard_num_dims": 1}, {"active_dims": [3]}, {"active_dims": [-1]}])
def test_a_part_that_does_not_fit_the_points_raises_as_in_stock(options):
    model = Model(*data(5, 3), RBFKernel() * RQKernel(**options))
    with pytest.raises((RuntimeError, IndexError)) as stock:
        value_and_gradients(model)
    with accelerate(likelihood=True), pytest.raises(stock.type) as ours:
        value_and_gradients(model)
    assert str(ours.value) == str(stock.value)


@pytest.mark.filterwarnings("ignore:The last_dim_is_batch")
def test_columns_of_parts_with_last_dim_is_batch():
    kernel = scrambled(RBFKernel(active_dims=[1, 0]) * PeriodicKernel()).double()
    x1, x2 = (torch.rand(4, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))
    with accelerate():
        ours = evaluated(kernel, x1, x2, last_dim_is_batch=True)
    assert_close(ours, evaluated(kernel, x1, x2, last_dim_is_batch=True))
    with pytest.raises(ValueError, match="active_dims under last_dim_is_batch"):
        MatrixFreeKernel(kernel).forward(x1, x2, last_dim_is_batch=True)


def test_linear_kernels_keep_their_low_rank(monkeypatch):
    x, y = data(9, 2)
    model = Model(x, y, ScaleKernel(LinearKernel()))
    expected = value_and_gradients(model)
    monkeypatch.delattr(_likelihood, "log_density")
    with accelerate(likelihood=True):
        assert_close(value_and_gradients(model), expected)
        assert isinstance((LinearKernel() * LinearKernel())(x).evaluate_kernel(), MulLinearOperator)


@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("0.raw_lengthscale", math.nan),
        ("0.raw_lengthscale", -1000.0),
        ("0.raw_period_length", -1000.0),
        ("1.raw_alpha", math.nan),
        ("1.raw_alpha", -1000.0),
    ],
)
def test_invalid_parameters_give_what_stock_does(name, raw, diag):
    kernel, (x1, x2) = (PeriodicKernel() * RQKernel()).double(), torch.rand(2, 4, 1, dtype=torch.float64)
    kernel.kernels.get_parameter(name).data.fill_(raw)
    with accelerate():
        ours = kernel.forward(x1, x2, diag=diag)
    assert_close(ours, kernel.forward(x1, x2, diag=diag), equal_nan=True)


def test_a_negative_scale_stays_with_gpytorch():
    small = ScaleKernel(RQKernel(), outputscale_constraint=Interval(-0.02, -0.01))
    model = Model(*data(6, 2), (RBFKernel() + small) * PeriodicKernel())
    expected = value_and_gradients(model)
    with accelerate(likelihood=True):
        assert_close(value_and_gradients(model), expected)


@pytest.mark.parametrize("diag", [False, True])
def test_periodic_a_million_periods_out_in_float32(diag):
    kernel = PeriodicKernel().initialize(lengthscale=0.8, period_length=0.7)
    x1 = 7e5 + 5 * torch.rand(30, 1)
    x2 = torch.cat([7e5 + 5 * torch.rand(15, 1), torch.rand(15, 1)])
    angles = math.pi * (x1.double() - x2.double().T) / kernel.period_length.double()
    exact = (-2 * angles.sin().square() / kernel.lengthscale.double()).exp()
    exact = (exact.diagonal() if diag else exact).float()
    assert (kernel.forward(x1, x2, diag=diag) - exact).abs().max() > 1e-2
    with accelerate():
        for whole in (kernel, ProductKernel(kernel), MatrixFreeKernel(kernel)):
            assert_close(whole.forward(x1, x2, diag=diag).to_dense(), exact, rtol=0, atol=1e-6)


def test_any_parameter_widens_the_result():
    kernel, x = RBFKernel() * ScaleKernel(RQKernel()).double(), torch.rand(3, 2)
    with accelerate():
        assert kernel.forward(x, x).dtype is torch.float64
