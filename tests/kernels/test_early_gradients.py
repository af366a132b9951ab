"""A loss over many rows finds its gradients in the pass that finds its value."""

import math
from functools import partial

import naive
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pairkit as pk


def samples(d=4, dtype=torch.float32):
    return torch.randn(150, d).to(dtype).requires_grad_(), (torch.randn(170, d) + 1).to(dtype).requires_grad_()


def exact(x, y, lengthscale):
    kernel = partial(naive.rbf, lengthscale=lengthscale)
    x, y = x.double(), y.double()
    return kernel(x, x).mean() + kernel(y, y).mean() - 2 * kernel(x, y).mean()


def assert_near(actual, expected):
    for ours, wanted in zip(actual, expected, strict=True):
        assert (ours - wanted).abs().max() <= 64 * torch.finfo(torch.float32).eps * wanted.abs().max()


@pytest.mark.parametrize("scale", [1, -0.3, 65536, 1e-20])
@pytest.mark.parametrize("d", [4, 70])
def test_one_pass_gives_the_value_and_the_gradients(isa, native_calls, threads, d, scale):
    (x, y), lengthscale = samples(d), torch.tensor(d**0.5, requires_grad=True)
    value, wanted, inputs = pk.mmd2(x, y, pk.RBF(lengthscale)), exact(x, y, lengthscale.double()), (x, y, lengthscale)
    assert_near([value], [wanted])
    assert_near(torch.autograd.grad(scale * value, inputs), torch.autograd.grad(scale * wanted, inputs))
    assert native_calls == ["backward"]


def test_no_gradient_is_found_that_cannot_be_asked_for(native_calls):
    x, y = samples()
    with torch.no_grad():
        pk.mmd2(x, y, pk.RBF())
    pk.mmd2(x.detach(), y.detach(), pk.RBF())
    assert native_calls == ["forward", "forward"]


def test_backward_may_run_again_and_be_differentiated():
    x, y = samples(dtype=torch.float64)
    value, wanted = pk.mmd2(x, y, pk.RBF(2.0)), exact(x, y, 2.0)
    for scale in (3, 5):
        assert_near(*[torch.autograd.grad(scale * loss, x, retain_graph=True) for loss in (value, wanted)])
    slopes = [torch.autograd.grad(loss, x, create_graph=True)[0] for loss in (pk.mmd2(x, y, pk.RBF(2.0)), wanted)]
    assert_near(*[torch.autograd.grad(slope.square().sum(), y) for slope in slopes])


def test_an_incoming_gradient_of_0_adds_0():
    x, y = samples()
    x.data[3] = math.nan
    value = pk.mmd2(x, y, pk.RBF())
    assert value.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(value, (x, y), torch.zeros(())))


def test_a_loss_scale_lifts_half_gradients_before_they_are_rounded():
    x, y = samples(dtype=torch.float16)
    (gradient,) = torch.autograd.grad(pk.mmd2(x, y, pk.RBF(3000.0)), x, torch.tensor(60000.0).half())
    (wanted,) = torch.autograd.grad(60000 * exact(x, y, 3000.0), x)
    assert wanted.any()
    torch.testing.assert_close(gradient, wanted)


def test_every_backward_has_the_same_bits():
    x, y = samples()

    def loss(x):
        return 0.3 * pk.mmd2(x, y.detach(), pk.RBF(2.0))

    value = loss(x)
    (first,), (again,) = (torch.autograd.grad(value, x, retain_graph=True) for _ in range(2))
    assert torch.equal(first, again)
    assert torch.equal(first, *torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x))
    z = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: 0.3 * pk.grouped_mmd2(z, torch.arange(6) % 2, pk.RBF()), z)


def test_an_incoming_gradient_lifts_terms_that_would_underflow():
    x, y = samples()
    ours = torch.autograd.grad(1e30 * pk.mmd2(x, y, 1e-36 * pk.RBF(2.0)), x)
    assert_near(ours, torch.autograd.grad(1e-6 * exact(x, y, 2.0), x))


@pytest.mark.parametrize("d", [4, 64])
def test_an_incoming_gradient_lifts_one_light_row_among_ordinary_ones(d):
    x, y = samples(d)
    weights = torch.ones(len(x)).index_fill(0, torch.tensor(0), 2e-38)
    ours, wanted = (
        torch.autograd.grad(1e10 * pk.mmd2(x.to(dtype), y.to(dtype), pk.Energy(), x_weights=weights), x)[0][:1]
        for dtype in (torch.float32, torch.float64)
    )
    assert wanted.any()
    assert_near(ours, wanted)
