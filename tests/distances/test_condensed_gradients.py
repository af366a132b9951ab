"""The derivatives of squareform and condense, on matrices that take several panels."""

import pytest
import torch
from torch.testing import assert_close

import pairkit as pk


def scattered(flat, n):
    square = flat.new_zeros(*flat.shape[:-1], n, n)
    square[(..., *torch.triu_indices(n, n, 1))] = flat
    return square + square.mT


def pair(name, n, batch=()):
    """Our function, its oracle, and an input."""
    if name == "squareform":
        return pk.squareform, lambda flat: scattered(flat, n), torch.randn(*batch, n * (n - 1) // 2).double()
    return pk.condense, lambda square: square[(..., *torch.triu_indices(n, n, 1))], torch.randn(*batch, n, n).double()


@pytest.fixture(params=["squareform", "condense"])
def name(request):
    return request.param


@pytest.mark.parametrize(("n", "batch"), [(513, ()), (725, ()), (90, (5, 8)), (2, (70_000,)), (3, (100_000,))])
def test_three_orders(name, n, batch):
    ours, oracle, x = pair(name, n, batch)
    x.requires_grad_()
    weights = torch.randn_like(oracle(x))

    def derivatives(function):
        found = [function(x).mul_(weights) ** 3]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
        return found

    assert_close(derivatives(ours), derivatives(oracle))


def test_every_mode(name):
    ours, oracle, x = pair(name, 520)
    upstream = torch.randn(2, *oracle(x).shape).double()

    def derivatives(function):
        leaf = x.clone().requires_grad_()
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True) if function is ours else function
        return (
            torch.func.jvp(function, (x,), (x * x,)),
            torch.vmap(torch.func.vjp(function, x)[1])(upstream),
            torch.autograd.grad(function(leaf), leaf, upstream, is_grads_batched=True),
            torch.autograd.grad(compiled(leaf), leaf, upstream[0]),
        )

    assert_close(derivatives(ours), derivatives(oracle))


def test_nothing_is_kept_for_backward(name):
    ours, _, x = pair(name, 600)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        assert ours(x.requires_grad_()).requires_grad
    assert saved == []
