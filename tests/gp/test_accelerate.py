"""accelerate() against stock GPyTorch in float64, and on the inputs where that goes wrong."""

import copy
import math
import pickle
import unittest
from functools import partial

import gpytorch
import pytest
import torch
from gp_models import STOCK, Model, predictions, scrambled, value_and_gradients
from gpytorch import kernels
from gpytorch.kernels import kernel as kernel_module
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from linear_operator.utils.errors import NotPSDError
from torch.testing import assert_close

from pairkit.gpytorch import ExactMarginalLogLikelihood, accelerate

STATIONARY = [kernels.RBFKernel, *(partial(kernels.MaternKernel, nu) for nu in (0.5, 1.5, 2.5))]


def locally_periodic():
    return kernels.RBFKernel() * kernels.PeriodicKernel()


def patched():
    families = kernels.RBFKernel, kernels.MaternKernel, kernels.PeriodicKernel, kernels.RQKernel, kernels.ProductKernel
    return kernel_module.sq_dist, kernel_module.dist, *(family.forward for family in families)


def test_idempotent_and_undone():
    stock = patched()
    first = accelerate()
    ours = patched()
    assert not set(ours) & set(stock)
    with accelerate():
        assert patched() == ours
    assert patched() == ours
    accelerate().undo()
    assert patched() == stock
    first.undo()
    with pytest.raises(KeyError), accelerate():
        raise KeyError
    assert patched() == stock


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_likelihood_nests_and_is_undone(outer, inner):
    stock = patched(), STOCK.forward

    def has_likelihood():
        return STOCK.forward is not stock[1]

    with accelerate(likelihood=outer) as handle:
        assert has_likelihood() == outer
        with accelerate(likelihood=inner):
            assert has_likelihood() == (outer or inner)
        assert has_likelihood() == outer
        assert not set(patched()) & set(stock[0])
        accelerate(inner)
        handle.undo()
        assert (patched(), STOCK.forward) == stock
        accelerate(inner)
    assert (patched(), STOCK.forward) == stock


def evaluated(kernel, x1, x2, **options):
    value = kernel.forward(x1, x2, **options).to_dense()
    return value, torch.autograd.grad(value.sin().sum(), [x1, x2, *kernel.parameters()], materialize_grads=True)


@pytest.mark.parametrize("last_dim_is_batch", [False, True])
@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize("options", [{}, {"ard_num_dims": 3, "batch_shape": torch.Size([2]), "active_dims": [2, 1, 0]}])
@pytest.mark.parametrize("make", STATIONARY)
def test_forward_agrees_with_stock(make, options, diag, last_dim_is_batch):
    kernel = scrambled(make(**options)).double()
    joint = torch.randn(4, 1, 10, 3, dtype=torch.float64, requires_grad=True)
    call = partial(
        evaluated, kernel, joint[..., 5:, :], joint[..., :5, :], diag=diag, last_dim_is_batch=last_dim_is_batch
    )
    with accelerate():
        ours = call()
    assert_close(ours, call())


@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        kernels.RQKernel,
        kernels.PeriodicKernel,
        kernels.CosineKernel,
        kernels.PiecewisePolynomialKernel,
        kernels.RBFKernelGrad,
        kernels.Matern52KernelGrad,
        kernels.RBFKernel,
    ],
)
def test_other_kernels_and_equal_inputs(make, equal):
    kernel = scrambled(make()).double()
    x1, x2 = torch.rand(2, 6, 2, dtype=torch.float64)
    x1, x2 = x1.clone().requires_grad_(), (x1 if equal else x2).clone().requires_grad_()
    with accelerate():
        ours = evaluated(kernel, x1, x2)
    # Stock distances between equal rows are the root of a rounding error.
    assert_close(ours, evaluated(kernel, x1, x2), rtol=1e-6, atol=1e-6)


def test_distances_are_floored_and_may_be_edited():
    x1, x2 = (torch.tensor([[0.0], [3.0]], requires_grad=True) for _ in range(2))
    with accelerate():
        distances = kernel_module.dist(x1, x2, True)
        assert distances.tolist() == torch.tensor([[1e-15, 3], [3, 1e-15]]).tolist()
        assert torch.equal(torch.vmap(kernel_module.dist)(x1[None], x2[None])[0], distances)
        (distances.mul_(2) + kernel_module.sq_dist(x1, x2, True).div_(3))[0].sum().backward()
    assert_close((x1.grad, x2.grad), (torch.tensor([[-4.0], [0]]), torch.tensor([[0], [4.0]])))


@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32), (torch.int64,) * 2])
def test_dtypes_promote_as_in_stock(dtypes, diag):
    x = (3 * torch.rand(4, 2)).to(dtypes[0])
    kernel = kernels.RBFKernel().to(torch.float64 if dtypes[1] is torch.float64 else torch.float32)
    with accelerate():
        ours = kernel.forward(x, x.flip(0), diag=diag)
    assert_close(ours, kernel.forward(x, x.flip(0), diag=diag))


