"""The bounds of docs/other-devices.md, against the oracle. With `-s`, each test prints its largest errors in eps."""

import numpy as np
import oracle
import pytest
import torch
from kernel_oracle import FAMILIES, Exact, mmd_weights, rational_quadratic, typical_lengthscale
from metric_cases import CASES, options, random_points
from metric_oracle import distances, point_terms
from oracle import DATA, INF, norm, wide
from single_device import DEVICE, there

import pairkit as pk
from pairkit._metrics.catalogue import METRICS

EPS, TINY = torch.finfo().eps, torch.finfo().tiny


def check(what, actual, expected, size, limit, rows=False):
    """The error is at most `limit` eps of `size`. With `rows`, that is each row's norm."""
    assert actual.device == torch.device(DEVICE) and actual.shape == np.shape(expected)
    error = norm(wide(actual) - expected) if rows else np.abs(wide(actual) - expected)
    epsilons = float(np.max(error / (EPS * size + TINY)))
    print(f"\n{what}: {epsilons:.1f}", end="")
    assert epsilons <= limit, f"{what} is off by {epsilons:.1f} eps"


def check_gradients(what, result, x, y, terms, counts=1):
    """`terms` are the derivatives in x, and their negatives those in y."""
    upstream = torch.rand(result.shape)
    terms = wide(upstream)[..., None] * terms
    for gradient, axis, sign in zip(torch.autograd.grad(result, (x, y), there(upstream)), (1, 0), (1, -1), strict=True):
        check(f"{what}, gradient", gradient, sign * terms.sum(axis), (norm(terms) * counts).sum(axis), 64, rows=True)


def sample(kind, n=7, m=9, d=33):
    return there(*oracle.sample(kind, n, m, d, torch.float32), grad=True)


def test_the_stand_in_refuses_float64_and_adds_badly():
    ones = torch.ones(100_000, device=DEVICE)
    for make in (ones.double, lambda: ones.sum(dtype=torch.float64), lambda: there(torch.ones(1).double())):
        with pytest.raises(TypeError, match="no float64"):
            make()
    assert abs((ones / 10).sum().item() / 10_000 - 1) > 1000 * EPS


@pytest.mark.parametrize("kind", DATA)
def test_p_norms(kind):
    x, y = sample(kind)
    for p in (1, 1.5, 2, 7, INF):
        result, expected = pk.cdist(x, y, p), oracle.distances(x, y, p)
        check("p-norm", result, expected, expected, 32)
        if p < INF:
            check_gradients("p-norm", result, x, y, oracle.norm_gradient(oracle.differences(x, y), p))
    oracle.assert_relative(pk.cdist(x, y, metric="sqeuclidean").cpu(), oracle.distances(x, y) ** 2, 64)
    check("cosine", pk.cdist(x, y, metric="cosine"), 1 - oracle.cosines(x, y), 1, 32)
    check("cosine", pk.cosine_similarity(x[:, None], y, -1, 0), oracle.cosines(x, y), 1, 32)
    nearest = np.sort(oracle.distances(x, y))[:, :3]
    check("p-norm", pk.knn(x, y, 3).distances, nearest, nearest, 32)


@pytest.mark.parametrize("kind", ["constant rows", "binary", "one large feature"])
def test_wide_points(kind):
    x, y = sample(kind, 2, 3, 100_000)
    for p in (1, 2, 3):
        expected = oracle.distances(x, y, p)
        check("p-norm", pk.cdist(x, y, p), expected, expected, 32)
    check("cosine", pk.cdist(x, y, metric="cosine"), 1 - oracle.cosines(x, y), 1, 32)
    check("cosine", pk.cosine_similarity(x[:, None], y, -1, 0), oracle.cosines(x, y), 1, 32)
    size = 3 * (norm(wide(x))[:, None] * norm(wide(y)) / 100_000 + 1) ** 3
    check("Polynomial", pk.Polynomial()(x, y), (oracle.matmul(wide(x), wide(y).T) / 100_000 + 1) ** 3, size, 32)


