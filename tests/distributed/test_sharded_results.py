"""Results and gradients across ranks, against one process that holds all the rows."""

import math
from functools import partial

import pytest
import torch
from footprint import peak_mib_here, skip_unless_measurable
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import pairkit as pk
import pairkit.distributed
from pairkit import _native
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import Matmul
from pairkit.kernels import prepared

# How the rows of two sets are dealt.
SPLITS = {
    "one rank": ([9], [8]),
    "two ranks": ([20, 17], [5, 40]),
    "two ranks, one empty": ([0, 9], [0, 8]),
    "two ranks, apart": ([9, 0], [0, 8]),
    "three ranks": ([7, 33, 1], [19, 2, 12]),
    "three ranks, some empty": ([6, 0, 4], [0, 0, 9]),
}


@pytest.fixture(params=SPLITS)
def split(request):
    return SPLITS[request.param]


def dealt(tensor, sizes, axis=-2):
    return [None] * len(sizes) if tensor is None else [part.clone() for part in tensor.split(sizes, axis)]


def points(split, *batch, dtype=torch.float64):
    return [torch.randn(*batch, sum(sizes), 3).to(dtype) for sizes in split]


def sharded_knn(ranks, x, y, split, **options):
    found = ranks.run(partial(pk.distributed.knn, **options), dealt(x, split[0]), dealt(y, split[1]))
    return [torch.cat(parts, -2) for parts in zip(*found, strict=True)]


