"""Products of kernels and added constants: their three forms, their passes, and their hard inputs."""

import math
from functools import reduce
from operator import mul

import algebra_checks as checks
import numpy as np
import oracle
import pytest
import torch
from algebra_oracle import decaying, energy, learned, periodic, polynomial
from kernel_oracle import assert_mmd, mmd_weights
from oracle import FLOATS, INF, assert_relative, assert_within, eps, wide
from torch.testing import assert_close

import pairkit as pk
from pairkit._pairs.measures import Cityblock, Factors, Squared
from pairkit.kernels import prepared

each_check = pytest.mark.parametrize("check", checks.EVERY, ids=lambda check: check.__name__)


def measures_of(kernel, d=3):
    """One for each pass."""
    return [type(part.measure) for part in prepared(kernel).passes(torch.zeros(2, d), None, {})]


def mixed(lengthscale=1.0):
    """Its factors read a square, a root and a city-block distance, with and without weights."""
    smooth = decaying("Matern 2.5", learned(lengthscale)) * learned(1.5) + decaying("RBF", 2 * lengthscale) + 0.25
    return smooth * decaying("Matern 0.5", 3 * lengthscale) * decaying("Laplacian", learned([4.0, 5.0])).on([0, -1])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("check", checks.LINEAR, ids=lambda check: check.__name__)
def test_factors_that_do_not_decay(engine, dtype, check):
    twin = (polynomial(2) + learned(0.5)) * (decaying("RBF", learned(2.0)) * learned(1.5)) * energy().on([0, 2])
    check(twin, *oracle.sample("plain", 20, 17, 3, dtype))


def test_factors_wide_enough_for_the_expansion(isa):
    wider = decaying("Matern 1.5", learned(9.0)).on(slice(34)), decaying("RBF", learned([7.0] * 33)).on(slice(3, 36))
    twin = wider[0] * decaying("Matern 0.5", 5.0).on([3]) * wider[1]
    x, y = oracle.sample("shifted", 97, 99, 36, torch.float32)
    # The guard must catch these.
    y[:20] = x[:20] + 0.01 * torch.randn(20, 36)
    exact = twin.exact(x, y)
    result, upstream = twin.kernel(x.requires_grad_(), y.requires_grad_()), torch.randn(97, 99)
    assert_within(result, exact.value, 32 * eps(x.dtype))
    checks.assert_gradients(twin, exact, (result * upstream).sum(), wide(upstream), x, y)


@pytest.mark.parametrize("check", [checks.check_matrix, checks.check_logsumexp], ids=["matrix", "logsumexp"])
@pytest.mark.parametrize(("n", "m"), [(1, 50), (50, 2), (3, 3)])
def test_few_rows_of_many_features(isa, check, n, m):
    check(mixed(8.0), *oracle.sample("plain", n, m, 70, torch.float32))


@each_check
def test_many_tiles(threads, check):
    check(mixed(), *oracle.sample("plain", 150 if check is not checks.check_mmd2 else 30, 270, 2, torch.float32))


