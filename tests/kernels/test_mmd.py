"""mmd2, grouped_mmd2 and median_distance."""

import math
from functools import partial

import naive
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_oracle import FAMILIES, Exact, assert_mmd, mmd_weights, typical_lengthscale
from oracle import FLOATS, assert_within, eps, wide
from scipy.spatial.distance import pdist
from scipy.stats import energy_distance

import pairkit as pk
from pairkit._dispatch import modes
from pairkit.statistics import _groups, _selection

dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)
estimates = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])


def check(family, x, y, lengthscale, **options):
    pooled = torch.cat([x, y]).requires_grad_()
    exact, weights = Exact(family, pooled, pooled, lengthscale), mmd_weights(len(x), len(y), **options)
    value = pk.mmd2(pooled[: len(x)], pooled[len(x) :], family.make(lengthscale), **options)
    assert_mmd(value, weights, exact.centred)
    exact.assert_gradient(torch.autograd.grad(value, pooled)[0], exact.terms(2 * weights), -2)


def assert_same_with_gradients(ours, expected, inputs):
    torch.testing.assert_close(ours, expected, atol=1e-12, rtol=1e-10)
    gradients = [torch.autograd.grad(value.sum(), inputs, materialize_grads=True) for value in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-12, rtol=1e-10)


@dtypes
@pytest.mark.parametrize("name", FAMILIES)
def test_kernels_from_very_narrow_to_very_wide(engine, name, dtype):
    x, y = oracle.sample("plain", 17, 22, 3, dtype)
    for lengthscale in (0.01, 0.3, 2.0, 10.0, 1e3, 1e8, 1e15):
        check(FAMILIES[name], x, y, lengthscale, unbiased=lengthscale in (0.3, 1e3))


@dtypes
@pytest.mark.parametrize("kind", oracle.DATA)
def test_every_kind_of_data(engine, kind, dtype):
    x, y = oracle.sample(kind, 13, 37, 9, dtype)
    check(FAMILIES["RBF"], x, y, typical_lengthscale(x, y, 2))
    check(FAMILIES["Matern 2.5"], x, y, typical_lengthscale(x, y, 2) * torch.ones(9).double(), unbiased=True)


@dtypes
@pytest.mark.parametrize(("n", "m", "d"), [(290, 31, 2), (70, 60, 64)])
def test_many_tiles(engine, threads, n, m, d, dtype):
    x, y = oracle.sample("binary", n, m, d, dtype)
    check(FAMILIES["RBF"], x, y + 0.01, 3.0)


@dtypes
@estimates
def test_a_long_sum_of_equal_terms(isa, unbiased, dtype):
    x, y = torch.zeros(3001, 1, dtype=dtype), torch.ones(2003, 1, dtype=dtype)
    oracle.assert_relative(pk.mmd2(x, y, pk.RBF(), unbiased=unbiased), -2 * np.expm1(oracle.Wide(-0.5)), 8)


@given(st.sampled_from(FLOATS), st.integers(2, 40), st.integers(2, 40), st.booleans(), st.sampled_from([1, 8]))
def test_weights_however_uneven(engine, dtype, n, m, unbiased, spread):
    x, y = oracle.sample("plain", n, m, 3, dtype)
    weights = {"x_weights": (spread * torch.randn(n)).exp(), "y_weights": torch.arange(1, m + 1)}
    check(FAMILIES["RBF"], x, y, 2.0, unbiased=unbiased, **weights)


@estimates
def test_every_gradient_against_the_definition(engine, unbiased):
    shapes = [(2, 1, 30, 3), (4, 41, 3), (4, 1, 3), (2, 1, 1, 1), (30,), (3, 1, 1, 41)]
    inputs = x, y, lengthscale, scale, a, b = [(0.5 + torch.rand(s).double()).requires_grad_() for s in shapes]
    kernel = scale * pk.Matern(lengthscale) + pk.Polynomial(2, gamma=scale) + pk.Laplacian()

    def dense(u, v):
        matern = naive.matern52(u, v, lengthscale[:, None])
        return scale * matern + (scale * u @ v.mT + 1) ** 2 + naive.laplacian(u, v)

    ours = pk.mmd2(x, y, kernel, unbiased=unbiased, x_weights=a, y_weights=b)
    assert_same_with_gradients(ours, naive.mmd2(x, y, dense, unbiased, a, b), inputs)


def test_a_zero_weight_removes_its_row(engine):
    x, y = torch.randn(2, 6, 2).double()
    ours = pk.mmd2(x, y, pk.RBF(), unbiased=True, x_weights=[0, 0, 1e300, 1e300, 1e300, 1e300])
    torch.testing.assert_close(ours, pk.mmd2(x[2:], y, pk.RBF(), unbiased=True))


