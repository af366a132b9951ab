"""HSIC, CKA, distance correlation, and the test of independence."""

import itertools
import math

import naive
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_oracle import FAMILIES, Exact
from scipy.stats import binomtest, kstest
from statsmodels.stats.dist_dependence_measures import distance_correlation
from torch.testing import assert_close

import pairkit as pk
from pairkit.statistics import _centred, _hsic, _hsic_test


@pytest.fixture(params=["kept", "recomputed"])
def storage(request, monkeypatch):
    for module in (_hsic, _hsic_test) if request.param == "recomputed" else ():
        monkeypatch.setattr(module, "_KEPT_BYTES", 0)


@pytest.fixture
def small_blocks(storage, monkeypatch):
    monkeypatch.setattr(_centred, "_BLOCK", 64)
    monkeypatch.setattr(_centred, "_LEAST_SIDE", 8)
    monkeypatch.setattr(_hsic_test, "_INDICES", 1)


def dependent(n, dtype=torch.float32):
    x = torch.randn(n, 3, dtype=dtype)
    return x, x[:, :2].square() + torch.randn(n, 2, dtype=dtype)


def doubly_centred(matrix, unbiased):
    n, counted = len(matrix), 1 - unbiased * np.eye(len(matrix))
    sums = (matrix * counted).sum(1)
    if unbiased:
        return (matrix - (sums + sums[:, None]) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))) * counted
    return matrix - (sums + sums[:, None]) / n + sums.sum() / n**2


def assert_exact(x, y, family, lengthscale, unbiased):
    """Within the documented bound, of whichever of k and k - k(0) is smaller."""
    kernel, n = FAMILIES[family].make(lengthscale), len(x)
    exact = [Exact(FAMILIES[family], points, points, lengthscale) for points in (x, y)]
    forms = [min(side.value, side.centred, key=lambda form: np.abs(np.triu(form, 1)).sum()) for side in exact]
    first, second = [doubly_centred(form, unbiased) for form in forms]
    pairs = n * (n - 3) if unbiased else n * n
    sizes = np.linalg.norm(forms[0].astype(float)) * np.linalg.norm(forms[1].astype(float))
    found = pk.hsic(x, y, kernel, kernel, unbiased=unbiased)
    oracle.assert_within(found, (first * second).sum() / pairs, 32 * oracle.eps(x.dtype) * sizes / pairs)
    return found, (first * second).sum() / pairs


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("lengthscale", [0.1, 2.0, 1e4])
def test_it_keeps_its_digits_at_any_width(engine, storage, lengthscale, dtype, unbiased):
    x, y = dependent(150, dtype)
    found, expected = assert_exact(x + 1000, y, "RBF", lengthscale, unbiased)
    assert abs(found.item() / expected - 1) < 256 * oracle.eps(dtype)


@pytest.mark.parametrize("kind", oracle.CROWDED)
@pytest.mark.parametrize("d", [3, 48])
def test_hard_data(isa, storage, kind, d):
    x, y = oracle.sample(kind, 130, 130, d, torch.float32)
    for unbiased in (False, True):
        assert_exact(x, y, "RBF", pk.median_distance(x).item(), unbiased)


@given(
    st.integers(4, 40),
    st.sampled_from(list(FAMILIES)),
    st.sampled_from([0.05, 1.0, 300.0]),
    st.booleans(),
    st.sampled_from(oracle.FLOATS),
    st.integers(0, 2**16),
)
def test_any_size_and_family(small_blocks, n, family, lengthscale, unbiased, dtype, seed):
    torch.manual_seed(seed)
    assert_exact(*dependent(n, dtype), family, lengthscale, unbiased)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("unbiased", [False, True])
def test_gradients_over_many_blocks(engine, small_blocks, unbiased, normalize):
    x, y = dependent(19, torch.float64)
    inputs = [t.requires_grad_() for t in (torch.stack([x, x.sin()]), y, torch.rand(3).double() + 1)]
    x, y, w = inputs
    kernels = pk.Matern(w) * pk.Periodic(period=w[0]).on(1) + pk.Polynomial(2), w[1] * pk.RBF(w[:, None, None, None])
    ours = pk.hsic(x, y, *kernels, unbiased=unbiased, normalize=normalize)
    dense, upstream = naive.hsic(kernels[0](x), kernels[1](y), unbiased, normalize), torch.randn(3, 2).double()
    assert_close(
        *[(value, *torch.autograd.grad(value, inputs, upstream)) for value in (ours, dense)], rtol=1e-9, atol=1e-11
    )


