"""The Triton back end on products of kernels and on constants, against their definitions in float64."""

import math
from unittest import mock

import pytest
import torch
from gpu.stand_ins import TRITON_RUNS
from torch.testing import assert_close

import pairkit as pk
from pairkit import _backends

pytestmark = [pytest.mark.usefixtures("engine"), pytest.mark.parametrize("engine", ["triton"], indirect=True)]
if not TRITON_RUNS:
    pytest.skip("needs CUDA or TRITON_INTERPRET=1", allow_module_level=True)

from gpu.test_triton_kernels import small_tiles, with_gradients  # noqa: E402, F401

from pairkit._backends.triton import launch, spec  # noqa: E402


def differences(x, y):
    return x.unsqueeze(-2) - y.unsqueeze(-3)


def rbf(x, y, lengthscale=1.0):
    return (-0.5 * (differences(x, y) / lengthscale).square().sum(-1)).exp()


def laplacian(x, y, lengthscale=1.0):
    return (-(differences(x, y) / lengthscale).abs().sum(-1)).exp()


def matern(x, y, lengthscale=1.0):
    a = math.sqrt(3) * (differences(x, y) / lengthscale).norm(dim=-1)
    return (1 + a) * (-a).exp()


def periodic(x, y, period):
    return (-2 * (math.pi * differences(x, y) / period).sin().square().sum(-1)).exp()


def rational(x, y, alpha):
    return (1 + differences(x, y).square().sum(-1) / (2 * alpha)) ** -alpha


# A kernel of four parameters and of points with at least two features; and its matrix.
KERNELS = {
    "two factors": (
        lambda p: p[0] * pk.Matern(p[1:3], nu=1.5).on([0, 1]) * pk.Laplacian(p[3]).on(-1),
        lambda x, y, p: p[0] * matern(x[..., :2], y[..., :2], p[1:3]) * laplacian(x[..., -1:], y[..., -1:], p[3]),
    ),
    "sums": (
        lambda p: (p[0] * pk.RBF() + p[1]) * pk.Laplacian(p[2]).on(0) * pk.RationalQuadratic(alpha=p[3]),
        lambda x, y, p: (p[0] * rbf(x, y) + p[1]) * laplacian(x[..., :1], y[..., :1], p[2]) * rational(x, y, p[3]),
    ),
    "no centre": (
        lambda p: (p[0] * pk.RBF(p[1]).on(0)) * pk.Polynomial(2, gamma=p[2], coef0=p[3]) * pk.Energy(),
        lambda x, y, p: (
            p[0] * rbf(x[..., :1], y[..., :1], p[1]) * (p[2] * x @ y.mT + p[3]) ** 2 * -differences(x, y).norm(dim=-1)
        ),
    ),
    "a polynomial and a constant": (
        lambda p: (pk.Polynomial(1, gamma=p[0], coef0=0.0) + p[1]) * (p[2] * pk.Periodic(period=p[3]).on(1)),
        lambda x, y, p: (p[0] * x @ y.mT + p[1]) * p[2] * periodic(x[..., 1:2], y[..., 1:2], p[3]),
    ),
    "a constant": (lambda p: p[0] * pk.RBF(p[1]) + p[2], lambda x, y, p: p[0] * rbf(x, y, p[1]) + p[2]),
}


def discrepancy(matrix, x, y):
    return matrix(x, x).mean((-2, -1)) + matrix(y, y).mean((-2, -1)) - 2 * matrix(x, y).mean((-2, -1))


def unbiased_discrepancy(matrix, x, y):
    within = [matrix(side, side).triu(1).sum() / math.comb(len(side), 2) for side in (x, y)]
    return sum(within) - 2 * matrix(x, y).mean()


def in_two(points):
    return pk.Ragged(points, batch=(torch.arange(len(points)) >= 2).long())


def by_set(x, y):
    return (x[:2], y[:2]), (x[2:], y[2:])