@pytest.mark.parametrize("k", [1, 5, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_knn_with_ties_and_nan(ranks, split, k, dtype):
    x, y = ((2 * t).round().to(dtype) for t in points(split, 2))
    if dtype.is_floating_point:
        x[0, 1] = y[0, 0] = y[0, -1] = math.nan
    for other in (y, None):
        assert_close(sharded_knn(ranks, x, other, split, k=k), pk.knn(x, other, k), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [
        {"p": 3},
        {"metric": "cosine"},
        {"metric": "negative_dot"},
        {"metric": "canberra", "w": [1, 0, 2]},
        {"metric": "seuclidean", "V": torch.tensor([1.0, 4.0, 0.1])},
        {"metric": "mahalanobis", "VI": torch.eye(3) + 0.3},
        {"progress": True},
    ],
    ids=str,
)
def test_knn_options(ranks, split, options):
    x, y = points(split)
    assert_close(sharded_knn(ranks, x, y, split, k=4, **options), pk.knn(x, y, 4, **options))


@pytest.mark.parametrize(
    ("metric", "dtype"),
    [("hamming", torch.bool), ("jaccard", torch.bool), ("jaccard", torch.uint8), ("bit_hamming", torch.int32)],
)
def test_knn_of_bits(ranks, split, metric, dtype):
    x, y = (side.long().to(dtype) for side in points(split))
    for other in (y, None):
        found = sharded_knn(ranks, x, other, split, k=4, metric=metric)
        assert_close(found, pk.knn(x, other, 4, metric=metric), rtol=0, atol=0)


@pytest.mark.parametrize("metric", ["hamming", "dice"])
def test_knn_of_booleans_on_one_rank_and_floats_on_another(ranks, metric):
    x = torch.rand(30, 9) < 0.5
    found = ranks.run(partial(pk.distributed.knn, k=3, metric=metric), [x[:12], x[12:].float()])
    assert torch.equal(torch.cat([part.indices for part in found]), pk.knn(x, k=3, metric=metric).indices)


def searched_with_a_tree(x, y, group):
    _native.module.take_tally()
    return pk.distributed.knn(x, y, 5, group=group), _native.module.take_tally()["in_leaves"]


def test_knn_carries_its_limits_from_shard_to_shard(ranks):
    """Each rank's queries lie among its own rows, so that the other shards hold nothing for them."""
    x, y = (torch.rand(3, rows, 3) + 5 * torch.arange(3)[:, None, None] for rows in (500, 4000))
    for rank, (found, work) in enumerate(ranks.run(searched_with_a_tree, list(x), list(y))):
        assert_close(found, pk.knn(x[rank], y.flatten(0, 1), 5), rtol=0, atol=0)
        _native.module.take_tally()
        pk.knn(x[rank], y[rank], 5)
        assert 0 < work == _native.module.take_tally()["in_leaves"]


def test_knn_of_the_same_tensor_twice_finds_itself(ranks):
    shards = dealt(torch.randn(9, 3), [4, 5])
    found = ranks.run(pk.distributed.knn, shards, shards)
    assert torch.cat([part.indices for part in found]).flatten().tolist() == list(range(9))


KERNELS = {
    "fixed": lambda theta: pk.RBF(1.5),
    "ARD": lambda theta: theta[0] * pk.Matern(theta),
    "several passes": lambda theta: pk.RBF(theta) + pk.Polynomial(2, gamma=theta[1]) + pk.Energy(),
    "batched": lambda theta: pk.Laplacian(theta[:2, None, None]) + pk.RationalQuadratic(alpha=theta[2]),
    "product": lambda theta: (pk.Periodic(period=theta[:2]).on([2, 0]) + theta[2]) * pk.Matern(theta) + 1,
}
THETA = torch.tensor([0.8, 1.3, 2.0], dtype=torch.float64)


def differentiated(name, kernel, options, tensors, group="local"):
    """The result, then the gradients of the kernel's parameters and of each tensor."""
    function = getattr(pk, name) if group == "local" else partial(getattr(pk.distributed, name), group=group)
    theta = THETA.clone().requires_grad_()
    tensors = {key: None if t is None else t.detach().requires_grad_() for key, t in tensors.items()}
    result = function(**tensors, kernel=KERNELS[kernel](theta), **options)
    wanted = [theta, *(t for t in tensors.values() if t is not None)]
    return result.detach(), *torch.autograd.grad(result.sin().sum(), wanted, materialize_grads=True)


def compare(ranks, name, kernel, options, tensors, **tolerance):
    """`tensors` has each argument with its shards' sizes and its axis of rows."""
    shards = zip(*(dealt(*entry) for entry in tensors.values()), strict=True)
    arguments = [dict(zip(tensors, shard, strict=True)) for shard in shards]
    results, shares, *gradients = zip(
        *ranks.run(partial(differentiated, name, kernel, options), arguments), strict=True
    )
    axes = [axis for tensor, _, axis in tensors.values() if tensor is not None]
    if name == "mmd2":
        assert all(torch.equal(result, results[0]) for result in results)
    joined = results[0] if name == "mmd2" else torch.cat(results, axes[-1])
    found = joined, sum(shares), *map(torch.cat, gradients, axes)
    assert_close(found, differentiated(name, kernel, options, {k: v[0] for k, v in tensors.items()}), **tolerance)


TIGHT = {"rtol": 1e-11, "atol": 1e-11}


@pytest.mark.parametrize("with_itself", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_matmul(ranks, split, kernel, with_itself):
    x, y = points(split)
    sizes = split[not with_itself]
    for shape, axis in [((sum(sizes),), -1), ((2, sum(sizes), 4), -2)]:
        v = torch.randn(shape, dtype=torch.float64)
        tensors = {"x1": (x, split[0], -2), "x2": (None if with_itself else y, split[1], -2), "v": (v, sizes, axis)}
        compare(ranks, "kernel_matmul", kernel, {}, tensors, **TIGHT)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_mmd2(ranks, split, kernel, unbiased):
    x, y = points(split)
    a, b = (torch.rand(shape, dtype=torch.float64) for shape in [(2, len(x)), (len(y),)])
    for x_weights, y_weights in [(None, None), (a, b), (None, b)]:
        tensors = {"x": (x, split[0], -2), "y": (y, split[1], -2)}
        tensors |= {"x_weights": (x_weights, split[0], -1), "y_weights": (y_weights, split[1], -1)}
        compare(ranks, "mmd2", kernel, {"unbiased": unbiased}, tensors, **TIGHT)


def test_an_energy_factor_can_make_a_biased_mmd2_negative(ranks):
    x = torch.tensor([[[0.0]], [[1.0]]])
    found = ranks.run(partial(pk.distributed.mmd2, kernel=pk.Energy() * pk.RBF()), list(x), list(x + 50))
    assert found == pytest.approx([-math.exp(-0.5)] * 2)


def learned_from(x, y, group="local"):
    kernel = pk.Learnable(2 * pk.Periodic(period=3).on(0) * pk.Matern([1, 2, 3])).double()
    loss = pk.mmd2(x, y, kernel) if group == "local" else pk.distributed.mmd2(x, y, kernel, group=group)
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(kernel.parameters()))])


