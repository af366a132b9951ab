"""What only the Triton back end can get wrong: its tiles, splits, batches, grids and offsets.

These run on a GPU if there is one, and in the process that test_interpreter.py starts.
"""

from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from gpu.stand_ins import TRITON_RUNS
from operations import OPERATIONS, inputs
from oracle import INF
from torch.testing import assert_close

import pairkit as pk
from pairkit import _backends
from pairkit._pairs.measures import Cosine
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE

pytestmark = [pytest.mark.usefixtures("engine"), pytest.mark.parametrize("engine", ["triton"], indirect=True)]
if not TRITON_RUNS:
    pytest.skip("needs CUDA or TRITON_INTERPRET=1", allow_module_level=True)

from pairkit._backends.triton import launch, spec, walk  # noqa: E402
from pairkit._backends.triton.reductions import nearest  # noqa: E402


def with_gradients(function, args):
    args = [arg.detach().requires_grad_() for arg in args]
    result = function(*args)
    upstream = torch.arange(result.numel()).view(result.shape).cos().to(result.dtype)
    return result, *torch.autograd.grad(result, args, upstream, materialize_grads=True)


def assert_like_the_formulas(function, *args, **tolerances):
    with pk.backend("torch"):
        expected = with_gradients(function, args)
    with mock.patch.object(_backends.reference, "evaluate", side_effect=AssertionError("no kernel took it")):
        assert_close(with_gradients(function, args), expected, **tolerances)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    args = inputs(torch.float32)
    expected = with_gradients(OPERATIONS[name].naive, [arg.double() for arg in args])
    actual = with_gradients(OPERATIONS[name].ours, args)
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


def packed(x, w):
    return pk.PackedSymmetric.from_kernel(x, pk.Matern(w, nu=1.5) + pk.RBF(w)).data


