"""What runs on a GPU outside the Triton kernels, at sizes of several chunks or panels, against float64."""

import math
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import pairkit as pk
import pairkit.distributed
from pairkit.packed import _layout

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

DEVICE = "cuda"
FLOATS = [torch.float32, torch.float64]


def normal(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def positive_definite(*shape, dtype):
    """Its condition number is about 5."""
    root = normal(*shape, shape[-1])
    return (root @ root.mT / shape[-1] + torch.eye(shape[-1], device=DEVICE)).to(dtype)


def assert_near(actual, expected, epsilons):
    bound = epsilons * torch.finfo(actual.dtype).eps * expected.abs().max().item()
    assert_close(actual.double(), expected, rtol=0, atol=bound)


@contextmanager
def waiting(most):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(waits) <= most, [f"{wait.filename}:{wait.lineno}" for wait in waits]


def peak_bytes(call):
    call()  # the libraries allocate their workspaces once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.fixture
def tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(5,), (4097,), (3, 2500), (40, 500)], ids=str)
def test_packed_linear_algebra(tf32, shape, dtype):
    matrix, b = pk.PackedSymmetric.from_dense(positive_definite(*shape, dtype=dtype)), normal(*shape, 3, dtype=dtype)
    dense, factor = matrix.to_dense().double(), matrix.cholesky()
    lower = torch.linalg.cholesky(dense)
    # The roundings of a sum of n terms add up as a random walk.
    epsilons = 64 + 2 * shape[-1] ** 0.5
    assert_near(factor.lower(), lower, epsilons)
    assert_near(factor.solve(b), torch.cholesky_solve(b.double(), lower), epsilons)
    assert_near(factor.inverse().to_dense(), torch.cholesky_inverse(lower), epsilons)
    assert_near(factor.logdet(), 2 * lower.diagonal(0, -2, -1).log().sum(-1), epsilons)
    assert_near(matrix @ b, dense @ b.double(), epsilons)


def test_the_failing_minor():
    dense = positive_definite(4097, dtype=torch.float32)
    dense[3000, 3000] = -1
    with pytest.raises(torch.linalg.LinAlgError, match="order 3001 "):
        pk.PackedSymmetric.from_dense(dense).cholesky()


def test_packed_waits_and_scratch():
    matrix, b = pk.PackedSymmetric.from_dense(positive_definite(10_000, dtype=torch.float32)), normal(10_000)
    with waiting(1):
        factor = matrix.cholesky()
    with waiting(0):
        factor.solve(b), factor.logdet(), factor.inverse()
    assert peak_bytes(matrix.cholesky) < 1.2 * matrix.data.nbytes
    assert peak_bytes(factor.inverse) < 1.2 * matrix.data.nbytes


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("n", [1000, 4097], ids=["dense", "several panels"])
def test_the_likelihood(n, dtype):
    assert (n > _layout.panel_width(normal(n), n)) == (n == 4097)
    given = [normal(n, 3), normal(n), 1 + normal(3).abs(), 1 + normal(()).abs()]
    x, y, lengthscale, noise = ours = [tensor.to(dtype).requires_grad_() for tensor in given]
    value = pk.gp_log_likelihood(x, y, pk.RBF(lengthscale), noise)
    x, y, lengthscale, noise = wide = [tensor.detach().double().requires_grad_() for tensor in ours]
    squares = ((x[:, None] - x) / lengthscale).square().sum(-1)
    lower = torch.linalg.cholesky((-squares / 2).exp() + noise.expand(n).diag())
    fit = y @ torch.cholesky_solve(y[:, None], lower)[:, 0]
    expected = -(fit + n * math.log(2 * math.pi)) / 2 - lower.diagonal().log().sum()
    results = (value, *torch.autograd.grad(value, ours)), (expected, *torch.autograd.grad(expected, wide))
    for actual, wanted in zip(*results, strict=True):
        # The condition number is below 2n, and costs that many roundings.
        bound = (32 + 2 * n) * torch.finfo(dtype).eps * (1 + wanted.abs().max().item())
        assert_close(actual.double(), wanted, rtol=0, atol=bound)


def test_a_metric_without_a_kernel():
    x, y = normal(1500, 16).requires_grad_(), normal(1100, 16).requires_grad_()
    upstream = normal(1500, 1100)

    def ours():
        value = pk.cdist(x, y, metric="canberra")
        return value, torch.autograd.grad(value, (x, y), upstream)

    expected = ((x[:, None] - y).abs() / (x[:, None].abs() + y.abs())).sum(-1)
    with waiting(0):
        results = ours()
    assert_close(results, (expected, torch.autograd.grad(expected, (x, y), upstream)))
    assert peak_bytes(ours) < 512 * 2**20
    assert torch.equal(pk.knn(x, y, 3, metric="canberra").indices, expected.topk(3, largest=False).indices)


def test_the_condensed_form():
    condensed = normal(3000 * 2999 // 2)
    square, (i, j) = pk.squareform(condensed), torch.triu_indices(3000, 3000, 1, device=DEVICE)
    assert torch.equal(square[i, j], condensed) and torch.equal(square, square.T)
    assert torch.equal(pk.condense(square), condensed)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_permutation_test(tf32, dtype):
    x, y = normal(2500, 3, dtype=dtype), normal(2100, 3, dtype=dtype) + 0.03

    def run(x, y):
        return pk.mmd_test(x, y, pk.RBF(), permutations=199, generator=torch.Generator().manual_seed(0))

    result, expected = run(x, y), run(x.cpu().double(), y.cpu().double())
    assert result.statistic.item() == pytest.approx(expected.statistic.item(), abs=torch.finfo(dtype).eps / 16)
    assert result.pvalue.item() == pytest.approx(expected.pvalue.item())


@pytest.fixture
def nccl(monkeypatch):
    if not dist.is_nccl_available():
        pytest.skip("needs NCCL")
    for name, value in (("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("NCCL_NET_PLUGIN", "none")):
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=30))
    yield
    dist.destroy_process_group()


def test_a_group_of_one_on_nccl(nccl):
    x, y, v = (normal(*shape).requires_grad_() for shape in ((70, 3), (50, 3), (50, 2)))

    def results(module):
        product, distance = module.kernel_matmul(x, y, v, pk.RBF()), module.mmd2(x, y, pk.RBF())
        gradients = torch.autograd.grad(product.square().sum() + distance, (x, y, v))
        return product, distance, gradients, tuple(module.knn(x.detach(), y.detach(), 3))

    # The Triton kernels have their own tests, and take seconds to compile.
    with pk.backend("torch"):
        assert_close(results(pk.distributed), results(pk))
    weights = torch.tensor([0.0, 2.0, 0.0, 1.0], device=DEVICE)
    assert set(pk.distributed.choice(weights, 200).tolist()) == {1, 3}
    assert sorted(pk.distributed.choice(weights, 2, replace=False).tolist()) == [1, 3]
    with pytest.raises(ValueError, match="on rank 0, v has shape"):
        pk.distributed.kernel_matmul(x, y, v[:7], pk.RBF())