def test_integer_times_lose_nothing():
    times = torch.tensor([[1_700_000_000], [1_700_000_001]])
    with accelerate():
        assert kernels.RBFKernel().initialize(lengthscale=1.0).forward(times, times)[0, 1].item() == pytest.approx(
            math.exp(-0.5)
        )


def test_kernels_carry_no_trace():
    kernel = kernels.ScaleKernel(kernels.MaternKernel(batch_shape=torch.Size([2])))
    before = [set(vars(module)) for module in kernel.modules()], list(kernel.state_dict())
    with accelerate():
        kernel(torch.rand(3, 1)).to_dense()
        assert b"pairkit" not in pickle.dumps(kernel)
        assert type(kernel[0].base_kernel) is kernels.MaternKernel
    assert ([set(vars(module)) for module in kernel.modules()], list(kernel.state_dict())) == before


@pytest.mark.parametrize(
    "make", [kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel, kernels.PeriodicKernel, locally_periodic]
)
def test_trace_mode_runs_stock_code(make):
    kernel, x = make().requires_grad_(False), 100 + torch.rand(30, 2)
    with gpytorch.settings.trace_mode():
        expected = kernel.forward(x, x).to_dense()
        with accelerate():
            assert torch.equal(kernel.forward(x, x).to_dense(), expected)


@pytest.mark.parametrize("family", [kernels.MaternKernel, kernels.RQKernel])
def test_a_subclass_keeps_its_own_distance(family):
    class CityBlock(family):
        def covar_dist(self, x1, x2, **params):
            return torch.cdist(x1, x2, 1)

    kernel, x = CityBlock(ard_num_dims=2), torch.rand(4, 2)
    with accelerate():
        ours = kernel.forward(x, x)
    assert torch.equal(ours, kernel.forward(x, x))


@pytest.mark.parametrize("raw", [math.nan, -1000.0])
def test_invalid_lengthscale_gives_nan_as_in_stock(raw):
    kernel, x = kernels.RBFKernel(), torch.rand(3, 1)
    kernel.raw_lengthscale.data.fill_(raw)
    with accelerate():
        assert kernel.forward(x, x).isnan().any()


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize("mll_class", [STOCK, ExactMarginalLogLikelihood])
@pytest.mark.parametrize(
    ("make", "lengthscale", "noise", "x"),
    [
        (kernels.RBFKernel, 5.0, 1e-3, torch.linspace(0, 1000, 700)),
        (kernels.MaternKernel, 1.0, 0.01, torch.cat([torch.linspace(0, 10, 200), torch.linspace(1000, 1010, 200)])),
    ],
    ids=["long", "two clusters"],
)
def test_float32_factorises_and_agrees_with_float64(make, lengthscale, noise, x, mll_class, recwarn):
    model = Model(x, (x / lengthscale).sin(), make().initialize(lengthscale=lengthscale))
    model.likelihood.noise = noise
    wide, new = copy.deepcopy(model).double(), x[::50] + 0.01
    with accelerate():
        ours = value_and_gradients(model, mll_class), predictions(model, new)
    assert not [warning for warning in recwarn if "jitter" in str(warning.message)]
    assert_close(
        ours, (value_and_gradients(wide), predictions(wide, new.double())), rtol=0, atol=1e-3, check_dtype=False
    )
    with pytest.raises(NotPSDError):
        value_and_gradients(model)


@pytest.mark.parametrize(("lengthscale", "expected"), [(1.0, -0.3437), (math.log(2), -0.0863)])
def test_second_derivative_in_the_raw_lengthscale(lengthscale, expected):
    kernel = kernels.RBFKernel().initialize(lengthscale=lengthscale)
    with accelerate():
        value = kernel(torch.zeros(1), torch.ones(1)).to_dense().sum()
    (first,) = torch.autograd.grad(value, kernel.raw_lengthscale, create_graph=True)
    assert torch.autograd.grad(first, kernel.raw_lengthscale)[0].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("nu", "expected"), [(1.5, 3), (2.5, 5 / 3)])
def test_mixed_derivative_at_equal_points(nu, expected):
    x1, x2 = (torch.ones(1, 1, requires_grad=True) for _ in range(2))
    with accelerate():
        value = kernels.MaternKernel(nu).initialize(lengthscale=1.0)(x1, x2).to_dense().sum()
    (first,) = torch.autograd.grad(value, x1, create_graph=True)
    assert torch.autograd.grad(first, x2)[0].item() == pytest.approx(expected)


class TestRBFConformance(unittest.TestCase, BaseKernelTestCase):
    make = kernels.RBFKernel

    def setUp(self):
        self.enterContext(accelerate())

    def create_kernel_no_ard(self, **options):
        return self.make(**options)

    def create_kernel_ard(self, num_dims, **options):
        return self.make(ard_num_dims=num_dims, **options)


class TestPeriodicConformance(TestRBFConformance):
    make = kernels.PeriodicKernel


class TestRQConformance(TestRBFConformance):
    make = kernels.RQKernel


class TestMaternConformance(TestRBFConformance):
    make = kernels.MaternKernel