def test_many_equal_partners():
    """Every term of these sums rounds the same way."""
    count = 100_000
    x, y = there(torch.tensor([[0.1, 0.2]]), torch.tensor([[0.4, 0.9]]).repeat(count, 1), grad=True)
    exact, tenths = Exact(FAMILIES["RBF"], x, y[:1], 1.0), there(torch.full((count,), 0.1))
    mass = count * wide(tenths[:1])
    slope = oracle.norm_gradient(oracle.differences(x, y[:1]))[0] * mass
    for result in (pk.cdist(x, y)[0], pk.cdist(y, x)[:, 0], pk.pairwise_distance(x, y, eps=0)):
        check("p-norm, gradient", torch.autograd.grad(result, x, tenths)[0], slope, mass, 64, rows=True)
    product = pk.kernel_matmul(x, y, tenths, pk.RBF())
    check("kernel_matmul", product, exact.value[0] * mass, mass, 32)
    slope = exact.terms(mass)[0]
    check("kernel, gradient", torch.autograd.grad(product, x)[0], slope, norm(slope), 64, rows=True)
    lengthscale = there(torch.ones(2), grad=True)
    slope = exact.value[0] * mass * exact.scaled[0] ** 2
    for given, expected in [(lengthscale, slope[0]), (lengthscale[0], slope.sum(-1) * [1, 0])]:
        (found,) = torch.autograd.grad(pk.kernel_matmul(x, y, tenths, pk.RBF(given)), lengthscale)
        check("kernel, gradient", found, expected, expected, 64)
    expected = exact.log[0] + np.log(oracle.Wide(count))
    check("kernel_logsumexp", pk.kernel_logsumexp(x, y, pk.RBF()), expected, expected, 32)


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_metrics(name, weighted):
    for d, offset in [(9, 0), (9, 1e4 * (name in ("correlation", "mahalanobis", "canberra"))), (5000, 0)]:
        if d > 9 and name == "mahalanobis":
            continue
        x, y = there(*(random_points(name, 8, d) + offset).float().split([3, 5]), grad=True)
        d, takes, arguments = x.shape[-1], METRICS[name].takes, options(name, weighted, x.shape[-1])
        parameter = arguments.get("w", torch.ones(d)).float()
        if takes in ("V", "VI"):
            parameter = torch.rand(d) + 0.5 if takes == "V" else torch.eye(d) + torch.rand(d, d) / d
        if weighted or takes in ("V", "VI"):
            arguments[takes] = there(parameter)
        result = pk.cdist(x, y, **arguments)
        expected = distances(name, x, y, parameter)
        is_absolute = name in ("cosine", "correlation", "jensenshannon")
        check("other metrics", result, expected, 1 if is_absolute else abs(expected), 32)
        if d <= 9:
            terms, sizes = point_terms(name, x, y, parameter)
            gradient = torch.autograd.grad(result.sum(), x)[0]
            check("other metrics, gradient", gradient, terms.sum(1), sizes.sum(1), 64, rows=True)


@pytest.mark.parametrize(
    "place", [(0.85, 0.04), (0.3, np.pi), (np.pi / 2 - 1e-4, 1.0)], ids=["Paris", "date line", "pole"]
)
@pytest.mark.parametrize("metres", [1, 100, 1e6])
@pytest.mark.parametrize("opposite", [False, True])
def test_haversine(place, metres, opposite):
    points = torch.tensor(place, dtype=torch.float64) + torch.randn(12, 2) * metres / 6.371e6
    points[:, 0].clamp_(max=np.pi / 2)
    if opposite:
        points[6:] = points[6:] * torch.tensor([-1, 1]) + torch.tensor([0, np.pi])
    points[:, 1] = (points[:, 1] + np.pi) % (2 * np.pi) - np.pi
    x, y = there(*points.float().split(6), grad=True)
    result, expected = pk.cdist(x, y, metric="haversine"), distances("haversine", x, y, torch.ones(2))
    check("haversine", result, expected, expected + 1e-14 / (32 * EPS), 32)
    if metres >= 100 and place[0] < 1:
        terms, sizes = point_terms("haversine", x, y, torch.ones(2))
        check("haversine, gradient", torch.autograd.grad(result.sum(), x)[0], terms.sum(1), sizes.sum(1), 64, rows=True)


