"""Each piece of torch's private state that `_dispatch/modes.py` reads. A new torch that changes one fails here."""

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pairkit._dispatch import modes

X = torch.ones(2, 3)


def _dual(f):
    with forward_ad.dual_level():
        f(forward_ad.make_dual(X, X))


def _counted(f):
    with FlopCounterMode(display=False):
        f(X)


def _hooked(f):
    with torch.autograd.graph.save_on_cpu():
        f(X)


def _batched_cotangents(f):
    y = X.clone().requires_grad_() * 2
    y.register_hook(f)
    torch.autograd.grad(y * 2, y, X[None], is_grads_batched=True)


CONTEXTS = {
    "eager": lambda f: f(X),
    "vmap": lambda f: func.vmap(f)(X),
    "grad": lambda f: func.grad(lambda x: f(x).sum())(X),
    "vmap of grad": lambda f: func.vmap(func.grad(lambda x: f(x).sum()))(X),
    "jvp": lambda f: func.jvp(f, (X,), (X,)),
    "jvp of vmap": lambda f: func.jvp(func.vmap(f), (X,), (X,)),
    "functionalize": lambda f: func.functionalize(f)(X),
    "dual": _dual,
    "dispatch mode": _counted,
    "checkpoint": lambda f: checkpoint(f, X, use_reentrant=False),
    "offloading": _hooked,
    "batched cotangents": _batched_cotangents,
}
if hasattr(torch.jit, "trace"):
    CONTEXTS["jit trace"] = lambda f: torch.jit.trace(f, X, check_trace=False)
TRANSFORMS = {"vmap", "grad", "vmap of grad", "jvp", "jvp of vmap", "functionalize"}
FORWARD = {"jvp", "jvp of vmap", "dual"}
# Each question, and the contexts in which its answer is yes.
QUESTIONS = {
    "in_transform": (lambda x: modes.in_transform(), TRANSFORMS),
    "in_forward_mode": (lambda x: modes.in_forward_mode(), FORWARD),
    "may_have_tangents": (lambda x: modes.in_forward_mode() and modes.may_have_tangents([None, x]), FORWARD),
    "transforms_take_rules": (
        lambda x: modes.in_transform() and modes.transforms_take_rules(),
        {"vmap", "grad", "vmap of grad"},
    ),
    "is_observed": (lambda x: modes.is_observed(), {"dispatch mode", "jit trace"}),
    "not is_unwatched": (lambda x: not modes.is_unwatched(), TRANSFORMS | FORWARD | {"dispatch mode", "jit trace"}),
    "is_batched_cotangent": (modes.is_batched_cotangent, {"batched cotangents"}),
    "saved_tensors_are_hooked": (lambda x: modes.saved_tensors_are_hooked(), {"checkpoint", "offloading"}),
    # A functional wrapper has a storage, so routing asks about transforms first.
    "not is_plain": (lambda x: not modes.is_plain(x), TRANSFORMS - {"functionalize"} | {"batched cotangents"}),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("name", QUESTIONS)
def test_question(name):
    question, expected = QUESTIONS[name]
    answers = {}
    for context, enter in CONTEXTS.items():

        def ask(x, context=context):
            answers[context] = question(x)
            return x + 0

        enter(ask)
    assert answers == {context: context in expected for context in CONTEXTS}


def test_tensors_whose_memory_is_not_their_values():
    assert modes.is_plain(torch.nn.Parameter(X))
    unusual = [X.to("meta"), torch._neg_view(X), torch._efficientzerotensor(3), FakeTensorMode().from_tensor(X)]
    assert not any(map(modes.is_plain, unusual))


def test_below_autograd():
    x = X.clone().requires_grad_()
    with modes.below_autograd():
        assert not (x * 2).requires_grad
    assert (x * 2).requires_grad


def test_edit_count_sees_views_and_detached_aliases():
    x = torch.empty(3)
    alias = x.detach()
    assert modes.edit_count(alias) == 0
    x[1:].zero_()
    assert modes.edit_count(alias) == 1


@pytest.mark.parametrize("retained", [False, True])
def test_is_graph_retained(retained):
    y, seen = X.clone().requires_grad_() * 2, []
    y.register_hook(lambda _: seen.append(modes.is_graph_retained()))
    y.sum().backward(retain_graph=retained)
    assert seen == [retained]


def test_apply_outside_transforms():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, upstream: 2 * upstream)

    x = X.clone().requires_grad_()
    modes.apply_outside_transforms(Doubled)(x).sum().backward()
    assert torch.equal(x.grad, 2 * X)


def test_a_mask_is_read_through_every_transform():
    seen = []

    def look(x):
        seen.append((modes.is_nowhere(x > 1), modes.is_pulled_back(x)))
        return x.sum()

    torch.func.vmap(torch.func.grad(look))(torch.tensor([0.0, 1.0]))
    torch.func.vmap(look)(torch.tensor([0.0, 2.0]))
    assert seen == [(True, True), (False, False)]
    assert not modes.is_nowhere(torch.zeros(1, dtype=torch.bool, device="meta"))