@pytest.mark.parametrize("normalize", [False, True])
def test_float32_gradients_of_a_wide_kernel(normalize):
    inputs, kernel = [t.requires_grad_() for t in dependent(300)], pk.RBF(gamma=1e-6)
    dense = naive.hsic(
        *[(-1e-6 * naive.differences(t, t).double().square().sum(-1)).expm1() for t in inputs], False, normalize
    )
    ours = pk.hsic(*inputs, kernel, kernel, normalize=normalize)
    for found, expected in zip(*[torch.autograd.grad(value, inputs) for value in (ours, dense)], strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_the_unbiased_value_of_a_kernel_that_is_all_but_its_diagonal(small_blocks, dtype):
    x, kernel = (10 * torch.eye(20) + 0.1 * torch.rand(2, 20, 20)).to(dtype), pk.RBF(1.9)
    first, second = [doubly_centred(kernel(points).double().numpy(), True) for points in x]
    found = pk.hsic(x, x[1], kernel, kernel, unbiased=True)
    assert_close(found[0].item(), (first * second).sum() / (20 * 17), rtol=0, atol=1e-4 * found[1].item())


@pytest.mark.parametrize(
    ("kernel", "scale", "offset"),
    [(pk.Polynomial(), 3000, 0), (pk.Energy(), 1e-30, 0), (pk.Polynomial(1), 1e-4, 0), (pk.Polynomial(1), 1, 1e4)],
    ids=["overflow", "underflow", "faint", "offset"],
)
def test_what_float32_cannot_hold_is_computed_in_float64(storage, kernel, scale, offset):
    x = torch.randn(40, 3)
    x, y = (x * scale + offset).requires_grad_(), x + 0.1 * torch.randn(40, 3)
    values = [pk.hsic(points, y, kernel, kernel, normalize=True) for points in (x, x.double())]
    assert values[0].dtype is torch.float32 and values[0] > 0.5
    assert_close(*[(value.float(), torch.autograd.grad(value, x)[0] * scale) for value in values])
    assert pk.hsic_test(x, y, kernel, kernel, permutations=9).pvalue == torch.tensor(0.1)


def test_an_overflow_is_no_sign_of_independence():
    x, y = dependent(20, torch.float64)
    x, kernel = x * 1e100, pk.Polynomial(1)
    assert pk.hsic(x, y, kernel, kernel, normalize=True).isnan() and pk.hsic_test(x, y, kernel, kernel).pvalue.isnan()


def test_distance_correlation_and_linear_cka():
    x, y = dependent(200, torch.float64)
    squared = pk.hsic(x, y, pk.Energy(), pk.Energy(), normalize=True)
    assert_close(squared.sqrt().item(), distance_correlation(x.numpy(), y.numpy()), rtol=1e-12, atol=0)
    a, b, linear = x - x.mean(0), y - y.mean(0), pk.Polynomial(1)
    assert_close(
        pk.hsic(x, y, linear, linear, normalize=True), (a.T @ b).norm() ** 2 / (a.T @ a).norm() / (b.T @ b).norm()
    )
    assert 1 - 1e-15 < pk.hsic(x, 3 * x + 1, normalize=True) <= 1


def test_the_default_kernels_and_inputs_as_users_have_them():
    x, y = torch.arange(24).view(12, 2) % 7, torch.arange(12) % 3
    expected = pk.hsic(x.double(), y.double()[:, None], *[pk.RBF(pk.median_distance(t.double())) for t in (x, y)])
    for given_x, given_y, dtype in [
        (x, y, torch.float32),
        (x.tolist(), y.tolist(), torch.float32),
        (x.double().numpy(), y.numpy(), torch.float64),
        (x.half(), y, torch.float16),
        (x.float().T.contiguous().T, y.double(), torch.float64),
    ]:
        assert_close(pk.hsic(given_x, given_y), expected.to(dtype))
    with torch.autocast("cpu"):
        assert_close(pk.hsic(x.half(), y.bfloat16()), expected.float())
    assert pk.hsic(torch.ones(0, 12, 2), y).shape == (0,) and pk.hsic(x[:1], y[:1]) == 0


@pytest.mark.parametrize("kernel", [None, pk.Energy(), pk.Polynomial(1)], ids=repr)
@pytest.mark.parametrize("unbiased", [False, True])
def test_a_constant_sample_has_a_correlation_of_0(storage, kernel, unbiased):
    x, constant = torch.randn(37, 2, requires_grad=True), torch.full((37, 2), 0.3)
    value = pk.hsic(x, constant, kernel, kernel, unbiased=unbiased, normalize=True)
    assert value == 0 and not torch.autograd.grad(value, x)[0].any()
    assert pk.hsic(constant, constant, kernel, kernel, unbiased=unbiased, normalize=True) == 0


@pytest.mark.parametrize("normalize", [False, True])
def test_nan_stays_in_its_entry_of_a_batch(storage, normalize):
    x, y = torch.randn(2, 2, 9, 2)
    x[1, 3] = math.nan
    y = y[0].requires_grad_()
    both, first = [pk.hsic(points, y, pk.RBF(), pk.RBF(), normalize=normalize) for points in (x, x[0])]
    assert both[1].isnan()
    assert_close(*[(value, *torch.autograd.grad(value, y)) for value in (both[0], first)])


def test_one_export_of_the_default_kernels_serves_other_sizes():
    class Dependence(torch.nn.Module):
        def forward(self, x, y):
            return pk.hsic(x, y)

    rows, large = {0: torch.export.Dim.AUTO}, dependent(300)
    program = torch.export.export(Dependence(), dependent(20), dynamic_shapes=(rows, rows))
    assert_close(program.module()(*large), pk.hsic(*large))


def test_errors():
    x, y = dependent(9)
    for call, error, message in [
        (lambda: pk.hsic(x, y[:8]), ValueError, "x has 9 rows and y has 8"),
        (lambda: pk.hsic(x[:3], y[:3], unbiased=True), ValueError, "at least 4"),
        (lambda: pk.hsic(x[:0], y[:0]), ValueError, "at least 1"),
        (lambda: pk.hsic(x.expand(2, 9, 3), y.expand(3, 9, 2)), ValueError, "batch dimensions"),
        (lambda: pk.hsic(x, y, None, "rbf"), TypeError, "y_kernel is 'rbf'"),
        (lambda: pk.hsic_test(x.expand(2, 9, 3), y), ValueError, "no batches"),
        (lambda: pk.hsic_test(x, y, pk.RBF(torch.ones(2, 1, 1))), ValueError, "no batches"),
        (lambda: pk.hsic_test(x, y, permutations=0), ValueError, "at least 1"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    "kernel", [pk.RBF(), pk.RBF(gamma=1e-6), pk.Energy() + pk.Laplacian(), pk.Polynomial()], ids=repr
)
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_the_pvalue_and_the_null_distribution_against_all_pairings(engine, storage, tied, kernel):
    x, y = (torch.tensor([[0, 0, 1, 1, 2], [0, 1, 1, 1, 0]])[..., None] * 0.3) if tied else dependent(5)
    orders = torch.tensor(list(itertools.permutations(range(5))))
    statistics = naive.hsic(*[kernel(t) - kernel(t)[..., :1, :1] for t in (x.double(), y.double()[orders])])
    result = pk.hsic_test(x, y, kernel, kernel, permutations=1999)
    exact = (statistics >= statistics[0] - 1e-8 * statistics.max()).double().mean().item()
    assert binomtest(round(result.pvalue.item() * 2000) - 1, 1999, exact).pvalue > 1e-4
    assert (result.null_distribution[:, None] - statistics).abs().amin(1).max() < 1e-5 * statistics.max()
    assert_close(result.statistic, pk.hsic(x, y, kernel, kernel), rtol=0, atol=1e-5 * statistics.max().item())


def test_ties_in_a_large_table_count(storage):
    """The statistic of two binary samples rises with the distance of one count from its mean."""
    x, y = torch.arange(800) % 2, torch.cat([torch.arange(780) // 2 % 2, torch.arange(20) % 2])
    result = pk.hsic_test(x, y, permutations=299)
    distances = (5 * (result.null_distribution / result.statistic).sqrt()).round()
    assert (distances == 5).sum() > 10 and round(300 * result.pvalue.item()) == 1 + (distances >= 5).sum()


def test_many_blocks_and_lots(small_blocks):
    x, y = dependent(21, torch.float64)
    state, result = (
        torch.get_rng_state(),
        pk.hsic_test(x, y, permutations=799, generator=torch.Generator().manual_seed(0)),
    )
    assert torch.equal(state, torch.get_rng_state())
    assert_close(result.statistic, pk.hsic(x, y))
    expected = pk.hsic(x, y[torch.rand(800, 21).argsort()], y_kernel=pk.RBF(pk.median_distance(y)))
    assert kstest(result.null_distribution, expected).pvalue > 1e-3


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("n", [2, 17, 700])
def test_kept_and_recomputed_matrices_agree(isa, monkeypatch, n, dtype):
    x, y = dependent(n, dtype)
    kept = pk.hsic_test(x, y, permutations=20, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(_hsic_test, "_KEPT_BYTES", 0)
    again = pk.hsic_test(x, y, permutations=20, generator=torch.Generator().manual_seed(0))
    assert_close(
        (*kept, kept.null_distribution), (*again, again.null_distribution), rtol=64 * oracle.eps(dtype), atol=0
    )


def test_level():
    trials = [pk.hsic_test(torch.randn(20, 2), torch.rand(20), permutations=19).pvalue for _ in range(200)]
    ranks = (20 * torch.stack(trials)).round()
    assert binomtest(int((ranks <= 1).sum()), 200, 0.05).pvalue > 1e-3
    assert kstest((ranks - torch.rand(200)) / 20, "uniform").pvalue > 1e-3


def test_power_where_there_is_no_correlation():
    samples = [(x, x.square() + torch.randn(100)) for x in torch.randn(40, 100)]
    assert sum(pk.hsic_test(*sample, permutations=99).pvalue <= 0.05 for sample in samples) >= 36


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_power_where_the_diagonal_outweighs_the_rest(storage, dtype):
    x, kernel = torch.randn(40, 64, dtype=dtype), pk.RBF()
    result = pk.hsic_test(x, x + 0.01 * torch.randn_like(x), kernel, kernel, permutations=19)
    assert result.pvalue == torch.tensor(0.05, dtype=dtype)
    assert_close(result.statistic.item(), 39 / 40**2, rtol=1e-5, atol=0)


def test_equal_rows_and_nan():
    x, y = dependent(20)
    assert pk.hsic_test(x, 0 * y) == (0, 1)
    x[3] = math.nan
    assert all(value.isnan() for value in pk.hsic_test(x, y))