@dtypes
@estimates
def test_polynomial_and_energy(engine, unbiased, dtype):
    x, y = oracle.sample("plain", 30, 41, 16, dtype)
    pooled, weights = torch.cat([x, y]), mmd_weights(30, 41, unbiased)
    assert_mmd(pk.mmd2(x, y, pk.Energy(), unbiased=unbiased), weights, -oracle.distances(pooled, pooled))
    norms = oracle.norm(wide(pooled))
    bound = 32 * eps(dtype) * (np.abs(weights) * 3 * (np.outer(norms, norms) / 16 + 1) ** 3).sum()
    expected = (weights * (oracle.matmul(wide(pooled), wide(pooled).T) / 16 + 1) ** 3).sum()
    assert_within(pk.mmd2(x, y, pk.Polynomial(), unbiased=unbiased), expected, bound)


def test_energy_agrees_with_scipy(engine):
    x, y = torch.randn(30, 1).double(), torch.rand(20, 1).double()
    assert pk.mmd2(x, y, pk.Energy()).item() == pytest.approx(energy_distance(x[:, 0], y[:, 0]) ** 2)


def test_the_default_kernel_has_no_gradient_through_the_median(backend):
    x, y = torch.randn(3, 9, 2).double().requires_grad_(), torch.randn(7, 2).double()
    lengthscale = pk.median_distance(x, y).detach()[:, None, None, None]
    assert_same_with_gradients(pk.mmd2(x, y), naive.mmd2(x, y, partial(naive.rbf, lengthscale=lengthscale)), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64], ids=str)
def test_other_dtypes(engine, dtype):
    x, y = (3 * torch.randn(2, 20, 2)).to(dtype)
    value = pk.mmd2(x, y + 2, pk.RBF(3))
    assert value.dtype == (dtype if dtype.is_floating_point else torch.float32)
    torch.testing.assert_close(value, pk.mmd2(x.double(), (y + 2).double(), pk.RBF(3)).to(value.dtype))


def test_nan_stays_in_its_batch_entry(engine):
    x, y = torch.randn(2, 3, 10, 2)
    x[1, 4, 0] = math.nan
    for kernel in (None, pk.RBF()):
        assert pk.mmd2(x, y, kernel).isnan().tolist() == [False, True, False]


@given(st.integers(1, 50), st.integers(1, 5), st.integers(1, 5))
def test_grouped_against_a_loop(engine, n, group_count, strata_count):
    z, lengthscale = torch.randn(n, 3).double().requires_grad_(), (1 + torch.rand(3).double()).requires_grad_()
    groups, strata = torch.randint(group_count, (n,)), torch.randint(strata_count, (n,))
    expected = naive.grouped_mmd2(z, groups.tolist(), partial(naive.rbf, lengthscale=lengthscale), strata.tolist())
    ours = pk.grouped_mmd2(z, groups, pk.RBF(lengthscale), strata=strata)
    assert_same_with_gradients(ours, expected, (z, lengthscale))


def test_grouped_with_large_and_small_strata_in_float32(engine, threads):
    z, groups = torch.randn(400, 10) + 100, torch.randint(3, (400,))
    strata = torch.randint(8, (400,)) * (torch.arange(400) % 4 == 0)
    exact = z.double().requires_grad_()
    expected = naive.grouped_mmd2(exact, groups.tolist(), partial(naive.rbf, lengthscale=0.5e6**0.5), strata.tolist())
    ours = pk.grouped_mmd2(z.requires_grad_(), groups, pk.RBF(gamma=1e-6), strata=strata)
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5, abs=0)
    ours.backward(), expected.backward()
    torch.testing.assert_close(z.grad.double(), exact.grad, atol=1e-5 * exact.grad.abs().max(), rtol=0)


@pytest.mark.parametrize(
    "names",
    [
        torch.tensor([-5, 0, 7]),
        torch.tensor([-(2**63), 2**63 - 2, 2**63 - 1]),
        torch.tensor([0, 2**31 - 2, 2**31 - 1], dtype=torch.int32),
        torch.tensor([-math.inf, 0.25, math.inf], dtype=torch.float16),
        np.array([1, 2**63, 2**64 - 1], np.uint64),
        np.array([0.1, 0.1 + 1e-12, 3]),
    ],
    ids=lambda names: str(names.dtype),
)
def test_any_labels_in_any_number_of_columns(names):
    z, groups, strata = torch.randn(200, 2).double(), torch.randint(3, (200,)), torch.randint(1, 3, (200, 4))
    expected = naive.grouped_mmd2(z, groups.tolist(), naive.rbf, list(map(tuple, strata.tolist())))
    ours = pk.grouped_mmd2(z, names[groups.numpy()], pk.RBF(), strata=names[strata.numpy()])
    torch.testing.assert_close(ours, expected)


def test_two_groups_without_strata_are_mmd2(backend):
    z, groups = torch.randn(30, 2), torch.arange(30) % 3 == 0
    expected = pk.mmd2(z[groups], z[~groups], pk.Energy())
    for labels in (groups, groups[:, None], torch.where(groups, 1.0, torch.randn(30) * 0)):
        torch.testing.assert_close(pk.grouped_mmd2(z, labels, pk.Energy()), expected)