def test_a_learnable_kernel_gets_each_ranks_share(ranks):
    split = SPLITS["three ranks"]
    x, y = points(split)
    assert_close(sum(ranks.run(learned_from, dealt(x, split[0]), dealt(y, split[1]))), learned_from(x, y), **TIGHT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_narrow_dtypes_and_large_strided_shards(ranks, dtype):
    split = [700, 90, 400], [300, 500, 10]
    x, y = (t.T.contiguous().T for t in points(split, dtype=dtype))
    tolerance = {"rtol": 1e-2, "atol": 3e-3} if dtype is torch.float16 else {"rtol": 1e-4, "atol": 1e-5}
    compare(ranks, "mmd2", "ARD", {}, {"x": (x, split[0], -2), "y": (y + 1, split[1], -2)}, **tolerance)
    tensors = {"x1": (x, split[0], -2), "x2": (y, split[1], -2), "v": (y / 100, split[1], -2)}
    compare(ranks, "kernel_matmul", "fixed", {}, tensors, **tolerance)


def on_backend(name, *arguments, group, **options):
    with pk.backend(name):
        return pk.distributed.mmd2(*arguments, **options, group=group)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_mmd2_of_a_wide_kernel_does_not_cancel(ranks, split, backend):
    (x, y), kernel = points(split, dtype=torch.float32), pk.RBF(gamma=1e-6)
    found = ranks.run(partial(on_backend, backend, kernel=kernel), dealt(x + 3000, split[0]), dealt(y + 3000, split[1]))
    assert_close(found[0].double(), pk.mmd2((x + 3000).double(), (y + 3000).double(), kernel), rtol=1e-4, atol=0)


def test_every_back_end_centres_a_product(engine):
    """The blocks between ranks rely on it."""
    (x, y), v = points(([20], [30]), dtype=torch.float32), torch.rand(30, 2)
    product = prepared(pk.RBF(gamma=1e-6)).reduce(x, y, ALL, Matmul(v, centred=True), torch.float64)
    expected = (-1e-6 * (x[:, None].double() - y).square().sum(-1)).expm1() @ v.double()
    assert_close(product, expected, rtol=1e-5, atol=0)


def test_biased_mmd2_is_never_negative(ranks):
    for _ in range(10):
        x = torch.randn(30, 2)
        assert min(ranks.run(partial(pk.distributed.mmd2, kernel=pk.RBF()), dealt(x, [9, 21]), dealt(x, [22, 8]))) >= 0


@pytest.mark.parametrize("scale", [1e-300, 1e308])
def test_a_weight_that_dominates(ranks, scale):
    x, y = points(([7], [5]))
    weights = scale * torch.tensor([1e-7, 0, 1e-7, 1, 1e-7, 0, 0], dtype=torch.float64)
    shards = dealt(x, [2, 3, 2]), dealt(y, [5, 0, 0]), dealt(weights, [2, 3, 2], -1)
    expected = pk.mmd2(x, y, pk.RBF(), unbiased=True, x_weights=weights)
    assert_close(ranks.run(weighted_mmd2, *shards)[0], expected, rtol=0, atol=1e-14)


def weighted_mmd2(x, y, weights, group):
    return pk.distributed.mmd2(x, y, pk.RBF(), unbiased=True, x_weights=weights, group=group)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.lengthscale = torch.nn.Parameter(THETA.diag() + 1), torch.nn.Parameter(THETA.clone())

    def forward(self, x, y, mmd2):
        return mmd2(x @ self.matrix, y, pk.RBF(self.lengthscale))


def ddp_gradients(x, y, group):
    model = DistributedDataParallel(Model(), process_group=group)
    loss = model(x, y, partial(pk.distributed.mmd2, group=group))
    (loss * torch.distributed.get_world_size(group)).backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("name", ["two ranks", "three ranks, some empty"])
def test_ddp_averages_to_the_true_gradient(ranks, name):
    split, model = SPLITS[name], Model()
    x, y = points(split)
    expected = torch.autograd.grad(model(x, y, pk.mmd2), list(model.parameters()))
    for found in ranks.run(ddp_gradients, dealt(x, split[0]), dealt(y, split[1])):
        assert_close(found, expected)


def query(rows, group):
    def call(shard):
        x = torch.ones(1, 64, requires_grad=True)
        pk.distributed.knn(x, shard, group=group)
        pk.distributed.kernel_matmul(x, shard, shard[:, 0], pk.RBF(), group=group).sum().backward()

    shard = torch.ones(rows, 64)
    call(shard[:2])
    return lambda: call(shard)


def shards_held(rows, group):
    return peak_mib_here(query, rows, group) / (rows * 64 * 4 / 2**20)


def test_a_rank_holds_two_other_shards_at_most(disposable_ranks):
    skip_unless_measurable()
    # Gathering them all, or keeping them for backward, would take three or more.
    assert max(disposable_ranks.run(shards_held, [150_000] * 3)) < 2.6
