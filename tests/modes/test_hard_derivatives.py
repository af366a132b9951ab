"""Derivatives of distances that the usual implementations lack or get wrong, by every route to them."""

import pytest
import torch
from torch import func
from torch.nn.functional import pad
from torch.testing import assert_close

import pairkit as pk

HESSIANS = {
    "double backward": lambda f: lambda x: torch.autograd.functional.hessian(f, x),
    "forward over reverse": func.hessian,
    "reverse over reverse": lambda f: func.jacrev(func.jacrev(f)),
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(f)),
}


@pytest.fixture(params=[(1, 2), (26, 2), (3, 200), (40, 64)], ids=lambda size: "{}x{}".format(*size))
def from_origin(request):
    """The distance from a point in the plane to the origin, computed among other rows and further features."""
    rows, width = request.param
    x, y = torch.randn(rows - 1, width), pad(torch.randn(rows - 1, width), (0, 0, 1, 0))
    return lambda point, **how: pk.cdist(torch.cat([pad(point, (0, width - 2))[None], x]), y, **how)[0, 0]


@pytest.mark.parametrize("hessian", HESSIANS.values(), ids=HESSIANS)
def test_hessian(from_origin, hessian):
    assert_close(hessian(from_origin)(torch.tensor([3.0, 4.0])), torch.tensor([[0.128, -0.096], [-0.096, 0.072]]))


@pytest.mark.parametrize("hessian", HESSIANS.values(), ids=HESSIANS)
def test_hessians_at_coincident_points(from_origin, hessian):
    assert torch.equal(hessian(lambda x: from_origin(x, metric="sqeuclidean"))(torch.zeros(2)), 2 * torch.eye(2))
    assert not hessian(from_origin)(torch.zeros(2)).any()


def test_jvp(from_origin):
    found = func.jvp(from_origin, (torch.tensor([3.0, 4.0]),), (torch.tensor([1.0, 0.0]),))
    assert_close(found, (torch.tensor(5.0), torch.tensor(0.6)))


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("copies", [1, 13])
@pytest.mark.parametrize("width", [1, 100])
def test_jacobian_keeps_each_pairs_sign(jacobian, copies, width):
    y = pad(torch.tensor([[1.0], [-1.0]]).repeat(copies, 1), (0, width - 1))
    assert torch.equal(jacobian(lambda x: pk.cdist(x[None], y)[0])(torch.zeros(width)), -y)


def test_an_even_power_is_smooth_at_an_equal_coordinate():
    x = torch.tensor([[0.0, 1.0]], dtype=torch.float64, requires_grad=True)
    derivative = pk.cdist(x, torch.zeros(1, 2), 4)
    for _ in range(4):
        (derivative,) = torch.autograd.grad(derivative[0, 0], x, create_graph=True)
    # (1 + t⁴)^¼ = 1 + t⁴/4 + ...
    assert derivative[0, 0].item() == pytest.approx(24 / 4)
