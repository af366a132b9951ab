"""Off the CPU, tensor code takes few large operations, in bounded scratch, and gives the same results."""

import naive
import pytest
import torch
from launches import Launches
from torch.testing import assert_close

import pairkit as pk
from pairkit._dispatch import sizes
from pairkit.packed import _layout

MIB = 2**20


def meta(*shape, requires_grad=False):
    return torch.empty(*shape, device="meta", requires_grad=requires_grad)


@pytest.fixture
def device_sizes(monkeypatch):
    monkeypatch.setattr(sizes, "is_host", lambda like: False)
    with pk.backend("torch"):
        yield


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda: pk.cdist(meta(2048, 16), meta(2048, 16)), 300),
        (lambda: pk.cdist(meta(2048, 16)), 300),
        (lambda: pk.knn(meta(4, 64), meta(2**17, 64), 3), 200),
        (lambda: pk.squareform(meta(4096 * 4095 // 2)), 100),
    ],
    ids=["cdist", "mirrored", "knn", "squareform"],
)
def test_pairs_take_few_operations(call, most):
    with Launches() as launches:
        call()
    assert 20 < launches.count < most
    assert launches.waits == 0


@pytest.mark.parametrize("d", [1, 64])
@pytest.mark.parametrize(
    "function",
    [lambda x, y: pk.cdist(x, y, metric="jensenshannon"), pk.Matern() + pk.RationalQuadratic()],
    ids=["the longest measure", "two kernels"],
)
def test_chunks_bound_the_scratch(function, d):
    x, y = meta(3072 // d + 96, d, requires_grad=True), meta(1024, d, requires_grad=True)
    with Launches() as forward:
        result = function(x, y)
    with Launches() as backward:
        torch.autograd.grad(result, (x, y), result)
    assert 64 * MIB < forward.peak < 512 * MIB
    assert 64 * MIB < backward.peak < 512 * MIB


@pytest.mark.parametrize("n", [10_000, 100_001])
def test_packed_matrices_take_few_operations_and_one_panel(n):
    data = meta(_layout.length(n))
    with Launches() as factorising:
        factor = pk.PackedSymmetric(data).cholesky(overwrite=True)
    with Launches() as inverting:
        factor.inverse()
    with Launches() as solving:
        factor.solve(meta(n))
    assert factorising.count < 220 and inverting.count < 360 and solving.count < 110
    assert (factorising.waits, inverting.waits, solving.waits) == (1, 0, 0)
    assert factorising.peak < 0.16 * data.nbytes
    assert inverting.peak < 1.16 * data.nbytes


def test_a_batch_narrows_the_panels():
    data = meta(64, _layout.length(4000))
    with Launches() as launches:
        pk.PackedSymmetric(data).cholesky(overwrite=True)
    assert launches.peak < 0.16 * data.nbytes


def test_the_likelihood_takes_few_operations(device_sizes, monkeypatch):
    """At the most panels that there can be. The kernel's own chunks are as one launch of Triton's."""
    for name, size in (("PANEL", 1), ("_TILE", 1), ("_LEAST_NUMBERS", 1)):
        monkeypatch.setattr(_layout, name, size)
    x, y = torch.randn(160, 2).double().requires_grad_(), torch.randn(160).double()
    assert len(_layout.panels(torch.empty(_layout.length(160)), 160)) == 16
    with Launches() as launches:
        value = pk.gp_log_likelihood(x, y, pk.RBF(), 0.5)
        gradient = torch.autograd.grad(value, x)
    assert launches.count < 1300
    expected = naive.log_normal(y, naive.rbf(x, x) + 0.5 * torch.eye(160))
    assert_close((value, gradient), (expected, torch.autograd.grad(expected, x)))


@pytest.mark.parametrize("shape", [(700,), (25, 601)], ids=["dense", "ragged panels"])
def test_packed_results(device_sizes, shape):
    x, y = torch.randn(*shape, 2).double(), torch.randn(shape).double()
    noise = torch.tensor(0.5).double().requires_grad_()
    with pk.backend("cpu"):
        dense = pk.RBF()(x) + noise * torch.eye(shape[-1])
        matrix = pk.PackedSymmetric.from_dense(dense.detach())
    first = (0,) * (len(shape) - 1)
    assert_close(matrix.cholesky().inverse().to_dense()[first], dense[first].inverse())
    value = pk.gp_log_likelihood(x[first], y[first], pk.RBF(), noise)
    expected = naive.log_normal(y[first], naive.rbf(x[first], x[first]) + noise * torch.eye(shape[-1]))
    assert_close(*[(result, torch.autograd.grad(result, noise)) for result in (value, expected)])


def test_pair_results(device_sizes):
    x, y = torch.randn(2, 500, 10).double().requires_grad_()
    value, expected = pk.cdist(x, y, 1), torch.cdist(x, y, 1)
    upstream = torch.randn_like(value)
    assert_close(*[(result, torch.autograd.grad(result, (x, y), upstream)) for result in (value, expected)])
    assert torch.equal(pk.knn(x, y, 3, p=1).indices, expected.topk(3, largest=False).indices)
    points = torch.randn(2100, 2)
    assert torch.equal(pk.condense(pk.squareform(torch.pdist(points))), torch.pdist(points))


def test_the_permutation_test_does_not_depend_on_the_device(monkeypatch):
    x, y = torch.randn(2, 2100, 2).double()

    def run():
        with Launches() as launches:
            result = pk.mmd_test(x, y, pk.RBF(), permutations=23, generator=torch.Generator().manual_seed(0))
        return result, launches.count

    expected, many = run()
    monkeypatch.setattr(sizes, "is_host", lambda like: False)
    result, few = run()
    assert_close(result, expected)
    assert few < 200 < many
