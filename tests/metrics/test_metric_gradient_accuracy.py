"""The promised bound on gradients, for every metric, against the oracle."""

import functools

import numpy as np
import oracle
import pytest
import torch
from metric_cases import BOOLEAN, CASES, options, random_points, reference
from metric_oracle import parameter_terms, point_terms
from oracle import FLOATS, wide

import pairkit as pk
from pairkit._metrics.catalogue import METRICS

COUNTS = [*BOOLEAN, "hamming"]
dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)


class Case:
    """Two sets of points and a metric's arguments, with the exact terms of the pairs that have been asked about."""

    def __init__(self, name, weighted, x, y):
        d, self.name, self.x, self.y = x.shape[-1], name, x, y
        self.arguments = options(name, weighted, d)
        self.takes = METRICS[name].takes if weighted or METRICS[name].takes != "w" else ""
        self.parameter = self.arguments.pop("w", torch.ones(d))
        if self.takes in ("V", "VI"):
            variances = torch.rand(d) + 0.5
            self.parameter = variances if self.takes == "V" else variances.diag() + torch.rand(d, d) / d
        self.parameter = self.parameter.to(x.dtype)
        self.terms = functools.cache(lambda kind, x, y: kind(name, x, y, self.parameter))

    def check(self, call, first, second):
        """`call` gives some distances of the rows of `first` to those of `second`, and their flat places among all."""
        x, parameter = first.clone().requires_grad_(), self.parameter.clone().requires_grad_()
        y = x if second is first else second.clone().requires_grad_()
        result, places = call(x, y, **self.arguments, **({self.takes: parameter} if self.takes else {}))
        upstream = torch.randn_like(result)
        result.backward(upstream)
        pull = wide(x.new_zeros(len(x), len(y)).put(places, upstream))
        of_x, of_y = self.terms(point_terms, first, second), self.terms(point_terms, second, first)
        if y is x:
            assert_gradient(x.grad, pull + pull.T, abs(pull) + abs(pull.T), *of_x)
        else:
            assert_gradient(x.grad, pull, abs(pull), *of_x)
            assert_gradient(y.grad, pull.T, abs(pull.T), *of_y)
        if self.takes:
            terms, sizes = self.terms(parameter_terms, first, second)
            pull, terms, sizes = pull.reshape(1, -1), terms.reshape(1, pull.size, -1), sizes.reshape(1, -1)
            assert_gradient(parameter.grad.reshape(1, -1), pull, abs(pull), terms, sizes)

    def check_every_call(self):
        for call, first in [(cdist, self.x), (knn, self.x), (cdist, self.y), (pdist, self.y)]:
            self.check(call, first, self.y)


def assert_gradient(actual, pull, strength, terms, sizes):
    error = oracle.norm(wide(actual) - (pull[..., None] * terms).sum(1))
    unit = oracle.eps(actual.dtype) * (strength * sizes).sum(1) + torch.finfo(actual.dtype).tiny
    epsilons = float(np.max(error / unit))
    assert epsilons <= 64


def cdist(x, y, **arguments):
    return pk.cdist(x, y, **arguments), torch.arange(len(x) * len(y))


def pdist(x, _, **arguments):
    rows, columns = torch.triu_indices(len(x), len(x), 1)
    return pk.pdist(x, **arguments), rows * len(x) + columns


def knn(x, y, **arguments):
    distances, indices = pk.knn(x, y, 5, **arguments)
    return distances, indices + len(y) * torch.arange(len(x))[:, None]


def _with_equal_rows_and_zeros(points):
    """These are where derivatives do not exist."""
    points[-1], points[-6:-2, 0], points[0, 0] = points[-2], 0, 0
    return points


# Gaps and ratios beyond these would leave the oracle too few digits.
KINDS = {
    "plain": lambda points, n, dtype: _with_equal_rows_and_zeros(points),
    "huge": lambda points, n, dtype: points * torch.finfo(dtype).max ** 0.3,
    "tiny": lambda points, n, dtype: points / torch.finfo(dtype).max ** 0.3,
    "close": lambda points, n, dtype: points[0] * (1 + points / 1000),
    "uneven": lambda points, n, dtype: torch.cat([points[:n], points[n:] / 1000]),
}


@functools.cache
def case(name, weighted, kind, n, m, d, dtype):
    """Shared by the back ends, because the oracle takes most of the time."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        points = KINDS[kind](random_points(name, n + m, d), n, dtype).to(dtype)
        return Case(name, weighted, points[:n], points[n:])


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_the_oracle_agrees_with_differences_of_scipy(name, weighted):
    given = Case(name, weighted, random_points(name, 3, 9), random_points(name, 4, 9))
    x, y, parameter = given.x, given.y, given.parameter

    def slope(x_step, parameter_step):
        def at(t):
            moved = {given.takes: parameter + t * parameter_step} if given.takes else {}
            return reference(x + t * x_step, y, **given.arguments, **moved).numpy()

        return (at(1e-6) - at(-1e-6)) / 2e-6

    step = torch.randn_like(x[0]) * (name not in COUNTS)
    parameter_step = torch.randn_like(parameter) * (parameter != 0) * bool(given.takes)
    found = oracle.matmul(point_terms(name, x, y, parameter)[0], wide(step))
    found += oracle.matmul(parameter_terms(name, x, y, parameter)[0], wide(parameter_step).ravel())
    np.testing.assert_allclose(found, slope(step, parameter_step), rtol=1e-6, atol=1e-7, equal_nan=False)


@dtypes
@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_ordinary_points(engine, name, weighted, dtype):
    for shape in [(1, 9, 19), (27, 21, 11)]:
        case(name, weighted, "plain", *shape, dtype).check_every_call()


@dtypes
@pytest.mark.parametrize(("name", "weighted"), [pair for pair in CASES if pair[0] not in (*COUNTS, "haversine")])
def test_any_scale(engine, name, weighted, dtype):
    for kind in ("huge", "tiny"):
        case(name, weighted, kind, 5, 9, 7, dtype).check_every_call()


@dtypes
@pytest.mark.parametrize(("name", "weighted"), [pair for pair in CASES if pair[0] not in COUNTS])
@pytest.mark.parametrize("kind", ["close", "uneven"])
def test_where_a_term_cancels(engine, kind, name, weighted, dtype):
    case(name, weighted, kind, 5, 9, 7, dtype).check_every_call()


@dtypes
def test_haversine_near_antipodes(engine, dtype):
    x, gaps = torch.tensor([[0.4, 0.3]]), torch.logspace(-4, 0, 9)[:, None] * torch.randn(9, 2)
    given = Case("haversine", False, x.to(dtype), (torch.tensor([-0.4, 0.3 - np.pi]) + gaps / 4).to(dtype))
    given.check(cdist, given.x, given.y)


@pytest.mark.parametrize("name", ["braycurtis", "hamming", "jaccard", "yule"])
def test_several_passes_over_many_tiles(threads, name):
    many = case(name, True, "plain", 60, 300, 10, torch.float32)
    many.check(cdist, many.x, many.y)
