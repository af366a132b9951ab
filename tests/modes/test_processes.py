"""Python threads, DataLoader workers, Ctrl-C and imports."""

import faulthandler
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from operations import OPERATIONS, inputs
from processes import assert_ctrl_c_stops
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.data import DataLoader

import pairkit as pk


@pytest.fixture(autouse=True)
def _parallel_and_never_hung(set_threads):
    set_threads(2)
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def work(seed):
    """Large enough to take several threads."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, 500, 70, generator=generator, dtype=torch.float64)
    x.requires_grad_()
    results = [pk.cdist(x, y), pk.pdist(x, 1), pk.knn(x, y, 3).distances, pk.mmd2(x, y, pk.RBF(9.0))]
    gradients = [torch.autograd.grad(result.sum(), x)[0] for result in results]
    draws = pk.multinomial(y.abs(), 200, True, generator=generator)
    return [*(result.detach() for result in results), *gradients, draws]


def test_python_threads():
    expected = [work(seed) for seed in range(4)]
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[2]) as pool:
        assert_close(list(pool.map(work, [*range(4)] * 3)), expected * 3, rtol=0, atol=0)


def test_every_operation_from_python_threads():
    args = inputs(requires_grad=True)

    def evaluate(operation):
        result = operation.ours(*args)
        return result, torch.autograd.grad(result.sum(), args, materialize_grads=True)

    operations = [operation for operation in OPERATIONS.values() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(evaluate, operations)), list(map(evaluate, operations)), rtol=0, atol=0)


def test_forward_mode_on_another_thread_changes_nothing():
    expected = work(0)
    with forward_ad.dual_level(), ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[2]) as pool:
        assert_close(pool.submit(work, 0).result(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("start_method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
def test_data_loader_workers(start_method):
    expected = [work(seed) for seed in range(2)]
    loader = DataLoader(range(2), None, num_workers=1, collate_fn=work, multiprocessing_context=start_method)
    assert_close(list(loader), expected)


def repeated(*shape):
    return torch.ones(()).expand(shape)


def long_backward():
    _, pull_back = func.vjp(
        lambda x: pk.kernel_matmul(x, repeated(10**5, 1), repeated(10**5), pk.RBF()), repeated(50, 1)
    )
    return lambda: func.vmap(pull_back)(repeated(4 * 10**5, 50))


def on_the_torch_back_end():
    with pk.backend("torch"):
        pk.kernel_matmul(repeated(10**6, 1), None, repeated(10**6), pk.RBF())


# Each would take many minutes, in little memory.
LONG_CALLS = {
    "cdist": lambda: lambda: pk.cdist(repeated(4000, 10**6), repeated(4000, 10**6), 3),
    "pdist": lambda: lambda: pk.pdist(repeated(10**5, 20, 10**6), 1),
    "pairwise_distance": lambda: lambda: pk.pairwise_distance(repeated(10**7, 10**6), repeated(10**6)),
    "knn": lambda: lambda: pk.knn(torch.rand(10**6).unfold(0, 1000, 1), p=3),
    "mmd2": lambda: lambda: pk.mmd2(repeated(10**6, 1), repeated(10**6, 1), pk.Matern()),
    "backward": long_backward,
    "torch back end": lambda: on_the_torch_back_end,
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c(name):
    call, expected = LONG_CALLS[name](), work(0)
    assert_ctrl_c_stops(call)
    assert_close(work(0), expected, rtol=0, atol=0)


def test_import_and_first_calls_stay_light():
    script = """
import sys, torch
import pairkit as pk
x = torch.randn(9, 3, requires_grad=True)
for result in (
    pk.cdist(x), pk.cdist(x[None], x[:, None], metric="cosine"), pk.squareform(pk.pdist(x)), pk.pairwise_distance(x, x),
    pk.cosine_similarity(x, x), pk.knn(x).distances, pk.Matern(x[0].abs())(x), pk.mmd2(x[:4], x[4:]),
    pk.kernel_matmul(x, None, x, pk.RBF()), pk.kernel_logsumexp(x, None, pk.RBF()),
):
    result.sum().backward()
print(*{"torch._dynamo", "sympy", "triton", "scipy", "gpytorch"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout.split() == []


def test_every_thread_flushes_denormals_if_the_caller_does(isa):
    x, y = torch.rand(3000, 8) * 1e-39, torch.zeros(3000, 8)
    exact = pk.cdist(x, y, 1)
    assert torch.set_flush_denormal(True)
    try:
        flushed = pk.cdist(x, y, 1)
    finally:
        torch.set_flush_denormal(False)
    assert exact.all() and not flushed.any()
    assert torch.equal(pk.cdist(x, y, 1), exact)
