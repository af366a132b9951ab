"""`Periodic`, far from the origin too."""

import math

import algebra_checks as checks
import numpy as np
import oracle
import pytest
import torch
from algebra_oracle import decaying, learned, periodic
from oracle import FLOATS, INF, assert_within, eps, wide
from sklearn.gaussian_process.kernels import ExpSineSquared
from torch.testing import assert_close

import pairkit as pk


def test_one_feature_is_scikit_learns_kernel():
    x = torch.randn(9, 1, dtype=torch.float64)
    np.testing.assert_allclose(pk.Periodic(0.8, period=1.7)(x), ExpSineSquared(0.8, 1.7)(x.numpy()), 1e-12)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("periods", [0, 1e6, -1e6])
def test_a_million_periods_from_the_origin(engine, dtype, periods):
    for lengthscale, period, d in [(0.01, 0.3, 1), (0.1, 7.0, 1), (1.0, 2 * math.pi, 3), (100.0, 1e-3, 2)]:
        x = ((periods + 3 * torch.randn(40, d, dtype=torch.float64)) * period).to(dtype)
        for y in (x[:25] + lengthscale * period / 6, torch.rand(25, d, dtype=dtype) * period):
            twin = periodic(lengthscale, period)
            assert_within(twin.kernel(x, y), twin.exact(x, y).value, 32 * eps(dtype) * (1 + 1 / lengthscale))
        values = twin.kernel(x, x.clone())
        assert (values.diagonal() == 1).all() and (values <= 1).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_many_features_that_round_alike(engine, dtype):
    x = torch.rand(20, 1, dtype=dtype).expand(20, 400)
    checks.check_matrix(periodic(0.5), x, x + 0.004)


def test_integer_timestamps(engine):
    day, twin = 86_400_000, periodic(0.1, 86_400_000.0)
    milliseconds = 10**6 * day + torch.randint(30 * day, (50, 1))
    values = twin.kernel(milliseconds)
    assert values.dtype is torch.float32
    assert_within(values, twin.exact(milliseconds).value, 32 * eps(torch.float32) * 11)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("check", checks.EVERY, ids=lambda check: check.__name__)
def test_gradients_at_a_large_offset(engine, dtype, check):
    x, y = (side + torch.tensor([7e6, -3e6], dtype=dtype) for side in oracle.sample("plain", 12, 15, 2, dtype))
    check(periodic(learned([0.8, 1.5]), learned([7.0, 3.1])), x, y)


def test_the_gradient_of_the_period_among_points_that_are_spread_widely(engine):
    x = torch.cat([5 * torch.rand(10, 1) + offset for offset in (0, 1e5, 7e5)])
    checks.check_one_set(periodic(1.0, learned(7.0)) * decaying("RBF", 10.0), x, None)


def test_each_batch_entry_has_its_periods(engine):
    periods, x = (
        1 + torch.rand(2, 3, 1, 2, dtype=torch.float64),
        torch.randn(3, 8, 2) + 1e4 * torch.arange(3).view(3, 1, 1),
    )
    lengthscales = torch.tensor([0.5, 2.0]).view(2, 1, 1, 1)
    result = pk.Periodic(lengthscales, period=periods.requires_grad_())(x, x[:, :5] + 0.25)
    (gradient,) = torch.autograd.grad(result.sum(), periods)
    for a, b in np.ndindex(2, 3):
        period = learned(periods[a, b, 0].tolist())
        exact = periodic(lengthscales[a].item(), period).exact(x[b], x[b, :5] + 0.25)
        slope, size = (part.sum((0, 1)) for part in exact.slopes[id(period)])
        assert_within(result[a, b], exact.value, 32 * eps(x.dtype) * exact.size)
        assert_within(gradient[a, b, 0], slope, 64 * eps(x.dtype) * size)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("padding", [math.nan, INF, -INF, 0.0, -1.0, 1e30, "largest"])
def test_masked_rows_add_nothing_however_many(backend, dtype, padding):
    twin, real = periodic(learned(0.8), learned(0.7)), (1e4 + torch.randn(6, 1, dtype=dtype)).requires_grad_()
    rows = torch.full((20, 1), 0.6 * torch.finfo(dtype).max if padding == "largest" else padding, dtype=dtype)
    upstream = torch.randn(6, 6, dtype=dtype)
    loss = (twin.kernel(torch.cat([rows.requires_grad_(), real]))[20:, 20:] * upstream).sum()
    assert not torch.autograd.grad(loss, rows, retain_graph=True)[0].any()
    # Padding nearer the origin than the data costs float64 points the offset's digits.
    counts = 1e4 if padding == -1 and dtype is torch.float64 else 1
    checks.assert_gradients(twin, twin.exact(real), loss, wide(upstream), real, counts=counts)


def test_a_program_exported_without_gradients_has_them():
    class Periodic(torch.nn.Module):
        def forward(self, x, period):
            return pk.Periodic(period=period)(x)

    x, period = torch.tensor([[math.nan], [7e6], [7e6 + 1], [7e6 + 3]]), torch.tensor(7.0, dtype=torch.float64)
    program = torch.export.export(Periodic(), (x, period)).module()
    twin, real = periodic(1.0, period.requires_grad_()), x[1:].requires_grad_()
    loss = program(torch.cat([x[:1], real]), period)[1:, 1:].sum()
    checks.assert_gradients(twin, twin.exact(real), loss, np.ones((3, 3)), real)


@pytest.mark.parametrize("value", [math.nan, INF])
def test_a_row_without_a_phase_spoils_only_its_own_pairs(backend, value):
    x, y = torch.tensor([[value], [0.25]], requires_grad=True), torch.zeros(1, 1)
    values = pk.Periodic()(x, y)
    assert_close(values, torch.tensor([[math.nan], [math.exp(-1)]]), equal_nan=True)
    assert torch.autograd.grad(values.sum(), x)[0].isnan().tolist() == [[True], [False]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.Periodic(period=0), "period has the value 0"),
        (lambda: pk.Periodic(period=[1, INF]), "period has the value inf"),
        (lambda: pk.Periodic(period=torch.ones(2, 2)), r"period has shape \(2, 2\)"),
        (lambda: pk.Periodic(period=[1, 2])(torch.ones(2, 3)), "period has 2 entries.*each of the 3 features"),
        (lambda: pk.Periodic([1, 2])(torch.ones(2, 1)), "lengthscale has 2 entries.*each of the 1 features"),
        (lambda: pk.Periodic(period=torch.ones(3, 1, 1))(torch.ones(2, 4, 1)), "must broadcast.*period"),
    ],
)
def test_a_wrong_parameter_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