def in_strata(kernel, x, y):
    groups = torch.tensor([0] * len(x) + [1] * len(y))
    strata = torch.cat([torch.arange(len(side)) >= 2 for side in (x, y)]).long()
    return pk.grouped_mmd2(torch.cat([x, y]), groups, kernel, strata=strata)


# A call with a kernel, and the same with a function that gives its matrix. y is also the vectors and the bias.
CALLS = {
    "dense": (lambda k, x, y: k(x, y), lambda k, x, y: k(x, y)),
    "diag": (lambda k, x, y: k.diag(x[..., :2, :]), lambda k, x, y: k(x, x).diagonal(0, -2, -1)[..., :2]),
    "packed": (lambda k, x, y: pk.PackedSymmetric.from_kernel(y, k).to_dense(), lambda k, x, y: k(y, y)),
    "matmul": (lambda k, x, y: pk.kernel_matmul(x, y, y, k), lambda k, x, y: k(x, y) @ y),
    "logsumexp": (
        lambda k, x, y: pk.kernel_logsumexp(x, y, k, bias=y[..., 0]),
        lambda k, x, y: (k(x, y).log() + y[..., None, :, 0]).logsumexp(-1),
    ),
    "mmd2": (lambda k, x, y: pk.mmd2(x, y, k), discrepancy),
    "unbiased mmd2": (lambda k, x, y: pk.mmd2(x, y, k, unbiased=True), unbiased_discrepancy),
    "strata": (in_strata, lambda k, x, y: sum(discrepancy(k, a, b) for a, b in by_set(x, y))),
    "ragged matmul": (
        lambda k, x, y: pk.kernel_matmul(in_two(x), in_two(y), y, k),
        lambda k, x, y: torch.cat([k(a, b) @ b for a, b in by_set(x, y)]),
    ),
    "ragged logsumexp": (
        lambda k, x, y: pk.kernel_logsumexp(in_two(x), None, k),
        lambda k, x, y: torch.cat([k(a, a).sum(-1).log() for a, _ in by_set(x, y)]),
    ),
    "ragged mmd2": (
        lambda k, x, y: pk.mmd2(in_two(x), in_two(y), k),
        lambda k, x, y: torch.stack([discrepancy(k, a, b) for a, b in by_set(x, y)]),
    ),
}


@pytest.fixture(autouse=True)
def _on_kernels_alone():
    with mock.patch.object(_backends.reference, "evaluate", side_effect=AssertionError("no kernel took it")):
        yield


def assert_as_defined(call, kernel, x, y, p, **tolerances):
    (ours, naive), (make, matrix) = CALLS[call], kernel
    expected = with_gradients(
        lambda x, y, p: naive(lambda a, b: matrix(a, b, p), x, y), [x.double(), y.double(), p.double()]
    )
    actual = with_gradients(lambda x, y, p: ours(make(p), x, y), [x, y, p])
    assert_close(actual, expected, check_dtype=False, **tolerances)


def sample(n, m, d, dtype=torch.float64):
    return torch.randn(n, d, dtype=dtype) / d**0.5, torch.randn(m, d, dtype=dtype) / d**0.5, torch.rand(4).double() + 1


@pytest.mark.parametrize("call", CALLS)
def test_each_reduction(call):
    assert_as_defined(call, KERNELS["sums"], *sample(4, 3, 2), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        ("unbiased mmd2", "no centre"),
        ("mmd2", "a polynomial and a constant"),
        ("mmd2", "a constant"),
        ("logsumexp", "a constant"),
        ("matmul", "no centre"),
    ],
)
def test_each_kind_of_factor(call, kernel):
    assert_as_defined(call, KERNELS[kernel], *sample(3, 4, 2, torch.float32), rtol=1e-5, atol=1e-5)


@pytest.mark.usefixtures("small_tiles")
def test_weighted_factors_in_registers_over_several_tiles(monkeypatch):
    monkeypatch.setattr(launch, "WARPS", 4)
    assert_as_defined("mmd2", KERNELS["two factors"], *sample(5, 4, 3, torch.float32), rtol=1e-5, atol=1e-6)


