"""accelerate() in eager code: what runs on pairkit, what stays with torch, and the handle."""

import math
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from switch_cases import CALLS, FORWARDS_OF_ALL_FOUR, all_formulas, all_four, distances, is_accelerated, points
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pairkit as pk
from pairkit import _native

each_call = pytest.mark.parametrize(("call", "formula"), CALLS.values(), ids=CALLS)


def test_handle():
    names = [f"aten::{name}" for name in ("cdist", "pdist", "pairwise_distance", "cosine_similarity", "add.Tensor")]
    stock = list(map(torch._C._dispatch_dump_table, names))
    assert not is_accelerated()
    first = pk.accelerate()
    assert is_accelerated() and torch._C._dispatch_dump_table(names[-1]) == stock[-1]
    with pk.accelerate():
        assert is_accelerated()
    assert is_accelerated()
    with pk.accelerate() as inner:
        inner.undo()
        assert not is_accelerated()
    assert is_accelerated()
    pk.accelerate().undo()
    assert not is_accelerated()
    first.undo()
    with pytest.raises(KeyError), pk.accelerate():
        raise KeyError
    assert not is_accelerated()
    assert list(map(torch._C._dispatch_dump_table, names)) == stock


@each_call
def test_values_and_two_derivatives(call, formula, accelerated, native_calls):
    def derivatives(function, inputs):
        value = function(*inputs)
        first = torch.autograd.grad(value.sin().sum(), inputs, create_graph=True)
        return value, first, torch.autograd.grad(sum(part.square().sum() for part in first), inputs)

    inputs = points(requires_grad=True)
    assert_close(derivatives(call, inputs), derivatives(formula, inputs))
    assert {"forward", "backward"} <= set(native_calls)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_modes_and_dtypes(mode, dtype, accelerated, native_calls):
    with mode():
        x, y = points(dtype=dtype)
        results = all_four(x, y)
    assert native_calls.count("forward") == FORWARDS_OF_ALL_FOUR
    # The loss rounds again after its distances.
    assert_close(results[:4], [value.to(dtype) for value in all_formulas(x.double(), y.double())[:4]])
    assert results[4].dtype is dtype


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_cuda(mode, accelerated):
    x, y = points()
    with mode(), torch.device("cuda"):
        assert is_accelerated()
        assert_close(all_four(x.cuda(), y.cuda()), all_formulas(x.cuda(), y.cuda()))


@pytest.mark.parametrize("name", ["cdist", "PairwiseDistance", "CosineSimilarity", "TripletMarginLoss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_torchs_dtypes(name, dtype, native_calls):
    (call, formula), (x, y) = CALLS[name], points(dtype=dtype)
    with torch.autocast("cpu"):
        stock = call(x, y)
        with pk.accelerate():
            result = call(x, y)
    assert "forward" in native_calls
    assert_close(result, formula(x.double(), y.double()).to(stock.dtype))


def test_the_same_tensor_twice_is_one_set(accelerated, monkeypatch):
    are_one = []
    monkeypatch.setattr(pk.switch, "cdist", lambda x1, x2, p: are_one.append(x1 is x2) or pk.cdist(x1, x2, p))
    x = torch.randn(70, 40, requires_grad=True) + 100
    result = torch.cdist(x, x)
    assert are_one == [True]
    assert torch.equal(result, result.T) and not result.diagonal().any()


def test_backward_after_undo(native_calls):
    inputs = points(requires_grad=True)
    with pk.accelerate():
        total = sum(part.sum() for part in all_four(*inputs))
    expected = sum(part.sum() for part in all_formulas(*inputs))
    assert_close(torch.autograd.grad(total, inputs), torch.autograd.grad(expected, inputs))
    assert "backward" in native_calls


@each_call
def test_vmap_and_grad_run_on_the_kernels(call, formula, accelerated, native_calls):
    x, y = points(3)
    assert_close(func.vmap(call)(x, y), func.vmap(formula)(x, y))
    assert 0 < len(native_calls) < len(x)

    def gradients(function):
        gradient = func.grad(lambda a, b: function(a, b).sin().sum(), (0, 1))
        return gradient(x[0], y[0]), func.vmap(gradient)(x, y)

    assert_close(gradients(call), gradients(formula))
    assert "backward" in native_calls


@pytest.mark.filterwarnings("ignore:`torch.jit")
@each_call
def test_forward_mode_and_functionalize(call, formula, accelerated):
    inputs, tangents = tuple(points()), tuple(points())
    expected = func.jvp(formula, inputs, tangents)
    assert_close(func.jvp(call, inputs, tangents), expected)
    with forward_ad.dual_level():
        assert_close(tuple(forward_ad.unpack_dual(call(*map(forward_ad.make_dual, inputs, tangents)))), expected)
    assert_close(func.functionalize(call)(*inputs), expected[0])


@each_call
def test_pairkits_formulas_do_not_come_back_to_the_switch(call, formula, accelerated, native_calls):
    inputs = points(requires_grad=True)
    with pk.backend("torch"):
        gradients = torch.autograd.grad(call(*inputs).sum(), inputs)
    assert_close(gradients, torch.autograd.grad(formula(*inputs).sum(), inputs))
    assert not native_calls


def test_checkpointing_under_a_dispatch_mode(accelerated, native_calls):
    inputs = points(requires_grad=True)
    with FlopCounterMode(display=False):
        gradients = torch.autograd.grad(checkpoint(torch.cdist, *inputs, use_reentrant=False).sum(), inputs)
    assert_close(gradients, torch.autograd.grad(distances(*inputs).sum(), inputs))
    assert "backward" in native_calls


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, lambda x: x.as_subclass(Tagged), lambda x: torch._neg_view(-x)])
def test_tensors_that_hold_their_own_values(wrap, accelerated, native_calls):
    x, y = points()
    results = all_four(wrap(x), y)
    assert native_calls.count("forward") == FORWARDS_OF_ALL_FOUR
    assert {type(result) for result in results} == {type(wrap(x) + 1)}
    assert_close([result.as_subclass(torch.Tensor) for result in results], all_formulas(x, y))


