"""The losses between point clouds, on a device without float64."""

import pytest
import torch
from single_device import there
from test_single_interface import agree, outcome

import pairkit as pk


def _sets(x):
    return pk.Ragged(x, batch=[0, 0, 0, 2, 2, 2, 2])


LOSSES = {
    "chamfer": lambda x, y, w: pk.chamfer_distance(x, y),
    "ragged chamfer": lambda x, y, w: pk.chamfer_distance(_sets(x), y, squared=False)[::2],
    "annealed sinkhorn": lambda x, y, w: pk.sinkhorn_divergence(x, y, 0.3, p=1, x_weights=w, tol=None),
    "ragged sinkhorn": lambda x, y, w: pk.sinkhorn_divergence(_sets(x), y, 0.7, x_weights=w, tol=1e-5)[::2],
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    inputs = torch.rand(7, 2), torch.rand(5, 2) + 0.5, torch.rand(7) + 0.1
    expected = outcome(LOSSES[name], [tensor.double().requires_grad_() for tensor in inputs])
    agree(outcome(LOSSES[name], there(*inputs, grad=True)), expected)


def test_a_far_set_does_not_spoil_the_annealing_of_another():
    x, y = torch.rand(2, 20, 3), torch.rand(15, 3)
    x[1, 0, 0] = 1e7
    found = pk.sinkhorn_divergence(*there(x, y), tol=None)[0].cpu()
    assert abs(found - pk.sinkhorn_divergence(x, y, tol=None)[0]) < 1e-5


def test_sinkhorn_says_when_float32_cannot_reach_the_tolerance():
    x, y = torch.rand(30, 2), torch.rand(20, 2) + 0.5
    with pytest.warns(UserWarning, match="rounding in torch.float32"):
        value = pk.sinkhorn_divergence(*there(x, y), 0.7, tol=1e-12)
    agree(value, pk.sinkhorn_divergence(x, y, 0.7, tol=1e-12))
