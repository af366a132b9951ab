"""A posterior's draws and `kernel_solve` on a device without float64, against the CPU."""

import pytest
import torch
from single_device import DEVICE
from torch.testing import assert_close

import pairkit as pk


@pytest.mark.parametrize("repeats", [1, 2], ids=["regular", "singular"])
def test_draws(repeats):
    def results(device):
        scale = torch.tensor(2.0).to(device).requires_grad_()
        posterior = pk.gp_posterior(x.to(device), x[:, 0].to(device), scale * pk.Matern(), 0.5)
        draws = posterior.sample(new.to(device), 3, generator=torch.Generator().manual_seed(0))
        assert draws.device == scale.device and posterior.sample(new.to(device)).device == scale.device
        return draws.cpu(), torch.autograd.grad(draws.square().sum(), scale)[0].cpu()

    x, new = torch.randn(8, 2), torch.randn(3, 2).repeat(repeats, 1)
    assert_close(results(DEVICE), results("cpu"), rtol=1e-4, atol=1e-4)


def test_a_solve_with_a_period():
    x, kernel = torch.randn(200, 2), pk.Periodic(period=3.0) * pk.RBF()
    solution = pk.kernel_solve(x.to(DEVICE), x.to(DEVICE), kernel, 0.5).cpu().double()
    assert ((kernel(x.double()) @ solution + 0.5 * solution - x).norm(dim=0) <= 1e-4 * x.norm(dim=0)).all()
