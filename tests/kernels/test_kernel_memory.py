"""Peak memory. It stands apart from the tests that run under the sanitizers, whose overhead would count."""

import pytest
import torch
from footprint import peak_mib

import pairkit as pk


def training_step(name, n):
    kernel = pk.Learnable(pk.Matern().on([0, 1]) * (pk.Periodic().on(2) + 1) + 1)

    def step(x):
        if name == "likelihood":
            return pk.gp_log_likelihood(x, x[:, 0], kernel, 1.0).backward()
        by_row = pk.kernel_matmul(x, x + 1, x[:, 0], kernel) + pk.kernel_logsumexp(x, None, kernel) + kernel.diag(x)
        return (by_row.sum() + pk.mmd2(x, x + 1, kernel)).backward()

    step(torch.randn(600, 3, requires_grad=True))
    x = torch.randn(n, 3, requires_grad=True)
    return lambda: step(x)


@pytest.mark.parametrize(("name", "n", "matrices"), [("sums", 3000, 0.15), ("likelihood", 4000, 0.8)])
def test_products(name, n, matrices):
    assert peak_mib(training_step, name, n) < matrices * n**2 * 4 / 2**20


def alignment_step():
    x, y = [torch.randn(4000, d, requires_grad=True) for d in (3, 2)]
    pk.hsic(x[:99], y[:99], normalize=True).backward()
    return lambda: pk.hsic(x, y, pk.RBF(), pk.Matern(), normalize=True).backward()


def test_hsic():
    """One matrix would take 61 MiB."""
    assert peak_mib(alignment_step) < 32