@pytest.mark.parametrize("kind", ["shifted", "clustered", "near duplicates"])
def test_estimated_variances_and_covariance(kind):
    x, _ = sample(kind, 20_000, 1, 3)
    variances = wide(x).var(0, ddof=1)
    expected = norm(oracle.differences(x[:3], x[3:]) / np.sqrt(variances))
    check("other metrics", pk.cdist(x[:3], x[3:], metric="seuclidean"), expected, expected, 32)
    inverse, differences = np.linalg.inv(np.cov(wide(x).astype(float).T)), oracle.differences(x[:3], x[3:])
    expected = np.sqrt((oracle.matmul(differences, inverse) * differences).sum(-1))
    for given in (None, inverse):
        result = pk.cdist(x[:3], x[3:], metric="mahalanobis", VI=given)
        check("mahalanobis", result, expected, expected + 2.0**-47 * expected.max() / (32 * EPS), 32)


@pytest.mark.parametrize(("size", "upstream"), [(1e-30, 1e-4), (1e30, 1e3), (1, 1e-33), (1, 1e33), (1e-30, 1e30)])
def test_the_range_of_incoming_gradients(size, upstream):
    x, y = there(size * torch.randn(3, 5), size * torch.randn(1, 5), grad=True)
    for p in (2, 3):
        (found,) = torch.autograd.grad(upstream * pk.cdist(x, y, p).sum(), x)
        slope = upstream * oracle.norm_gradient(oracle.differences(x, y), p)[:, 0]
        check("p-norm, gradient", found, slope, norm(slope), 64, rows=True)


def test_a_neighbor_of_many_queries():
    count = 5000
    x, y = there(torch.tensor([[0.1, 0.2]]).repeat(count, 1), torch.tensor([[0.4, 0.9]]), grad=True)
    (found,) = torch.autograd.grad(pk.knn(x, y).distances.sum(), y)
    slope = count * oracle.norm_gradient(oracle.differences(y, x[:1]))[0]
    check("knn, gradient of a hub", found, slope, count, 64 + count / 2, rows=True)


def test_a_shift_that_cancels_the_difference():
    x, y = there(torch.zeros(1, 3), torch.full((1, 3), 1e-6))
    expected = norm(wide(x) - wide(y) + oracle.Wide(1e-6))
    check("p-norm", pk.pairwise_distance(x, y), expected, expected, 32)


@pytest.mark.parametrize("kind", DATA)
def test_kernels(kind):
    x, y = sample(kind)
    for name in ("RBF", "Matern 0.5", "Matern 2.5", "RationalQuadratic 0.125", "Laplacian"):
        family = FAMILIES[name]
        if kind == "uneven rows" and "Rational" in name:
            continue  # its squares overflow, as on a GPU
        lengthscale = typical_lengthscale(x, y, family.p)
        if name in ("RBF", "Matern 2.5"):
            lengthscale = there(lengthscale * (torch.rand(33) + 0.5))
        exact = Exact(family, x, y, lengthscale.cpu() if torch.is_tensor(lengthscale) else lengthscale)
        result = family.make(lengthscale)(x, y)
        check("kernel", result, exact.value, 1, 32)
        check_gradients("kernel", result, x, y, exact.terms(1), exact.counts())