@pytest.mark.parametrize("labels", [[0, 1, 2], [-(2**63), 0, 2**63 - 1], [-7, 10**6, 3], [-0.5, -2.0, 1e30]])
@pytest.mark.parametrize("columns", [0, 1, 3])
def test_labels_are_grouped_natively_as_in_tensor_code(labels, columns):
    groups, *strata = torch.tensor(labels)[torch.randint(3, (60, 1 + columns))].unbind(1)
    native = _groups.arranged(groups, strata)
    with pk.backend("torch"):
        torch.testing.assert_close(native, _groups.arranged(groups, strata), rtol=0, atol=0)


def test_a_stratum_with_one_group_adds_nothing(engine):
    z = torch.tensor([[math.nan], [0.0], [3.0], [math.inf]], requires_grad=True)
    value = pk.grouped_mmd2(z, [0, 0, 1, 0], pk.Energy(), strata=[5, 6, 6, 5])
    assert value == 6
    assert torch.autograd.grad(value, z)[0].flatten().tolist() == [0, -2, 2, 0]
    alone = pk.grouped_mmd2(z, [0, 0, 0, 0], pk.RBF())
    assert alone == 0
    assert (torch.autograd.grad(alone, z)[0] == 0).all()


def lower_median(points):
    distances = np.sort(pdist(points.double()))
    distances = distances[distances > 0]
    return distances[(len(distances) - 1) // 2]


@pytest.mark.parametrize("rows", [2, 4, 5, 300, 301])
@pytest.mark.parametrize("kind", ["shifted", "binary", "near duplicates", "huge"])
def test_the_median(engine, kind, rows):
    points = oracle.DATA[kind](3 * rows, 12, torch.float32).float().view(3, rows, 12)
    points[:, 0] *= 2
    expected = np.array([lower_median(entry) for entry in points])
    oracle.assert_relative(pk.median_distance(points), expected)
    oracle.assert_relative(pk.median_distance(points[:, :1], points[:, 1:]), expected)


@pytest.mark.parametrize("distinct", [1, 3, 20])
def test_the_median_of_many_ties_and_its_gradient(distinct):
    x = torch.zeros(1500, 1).double()
    x[:distinct] = torch.randn(distinct, 1)
    median = pk.median_distance(x.requires_grad_())
    assert median.item() == pytest.approx(lower_median(x.detach()), rel=1e-14)
    assert sorted(torch.autograd.grad(median, x)[0].flatten().tolist()) == pytest.approx([-1] + [0] * 1498 + [1])


@pytest.mark.parametrize("order", ["sorted", "periodic"])
def test_the_subsample_is_fixed_and_represents_ordered_rows(order):
    x = torch.rand(4096, 1).sort(0).values if order == "sorted" else torch.rand(2048, 2) + torch.tensor([0, 1])
    state, x = torch.get_rng_state(), x.view(-1, 1)
    median = pk.median_distance(x)
    assert median.item() == pytest.approx((1 if order == "sorted" else 2) * (1 - 0.5**0.5), rel=0.03)
    assert median == pk.median_distance(x)
    assert torch.equal(state, torch.get_rng_state())


def test_the_subsample_may_miss_the_only_row_that_differs():
    x = torch.zeros(100_000, 1)
    with pytest.raises(ValueError, match="all rows are equal"):
        pk.median_distance(x)
    x[77_777] = 3
    assert pk.median_distance(x) == 3
    x[5] = math.nan
    assert pk.median_distance(x).isnan()


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.0, math.inf, math.nan]), min_size=1, max_size=30))
def test_the_median_that_devices_use(values):
    distances = torch.tensor([values, [0.0] * len(values)], requires_grad=True)
    median = _selection._sorted_median(distances)
    ranked = sorted((value, place) for place, value in enumerate(values) if value > 0)
    value, place = ranked[(len(ranked) - 1) // 2] if ranked else (math.nan, None)
    torch.testing.assert_close(median, torch.tensor([value, math.nan]), rtol=0, atol=0, equal_nan=True)
    if value != math.inf:
        (gradient,) = torch.autograd.grad(median.sum(), distances)
        assert gradient.flatten().tolist() == [index == place for index in range(distances.numel())]


def test_equal_rows_on_a_device_and_while_tracing(monkeypatch):
    x = torch.ones(3, 2)
    assert torch.compile(pk.mmd2, backend="eager", fullgraph=True)(x, x.clone()) == 0
    assert torch.vmap(pk.mmd2)(x[None], x[None]) == 0
    monkeypatch.setattr(modes, "is_readable", lambda tensor: False)  # as on a device
    assert pk.median_distance(x).isnan()
    with pytest.raises(ValueError, match="all rows are equal"):
        pk.mmd2(x, x)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_either_half_type_under_autocast(half):
    x, y = torch.randn(2, 9, 3).to(half)
    with torch.autocast("cpu"):
        found = pk.mmd2(x, y, pk.RBF())
    assert torch.equal(found, pk.mmd2(x.float(), y.float(), pk.RBF()))
