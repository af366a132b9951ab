"""Derivatives in the points and in w, V and VI."""

import pytest
import torch
from metric_cases import BOOLEAN, METRICS, options, random_points
from torch.testing import assert_close

import pairkit as pk


def pdist(x, y, **arguments):
    return pk.pdist(y, **arguments)


def gradients(call, x, y, arguments):
    arguments = {key: value.clone().requires_grad_() if key == "w" else value for key, value in arguments.items()}
    leaves = [x.clone().requires_grad_(), y.clone().requires_grad_(), *filter(torch.is_tensor, arguments.values())]
    result = call(*leaves[:2], **arguments)
    upstream = torch.arange(result.numel()).sin().view_as(result).to(result.dtype)
    return torch.autograd.grad(result, leaves, upstream, materialize_grads=True)


@pytest.mark.parametrize("name", METRICS)
def test_against_finite_differences(name):
    x, y, takes = random_points(name, 4, 6), random_points(name, 9, 6), METRICS[name].takes
    positive = torch.rand(6).double() + 0.5
    parameter = positive.diag() + torch.rand(6, 6) / 10 if takes == "VI" else positive

    def both(x, y, parameter):
        arguments = options(name, False, 6)
        given = pk.pdist(y, **arguments, **({takes: parameter} if takes else {}))
        return torch.cat([pk.cdist(x, y, **arguments).flatten(), given])

    moves = name not in (*BOOLEAN, "hamming")
    inputs = x.requires_grad_(moves), y.requires_grad_(moves), parameter.requires_grad_()
    assert torch.autograd.gradcheck(both, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(both, inputs, fast_mode=True)


@pytest.mark.parametrize("name", [*BOOLEAN, "hamming"])
def test_counts_are_flat_in_the_points(engine, name):
    x = random_points(name, 5, 8)
    assert not any(gradient.any() for gradient in gradients(pk.cdist, x, 1 - x, {"metric": name}))


@pytest.mark.parametrize("name", ["braycurtis", "canberra", "jensenshannon", "sokalsneath"])
def test_an_empty_row_spoils_no_gradient(engine, name):
    y = random_points(name, 6, 4)
    y[2] = 0
    arguments = options(name, name != "jensenshannon", 4)
    assert all(gradient.isfinite().all() for gradient in gradients(pdist, y, y, arguments))


def test_a_zero_weight_has_a_derivative(engine):
    w = torch.tensor([1.0, 0.0], requires_grad=True)
    pk.cdist([[0.0, 0.0]], [[2.0, 4.0]], w=w).backward()
    assert_close(w.grad, torch.tensor([1.0, 4.0]))


def test_derivative_in_a_singular_inverse():
    x, factor = torch.randn(6, 4).double(), torch.randn(4, 2).double().requires_grad_()
    losses = pk.pdist(x, metric="mahalanobis", VI=factor @ factor.T).sum(), torch.pdist(x @ factor).sum()
    assert_close(*(torch.autograd.grad(loss, factor) for loss in losses))


def test_derivative_in_a_zero_row_of_the_inverse():
    x, inverse = torch.randn(6, 3).double(), torch.tensor([2.0, 0, 1]).double().diag().requires_grad_()
    differences = x[:2, None] - x[2:]
    expected = ((differences @ inverse) * differences).sum(-1).sqrt().sum()
    found = pk.cdist(x[:2], x[2:], metric="mahalanobis", VI=inverse).sum()
    assert_close(*(torch.autograd.grad(loss, inverse) for loss in (found, expected)))
