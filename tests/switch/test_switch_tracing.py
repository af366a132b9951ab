"""accelerate() under TorchScript, torch.compile and torch.export."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from switch_cases import FORWARDS_OF_ALL_FOUR, all_formulas, all_four, cosine, distances, is_accelerated, norm, points
from torch import func
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import pairkit as pk

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:.*LeafSpec")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class AllFour(torch.nn.Module):
    def forward(self, x, y):
        return all_four(x, y)


def with_gradients(function, inputs):
    values = function(*inputs)
    return values, torch.autograd.grad(sum(value.sin().sum() for value in values), inputs)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_holds_torchs_operators_and_follows_the_switch(how, native_calls):
    inputs, file = points(requires_grad=True), io.BytesIO()
    expected = with_gradients(all_formulas, inputs)
    with pk.accelerate():
        module = torch.jit.script(AllFour()) if how == "script" else torch.jit.trace(AllFour(), inputs)
        assert "pairkit" not in str(module.inlined_graph) and "aten::cdist" in str(module.inlined_graph)
        torch.jit.save(module, file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
        # The executor optimises a graph after its first runs.
        for _ in range(3):
            native_calls.clear()
            assert_close(with_gradients(loaded, inputs), expected)
            assert native_calls.count("forward") == FORWARDS_OF_ALL_FOUR
    native_calls.clear()
    assert_close(with_gradients(loaded, inputs), expected)
    assert not native_calls


@pytest.mark.parametrize(("backend", "dynamic"), [("eager", False), ("aot_eager", True)])
def test_compile(backend, dynamic, accelerated, native_calls):
    compiled, inputs = torch.compile(all_four, fullgraph=True, backend=backend, dynamic=dynamic), points()
    inputs = [x.requires_grad_() for x in inputs]
    assert_close(with_gradients(compiled, inputs), with_gradients(all_formulas, inputs))
    assert native_calls.count("forward") == native_calls.count("backward") == FORWARDS_OF_ALL_FOUR


def test_compile_in_inference_mode(accelerated, native_calls):
    with torch.inference_mode():
        inputs = points()
        assert_close(torch.compile(all_four, fullgraph=True, backend="aot_eager")(*inputs), all_formulas(*inputs))
    assert native_calls.count("forward") == FORWARDS_OF_ALL_FOUR


def test_compile_with_transforms(accelerated):
    def transformed(distance):
        return lambda x, y: (func.vmap(distance)(x, y), func.grad(lambda a: distance(a, y[0]).sin().sum())(x[0]))

    inputs = points(3)
    compiled = torch.compile(transformed(torch.cdist), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), transformed(distances)(*inputs))


def test_compile_with_rows_that_depend_on_the_data(accelerated):
    def chosen(distance, x, y):
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        return distance(x[rows], y[rows]), distance(x[rows], y[:1])

    inputs = points()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(chosen, fullgraph=True, backend="aot_eager")
        assert_close(compiled(F.pairwise_distance, *inputs), chosen(lambda x, y: norm(x - y + 1e-6), *inputs))


def test_compile_leaves_the_rest_to_torch(accelerated, native_calls):
    (x, y), compiled = points(), torch.compile(lambda a, b: F.cosine_similarity(a, b), backend="aot_eager")
    assert_close(compiled(x, y.float()), cosine(x, y.float().double()))
    assert_close(compiled(TwoTensor(x, x), y).a, cosine(x, y))
    assert not native_calls


def test_dynamo_does_not_compile_the_kernels(accelerated):
    graphs, inputs = [], points()
    skipped = torch.compiler.disable(lambda x, y: F.pairwise_distance(x, y), recursive=False)
    compiled = torch.compile(lambda x, y: skipped(x, y), backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(compiled(*inputs), all_formulas(*inputs)[2])
    assert not graphs


def test_inductor_forward_and_backward(cpp_compiler, accelerated, native_calls):
    inputs, upstream = points(2, requires_grad=True), torch.randn(2, 6, 6, dtype=torch.float64)
    result, expected = torch.compile(lambda x, y: torch.cdist(x, y, 3), fullgraph=True)(*inputs), distances(*inputs, 3)
    assert_close(result, expected)
    assert_close(torch.autograd.grad(result, inputs, upstream), torch.autograd.grad(expected, inputs, upstream))
    assert native_calls == ["forward", "backward"]


def test_inductors_caches_keep_the_two_apart(cpp_compiler, tmp_path, monkeypatch, native_calls):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters, inputs = torch._dynamo.utils.counters, points()

    def compile_again():
        torch.compiler.reset()
        native_calls.clear()
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        assert_close(torch.compile(lambda x, y: torch.cdist(x, y), fullgraph=True)(*inputs), distances(*inputs))
        return "pairkit" if native_calls else "torch", counters["aot_autograd"]["autograd_cache_hit"] > hits

    assert compile_again() == ("torch", False)
    with pk.accelerate(), ThreadPoolExecutor(1) as other:
        assert other.submit(compile_again).result() == ("pairkit", False)
        assert compile_again() == ("pairkit", True)
    assert compile_again() == ("torch", True)


def test_a_users_cache_tag_is_kept():
    with torch.compiler.config.patch(cache_key_tag="mine"):
        with pk.accelerate():
            assert torch.compiler.config.cache_key_tag == f"mine+pairkit-{pk.__version__}"
        assert torch.compiler.config.cache_key_tag == "mine"


def operators(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_torchs_program(strict, native_calls):
    inputs, file = tuple(points()), io.BytesIO()
    stock = torch.export.export(AllFour(), inputs, strict=strict)
    with pk.accelerate():
        program = torch.export.export(AllFour(), inputs, strict=strict)
        assert operators(program) == operators(stock)
        torch.export.save(program, file)
        assert_close(program.module()(*inputs), all_formulas(*inputs))
        assert native_calls.count("forward") == FORWARDS_OF_ALL_FOUR
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), all_formulas(*inputs))


@pytest.mark.parametrize("table", [None, {}], ids=["core", "functional"])
def test_decompositions_give_torchs_program(table):
    program = torch.export.export(AllFour(), tuple(points()))
    with pk.accelerate():
        lowered = program.run_decompositions(table)
        assert is_accelerated()
    assert operators(lowered) == operators(program.run_decompositions(table))
