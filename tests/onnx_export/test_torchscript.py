"""TorchScript cannot script a direct call, but it can trace one."""

import io

import pytest
import torch

import pairkit as pk

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit"),
]


def distances(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return pk.cdist(x, y)


def kernel_values(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return pk.RBF(0.7)(x, y)


@pytest.mark.parametrize("function", [distances, kernel_values])
def test_a_direct_call_cannot_be_scripted(function):
    with pytest.raises((RuntimeError, torch.jit.frontend.FrontendError)):
        torch.jit.script(function)


@pytest.mark.parametrize("function", [distances, kernel_values])
def test_a_trace_holds_the_operator_and_takes_other_rows(function):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, (torch.randn(4, 3), torch.randn(5, 3))), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "pairkit::operation" in str(loaded.graph)
    x, y = torch.randn(9, 3), torch.randn(2, 3)
    assert torch.equal(loaded(x, y), function(x, y))


def test_a_traced_squareform_refuses_another_length():
    traced = torch.jit.trace(lambda flat: pk.squareform(flat), torch.rand(6))
    flat = torch.rand(6)
    assert torch.equal(traced(flat), pk.squareform(flat))
    with pytest.raises(RuntimeError, match="unflatten"):
        traced(torch.rand(10))


def test_the_check_for_a_trace_breaks_no_compiled_graph():
    compiled, flat = torch.compile(lambda flat: pk.squareform(flat), backend="eager", fullgraph=True), torch.rand(6)
    assert torch.equal(compiled(flat), pk.squareform(flat))
