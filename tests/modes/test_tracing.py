"""Compilation, export, and tensors that are not plain."""

import numpy as np
import pytest
import torch
import torch._inductor.config
from operations import OPERATIONS, inputs
from scipy.spatial import distance
from torch import func
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import pairkit as pk


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def traceable(operation):
    if not operation.traceable:
        pytest.skip("its shapes depend on the data")
    return operation


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y, w):
        return self.function(x, y, w)


class Recorder(TorchDispatchMode):
    """Keeps the calls of pairkit's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pairkit":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def value_and_gradients(function, args):
    value = function(*args)
    return value, torch.autograd.grad(value.sin().sum(), args, materialize_grads=True)


def test_compile(operation):
    compiled = torch.compile(operation.ours, fullgraph=operation.traceable, backend="aot_eager")
    for n in (6, 9):
        args = inputs(requires_grad=True, n=n)
        torch._dynamo.maybe_mark_dynamic(args[0], 0)
        assert_close(value_and_gradients(compiled, args), value_and_gradients(operation.naive, args))


@pytest.mark.parametrize("name", ["cdist p=3", "pdist", "pairwise_distance", "knn", "kernel_matmul", "mmd2"])
def test_one_graph_serves_every_size(name):
    """`dynamic=True` makes every size and Python float a symbol, which takes three times as long to trace."""
    compiled = torch.compile(OPERATIONS[name].ours, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs(requires_grad=True, n=6))
    with torch.compiler.set_stance("fail_on_recompile"):
        args = inputs(requires_grad=True, n=70)
        assert_close(value_and_gradients(compiled, args), value_and_gradients(OPERATIONS[name].naive, args))


# Probing the CPU, and compiling vector headers for the glue between our operators, would take most of a minute.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_inductor(cpp_compiler):
    chosen = [OPERATIONS[name] for name in ("cdist p=2", "cdist p=inf", "cosine_similarity", "mmd2")]
    args = inputs(requires_grad=True)
    compiled = torch.compile(lambda *args: sum(op.ours(*args).sum() for op in chosen), fullgraph=True, dynamic=True)
    expected = value_and_gradients(lambda *args: sum(op.naive(*args).sum() for op in chosen), args)
    assert_close(value_and_gradients(compiled, args), expected)


TRANSFORMS = {
    "vmap": lambda f: lambda x, y, w: func.vmap(f, (0, None, None))(torch.stack([x, 2 * x]), y, w),
    "grad": lambda f: func.grad(lambda *args: f(*args).sum()),
    "jvp": lambda f: lambda *args: func.jvp(f, args, args),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("name", ["cdist p=2", "RBF"])
def test_transforms_with_tracing(name, transform):
    operation, args = OPERATIONS[name], inputs()
    expected = transform(operation.naive)(*args)
    assert_close(torch.compile(transform(operation.ours), fullgraph=True, backend="aot_eager")(*args), expected)
    assert_close(transform(torch.export.export(Module(operation.ours), args).module())(*args), expected)


UNREADABLE = {
    "vmap": lambda f, x: func.vmap(f)(x[None])[0],
    "grad": lambda f, x: func.vjp(f, x)[0],
    "compile": lambda f, x: torch.compile(f, fullgraph=True, backend="aot_eager")(x),
}


@pytest.mark.parametrize("mode", UNREADABLE.values(), ids=UNREADABLE)
def test_extreme_weights_that_cannot_be_read(mode):
    x, bound = torch.tensor([[0.0, 0], [1, 2], [2, 5]]), 32 * torch.finfo().eps
    for scale in (1e25, 1e-25, torch.tensor([1e37, 1e-37])):
        expected = distance.pdist((x * scale).double(), "seuclidean")
        np.testing.assert_allclose(mode(lambda x: pk.pdist(x, metric="seuclidean"), x * scale), expected, bound)
    found = mode(lambda x: pk.cdist(x, torch.tensor([[1e30, 1]]), w=torch.tensor([0.0, 1])), x)
    assert found.tolist() == [[1], [1], [4]]


def test_a_zero_weight_has_a_derivative_under_nested_transforms():
    x, y, w = torch.zeros(1, 2), torch.tensor([[2.0, 4]]), torch.tensor([1.0, 0])
    mapped = func.grad(lambda w: func.vmap(lambda w: pk.cdist(x, y, w=w))(w[None]).sum())
    nested = func.grad(lambda w: func.vjp(lambda x: pk.cdist(x, y, w=w), x)[0].sum())
    assert mapped(w).tolist() == nested(w).tolist() == [1, 4]


def test_export(traceable):
    program = torch.export.export(
        Module(traceable.ours), inputs(), dynamic_shapes=({0: torch.export.Dim.AUTO}, None, None)
    )
    for n in (8, 70):
        args = inputs(requires_grad=True, n=n)
        assert_close(value_and_gradients(program.module(), args), value_and_gradients(traceable.naive, args))


@pytest.fixture(scope="module")
def traced_kinds():
    return set()


def test_opcheck(operation, traced_kinds):
    with Recorder() as recorder:
        value_and_gradients(operation.ours, inputs(requires_grad=True))
    for op, (*settings, tensors) in recorder.calls:
        leaves = [tensor.detach().clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        # Tracing a derivative's own backward is covered by the forward operator's, and is slow.
        is_derivative = op is torch.ops.pairkit.operation.default and settings[-1]
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # test_compile traces every operation, so here once for each pair set and reduction, or routine, is enough.
        kind = op, *settings[0].split("; ")[:3:2]
        if not is_derivative and kind not in traced_kinds:
            traced_kinds.add(kind)
            checks.append("test_aot_dispatch_dynamic")
        results = torch.library.opcheck(op, (*settings, leaves), test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


def test_meta_and_fake_tensors(traceable):
    args = inputs(requires_grad=True)
    expected = traceable.naive(*args)
    with FakeTensorMode() as mode:
        fake = value_and_gradients(traceable.ours, [mode.from_tensor(arg) for arg in args])
    meta = value_and_gradients(traceable.ours, [arg.detach().to("meta").requires_grad_() for arg in args])
    for value, gradients in (fake, meta):
        assert (value.shape, value.dtype) == (expected.shape, expected.dtype)
        assert [gradient.shape for gradient in gradients] == [arg.shape for arg in args]


def test_autocast(operation):
    halves = inputs(torch.bfloat16)
    if operation is OPERATIONS["condense"]:
        pytest.skip("it only moves elements")
    with torch.autocast("cpu"):
        result = operation.ours(*halves)
    assert_close(result, operation.naive(*(half.double() for half in halves)).float())


def test_inference_mode(operation):
    with torch.inference_mode():
        args = inputs()
        assert_close(operation.ours(*args), operation.naive(*args))
    # Nothing made there may leak into a later graph.
    args = inputs(requires_grad=True)
    assert_close(value_and_gradients(operation.ours, args), value_and_gradients(operation.naive, args))


class Tagged(torch.Tensor):
    pass


def test_subclasses(traceable):
    args = inputs()
    tagged = traceable.ours(*(arg.as_subclass(Tagged) for arg in args))
    assert isinstance(tagged, Tagged)
    assert_close(tagged.as_subclass(torch.Tensor), traceable.naive(*args))
    both = traceable.ours(*(TwoTensor(arg, 2 * arg) for arg in args))
    assert_close((both.a, both.b), (traceable.naive(*args), traceable.naive(*(2 * arg for arg in args))))


def test_negative_bit(operation):
    def lazily_negated(tensor):
        return torch.complex(tensor, -tensor).conj().imag

    args = inputs(requires_grad=True)
    value, expected = operation.ours(*map(lazily_negated, args)), operation.naive(*args)
    assert lazily_negated(args[0]).is_neg()
    assert_close(value, expected)
    upstream = torch.randn_like(expected)
    gradients = torch.autograd.grad(operation.ours(*args), args, lazily_negated(upstream), materialize_grads=True)
    assert_close(gradients, torch.autograd.grad(expected, args, upstream, materialize_grads=True))


def test_forced_back_end_is_traced():
    compiled = torch.compile(pk.cdist, fullgraph=True, backend="aot_eager")
    x = torch.randn(40, 50)
    for name in ("cpu", "torch"):
        with pk.backend(name):
            assert torch.equal(compiled(x), pk.cdist(x))


def test_numpy_arguments_compile():
    def both(x, y):
        return pk.cdist(x, y, w=w), pk.cdist(x, y, w=[1.0, 2, 3])

    x, y, w = torch.randn(5, 3).double(), np.arange(12.0).reshape(4, 3), np.array([1.0, 2, 3])
    for found in torch.compile(both, fullgraph=True, backend="aot_eager")(x, y):
        np.testing.assert_allclose(found, distance.cdist(x, y, w=w), 1e-14)
