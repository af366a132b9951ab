"""A pair whose incoming gradient is 0 adds 0, whatever it holds. That is how padding is masked."""

import math

import pytest
import torch
from oracle import INF
from torch import func
from torch.testing import assert_close

import pairkit as pk
from pairkit._metrics.catalogue import METRICS

KERNELS = {
    "RBF": lambda w: w[0] * pk.RBF(w),
    "Matern": lambda w: pk.Matern(w[1]) + pk.Matern(w, nu=0.5),
    "RationalQuadratic": lambda w: pk.RationalQuadratic(w, alpha=w[0]),
    "Laplacian": pk.Laplacian,
    "Polynomial": lambda w: pk.Polynomial(gamma=w[0], coef0=w[1]),
    "Energy": lambda w: w[0] * pk.Energy(),
    "product": lambda w: (pk.Periodic(w, period=w[0]) + w[1]) * pk.Matern(w[1:]).on(slice(1, None)),
    "growing product": lambda w: w[0] * pk.Polynomial(2) * pk.Energy().on(0) * pk.RBF(w),
}
PADDINGS = [math.nan, INF, -INF, 0.0, torch.finfo(torch.float32).max]


def metric_call(name):
    def arguments(w):
        takes = METRICS[name].takes
        given = {takes: w.diag() if takes == "VI" else w} if takes else {}
        return {"metric": name, "p": 3 if name == "minkowski" else 2, **given}

    return lambda x, y, w: pk.cdist(x, y, **arguments(w))


def kernel_call(name):
    return lambda x, y, w: KERNELS[name](w)(x, y)


MATRICES = {name: metric_call(name) for name in METRICS if name != "bit_hamming"} | {
    name: kernel_call(name) for name in KERNELS
}
# Each gives a result for each row of x.
BY_ROW = {
    "knn": lambda x, y, w: pk.knn(x, y, 2, w=w).distances,
    "cosine knn": lambda x, y, w: pk.knn(x, y, 2, metric="cosine", w=w).distances,
    "pairwise_distance": lambda x, y, w: pk.pairwise_distance(x, w),
    "pairwise_distance p=-1": lambda x, y, w: pk.pairwise_distance(x, w, -1),
    "cosine_similarity": lambda x, y, w: pk.cosine_similarity(x, w, eps=0),
    "kernel_matmul": lambda x, y, w: pk.kernel_matmul(x, y, y, pk.Matern(w)),
    "polynomial kernel_matmul": lambda x, y, w: pk.kernel_matmul(x, y, y, KERNELS["Polynomial"](w)),
    "kernel_logsumexp": lambda x, y, w: pk.kernel_logsumexp(x, y, KERNELS["RBF"](w), bias=y[:, 0]),
    "kernel_logsumexp of a product": lambda x, y, w: pk.kernel_logsumexp(x, y, KERNELS["product"](w)),
    "mmd2 of a product": lambda x, y, w: pk.mmd2(x[:, None], y, KERNELS["product"](w)),
    "diag": lambda x, y, w: KERNELS["growing product"](w).diag(x) + KERNELS["product"](w).diag(x),
    "mmd2": lambda x, y, w: pk.mmd2(x[:, None], y, KERNELS["RBF"](w), y_weights=y[:, 0]),
}


def points(n, m, d):
    return torch.rand(n, d) + 0.1, torch.rand(m, d) + 0.1, torch.rand(d) + 0.5


def padded(rows, padding):
    return torch.cat([torch.full_like(rows[:1], padding), rows])


