"""What only a device can show. The shared tests reach it through the `engine` fixture."""

import numpy as np
import oracle
import pytest
import torch
from operations import OPERATIONS, inputs
from torch.testing import assert_close

import pairkit as pk

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

# These must not wait for the device.
ASYNCHRONOUS = {
    "cdist": lambda x, y, w: pk.cdist(x, y),
    "pdist": lambda x, y, w: pk.pdist(x, 3),
    "pairwise_distance": lambda x, y, w: pk.pairwise_distance(x, w),
    "Matern": lambda x, y, w: pk.Matern(w)(x, y),
    "kernel_matmul": lambda x, y, w: pk.kernel_matmul(x, y, y, pk.RBF(w)),
    "kernel_logsumexp": lambda x, y, w: pk.kernel_logsumexp(x, y, pk.RBF(w)),
    "mmd2": lambda x, y, w: pk.mmd2(x, y, pk.RBF(w)),
    "knn": lambda x, y, w: pk.knn(x, y, 5).distances,
    "filtered knn": lambda x, y, w: pk.knn(x, y, 5, mask=y[:, 0] > 0, exclude=(x[:, 1] > 0, y[:, 1] > 0)).distances,
    "negative_dot": lambda x, y, w: pk.cdist(x, y, metric="negative_dot"),
    "negative_dot, knn": lambda x, y, w: pk.knn(x, y, 5, metric="negative_dot").distances,
    # The factor gives the result a gradient.
    "bit_hamming, knn": lambda x, y, w: pk.knn(x > 0, y > 0, 5, metric="bit_hamming").distances * w[0],
}


def outcome(function, args):
    args = [arg.detach().requires_grad_() for arg in args]
    result = function(*args)
    return result.detach(), *torch.autograd.grad(result.square().sum(), args, materialize_grads=True)


def large_inputs(d, device="cuda"):
    """From 128 features on, large enough for the matrix products."""
    x, y = torch.randn(5000, d, device=device).split([2100, 2900])
    return x.clone(), y.clone(), torch.rand(d, device=device) + d**0.5


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    args = inputs()
    on_device = outcome(OPERATIONS[name].ours, [arg.cuda() for arg in args])
    assert all(tensor.is_cuda for tensor in on_device)
    assert_close(on_device, outcome(OPERATIONS[name].naive, args), check_device=False)


@pytest.mark.parametrize("d", [5, 128])
@pytest.mark.parametrize("name", ASYNCHRONOUS)
def test_a_graph_replays_the_same_bits(name, d):
    """A capture fails if the call synchronises, and misses any kernel that is not on the current stream."""
    args, graph = large_inputs(d), torch.cuda.CUDAGraph()
    outcome(ASYNCHRONOUS[name], args)
    with torch.cuda.graph(graph):
        captured = outcome(ASYNCHRONOUS[name], args)
    args[0].normal_()
    for _ in range(3):
        graph.replay()
        assert_close(captured, outcome(ASYNCHRONOUS[name], args), rtol=0, atol=0)


@pytest.mark.parametrize("d", [3, 16, 20, 200])
@pytest.mark.parametrize("kind", oracle.DATA)
def test_large_calls_keep_the_bounds(kind, d):
    """With no threshold or tile changed. The oracle takes some rows."""
    x, y = oracle.sample(kind, 7001, 6500, d, torch.float32)
    points, upstream, rows = x.cuda().requires_grad_(), torch.randn(7001, 6500, device="cuda"), slice(None, None, 1400)
    result, differences = pk.cdist(points, y.cuda()), oracle.differences(x[rows], y)
    result.backward(upstream)
    distances = oracle.norm(differences)
    oracle.assert_relative(result[rows].cpu(), distances)
    terms = oracle.wide(upstream[rows])[..., None] * oracle.norm_gradient(differences)
    oracle.assert_row_gradient(points.grad[rows], terms, -2)
    distances.sort()
    for k in (1, 33, 100):
        oracle.assert_relative(pk.knn(points, y.cuda(), k).distances[rows].cpu(), distances[:, :k], 64)


@pytest.mark.parametrize("d", [3, 64])
@pytest.mark.parametrize("k", [7, 300])
def test_ties_in_a_large_search(k, d):
    x, y = torch.randint(2, (40_000, d)).float().split([1000, 39_000])
    assert torch.equal(pk.knn(x.cuda(), y.cuda(), k).indices.cpu(), pk.knn(x, y, k).indices)


@pytest.mark.parametrize("d", [3, 64])
@pytest.mark.parametrize("share", [0.5, 1e-4])
def test_filters_in_a_large_search(share, d):
    x, y = torch.randint(2, (40_000, d)).float().split([1000, 39_000])
    filters = torch.rand(39_000) < share, torch.randint(4, (1000,)), torch.randint(4, (39_000,))

    def found(x, y, mask, *labels):
        return pk.knn(x, y, 7, mask=mask, exclude=labels).indices.cpu()

    assert torch.equal(found(*[tensor.cuda() for tensor in (x, y, *filters)]), found(x, y, *filters))


# Each takes two `Ragged`, and a line for each row of the second.
OVER_SETS = {
    "kernel_matmul": lambda x, y, v: pk.kernel_matmul(x, y, v, pk.RBF(8.0)),
    "kernel_matmul, a vector": lambda x, y, v: pk.kernel_matmul(y, None, v[:, 0], pk.RBF(8.0)),
    "kernel_logsumexp": lambda x, y, v: pk.kernel_logsumexp(x, y, pk.RBF(8.0), bias=v[:, 0]).nan_to_num(neginf=0),
    "mmd2": lambda x, y, v: pk.mmd2(x, y, pk.RBF(8.0)).nan_to_num(),
    "knn": lambda x, y, v: pk.knn(x, y, 40).distances.nan_to_num(posinf=0),
    "radius": lambda x, y, v: pk.radius(y, r=1.25 * y.points.shape[-1] ** 0.5).distances,
}


