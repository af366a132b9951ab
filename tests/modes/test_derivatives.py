"""Autograd and torch.func, to third order, against the naive formulas."""

import pytest
import torch
from operations import inputs
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pairkit as pk

ALL = (0, 1, 2)


def loss_of(function):
    # The last term keeps every input in the graph.
    return lambda x, y, w: function(x, y, w).sin().sum() + (x.sum() * y.sum() * w.sum()) ** 3 * 1e-4


def stacked(tensor):
    return torch.stack([tensor, 1.1 * tensor, 1.3 * tensor])


def third_order(f, *args):
    args = [arg.clone().requires_grad_() for arg in args]
    loss = loss_of(f)(*args)
    for _ in range(3):
        gradients = torch.autograd.grad(loss, args, create_graph=True)
        loss = sum(gradient.tanh().sum() for gradient in gradients)
    return gradients


def dual_numbers(f, *args):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss_of(f)(*(forward_ad.make_dual(arg, arg.cos()) for arg in args))).tangent


def dual_cotangent(f, *args):
    args = [arg.clone().requires_grad_() for arg in args]
    loss = loss_of(f)(*args)
    with forward_ad.dual_level():
        gradients = torch.autograd.grad(loss, args, forward_ad.make_dual(loss.detach(), loss.detach()))
        return [forward_ad.unpack_dual(gradient).tangent for gradient in gradients]


def checkpointed(f, *args, reentrant):
    args = [arg.clone().requires_grad_() for arg in args]
    checkpoint(loss_of(f), *args, use_reentrant=reentrant).backward()
    return [arg.grad for arg in args]


def backward_through_vmap(f, x, y, w):
    y, w = y.clone().requires_grad_(), w.clone().requires_grad_()
    return torch.autograd.grad(func.vmap(loss_of(f), (0, None, None))(stacked(x), y, w).sum(), (y, w))


def gradient_norm(f):
    return lambda *args: sum(g.square().sum() for g in func.grad(loss_of(f), ALL)(*args))


MODES = {
    "vmap": lambda f, *args: func.vmap(f)(*map(stacked, args)),
    "vmap of one input": lambda f, x, y, w: func.vmap(f, (1, None, None))(stacked(x).movedim(0, 1), y, w),
    "nested vmap": lambda f, x, y, w: func.vmap(func.vmap(f, (0, None, None)), (None, None, 0))(
        stacked(x), y, stacked(w)
    ),
    "grad": lambda f, *args: func.grad(loss_of(f), ALL)(*args),
    "per-sample grad": lambda f, x, y, w: func.vmap(func.grad(loss_of(f), ALL), (0, None, None))(stacked(x), y, w),
    "per-sample grad of grad": lambda f, x, y, w: func.vmap(func.grad(gradient_norm(f), ALL), (0, None, None))(
        stacked(x), y, w
    ),
    "backward through vmap": backward_through_vmap,
    "vjp called later": lambda f, *args: func.vjp(f, *args)[1](f(*args)),
    "jvp": lambda f, *args: func.jvp(f, args, tuple(arg.cos() for arg in args)),
    "jacrev": lambda f, *args: func.jacrev(f, ALL)(*args),
    "jacfwd": lambda f, *args: func.jacfwd(f, ALL)(*args),
    "hessian": lambda f, *args: func.hessian(loss_of(f), ALL)(*args),
    "jacrev of jacrev": lambda f, *args: func.jacrev(func.jacrev(loss_of(f), ALL), ALL)(*args),
    "jacfwd of jacfwd": lambda f, *args: func.jacfwd(func.jacfwd(loss_of(f), ALL), ALL)(*args),
    "jacrev of jacfwd": lambda f, *args: func.jacrev(func.jacfwd(loss_of(f), ALL), ALL)(*args),
    "vectorised hessian": lambda f, *args: torch.autograd.functional.hessian(loss_of(f), args, vectorize=True),
    "functionalize": lambda f, *args: func.functionalize(f)(*args),
    "third order": third_order,
    "dual numbers": dual_numbers,
    "dual cotangent": dual_cotangent,
    "checkpoint": lambda f, *args: checkpointed(f, *args, reentrant=False),
    "reentrant checkpoint": lambda f, *args: checkpointed(f, *args, reentrant=True),
}


@pytest.mark.parametrize("mode", MODES)
def test_mode(operation, mode):
    args = inputs()
    assert_close(MODES[mode](operation.ours, *args), MODES[mode](operation.naive, *args))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_gradcheck(operation, backend):
    args = inputs(requires_grad=True)
    # Forward mode and batched gradients take the formulas on every back end, so once is enough.
    every = backend == "cpu"
    with pk.backend(backend):
        assert_close(operation.ours(*args), operation.naive(*args))
        assert torch.autograd.gradcheck(
            operation.ours,
            args,
            check_forward_ad=every,
            check_batched_grad=every,
            check_batched_forward_grad=every,
            fast_mode=True,
        )
        assert torch.autograd.gradgradcheck(
            operation.ours, args, check_fwd_over_rev=every, check_batched_grad=every, fast_mode=True
        )


def test_an_invalid_parameter_that_cannot_be_checked_has_a_nan_gradient():
    x, lengthscales = torch.randn(4, 2), torch.tensor([1.0, -1.0])
    gradients, values = func.vmap(func.grad_and_value(lambda size: pk.RBF(size)(x).sum()))(lengthscales)
    assert gradients.isnan().tolist() == values.isnan().tolist() == [False, True]


def test_editing_the_result_in_place(operation):
    args = inputs(requires_grad=True)
    ours, expected = operation.ours(*args).mul_(3).sum(), 3 * operation.naive(*args).sum()
    assert_close(*(torch.autograd.grad(loss, args, materialize_grads=True) for loss in (ours, expected)))
