"""The likelihood and its closed-form gradient, against autograd through the dense float64 formula."""

from functools import partial

import naive
import pytest
import torch
from footprint import peak_mib
from scipy.stats import multivariate_normal
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pairkit as pk
from pairkit.packed import _layout


@pytest.fixture(params=[_layout.PANEL, 3], ids=["one panel", "several panels"])
def panels(request, monkeypatch):
    monkeypatch.setattr(_layout, "PANEL", request.param)


def ours(x, y, noise, lengthscale, scale, alpha):
    return pk.gp_log_likelihood(x, y, scale * pk.Matern(lengthscale) + pk.RationalQuadratic(alpha=alpha), noise)


def dense(x, y, noise, lengthscale, scale, alpha):
    scaled = x / lengthscale
    kernel = scale * naive.matern52(scaled, scaled) + naive.rational_quadratic(x, x, alpha)
    return naive.log_normal(y, kernel + noise.unsqueeze(-1) * torch.eye(x.shape[-2]))


def arguments(x, y, noise=(), lengthscale=(3,), scale=(), dtype=torch.float64):
    tensors = [torch.randn(x), torch.randn(y), *(torch.rand(shape) + 0.5 for shape in (noise, lengthscale, scale, ()))]
    return [tensor.to(dtype).requires_grad_() for tensor in tensors]


def value_and_gradients(function, args):
    value = function(*args)
    upstream = torch.arange(1, value.numel() + 1).reshape(value.shape).to(value.dtype)
    return value, *torch.autograd.grad(value, args, upstream, materialize_grads=True)


def test_against_scipy():
    x, y = torch.randn(20, 2, dtype=torch.float64), torch.randn(20, dtype=torch.float64)
    expected = multivariate_normal(cov=naive.rbf(x, x) + 0.25 * torch.eye(20)).logpdf(y)
    assert pk.gp_log_likelihood(x.numpy(), y.tolist(), pk.RBF(), 0.25).item() == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [1, 33, 193, 300])
def test_gradients(engine, n, dtype):
    args = arguments((n, 3), (n,), (n,), dtype=dtype)
    expected = value_and_gradients(dense, [arg.detach().double().requires_grad_() for arg in args])
    for actual, wanted in zip(value_and_gradients(ours, args), expected, strict=True):
        assert actual.dtype is dtype
        # The condition number is below 2n, and costs that many roundings.
        bound = (32 + 2 * n) * torch.finfo(dtype).eps * (1 + wanted.abs().max().item())
        assert_close(actual.double(), wanted, rtol=0, atol=bound)


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": (2, 7, 3), "y": (7,)},
        {"x": (7, 3), "y": (4, 2, 7)},
        {"x": (6, 3), "y": (6,), "noise": (2, 1)},
        {"x": (2, 1, 6, 3), "y": (5, 1, 1, 6), "noise": (3, 6)},
        {"x": (7, 3), "y": (2, 7), "lengthscale": (2, 1, 3), "scale": (3, 1, 1, 1)},
        {"x": (0, 5, 3), "y": (5,)},
        {"x": (5, 3), "y": (0, 5)},
        {"x": (0, 3), "y": (0,)},
    ],
    ids=str,
)
def test_shapes(shapes, panels):
    args = arguments(**shapes)
    assert_close(value_and_gradients(ours, args), value_and_gradients(dense, args))


@pytest.mark.parametrize("index", range(6))
def test_one_gradient_alone_and_twice(index, panels):
    args = [arg.requires_grad_(i == index) for i, arg in enumerate(arguments((8, 3), (8,)))]
    value, expected = ours(*args), torch.autograd.grad(dense(*args), args[index])
    for _ in range(2):
        assert_close(torch.autograd.grad(value, args[index], retain_graph=True), expected)


def test_higher_and_batched_derivatives(panels):
    args = arguments((7, 3), (2, 7))
    assert torch.autograd.gradcheck(ours, args, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, args, check_batched_grad=True, fast_mode=True)
    checkpointed = partial(checkpoint, ours, use_reentrant=False)
    assert_close(value_and_gradients(checkpointed, args), value_and_gradients(dense, args))


def test_not_positive_definite(panels):
    x = torch.tensor([[0.0], [100], [200], [300], [100]])
    with pytest.raises(torch.linalg.LinAlgError, match=r"index \(1,\).* order 5 "):
        pk.gp_log_likelihood(x, torch.ones(5), pk.RBF(), [[1.0], [0.0]])


def test_same_bits_every_time(threads):
    args = arguments((700, 3), (700,), dtype=torch.float32)
    assert_close(value_and_gradients(ours, args), value_and_gradients(ours, args), rtol=0, atol=0)


def test_float32_far_from_the_origin():
    x = torch.cat([torch.linspace(0, 10, 200), torch.linspace(1000, 1010, 200)]).unsqueeze(-1)
    y = x[:, 0].sin()
    expected = naive.log_normal(y.double(), naive.matern52(x.double(), x.double()) + 0.01 * torch.eye(400))
    assert pk.gp_log_likelihood(x, y, pk.Matern(), 0.01).item() == pytest.approx(expected.item(), rel=1e-4)


def training_step(n):
    value_and_gradients(ours, arguments((600, 3), (600,), dtype=torch.float32))
    args = arguments((n, 3), (n,), dtype=torch.float32)
    return lambda: value_and_gradients(ours, args)


def test_the_dense_matrix_is_never_built():
    assert peak_mib(training_step, 5000) < 0.8 * 5000**2 * 4 / 2**20