def owners(device):
    """Of two sides, with long, short and empty sets."""
    lengths = torch.tensor([[1500, 0, 1, 300, 7, *[3] * 200], [700, 90, 0, 2100, 1, *[5] * 200]], device=device)
    return [torch.repeat_interleave(side) for side in lengths]


@pytest.mark.parametrize("d", [3, 64])
@pytest.mark.parametrize("name", OVER_SETS)
def test_large_sets_of_different_sizes(name, d):
    def call(x, y, v):
        first, second = owners(x.device)
        return OVER_SETS[name](pk.Ragged(x, batch=first), pk.Ragged(y, batch=second), v)

    n, m = map(len, owners("cpu"))
    args = [torch.randn(shape, dtype=torch.float64) for shape in ((n, d), (m, d), (m, 5))]
    assert_close(outcome(call, [arg.cuda() for arg in args]), outcome(call, args), check_device=False)


@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_farthest_points_of_large_sets(dtype, d):
    """Integers give ties, and no two distances that only rounding could order."""
    batch = owners("cpu")[1]
    x = torch.randint(8, (len(batch), d)).to(dtype)
    assert torch.equal(pk.farthest_points(x.cuda(), 600).cpu(), pk.farthest_points(x, 600))
    on_device = pk.farthest_points(pk.Ragged(x.cuda(), batch=batch.cuda()), 100)
    assert torch.equal(on_device.cpu(), pk.farthest_points(pk.Ragged(x, batch=batch), 100))


@pytest.mark.parametrize("d", [3, 64])
@pytest.mark.parametrize("k", [7, 300])
@pytest.mark.parametrize("metric", ["negative_dot", "bit_hamming"])
def test_large_calls_on_integers_are_exact(metric, k, d):
    x, y = torch.randint(-128, 128, (40_000, d), dtype=torch.int8).split([1000, 39_000])
    if metric == "bit_hamming":
        expected = np.unpackbits((x[::100, None] ^ y).numpy().view(np.uint8), axis=-1).sum(-1)
    else:
        expected = -(x[::100].long() @ y.long().T).numpy()
    assert np.array_equal(pk.cdist(x.cuda(), y.cuda(), metric=metric)[::100].cpu(), expected)
    found = pk.knn(x.cuda(), y.cuda(), k, metric=metric).indices
    assert np.array_equal(found[::100].cpu(), expected.argsort(kind="stable")[:, :k])


@pytest.mark.parametrize(("d", "p", "keeps"), [(3, 2, False), (64, 2, True), (64, torch.inf, False)])
def test_backward_keeps_only_a_result_that_it_reads(d, p, keeps):
    x = torch.randn(4096, d, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    loss = pk.cdist(x, p=p).sum()
    assert (torch.cuda.memory_allocated() - before > 2**25) == keeps and loss.requires_grad


def test_tf32_changes_nothing(request):
    x, y, _ = large_inputs(128)
    expected = pk.cdist(x, y)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert torch.equal(pk.cdist(x, y), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_a_device_that_is_not_the_current_one():
    args = large_inputs(5, "cuda:1")
    expected = outcome(ASYNCHRONOUS["cdist"], [arg.to("cuda:0") for arg in args])
    assert_close(outcome(ASYNCHRONOUS["cdist"], args), expected, check_device=False)


def test_more_batches_than_a_grid_has_rows():
    x = torch.randn(70_000, 3, 2)
    assert_close(pk.pdist(x.cuda()).cpu(), pk.pdist(x))


@pytest.mark.slow
def test_a_result_of_more_than_two_billion_elements():
    x = torch.arange(66_000.0, device="cuda")[:, None]
    assert pk.pdist(x)[-3:].tolist() == [1, 2, 1]
    assert torch.equal(pk.cdist(x, x[:33_000].clone())[-1], x[-1] - x[:33_000, 0])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("n", [8, 100_000])
def test_choice(n, replace, weighted):
    weights = torch.arange(n, device="cuda") % 4.0 if weighted else None

    def draws(seed):
        generator = torch.Generator("cuda").manual_seed(seed)
        return torch.stack([pk.choice(n, 4, replace, weights, generator=generator) for _ in range(600)])

    found = draws(1)
    assert found.is_cuda and torch.equal(found, draws(1)) and not torch.equal(found, draws(2))
    assert replace or (found.sort().values.diff() > 0).all()
    shares = (found[:, 0] % 4).bincount(minlength=4).cpu() / len(found)
    # Five standard deviations.
    assert_close(shares, torch.arange(4) / 6 if weighted else torch.full((4,), 0.25), rtol=0, atol=0.102)
    assert not weighted or (found % 4).all()


@pytest.mark.parametrize("place", [0, 7, 15, 31])
def test_tensor_cores_truncate_no_more_than_the_bounds_assume(place):
    from gpu.tensor_cores import product

    # Each column has one large term, and small ones of all sizes around its last bits.
    terms = (2.0 ** -torch.linspace(20, 28, 64, device="cuda")).expand(32, 64).bfloat16()
    terms[place] = 1
    error = product(torch.ones(64, 32).to(terms), terms) - terms.double().sum(0)
    assert error.abs().max() <= 20 * 2.0**-23
