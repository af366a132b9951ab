"""Sums of many kernels: their memory, their grouping and their rounding."""

import sys
import weakref

import naive
import pytest
import torch
from torch.testing import assert_close

import pairkit as pk
from pairkit._kernels import passes
from pairkit.kernels import prepared


@pytest.mark.parametrize("tracked", [False, True])
def test_thirty_passes_take_two_matrices(monkeypatch, tracked):
    storages, alive, run = [], [], passes.run

    def watched(*arguments):
        values = run(*arguments)
        storages.append(weakref.ref(values.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return values

    monkeypatch.setattr(passes, "run", watched)
    x, lengthscales = torch.randn(100, 3).double(), (1 + torch.rand(30, 3).double()).requires_grad_(tracked)
    ours = sum(map(pk.RBF, lengthscales))(x)
    assert (len(alive), max(alive)) == (30, 2)
    assert ours.untyped_storage() is storages[0]()
    expected = sum(naive.rbf(x, x, lengthscale) for lengthscale in lengthscales)
    assert_close(ours, expected)
    if tracked:
        assert_close(*[torch.autograd.grad(value.square().sum(), lengthscales) for value in (ours, expected)])


@pytest.mark.parametrize("shapes", [[(), (3,)], [(3,), ()], [(2, 1), (3,), ()]], ids=str)
def test_passes_of_different_batch_shapes(shapes):
    x, lengthscales = (
        torch.randn(100, 2).double(),
        [(1 + torch.rand(*shape, 1, 2).double()).requires_grad_() for shape in shapes],
    )
    ours, expected = sum(map(pk.RBF, lengthscales))(x), sum(naive.rbf(x, x, s.unsqueeze(-2)) for s in lengthscales)
    assert_close(ours, expected)
    assert_close(*[torch.autograd.grad(value.sum(), lengthscales) for value in (ours, expected)])


def calls_made_by(function):
    calls, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(previous)
    return len(calls)


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.tolist], ids=["tensors", "lists"])
def test_work_is_linear_in_the_terms(form):
    x = torch.randn(2, 2)
    few, many = (sum(pk.RBF(form(1 + torch.rand(2))) for _ in range(count)) for count in (50, 200))
    assert calls_made_by(lambda: many(x)) <= 4.2 * calls_made_by(lambda: few(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_which_terms_share_a_pass(compiled):
    fixed = [pk.RBF([1.0, 2.0]), pk.RBF(1e-20), pk.Matern([1.0, 2.0]), pk.RBF(1e-20)]

    def sizes(x, first, twin):
        kernels = [pk.RBF(first), pk.RBF(twin), pk.Laplacian(first), pk.RBF(), pk.Matern(first), pk.Matern(2.0)]
        return x + 1, [len(part.profile.terms) for part in prepared(sum(kernels + fixed)).passes(x, None, {})]

    function = torch.compile(sizes, backend="eager", fullgraph=True) if compiled else sizes
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert function(torch.randn(3, 2), torch.ones(2), torch.ones(2))[1] == [2, 1, 1, 2, 2, 1, 1]


def test_lengthscale_vectors_compile_with_a_dynamic_width():
    x, lengthscale = torch.randn(5, 2), 1 + torch.rand(2)
    compiled = torch.compile(lambda kernel, x: kernel(x), backend="eager", fullgraph=True, dynamic=True)
    for first in (1.5, 2.5):
        expected = naive.rbf(x, x, lengthscale) + naive.matern52(x, x, torch.tensor([first, 2.0]))
        assert_close(compiled(pk.RBF(lengthscale) + pk.Matern([first, 2.0]), x), expected)


@pytest.mark.parametrize("count", [32, 200])
@pytest.mark.parametrize("lengthscale", [lambda: 9.0, lambda: torch.full((2,), 9.0)], ids=["one pass", "a pass each"])
def test_the_bound_when_every_addition_rounds_its_term_away(isa, lengthscale, count):
    x, eps = torch.randn(20, 2), torch.finfo(torch.float32).eps
    scales = [1.0] + [0.49 * eps] * (count - 1)
    ours = sum(scale * pk.RBF(lengthscale()) for scale in scales)(x)
    error = ours - sum(scales) * naive.rbf(x.double(), x.double(), 9.0)
    assert error.abs().max() <= 32 * eps