def test_a_subclass_that_dispatches_meets_only_torchs_operators(accelerated, native_calls):
    x, y = points()
    assert_close([result.b for result in all_four(TwoTensor(y, x), TwoTensor(x, y))], all_formulas(x, y))
    batch = TwoTensor(x[None], x[None])
    assert_close(func.vmap(F.cosine_similarity, (0, None))(batch, y).a[0], all_formulas(x, y)[3])
    assert not native_calls


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_vmap_over_a_nested_tensor(accelerated):
    x, y = points()
    results = func.vmap(F.cosine_similarity)(*[torch.nested.nested_tensor([z, z[:2]]) for z in (x, y)])
    assert_close(results.unbind(), [all_formulas(x, y)[3], all_formulas(x[:2], y[:2])[3]])


def test_meta_and_fake_tensors(accelerated):
    x, y = points()
    expected = [value.shape for value in all_formulas(x, y)]
    assert [value.shape for value in all_four(x.to("meta"), y.to("meta"))] == expected
    with FakeTensorMode() as mode:
        assert [value.shape for value in all_four(mode.from_tensor(x), mode.from_tensor(y))] == expected


X = torch.arange(12.0).reshape(3, 4).sin()
UNSERVED_PAIRS = {
    "integers": lambda: (X.long(), X.long()),
    "booleans": lambda: (X > 0, X > 0),
    "integers beside floats": lambda: (X.long(), X),
    "complex": lambda: (X * 1j, X * 1j),
    "float8": lambda: (X.to(torch.float8_e5m2),) * 2,
    "mixed dtypes": lambda: (X, X.double()),
    "mixed devices": lambda: (X.to("meta"), X),
    "sparse": lambda: (X.to_sparse(),) * 2,
    "sparse beside dense": lambda: (X, X.to_sparse()),
    "mkldnn": lambda: (X.to_mkldnn(),) * 2,
    "nested": lambda: (torch.nested.nested_tensor([X, X[:2]]),) * 2,
    "other widths": lambda: (X, X[:, :3]),
    "other batches": lambda: (X.expand(2, 3, 4), X.expand(3, 3, 4)),
    "no dimensions": lambda: (X[0, 0], X[1, 1]),
}
UNSERVED = {
    **{
        f"{function.__name__}, {name}": lambda function=function, pair=pair: function(*pair())
        for function in (torch.cdist, F.pairwise_distance, F.cosine_similarity)
        for name, pair in UNSERVED_PAIRS.items()
    },
    "cdist of vectors": lambda: torch.cdist(X[0], X),
    "cdist, p < 0": lambda: torch.cdist(X, X, -1),
    "cdist, p = nan": lambda: torch.cdist(X, X, math.nan),
    "cdist, unknown mode": lambda: torch.ops.aten.cdist(X, X, 2, 3),
    "pdist of a batch": lambda: F.pdist(X[None]),
    "pdist of a vector": lambda: F.pdist(X[0]),
    "pdist of integers": lambda: F.pdist(X.long()),
    "pdist, p < 0": lambda: F.pdist(X, -1),
    "pairwise_distance, p < 0": lambda: F.pairwise_distance(X, -X, -1),
    "pairwise_distance, infinite eps": lambda: F.pairwise_distance(X, X, eps=math.inf),
    "pairwise_distance, the largest of nothing": lambda: F.pairwise_distance(X[:, :0], X[:, :0], math.inf),
    "cosine_similarity, eps < 0": lambda: F.cosine_similarity(X, X, eps=-1),
    "cosine_similarity, no such dim": lambda: F.cosine_similarity(X, X, 2),
    "vmap, mixed dtypes": lambda: func.vmap(F.pairwise_distance)(X, X.double()),
    "vmap, too few dimensions": lambda: func.vmap(torch.cdist)(X, X),
    "grad, mixed dtypes": lambda: func.grad(lambda x: F.triplet_margin_loss(x, X.double(), -X.double()))(X),
    "grad, a loss of unequal ranks": lambda: func.grad(lambda x: F.triplet_margin_loss(x, X[0], -X))(X),
}