def gradients(call, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    result = call(*leaves)
    upstream = torch.arange(result.numel()).cos().view_as(result)
    return torch.autograd.grad(result, leaves, upstream, materialize_grads=True)


def assert_same(found, expected):
    for actual, true in zip(found, expected, strict=True):
        extra = len(actual) - len(true)
        assert not actual[:extra].any()
        assert_close(actual[extra:], true, rtol=0, atol=1e-4 * max(true.abs().max(), 1))


@pytest.mark.parametrize("shape", [(3, 2, 5), (30, 40, 3)])
@pytest.mark.parametrize("name", MATRICES)
def test_matrices(engine, name, shape):
    call, (x, y, w) = MATRICES[name], points(*shape[:2], 2 if name == "haversine" else shape[2])
    between, within = gradients(call, x, y, w), gradients(lambda x, w: call(x, x, w), x, w)
    for padding in PADDINGS[: 4 if name == "haversine" else 5]:
        x_padded, y_padded = padded(x, padding), padded(y, padding)
        assert_same(gradients(lambda *inputs: call(*inputs)[1:, 1:], x_padded, y_padded, w), between)
        assert_same(gradients(lambda x, w: call(x, x, w)[1:, 1:], x_padded, w), within)


@pytest.mark.parametrize("name", ["euclidean", "cosine", "RBF"])
def test_wide_points_over_many_tiles(isa, threads, name):
    call, (x, y, w) = (lambda x, y: MATRICES[name](x, y, 3 * w[:1] if name == "RBF" else None)), points(140, 300, 100)
    for padding in PADDINGS:
        found = gradients(lambda x, y: call(x, y)[1:, 1:], padded(x, padding), padded(y, padding))
        assert_same(found, gradients(call, x, y))


@pytest.mark.parametrize("shape", [(3, 2, 5), (30, 40, 3)])
@pytest.mark.parametrize("name", BY_ROW)
def test_results_by_row(engine, name, shape):
    call, (x, y, w) = BY_ROW[name], points(*shape)
    expected = gradients(call, x, y, w)
    for padding in PADDINGS:
        assert_same(gradients(lambda *inputs: call(*inputs)[1:], padded(x, padding), y, w), expected)


def test_the_plainest_cases(engine):
    x = torch.tensor([[0.0, 0], [1, 0], [0, 1]], requires_grad=True)
    pk.cdist(x, metric="cosine")[1, 2].backward()
    assert x.grad.tolist() == [[0, 0], [0, -1], [-1, 0]]
    x = torch.tensor([[0.0, 0], [3, 4], [math.nan, 0]], requires_grad=True)
    pk.cdist(x)[0, 1].backward()
    assert_close(x.grad, torch.tensor([[-0.6, -0.8], [0.6, 0.8], [0, 0]]))
    y = torch.tensor([[0.0], [5]], requires_grad=True)
    pk.knn(torch.tensor([[4], [INF]]), y).distances[0].backward()
    assert y.grad.tolist() == [[0], [1]]


@pytest.mark.parametrize("name", ["euclidean", "cosine", "minkowski", "RBF", "Polynomial"])
def test_a_nan_that_counts_still_shows(engine, name):
    x, y, w = points(3, 20, 4)
    of_x, of_y, of_w = gradients(MATRICES[name], padded(x, math.nan), y, w)
    assert of_x[0].isnan().all() and of_x[1:].isfinite().all() and of_y.isnan().all() and of_w[0].isnan()


def batched_cotangents(loss):
    def gradient(x):
        return torch.autograd.grad(loss(x.requires_grad_()), x, torch.ones(2), is_grads_batched=True)[0][1]

    return gradient


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


DERIVATIVES = {
    "grad": func.grad,
    "vmap of grad": lambda loss: lambda x: func.vmap(func.grad(loss))(x[None])[0],
    "batched cotangents": batched_cotangents,
    "grad of grad": lambda loss: func.grad(lambda x: func.grad(loss)(x).square().sum()),
    "jvp of grad": lambda loss: lambda x: func.jvp(func.grad(loss), (x,), (torch.ones_like(x),))[1],
    "compiled": lambda loss: lambda x: gradients(compiled(loss), x)[0],
    "compiled grad": lambda loss: compiled(func.grad(loss)),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", ["euclidean", "cosine", "kernel_matmul", "kernel_logsumexp"])
def test_in_every_mode(name, derivative):
    torch.compiler.reset()
    call, (x, y, w) = (MATRICES | BY_ROW)[name], points(3, 4, 3)
    inputs = torch.cat([x, y, w[None]])

    def loss(skipped):
        return lambda rows: call(rows[:-5], rows[-5:-1], rows[-1])[skipped:].square().sum()

    found = DERIVATIVES[derivative](loss(1))(padded(inputs, math.nan))
    expected = (func.grad if "compiled" in derivative else DERIVATIVES[derivative])(loss(0))(inputs)
    assert_same([found], [expected])


@pytest.mark.parametrize("derivative", [name for name in DERIVATIVES if "compiled" not in name])
def test_a_product_in_every_eager_mode(derivative):
    test_in_every_mode("mmd2 of a product", derivative)


@pytest.mark.parametrize("name", ["euclidean", "minkowski"])
def test_an_infinite_distance_that_counts_still_shows(engine, name):
    """Mixed precision skips a step only if its gradients are not finite."""
    x, y, w = points(3, 20, 4)
    for call in (MATRICES[name], BY_ROW["knn"]):
        assert gradients(call, padded(x, INF), y, w)[0][0].isnan().all()


def test_a_square_that_overflows_spares_the_weights(engine):
    x, w = torch.tensor([[0], [3], [1e200]], dtype=torch.float64), torch.ones(1, requires_grad=True)
    pk.cdist(x, metric="sqeuclidean", w=w)[0, 1].backward()
    assert w.grad == 9
    ignored = torch.tensor([0.0, 1], requires_grad=True)
    assert_close(pk.pdist(torch.tensor([[1e20, 1], [0, 4]]), w=ignored), torch.tensor([3.0]))


@pytest.mark.parametrize("name", ["cosine", "correlation", "jensenshannon"])
def test_a_program_exported_without_gradients(name):
    class Distances(torch.nn.Module):
        def forward(self, x):
            return pk.cdist(x, metric=name)

    x = points(3, 0, 4)[0]
    program = torch.export.export(Distances(), (padded(x, 1.0),)).module()
    for padding in PADDINGS:
        assert_same(gradients(lambda x: program(x)[1:, 1:], padded(x, padding)), gradients(Distances(), x))