def test_batches_that_broadcast():
    x, y, p = sample(6, 4, 3)
    assert_as_defined("logsumexp", KERNELS["two factors"], x.view(2, 3, 3), y, p, rtol=1e-11, atol=1e-12)


def test_a_factor_of_several_blocks_after_another():
    kernel = (
        lambda p: pk.Laplacian(p[0]).on([0, 1]) * pk.RBF(p[1]),
        lambda x, y, p: laplacian(x[:, :2], y[:, :2], p[0]) * rbf(x, y, p[1]),
    )
    assert_as_defined("dense", kernel, *sample(2, 3, 33, torch.float32), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kernel", ["a constant", "sums"])
def test_points_wide_enough_for_matrix_products(monkeypatch, kernel):
    """A single factor takes those, and several must not."""
    monkeypatch.setattr(spec, "PRODUCT_WORK", 0)
    monkeypatch.setattr(spec, "PRODUCT_ROWS", 1)
    assert_as_defined("matmul", KERNELS[kernel], *sample(2, 3, 32, torch.float32), rtol=1e-5, atol=1e-5)


def test_a_small_gap_does_not_cancel():
    """The kernel is within 1e-6 of its centre, and each scale's gradient is as small."""
    kernel = (
        lambda p: (p[0] * pk.RBF(p[1]).on(0)) * (p[2] * pk.Matern(p[3], nu=1.5).on(1)),
        lambda x, y, p: p[0] * rbf(x[:, :1], y[:, :1], p[1]) * p[2] * matern(x[:, 1:], y[:, 1:], p[3]),
    )
    x = torch.tensor([[0.0, 1e-4], [2e-4, -1e-4]])
    assert_as_defined("mmd2", kernel, x, x + 1e-3, torch.tensor([1.5, 1.1, 0.7, 1.3]).double(), rtol=1e-5, atol=0)


def test_a_product_with_no_centre_keeps_its_tail():
    kernel = (
        lambda p: (p[0] * pk.RBF(p[1])) * pk.Energy(),
        lambda x, y, p: p[0] * rbf(x, y, p[1]) * -differences(x, y).norm(dim=-1),
    )
    x, y = torch.tensor([[0.0]]), torch.tensor([[7.0]])
    assert_as_defined("mmd2", kernel, x, y, torch.ones(2).double(), rtol=1e-5, atol=0)


def test_logarithms_of_factors_whose_scales_leave_float32():
    """A scale of 0 takes its unit from its own factor."""
    kernel = (
        lambda p: (p[0] * pk.RBF() + p[1] * pk.RBF(2.0)) * (p[2] * pk.Laplacian() + p[3]),
        lambda x, y, p: (p[0] * rbf(x, y) + p[1] * rbf(x, y, 2.0)) * (p[2] * laplacian(x, y) + p[3]),
    )
    x, y, _ = sample(2, 3, 1, torch.float32)
    scales = torch.tensor([0, 1e-50, 1e60, 1e60], dtype=torch.float64)
    assert_as_defined("logsumexp", kernel, x, y, scales, rtol=1e-4, atol=0)


def test_a_factor_of_zero_still_has_a_gradient():
    x, y, p = sample(2, 3, 2)
    p[0] = 0
    assert_as_defined("dense", KERNELS["two factors"], x, y, p, rtol=1e-11, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_pair_that_nothing_pulls_adds_nothing(bad):
    (x, y, p), (make, matrix) = sample(3, 2, 2), KERNELS["no centre"]
    expected = with_gradients(lambda x, y, p: matrix(x[1:], y, p), [x, y, p])
    x[0, 1] = bad
    assert_close(with_gradients(lambda x, y, p: make(p)(x, y)[1:], [x, y, p]), expected, rtol=1e-11, atol=1e-12)