def test_batches_of_points_and_of_each_factors_parameters(engine):
    x, y = torch.randn(3, 6, 2, dtype=torch.float64), torch.randn(4, 2, dtype=torch.float64)
    scale, lengthscale, period, constant = leaves = [
        torch.rand(shape, dtype=torch.float64).add(1).requires_grad_()
        for shape in [(2, 1, 1, 1), (3, 1, 2), (2, 3, 1, 1), (3, 1, 1)]
    ]
    parts = scale * pk.RBF(lengthscale), pk.Periodic(period=period), pk.Matern() + constant
    kernel = reduce(mul, parts)
    for ours, expected in [
        (kernel(x, y), math.prod(part(x, y) for part in parts)),
        (kernel.diag(x), math.prod(part(x) for part in parts).diagonal(0, -2, -1)),
    ]:
        assert_close(*[(one, torch.autograd.grad(one.sin().sum(), leaves)) for one in (ours, expected)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_equal_rows_give_the_peak_and_none_more(engine, dtype):
    kernel, x = mixed().kernel, oracle.sample("near duplicates", 40, 0, 3, dtype)[0]
    values, peak = kernel(x, x.clone()), kernel.diag(x)[0]
    assert (values.diagonal() == peak).all() and values.max() == peak == 2.75


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("first", ["RBF", "Matern 2.5"], ids=["merged", "factors"])
def test_mmd2_keeps_its_digits_with_wide_factors(engine, first, unbiased):
    scales, lengthscale = [learned(2.0), learned(0.5), learned(3.0)], learned(3e3)
    twin = decaying(first, lengthscale) * scales[0] * (decaying("RBF", 2e3).on([1, 2]) * scales[1])
    twin = twin if first == "RBF" else twin * (decaying("Matern 1.5", 5e3) + scales[2])
    x, y = torch.randn(40, 3), torch.randn(30, 3) + 1
    exact, weights = twin.exact(torch.cat([x, y])), mmd_weights(40, 30, unbiased)
    result = pk.mmd2(x, y, twin.kernel, unbiased=unbiased)
    assert_mmd(result, weights, exact.centred)
    for parameter, found in zip(twin.parameters, torch.autograd.grad(result, twin.parameters), strict=True):
        slope = exact.slopes[id(parameter)][0][..., 0]
        assert_mmd(found.float(), weights, slope - slope[0, 0])


@pytest.mark.parametrize("dtype", FLOATS)
def test_mmd2_of_decaying_factors_keeps_the_bound_of_a_sum(engine, dtype):
    x, y = oracle.sample("shifted", 20, 25, 3, dtype)
    for twin in map(mixed, (0.1, 1.0, 30.0)):
        assert_mmd(pk.mmd2(x, y, twin.kernel), mmd_weights(20, 25), twin.exact(torch.cat([x, y])).centred)


def test_an_energy_factor_can_make_a_biased_mmd2_negative(backend):
    kernel, x = pk.Energy() * pk.RBF(), torch.tensor([[0.0], [1], [50], [51]])
    for found in (
        pk.mmd2(x[:2], x[2:], kernel),
        pk.mmd2(pk.Ragged(x[None, :2], lengths=[2]), x[2:], kernel)[0],
        pk.grouped_mmd2(x, [0, 0, 1, 1], kernel),
    ):
        assert found.item() == pytest.approx(-math.exp(-0.5))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_logarithm_far_in_the_tails(engine, dtype):
    x, y = oracle.sample("plain", 6, 20, 2, dtype)
    twin = mixed() * decaying("RBF", learned(2.0))
    for one in (twin, twin + decaying("RBF", 1.9) * periodic()):
        assert not one.kernel(x + 120, y).any()
        checks.check_logsumexp(one, x + 120, y)


ZERO_SCALES = {
    "in a factor": lambda s: (s[0] * pk.RBF() + pk.Matern() + s[1]) * pk.Laplacian(),
    "of a whole product": lambda s: s[0] * pk.RBF() * (s[1] + pk.Matern()) + pk.Laplacian(),
    "of merged factors": lambda s: (s[0] * pk.RBF()) * (s[1] + 1) * pk.RBF().on(0) + pk.Laplacian(),
    "of a whole factor": lambda s: (s[0] * pk.RBF() + s[1] * pk.Matern()) * pk.Laplacian() + pk.RBF(2.0),
    "of a factor's factor": lambda s: ((s[0] * pk.RBF() + s[1]) * pk.Matern() + pk.RBF(2.0)) * pk.Laplacian(),
}


@pytest.mark.parametrize("name", ZERO_SCALES)
def test_a_scale_of_0_has_its_gradient_in_every_form(engine, name):
    scales, (x, y) = learned([0.0, 0.0]), oracle.sample("plain", 5, 6, 2, torch.float64)
    kernel, weights = ZERO_SCALES[name](scales), torch.from_numpy(mmd_weights(5, 6).astype(float))
    # Each is linear in each scale, so a difference is a derivative.
    matrices = [ZERO_SCALES[name](steps)(torch.cat([x, y])) for steps in torch.eye(3, 2, dtype=torch.float64)]
    matrix = matrices[2] + scales[0] * (matrices[0] - matrices[2]) + scales[1] * (matrices[1] - matrices[2])
    for ours, expected in [
        (kernel(x, y), matrix[:5, 5:]),
        (pk.mmd2(x, y, kernel), (weights * matrix).sum()),
        (pk.kernel_logsumexp(x, y, kernel), matrix[:5, 5:].sum(-1).log()),
    ]:
        assert_close(*[(one, torch.autograd.grad(one.sum(), scales, retain_graph=True)) for one in (ours, expected)])


def test_a_product_that_is_0_has_a_logarithm_without_terms(engine):
    x = torch.randn(4, 2, requires_grad=True)
    logs = pk.kernel_logsumexp(x, None, 0.0 * pk.Matern() * pk.Laplacian())
    assert (logs == -INF).all() and not torch.autograd.grad(logs.sum(), x)[0].any()


def test_a_constant_has_its_gradient_infinitely_far_away(engine):
    x, y = torch.tensor([[1e200]], dtype=torch.float64), torch.zeros(1, 1, dtype=torch.float64)
    constant = learned(3.0)
    kernel = (pk.RBF() + constant) * (pk.Laplacian() + 2)
    for result, value, slope in [
        (kernel(x, y), 6, 2),
        (pk.kernel_logsumexp(x, y, kernel), math.log(6), 1 / 3),
        (pk.mmd2(x, y, kernel), 12, 2),
    ]:
        assert (result.item(), *torch.autograd.grad(result, constant)) == pytest.approx((value, slope))


def test_exponentials_of_one_distance_merge(engine):
    smooth = decaying("RBF", learned(2.0)) * decaying("RBF", learned([1.0, 2, 3])) * periodic(learned(1.5)).on([1])
    rough = decaying("Laplacian", learned(2.0)).on([0]) * learned(3.0) * decaying("Laplacian").on([0, 2])
    plain = decaying("RBF", 2.0) * decaying("RBF", 3.0)
    assert [measures_of(twin.kernel) for twin in (smooth, rough, plain)] == [[Squared], [Cityblock], [Squared]]
    for twin in (smooth, rough, plain):
        checks.check_matrix(twin, torch.randn(9, 3), torch.randn(20, 3))


def test_the_anova_kernel_is_one_pass(engine):
    twin = reduce(mul, [decaying("RBF", learned(2.0)).on([i]) * learned(0.3) + 1.0 for i in range(12)])
    assert measures_of(twin.kernel, 12) == [Factors]
    for check in (checks.check_matrix, checks.check_mmd2):
        check(twin, torch.randn(9, 12), torch.randn(7, 12))


def test_each_factor_adds_at_most_its_own_bound(engine):
    twin, x = reduce(mul, [decaying("Matern 2.5", 30.0) * 0.7 + 0.3] * 64), torch.randn(8, 2)
    assert_within(twin.kernel(x), twin.exact(x).value, 64 * 32 * eps(x.dtype))


def test_a_constant_adds_no_pass_to_a_sum():
    assert measures_of(1 + pk.Laplacian() + 2) == [Cityblock]


def test_the_limits():
    def of_sums(count):
        return reduce(mul, [pk.Matern() + pk.Laplacian()] * count)

    def of_factors(count, kind=pk.Matern):
        return reduce(mul, [kind(9.0)] * count)

    x = torch.randn(3, 2, dtype=torch.float64)
    assert_close(of_sums(8)(x), of_sums(1)(x) ** 8)
    assert_close(of_factors(64)(x), of_factors(1)(x) ** 64)
    assert_close(of_factors(100, pk.RBF)(x), pk.RBF(0.9)(x))
    for count in (9, 60):
        with pytest.raises(ValueError, match=f"expands to {2**count} passes over the pairs, and at most 256"):
            of_sums(count)(x)
    for count in (65, 500):
        with pytest.raises(ValueError, match=f"a product of {count} factors, and at most 64"):
            of_factors(count)(x)


def test_a_logarithm_refuses_a_factor_that_does_not_decay():
    with pytest.raises(ValueError, match="a logarithm needs"):
        pk.kernel_logsumexp(torch.ones(2, 2), None, pk.RBF() * (1 + pk.Polynomial().on(0)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16, torch.int64, torch.bool])
def test_half_and_integer_points(backend, dtype):
    twin, x = mixed(3.0) * periodic(2.0, 3.3), (3 * torch.randn(12, 3)).to(dtype)
    result, exact = twin.kernel(x), twin.exact(x)
    assert result.dtype is (dtype if dtype.is_floating_point else torch.float32)
    tiny = torch.finfo(result.dtype).tiny
    assert_within(result, exact.value, 32 * eps(torch.float32) * exact.size + eps(result.dtype) * (exact.value + tiny))
    with torch.autocast("cpu"):
        assert_within(twin.kernel(x), exact.value, 32 * eps(torch.float32) * exact.size)


def test_empty_sets_and_points_without_features(backend):
    period = learned(2.0)
    kernel = 2 * pk.Matern() * (pk.Periodic(period=period) + 1)
    none, some = torch.ones(0, 2, requires_grad=True), torch.ones(3, 2)
    results = [kernel(none, some), kernel(some, none), kernel(none), kernel.diag(none), kernel(some.expand(0, 3, 2))]
    assert [tuple(result.shape) for result in results] == [(0, 3), (3, 0), (0, 0), (0,), (0, 3, 3)]
    assert torch.autograd.grad(sum(result.sum() for result in results), period) == (0,)
    assert pk.kernel_matmul(some, none, none, kernel).tolist() == [[0, 0]] * 3
    assert pk.kernel_logsumexp(some, none, kernel).tolist() == [-INF] * 3
    for featureless in (kernel, 4 * pk.Periodic([], period=[]) * pk.RBF([])):
        assert featureless(some[:, :0]).tolist() == [[4] * 3] * 3
        assert featureless.diag(some[:, :0]).tolist() == [4] * 3


@pytest.mark.parametrize("second", ["RBF", "Matern 1.5"], ids=["merged", "factors"])
@pytest.mark.parametrize(("dtype", "extreme"), [(torch.float32, 1e30), (torch.float64, 1e200)])
def test_extreme_lengthscales(engine, second, dtype, extreme):
    def product(small, large):
        return decaying("RBF", small).on([0]) * decaying(second, large).on([1]) * (decaying("RBF").on([2]) + 1.0)

    sizes = torch.tensor([1 / extreme, extreme, 1], dtype=torch.float64)
    x = (torch.randn(15, 3, dtype=torch.float64) * sizes).to(dtype)
    expected = product(1 / extreme, extreme).exact(x).value
    unread = torch.vmap(lambda sizes: product(sizes[0], sizes[1]).kernel(x))(sizes[None])[0]
    for result in (product(1 / extreme, extreme).kernel(x), unread):
        assert_within(result, expected, 64 * eps(dtype))


def test_a_product_keeps_its_digits_in_the_tail(engine):
    twin, x = decaying("Matern 2.5") * decaying("RBF", 4.0), torch.arange(20.0).unsqueeze(-1)
    assert_relative(twin.kernel(x), twin.exact(x).value, 32 * (1 + np.abs(twin.exact(x).log)))


@pytest.mark.parametrize("padding", [math.nan, INF, 1e14, 1e30])
def test_padding_of_weight_0_whose_product_would_overflow(engine, padding):
    scale = torch.tensor(2.0, requires_grad=True)
    kernel = scale * pk.Polynomial(1) * pk.Polynomial(1).on([0]) * pk.Energy() * (pk.Periodic(period=scale) + 1)
    x, y = torch.randn(6, 2, requires_grad=True), torch.randn(5, 2)
    padded = pk.mmd2(torch.cat([x, torch.full((1, 2), padding)]), y, kernel, x_weights=[1] * 6 + [0])
    assert_close(*[(one, torch.autograd.grad(one, (x, scale))) for one in (padded, pk.mmd2(x, y, kernel))])