def outcome(call):
    try:
        result = call()
    except Exception as error:
        # Some messages go on to list the operator's kernels.
        return type(error), str(error).splitlines()[0]
    return result.dtype, result.layout, repr(result), result.is_meta or result.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("call", UNSERVED.values(), ids=UNSERVED)
def test_the_rest_goes_to_torch(call, mode, native_calls):
    with mode():
        stock = outcome(call)
        with pk.accelerate():
            assert outcome(call) == stock
    assert not native_calls


SHAPES = [(), (0,), (1,), (4,), (0, 4), (3, 0), (3, 1), (1, 4), (3, 4), (0, 3, 4), (2, 1, 4), (2, 3, 4)]


@pytest.mark.parametrize(
    "call",
    [
        torch.cdist,
        lambda x, y: F.pdist(x),
        *(lambda x, y, p=p: F.pairwise_distance(x, y, p, keepdim=p == 0) for p in (0, 2, math.inf)),
        *(lambda x, y, dim=dim: F.cosine_similarity(x, y, dim) for dim in (-1, 0, 1)),
    ],
)
def test_every_pair_of_shapes_as_in_torch(call):
    pairs = [(torch.randn(a).double(), torch.randn(b).double()) for a in SHAPES for b in SHAPES]

    def attempt(pair):
        try:
            return call(*pair)
        except (RuntimeError, IndexError) as error:
            return repr(error)

    stock = list(map(attempt, pairs))
    with pk.accelerate():
        for pair, expected in zip(pairs, stock, strict=True):
            if isinstance(expected, str):
                assert attempt(pair) == expected
            else:
                assert_close(attempt(pair), expected)


def test_a_failure_of_pairkit_is_not_hidden(accelerated, monkeypatch):
    monkeypatch.setattr(_native, "module", None)
    with pytest.raises(AttributeError, match="NoneType"):
        torch.cdist(X, X)


def test_it_holds_in_threads_that_already_run():
    with ThreadPoolExecutor(1) as other:
        assert not other.submit(is_accelerated).result()
        with pk.accelerate():
            assert other.submit(is_accelerated).result()
        handle = other.submit(pk.accelerate).result()
        assert is_accelerated()
        handle.undo()
        assert not other.submit(is_accelerated).result()


def test_undo_while_another_thread_is_inside_a_call(monkeypatch):
    entered, undone = threading.Event(), threading.Event()

    def waiting(*arguments):
        entered.set()
        assert undone.wait(60)
        return pk.cdist(*arguments)

    monkeypatch.setattr(pk.switch, "cdist", waiting)
    x, y = points()
    with ThreadPoolExecutor(1) as other:
        with pk.accelerate():
            result = other.submit(torch.cdist, x, y)
            assert entered.wait(60)
        undone.set()
        assert_close(result.result(), distances(x, y))


def test_switching_while_other_threads_call():
    (x, y), done = points(), threading.Event()
    expected = all_formulas(x, y)

    def keep_calling():
        while not done.is_set():
            assert all(map(torch.allclose, all_four(x, y), expected))

    with ThreadPoolExecutor(2) as others, warnings.catch_warnings(action="error"):
        callers = [others.submit(keep_calling) for _ in range(2)]
        try:
            for _ in range(30):
                with pk.accelerate():
                    assert is_accelerated()
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_a_process_stays_light_and_silent_and_may_exit_accelerated():
    script = """
import sys, torch
import pairkit as pk
pk.accelerate().undo()
pk.accelerate()
x = torch.randn(9, 3, requires_grad=True)
for result in torch.cdist(x, x), torch.pdist(x), torch.pairwise_distance(x, x), torch.cosine_similarity(x, x.double()):
    result.sum().backward()
print(*{"torch._dynamo", "torch._inductor", "sympy", "triton"} & set(sys.modules), end="")
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
