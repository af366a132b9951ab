"""The route that each of PyTorch's modes gets, and that pairs, packed matrices and sampling all ask for it."""

import gc
import weakref

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import pairkit as pk
from pairkit import _backends
from pairkit._dispatch import router
from pairkit._dispatch.router import route_of
from pairkit._engine import entry
from pairkit.sampling import _draws

X = torch.ones(3, 3)


def _dual(f):
    with forward_ad.dual_level():
        f(forward_ad.make_dual(X, X))


def _counted(f):
    with FlopCounterMode(display=False):
        f(X)


# Each with the route of work that has a derivative, and of work that has none.
MODES = {
    "eager": (lambda f: f(X), "direct", "direct"),
    "autograd": (lambda f: f(X.clone().requires_grad_()), "autograd", "direct"),
    "no_grad": (lambda f: torch.no_grad()(f)(X.clone().requires_grad_()), "direct", "direct"),
    "vmap": (lambda f: func.vmap(f)(X), "transform", "operator"),
    "grad": (lambda f: func.grad(f)(X), "transform", "operator"),
    "jvp": (lambda f: func.jvp(f, (X,), (X,)), "formula", "operator"),
    "functionalize": (lambda f: func.functionalize(f)(X), "formula", "operator"),
    "dual": (_dual, "formula", "direct"),
    "dispatch mode": (_counted, "operator", "operator"),
    "meta": (lambda f: f(X.to("meta")), "operator", "operator"),
    "compile": (lambda f: torch.compile(f, backend="eager", fullgraph=True)(X), "operator", "operator"),
}


@pytest.mark.parametrize("mode", MODES)
def test_routes(mode):
    (enter, *expected), found = MODES[mode], []

    def ask(x):
        found.extend([route_of([x]), route_of([x], differentiable=False)])
        return x.sum()

    enter(ask)
    assert found == expected


@pytest.mark.parametrize(
    ("call", "operator"),
    [
        (lambda: pk.cdist(X), "operation"),
        (lambda: pk.PackedSymmetric.from_dense(X), "packed"),
        (lambda: pk.choice(3, 2), "draw_uniform"),
        (lambda: pk.multinomial(X, 2), "draw_weighted"),
    ],
)
def test_all_work_follows_the_router(monkeypatch, call, operator):
    calls, original = [], getattr(torch.ops.pairkit, operator)
    monkeypatch.setattr(torch.ops.pairkit, operator, lambda *arguments: calls.append(1) or original(*arguments))
    call()
    assert not calls
    for module in (entry, _backends):
        monkeypatch.setattr(module, "admits_entry", lambda: False)
    for module in (router, _draws):
        monkeypatch.setattr(module, "route_of", lambda *arguments, **options: "operator")
    call()
    assert calls


LOSSES = {
    "weighted cdist": lambda x: pk.cdist(x, w=x[0].abs()),
    "kernel_matmul": lambda x: pk.kernel_matmul(x, None, x, pk.RBF()),
    "from_kernel": lambda x: pk.PackedSymmetric.from_kernel(x, pk.RBF()).data,
    "gp_log_likelihood": lambda x: pk.gp_log_likelihood(x, x[:, 0], pk.RBF(), 0.1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_backward_frees_the_inputs(name):
    x = torch.randn(300, 2, requires_grad=True) * 2
    loss, storage = LOSSES[name](x).sum(), weakref.ref(x.untyped_storage())
    del x
    assert storage() is not None
    loss.backward()
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("name", LOSSES)
def test_offloading_frees_the_inputs(name):
    leaf = torch.randn(300, 2, requires_grad=True)
    x = leaf + 0
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda copy: copy):
        loss, storage = LOSSES[name](x).sum(), weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is None
    assert torch.equal(*[torch.autograd.grad(value, leaf)[0] for value in (loss, LOSSES[name](leaf + 0).sum())])


def test_a_second_backward_needs_a_retained_graph():
    x = torch.randn(5, 2, requires_grad=True)
    loss = pk.cdist(x).sum()
    assert torch.equal(*[torch.autograd.grad(loss, x, retain_graph=retained)[0] for retained in (True, False)])
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_backward_that_failed_can_be_tried_again():
    x = torch.randn(5, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(pk.cdist(x).sum(), x)
    distances, values = pk.cdist(x), x.detach().clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        distances.backward(torch.ones(5, 5))
    x.untyped_storage().resize_(values.nbytes).copy_(values.untyped_storage())
    distances.backward(torch.ones(5, 5))
    assert torch.equal(x.grad, expected)
