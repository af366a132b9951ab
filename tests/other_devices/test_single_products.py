"""Products, `Periodic` and `Learnable` on a device without float64, against the oracle."""

import algebra_checks as checks
import pytest
import torch
from algebra_oracle import decaying, energy, periodic, polynomial
from kernel_oracle import assert_mmd, mmd_weights
from oracle import assert_within
from single_device import DEVICE, there
from torch.testing import assert_close

import pairkit as pk

EPS = torch.finfo().eps


def learned(values):
    return there(torch.tensor(values), grad=True)


@pytest.mark.parametrize("check", checks.EVERY, ids=lambda check: check.__name__)
def test_every_operation(check):
    smooth = decaying("Matern 2.5", learned([1.5, 2.5])).on([2, 0]) * learned(1.25) + learned(0.5)
    twin = smooth * periodic(learned(1.25), learned(2.75)).on([1]) * decaying("RBF", 3.0) + 0.25
    if check in checks.LINEAR:
        twin = twin + polynomial(2) * energy()
    check(twin, *there(torch.randn(9, 3), torch.randn(11, 3)))


@pytest.mark.parametrize("period", [0.3, [0.3, 7.1]], ids=str)
def test_a_period_that_is_a_number_or_a_list_is_not_rounded(period):
    x, twin = torch.randn(20, 2) + 1e6 * torch.tensor(period) * torch.randint(2, (20, 1)), periodic(0.5, period)
    assert_within(twin.kernel(there(x)), twin.exact(x).value, 32 * EPS * 3)


def test_the_gradient_of_the_period_at_a_large_offset():
    checks.check_matrix(periodic(1.0, learned(7.0)), *there(torch.randn(9, 1) + 7e6, torch.randn(11, 1) + 7e6))


def test_mmd2_keeps_its_digits_with_wide_factors():
    twin, x = (decaying("Matern 2.5", 3e3) + 2.0) * decaying("RBF", 2e3).on([1]), torch.randn(30, 3)
    assert_mmd(pk.mmd2(*there(x[:12], x[12:]), twin.kernel), mmd_weights(12, 18), twin.exact(x).centred)


def test_a_learnable_kernel_moves_there():
    def gradients(device):
        kernel, points = pk.Learnable(2 * pk.Periodic(period=3) * pk.Matern([1, 2])).to(device), x.to(device)
        loss = pk.gp_log_likelihood(points, points[:, 0], kernel, 0.5)
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, list(kernel.parameters()))]

    x = torch.randn(12, 2)
    assert_close(gradients(DEVICE), gradients("cpu"), rtol=1e-4, atol=1e-5)
