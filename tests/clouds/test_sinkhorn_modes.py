"""sinkhorn_divergence in PyTorch's modes, against its own eager result."""

import pytest
import torch
from cloud_cases import sets_of, with_gradients
from sinkhorn_cases import agree, ours, weighted_pair
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import pairkit as pk

pytestmark = pytest.mark.filterwarnings("error:sinkhorn_divergence")


def test_weights_that_cannot_be_checked_give_nan():
    x, y, a, _ = weighted_pair()
    values = func.vmap(lambda weights: ours(x, y, weights))(torch.stack([a, -a, 0 * a]))
    assert values.isnan().tolist() == [False, True, True]


ALL = (0, 1, 2, 3)


def _by_dual_numbers(loss, *inputs):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(loss(*[forward_ad.make_dual(one, one.cos()) for one in inputs])).tangent


def _reentrant(loss, *inputs):
    copies = [tensor.detach().requires_grad_() for tensor in inputs]
    checkpoint(loss, *copies, use_reentrant=True).backward()
    return [copy.grad for copy in copies]


GRADIENTS = {
    "create_graph": lambda loss, *inputs: torch.autograd.grad(loss(*inputs), inputs, create_graph=True),
    "edited result": lambda loss, *inputs: torch.autograd.grad(loss(*inputs).add_(1), inputs),
    "grad": lambda loss, *inputs: func.grad(loss, ALL)(*inputs),
    "jacrev": lambda loss, *inputs: func.jacrev(loss, ALL)(*inputs),
    "jacfwd": lambda loss, *inputs: func.jacfwd(loss, ALL)(*inputs),
    "vectorised": lambda loss, *inputs: torch.autograd.functional.jacobian(loss, inputs, vectorize=True),
    "checkpoint": lambda loss, *inputs: torch.autograd.grad(checkpoint(loss, *inputs, use_reentrant=False), inputs),
    "reentrant checkpoint": _reentrant,
    "compile": lambda loss, *inputs: torch.autograd.grad(torch.compile(loss, backend="aot_eager")(*inputs), inputs),
}


def _plain(x, y, a, b):
    return ours(x, y, a, b, tol=None)


def _ragged(x, y, a, b):
    return ours(pk.Ragged(x, batch=[0, 0, 0, 1, 1, 1, 1]), y, a, b, tol=None).sum()


@pytest.mark.parametrize("loss", [_plain, _ragged])
@pytest.mark.parametrize("mode", GRADIENTS)
def test_gradients_in_each_mode(mode, loss):
    inputs = weighted_pair()
    agree(GRADIENTS[mode](loss, *inputs), torch.autograd.grad(loss(*inputs), inputs), 1e-14)


def test_tangents():
    inputs = weighted_pair()
    gradients = torch.autograd.grad(_plain(*inputs), inputs)
    expected = sum((gradient * tensor.cos()).sum() for gradient, tensor in zip(gradients, inputs, strict=True))
    agree(func.jvp(_plain, inputs, tuple(tensor.cos() for tensor in inputs))[1], expected, 1e-14)
    agree(_by_dual_numbers(_plain, *inputs), expected, 1e-14)


@pytest.mark.parametrize("loss", [_plain, _ragged])
def test_vmap_is_a_loop(loss):
    x, *rest = weighted_pair()
    xs = torch.stack([x, 3 * x], 1)
    values = torch.stack([loss(xs[:, at], *rest) for at in range(2)])
    expected = with_gradients(values, [xs])
    agree(with_gradients(func.vmap(loss, (1, None, None, None))(xs, *rest), [xs]), expected, 1e-14)
    agree(func.vmap(func.grad(loss), (1, None, None, None), 1)(xs, *rest)[:, 0], expected[1][:, 0], 1e-14)


class _Loss(torch.nn.Module):
    def forward(self, x, y):
        return pk.sinkhorn_divergence(x, y)


WITHOUT_VALUES = {
    "export": lambda x, y: torch.export.export(_Loss(), (x, y)),
    "functionalize": func.functionalize(_Loss()),
    "meta": lambda x, y: _Loss()(x.to("meta"), y.to("meta")),
}


def test_functionalize_is_named_around_forward_mode():
    points = torch.rand(4, 2), torch.rand(3, 2)
    with pytest.raises(RuntimeError, match=r"sinkhorn_divergence cannot run .*functionalize"):
        func.functionalize(lambda *sides: func.jvp(_Loss(), sides, sides))(*points)


@pytest.mark.parametrize("mode", WITHOUT_VALUES)
def test_a_mode_without_values_is_named(mode):
    with pytest.raises(RuntimeError, match=f"sinkhorn_divergence cannot run .*{mode}"):
        WITHOUT_VALUES[mode](torch.rand(4, 2), torch.rand(3, 2))


def test_a_sample_of_vmap_warns():
    x, y = torch.randn(2, 30, 2), torch.randn(20, 2)
    with pytest.warns(UserWarning, match="did not converge"):
        func.vmap(func.grad(lambda one: pk.sinkhorn_divergence(one, y, max_iterations=2)))(x)


def test_without_gradients(native_calls):
    inputs = weighted_pair()
    with torch.inference_mode():
        inferred = _plain(*inputs)
    assert "backward" not in native_calls and inferred == _plain(*inputs)


def _double_backward(x, y):
    return torch.autograd.grad(torch.autograd.grad(_of_points(x, y), x, create_graph=True)[0].sum(), y)


def _of_points(x, y):
    return ours(x, y, tol=None)


SECOND_ORDER = {
    "double backward": _double_backward,
    "jvp of jvp": lambda x, y: func.jvp(lambda z: func.jvp(_of_points, (z, y), (x, y))[1], (x,), (x,)),
    "hessian": func.hessian(_of_points),
    "functional hessian": lambda x, y: torch.autograd.functional.hessian(_of_points, (x, y)),
    **{
        f"{outer.__name__} in {place} of {inner.__name__}": outer(inner(_of_points), place)
        for outer in (func.jacrev, func.jacfwd)
        for inner in (func.jacrev, func.jacfwd)
        for place in (0, 1)
    },
}


@pytest.mark.parametrize("mode", SECOND_ORDER)
def test_a_second_derivative_raises(mode):
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        SECOND_ORDER[mode](*sets_of([3, 2]))