@pytest.mark.parametrize("name", FAMILIES)
def test_kernels_from_near_to_far(name):
    x, y = there(torch.logspace(-8, 9, 3000)[:, None], torch.zeros(1, 1), grad=True)
    exact, kernel = Exact(FAMILIES[name], x, y, 0.7), FAMILIES[name].make(0.7)
    check("kernel", kernel(x, y), exact.value, 1, 32)
    logs = pk.kernel_logsumexp(x, y, kernel)
    check("kernel_logsumexp", logs, exact.log[:, 0], exact.counts()[:, 0], 32)
    slopes = exact.log_gradient()[:, 0]
    check("kernel_logsumexp, gradient", torch.autograd.grad(logs.sum(), x)[0], slopes, np.abs(slopes), 64)


@pytest.mark.parametrize("alpha", [1e-30, 1e30])
def test_an_extreme_alpha(alpha):
    x, y = there(torch.logspace(-8, 15, 50)[:, None], torch.zeros(1, 1))
    check("kernel", pk.RationalQuadratic(alpha=alpha)(x, y), Exact(rational_quadratic(alpha), x, y, 1.0).value, 1, 32)


def test_logsumexp_far_in_the_tails():
    x, y = sample("plain", d=3)
    bias, first, second = torch.randn(9), Exact(FAMILIES["RBF"], x, y, 1e-3), Exact(FAMILIES["Laplacian"], x, y, 1e-6)
    expected = np.logaddexp.reduce(np.logaddexp(first.log, second.log) + wide(bias), -1)
    result = pk.kernel_logsumexp(x, y, pk.RBF(1e-3) + pk.Laplacian(1e-6), bias=there(bias))
    check("kernel_logsumexp", result, expected, 1 + np.abs(expected), 32)
    assert torch.autograd.grad(result.sum(), x)[0].isfinite().all()


def test_a_long_sum_of_passes():
    """Each small kernel is under half a unit in the last place of the sum."""
    x = there(torch.zeros(2, 2))
    kernel = sum([0.4 * EPS * pk.Laplacian([1.0, 2.0 + index]) for index in range(100)], pk.RBF())
    check("kernel", kernel(x), np.full((2, 2), 1 + 40 * oracle.Wide(EPS)), 1, 1)


@pytest.mark.parametrize("kind", DATA)
def test_mmd2(kind):
    x, y = sample(kind, 40, 50, 5)
    pooled, weights = torch.cat([x, y]), torch.rand(40, dtype=torch.float64) ** 8
    for name, stretch, unbiased, given in [("RBF", 1e4, False, None), ("Matern 20.5", 1, True, weights)]:
        lengthscale = stretch * typical_lengthscale(x, y, 2)
        exact, factors = Exact(FAMILIES[name], pooled, pooled, lengthscale), mmd_weights(40, 50, unbiased, given)
        kernel, terms = FAMILIES[name].make(lengthscale), factors * exact.centred
        result = pk.mmd2(x, y, kernel, unbiased=unbiased, x_weights=None if given is None else given.numpy())
        check("mmd2", result, terms.sum(), np.abs(terms).sum(), 32)
        slopes = exact.terms(2 * factors)[:40]
        size = (norm(slopes) * exact.counts()[:40]).sum(1)
        check("mmd2, gradient", torch.autograd.grad(result, x)[0], slopes.sum(1), size, 64, rows=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_mmd2_of_one_pair(name):
    """No other pair's error averages it out."""
    x, y = there(torch.logspace(-6, 2, 3000)[:, None], torch.zeros(1, 1))
    expected = -2 * Exact(FAMILIES[name], x, y, 1.0).centred[:, 0]
    check("mmd2", pk.mmd2(x[:, None], y, FAMILIES[name].make(1.0)), expected, expected, 32)


def test_mmd2_of_many_equal_rows():
    x, y = there(torch.zeros(900, 1), torch.full((700, 1), 0.3))
    expected = -2 * Exact(FAMILIES["RBF"], x[:1], y[:1], 1.0).centred[0, 0]
    check("mmd2", pk.mmd2(x, y, pk.RBF(), unbiased=True, x_weights=[1.0] + [0.1] * 899), expected, expected, 32)
    check("mmd2", pk.mmd_test(x, y, pk.RBF(), permutations=7).statistic, expected, expected, 32)
