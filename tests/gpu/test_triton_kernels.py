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
from pairkit._pairs.measures import Cosine, Euclidean
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE
from pairkit._pairs.searches import Nearest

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
    "nearest, signed": lambda x, y, w: pk.knn(x, y, 3, metric="negative_dot").distances,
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


def assert_every_call(metric, x, y, exact):
    """`exact` gives the distances, which must need no rounding."""
    between, within = exact(x, y), exact(y, y)
    assert np.array_equal(pk.cdist(x, y, metric=metric), between)
    assert np.array_equal(pk.cdist(y, metric=metric), within)
    assert np.array_equal(pk.pdist(y, metric=metric), within[np.triu_indices(len(y), 1)])
    np.fill_diagonal(within, INF)
    for found, distances in (pk.knn(x, y, 2, metric=metric), between), (pk.knn(y, k=2, metric=metric), within):
        assert np.array_equal(found.indices, distances.argsort(kind="stable")[:, :2])
        assert np.array_equal(found.distances, np.sort(distances)[:, :2])


def differing_bits(x, y):
    return np.unpackbits((x[:, None] ^ y).numpy().view(np.uint8), axis=-1).sum(-1).astype(float)


def negative_dots(x, y):
    return -oracle.matmul(oracle.wide(x), oracle.wide(y).T)


@pytest.mark.parametrize(("dtype", "d"), [(torch.uint8, 2), (torch.bool, 3), (torch.int16, 1)], ids=str)
def test_bit_hamming(search, dtype, d):
    x, y = torch.randint(2 if dtype is torch.bool else 2**15, (12, d)).to(dtype).split([5, 7])
    assert_every_call("bit_hamming", x, y, differing_bits)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_bit_hamming_of_every_byte_and_of_wide_rows(request, dtype):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    every, wide = torch.arange(256).byte()[:, None], torch.randint(256, (35, 5)).byte().T
    # With few rows, wide ones are taken pair by pair.
    for x, y in (every[::85], every), (wide, wide.flip(0)), (wide[:2], wide):
        result = pk.cdist(x, y, metric="bit_hamming")
        assert result.dtype is dtype and np.array_equal(result, differing_bits(x, y))


def test_negative_dot_of_integers(search):
    x, y = torch.randint(-2, 3, (14, 2)).float().split([5, 9])
    assert_every_call("negative_dot", x, y, negative_dots)


@pytest.mark.parametrize(
    ("kind", "n", "d", "dtype"),
    [("plain", 5, 3, torch.float64), ("shifted", 5, 35, torch.float32), ("one large feature", 1, 1100, torch.float32)],
    ids=str,
)
def test_negative_dot_keeps_its_bound(kind, n, d, dtype):
    x, y = oracle.sample(kind, n, 6, d, dtype)
    y[0] = 0
    bound = 32 * oracle.eps(dtype) * np.outer(oracle.norm(oracle.wide(x)), oracle.norm(oracle.wide(y)))
    result = pk.cdist(x, y, metric="negative_dot")
    oracle.assert_within(result, negative_dots(x, y), bound)
    assert not result[:, 0].signbit().any()


@pytest.mark.parametrize("d", [3, 17])
def test_the_gradients_of_negative_dot(d):
    x, y = oracle.sample("plain", 5, 6, d, torch.float32)
    upstream, wide_x, wide_y = torch.randn(5, 6), oracle.wide(x), oracle.wide(y)
    pulls = oracle.wide(upstream)[..., None]
    of_x, of_y = torch.autograd.grad(
        pk.cdist(x.requires_grad_(), y.requires_grad_(), metric="negative_dot"), (x, y), upstream
    )
    oracle.assert_row_gradient(of_x, -pulls * wide_y, -2)
    oracle.assert_row_gradient(of_y, -pulls * wide_x[:, None], -3)


def test_the_gradients_of_negative_dot_within_one_set():
    def each(x):
        matrix, found = pk.cdist(x, metric="negative_dot"), pk.knn(x, k=2, metric="negative_dot")
        return torch.cat([matrix.flatten(), pk.pdist(x, metric="negative_dot"), found.distances.flatten()])

    assert_like_the_formulas(each, torch.randn(5, 2).double())


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("k", [3, 20, 59])
def test_signed_values_are_ranked_over_their_whole_range(search, k, dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([0, info.tiny * info.eps, 1, info.max, INF, torch.nan], dtype=dtype)
    x, y = torch.tensor([[1], [-1], [0]], dtype=dtype), torch.cat([sizes, -sizes]).repeat(5)[torch.randperm(60), None]
    with np.errstate(invalid="ignore"):
        expected = negative_dots(x, y).argsort(kind="stable")[:, :k]
    assert np.array_equal(pk.knn(x, y, k, metric="negative_dot").indices, expected)


def test_negative_values_that_come_ever_nearer(search):
    y = torch.arange(1.0, 121)[:, None]
    found = pk.knn(torch.tensor([[1.0], [-1.0]]), y, 3, metric="negative_dot")
    assert found.indices.tolist() == [[119, 118, 117], [0, 1, 2]]


# The batches of x1, of x2 if there is one, and of the limits.
LIMITED = [((), (), ()), ((2,), (), (2,)), ((2,), (2,), ()), ((), None, ()), ((), None, (2,))]


def assert_limits_lose_no_neighbor(batches, n, m, d):
    """Each limit is just beyond the last neighbor, so there is only one right answer."""
    x = torch.randn(*batches[0], n, d)
    y = None if batches[1] is None else torch.randn(*batches[1], m, d)
    distances = oracle.distances(x, x) + np.diag([INF] * n) if y is None else oracle.distances(x, y)
    last = torch.from_numpy(np.sort(distances)[..., 1:2].astype(np.float32)) * 1.001
    limits = last.expand(*batches[2], n, 1) if batches[2] else last.view(-1, n, 1).amax(0)
    second = None if y is None else Points(y)
    operation = Operation(Points(x), second, ALL, Euclidean(), None, Nearest(2, limits), torch.int64)
    found, kernels = torch.empty(operation.shape(), dtype=torch.int64), _backends.load("triton")
    assert kernels.supports(operation)
    kernels.forward(operation, found)
    assert (found.numpy() == distances.argsort()[..., :2]).all()


@pytest.mark.parametrize("batches", LIMITED, ids=str)
def test_a_search_with_limits(search, monkeypatch, batches):
    monkeypatch.setattr(nearest, "_SORTED", 20)
    assert_limits_lose_no_neighbor(batches, 5, 7, 2)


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