REDUCTIONS = {
    "dense": lambda x, y, w: pk.Matern(w)(x, y),
    "mirrored": lambda x, y, w: pk.cdist(y, p=1),
    "condensed": lambda x, y, w: pk.pdist(y),
    "packed, odd": lambda x, y, w: packed(y, w),
    "packed, even": lambda x, y, w: packed(y[..., 1:, :], w),
    "matmul": lambda x, y, w: pk.kernel_matmul(x, y, y, pk.RBF(w)),
    "matmul, a vector": lambda x, y, w: pk.kernel_matmul(y, None, y[..., :1], pk.RBF(w)),
    "logsumexp": lambda x, y, w: pk.kernel_logsumexp(x, y, pk.RationalQuadratic(w), bias=y[..., 0]),
    "contrast": lambda x, y, w: pk.mmd2(x, y, pk.Laplacian(w), unbiased=True, x_weights=x[..., 0].exp()),
    "nearest": lambda x, y, w: pk.knn(x, y, 3).distances,
    "nearest, itself": lambda x, y, w: pk.knn(y, k=2, p=INF).distances,
    "rowwise": lambda x, y, w: pk.pairwise_distance(x.unsqueeze(-2), y.unsqueeze(-3), 3, 0.5),
    "similarity": lambda x, y, w: pk.cosine_similarity(x.unsqueeze(-2), y.unsqueeze(-3), -1, 0.7),
}


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few points span several tiles, and those several grids."""
    for name, tile in spec.TILES.items():
        monkeypatch.setitem(
            spec.TILES, name, tile._replace(rows=16 if name.endswith(("paired", "product")) else 4, columns=8)
        )
    monkeypatch.setattr(launch, "LARGEST_GRID", 3)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_several_tiles_and_splits(small_tiles, monkeypatch, name):
    monkeypatch.setattr(launch, "WARPS", 4)
    x, y = torch.randn(2, 7).double().T, torch.randn(22, 4).double()[::2, ::2]
    assert_like_the_formulas(REDUCTIONS[name], x, y, torch.rand(1, 2).double() + 1)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_batches_that_broadcast(monkeypatch, name):
    monkeypatch.setattr(launch, "WARPS", 1)
    x, y, w = torch.randn(2, 1, 3, 2), torch.randn(2, 5, 2), torch.rand(2, 1, 1, 2) + 1
    assert_like_the_formulas(REDUCTIONS[name], x, y, w, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "metric", [{"p": p} for p in (0, 0.5, 1, 2, 3, INF)] + [{"metric": "sqeuclidean"}, {"metric": "cosine"}], ids=str
)
def test_weights_and_their_gradient(metric):
    def both(x, w):
        return torch.cat([pk.pdist(x, w=w, **metric), pk.knn(x, k=2, w=w, **metric).distances.flatten()])

    x = torch.randn(4, 3).double()
    x[1], x[2, 0] = x[0], x[3, 0]
    assert_like_the_formulas(both, x, torch.tensor([0.5, 2, 3]).double())


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("d", [16, 17, 1100])
def test_lanes_along_the_features(d, dtype):
    x, y = oracle.sample("one large feature", 3, 3, d, dtype)
    oracle.assert_relative(pk.pairwise_distance(x, y, eps=0), oracle.norm(oracle.wide(x) - oracle.wide(y)))
    oracle.assert_within(pk.cosine_similarity(x, y), oracle.cosines(x, y).diagonal(), 32 * oracle.eps(dtype))


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_blocks_keep_a_wide_sum_exact(dtype):
    x, y = oracle.sample("one large feature", 2, 3, 400, dtype)
    oracle.assert_relative(pk.cdist(x.square(), -y.square(), 1), oracle.distances(x.square(), -y.square(), 1))


def test_the_cosine_floor_is_the_records():
    x, result = torch.tensor([[1.0, 0.0], [0.8, 0.6], [0.0, 1.0]]), torch.empty(1, 3)
    operation = Operation(Points(x[:1]), Points(x), ALL, Cosine(floor=0.25), None, DENSE, torch.float32)
    _backends.load("triton").forward(operation, result)
    assert result.tolist() == [[0, 0, 1]]


def test_the_gradient_of_a_scale_outside_float32():
    x, y = torch.randn(3, 2), torch.randn(4, 2)

    def logs(scales):
        return pk.kernel_logsumexp(x + 10, y, scales[0] * pk.RBF(100) + scales[1] * pk.RBF())

    assert_like_the_formulas(logs, torch.tensor([1e-45, 0.5], dtype=torch.float64), rtol=1e-4, atol=0)


def test_strata_that_straddle_tiles(small_tiles):
    groups, strata = torch.arange(21) % 2, torch.tensor([0] * 3 + [1] * 11 + [2] + [3] * 6)

    def statistic(z, w):
        return pk.grouped_mmd2(z, groups, pk.RBF(w), strata=strata)

    z, w = torch.randn(21, 2).double(), torch.rand(2).double() + 1
    assert_like_the_formulas(statistic, z, w)
    z[0] = torch.nan
    assert with_gradients(statistic, (z, w))[1][3:].isfinite().all()


def test_the_tiles_that_a_gpu_uses():
    x, y = oracle.sample("shifted", 9, 129, 2, torch.float32)
    oracle.assert_relative(pk.cdist(x, y), oracle.distances(x, y))
    assert_like_the_formulas(lambda x, y: pk.kernel_matmul(y[:65], x, x, pk.RBF()), x - 1e4, y - 1e4)


def test_many_points_are_transposed(monkeypatch):
    monkeypatch.setattr(walk, "_SMALL", 0)
    assert_like_the_formulas(pk.cdist, torch.randn(6, 17), torch.randn(5, 17), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["dense", "condensed", "matmul", "logsumexp", "contrast"])
def test_points_too_wide_for_registers(name):
    x, y, w = torch.randn(5, 18), torch.randn(7, 18), torch.rand(1, 18) + 4
    assert_like_the_formulas(REDUCTIONS[name], x, y, w, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("columns", [17, 70])
def test_a_product_with_many_columns(columns):
    x, y, v = torch.randn(3, 2), torch.randn(20, 2), torch.randn(20, columns)
    assert_like_the_formulas(lambda x, v: pk.kernel_matmul(x, y.to(x), v, pk.RBF()), x, v, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("ratio", [1e10, 1e30, 1e100])
def test_an_unbiased_mmd_in_which_one_row_outweighs_the_rest(ratio):
    x, y, weights = torch.randn(5, 2), torch.randn(4, 2), torch.rand(5).double() + 1
    weights[2] = ratio

    def statistic(x, y):
        return pk.mmd2(x, y, pk.RBF(), unbiased=True, x_weights=weights)

    assert_like_the_formulas(statistic, x, y, rtol=1e-5, atol=1e-6)


def test_a_logarithm_whose_terms_keep_rising(monkeypatch):
    monkeypatch.setattr(launch, "WARPS", 1)
    monkeypatch.setitem(spec.TILES, "kernel", spec.Tile(1, 2, 1))
    bias, origin = torch.linspace(0, 3, 150), torch.zeros(150, 1)
    expected = np.log(np.exp(oracle.wide(bias)).sum(keepdims=True))
    oracle.assert_within(pk.kernel_logsumexp(origin[:1], origin, pk.RBF(), bias=bias), expected, 8 * 2.0**-23)


@pytest.fixture(params=["sorted", "shortlisted"])
def search(request, monkeypatch):
    monkeypatch.setattr(nearest, "suits_sorting", lambda *_: request.param == "sorted")
    monkeypatch.setattr(launch, "WARPS", 12)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("k", [1, 5, 33, 149])
def test_neighbors_on_a_lattice(search, k, dtype):
    x, y = (torch.randint(3, (rows, 2)).to(dtype) for rows in (3, 150))
    y[[0, 20], 0] = torch.nan
    assert torch.equal(pk.knn(x, y, k).indices, (x[:, None] - y).square().sum(-1).argsort(stable=True)[:, :k])


def test_neighbors_that_come_ever_nearer(search):
    y = torch.arange(200.0).flip(0)[:, None] * torch.tensor([1.0, -1.0]).view(2, 1, 1)
    assert pk.knn(torch.zeros(2, 1, 1), y[:1], 3).indices.tolist() == [[[199, 198, 197]]] * 2
    assert pk.knn(torch.zeros(2, 1), y, 3).indices.tolist() == [[[199, 198, 197]] * 2] * 2


@pytest.mark.parametrize("k", [2, 34])
def test_a_point_is_left_out_of_its_own_list(search, k):
    x = torch.randint(3, (35, 1)).float()
    expected = (x - x.T).abs().fill_diagonal_(INF).argsort(stable=True)[:, :k]
    assert torch.equal(pk.knn(x, k=k, p=1).indices, expected)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_a_long_sum_in_one_program(monkeypatch, dtype):
    """Each tile adds just under half a unit in the last place of the first."""
    monkeypatch.setattr(launch, "WARPS", 1)
    monkeypatch.setitem(spec.TILES, "kernel", spec.Tile(1, 2, 1))
    v = torch.full((80,), 0.49 * oracle.eps(dtype), dtype=dtype)
    v[0] = 1
    product = pk.kernel_matmul(torch.zeros(1, 1, dtype=dtype), torch.zeros(80, 1, dtype=dtype), v, pk.RBF())
    oracle.assert_relative(product, oracle.wide(v).sum(keepdims=True), 1)


def test_offsets_past_32_bits():
    # Only the pages of these four elements are ever touched.
    storage = torch.empty(2**31 + 2**11, dtype=torch.float16)
    for points in (storage.as_strided((3, 2), (2**30, 1)), storage.as_strided((2, 3), (1, 2**30))):
        points.copy_(torch.randn(points.shape))
        oracle.assert_relative(pk.cdist(points), oracle.distances(points, points), 1)
        oracle.assert_relative(pk.cdist(points[:, None], points)[:, 0], oracle.distances(points, points), 1)
        found = pk.knn(points, points, 2).distances
        oracle.assert_relative(found, np.sort(oracle.distances(points, points))[:, :2], 1)
