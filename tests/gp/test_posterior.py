import copy
import io
import math

import numpy as np
import oracle
import pytest
import torch
from footprint import peak_mib
from gp_oracle import covariance, dense_of, kernel_of, parameters, solved
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pairkit as pk
from pairkit import posterior as posterior_module
from pairkit.packed._operations import OPERATIONS

KERNEL, PRIOR = kernel_of(parameters().tolist()), 3.5


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(posterior_module, "_BLOCK_BYTES", 200)


def problem(n, m=7, dtype=torch.float64):
    x = torch.randn(n, 3, dtype=dtype)
    return x, x.sum(-1).sin(), torch.randn(m, 3, dtype=dtype)


def exact_moments(x, y, noise, new):
    cross = covariance(x, new)
    weights = solved(covariance(x, x, noise), cross)
    return oracle.matmul(weights.T, oracle.wide(y)), covariance(new, new) - oracle.matmul(cross.T, weights)


def assert_predicts(x, y, noise, new):
    mean, variance = pk.gp_posterior(x, y, KERNEL, noise).predict(new)
    expected, joint = exact_moments(x, y, noise, new)
    # A relative change of eps in the matrix moves the mean by up to its condition number times that.
    condition = 1 + PRIOR * math.sqrt(len(x)) / torch.as_tensor(noise).min().item()
    assert mean.dtype == variance.dtype == x.dtype
    oracle.assert_within(mean, expected, 4 * oracle.eps(x.dtype) * condition)
    oracle.assert_within(variance, joint.diagonal(), 64 * oracle.eps(x.dtype) * PRIOR)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_moments(engine, dtype):
    x, y, new = problem(30 if engine == "triton" else 401, dtype=dtype)
    assert_predicts(x, y, 0.125, new)


@given(st.integers(1, 40), st.integers(1, 30), st.sampled_from([torch.float32, torch.float64]), st.integers(0, 2**16))
def test_any_shape_with_a_noise_for_each_row(n, m, dtype, seed):
    torch.manual_seed(seed)
    x, y, new = problem(n, m, dtype)
    assert_predicts(x, y, torch.rand(n, dtype=dtype) + 0.05, new)


@pytest.mark.parametrize("kind", oracle.CROWDED)
def test_hard_data(isa, kind):
    x, new = oracle.sample(kind, 250, 40, 3, torch.float32)
    assert_predicts(x, x.sum(-1).sin(), 0.125, new)


def test_leave_one_out_is_a_posterior_without_each_row():
    (x, y, _), noise = problem(12), torch.rand(12, dtype=torch.float64) + 0.1
    mean, variance = pk.gp_posterior(x, y, KERNEL, noise).leave_one_out()
    for i in range(12):
        rest = torch.arange(12) != i
        expected, joint = exact_moments(x[rest], y[rest], noise[rest], x[i : i + 1])
        assert_close([mean[i].item(), (variance - noise)[i].item()], [float(expected[0]), float(joint[0, 0])])


@pytest.mark.parametrize("order", [1, 2])
def test_gradients_through_pieces(small_pieces, order):
    x, y, new = problem(6, 9)
    inputs = [tensor.requires_grad_() for tensor in (x, y, new, parameters(), torch.rand(6).double() + 0.1)]

    def ours(x, y, new, w, noise):
        posterior = pk.gp_posterior(x, y, kernel_of(w), noise)
        return torch.cat([*posterior.predict(new), *posterior.leave_one_out()])

    def dense(x, y, new, w, noise):
        inverse, cross = (dense_of(x, x, w) + noise.diag()).inverse(), dense_of(x, new, w)
        variance = (dense_of(new, new, w) - cross.T @ inverse @ cross).diagonal()
        return torch.cat([cross.T @ inverse @ y, variance, y - inverse @ y / inverse.diag(), 1 / inverse.diag()])

    def derivative(function):
        found = [function(*inputs)]
        for _ in range(order):
            found = torch.autograd.grad(sum(part.sin().sum() for part in found), inputs, create_graph=True)
        return found

    assert_close(derivative(ours), derivative(dense))


def test_pieces_under_transforms(small_pieces):
    x, y, new = problem(6, 9)
    posterior = pk.gp_posterior(x, y, KERNEL, 0.1)
    (expected,) = torch.autograd.grad(posterior.predict(new.requires_grad_())[1].sum(), new)
    assert_close(torch.func.grad(lambda points: posterior.predict(points)[1].sum())(new), expected)
    assert_close(torch.vmap(posterior.predict)(new.expand(2, 9, 3)), posterior.predict(new.expand(2, 9, 3)))


def test_a_row_of_nan_that_is_not_used_spoils_nothing():
    x, y, new = problem(6, 3)
    w = parameters().requires_grad_()
    padded = torch.cat([new, torch.full((1, 3), torch.nan)])

    def gradient(points):
        mean, variance = pk.gp_posterior(x, y, kernel_of(w), 0.1).predict(points)
        assert mean[3:].isnan().all() and variance[3:].isnan().all()
        return torch.autograd.grad((mean + variance)[:3].sum(), w)

    assert_close(gradient(padded), gradient(new))


def test_a_row_of_nan_spoils_no_other_draw():
    (x, y, new), w = problem(6, 3), parameters().requires_grad_()

    def results(first):
        points = torch.cat([new, torch.full((1, 3), first)])
        draws = pk.gp_posterior(x, y, kernel_of(w), 0.1).sample(points, 2, generator=torch.Generator().manual_seed(0))
        assert (draws[:, 3].isfinite() == math.isfinite(first)).all()
        return draws[:, :3], *torch.autograd.grad(draws[:, :3].square().sum(), w)

    # With a Cholesky factor, a draw does not depend on later points.
    assert_close([results(math.nan), results(math.inf)], [results(9.0)] * 2)


@pytest.mark.parametrize("moment", [0, 1])
def test_backward_of_one_moment_alone(small_pieces, monkeypatch, moment):
    x, y, new = problem(6, 9)
    inputs = [y.requires_grad_(), new.requires_grad_(), parameters().requires_grad_()]

    def gradients(weight):
        moments = pk.gp_posterior(x, y, kernel_of(inputs[2]), 0.1).predict(new)
        loss = moments[moment].sin().sum() + (0 if weight is None else weight * moments[1 - moment].sum())
        return torch.autograd.grad(loss, inputs, materialize_grads=True)

    expected = gradients(0.0)
    if moment == 0:
        # The variance's backward takes n² for each new point, and the mean's n.
        monkeypatch.setitem(OPERATIONS, "quadratic", OPERATIONS["quadratic"]._replace(backward=None))
    assert_close(gradients(None), expected)
    variance = pk.gp_posterior(x, y, KERNEL, 0.1).predict(new.detach())[1]
    assert not torch.autograd.grad(variance.sum(), y, materialize_grads=True)[0].any()


def test_pieces_end_within_a_batch_of_new_points(small_pieces, monkeypatch):
    x, y, _ = problem(5)
    posterior, new = pk.gp_posterior(x, torch.stack([y, -y]), KERNEL, 0.1), torch.randn(3, 4, 1, 2, 3).double()
    each = [posterior.predict(points) for points in new.flatten(0, 1)]
    sizes, mean = [], posterior_module._mean
    monkeypatch.setattr(posterior_module, "_mean", lambda cross, w: sizes.append(cross.nbytes) or mean(cross, w))
    assert_close(posterior.predict(new), [torch.stack(part).view(3, 4, 2, 2) for part in zip(*each, strict=True)])
    assert max(sizes) <= 200
    assert posterior.predict(new[:0])[1].shape == (0, 4, 2, 2)


@pytest.mark.parametrize("batched", ["x", "y", "new", "noise", "scale", "period"])
def test_batches(small_pieces, batched):
    def arguments(shift):
        return {
            "x": torch.arange(15.0).view(5, 3).sin() + shift,
            "y": torch.arange(5.0) + shift,
            "new": torch.arange(36.0).view(12, 3).cos() + shift,
            "noise": torch.tensor([0.5 + shift]),
            "scale": torch.tensor([[1.0 + shift]]),
            "period": torch.tensor([[9.0 + shift]]),
        }

    def results(x, y, new, noise, scale, period):
        posterior = pk.gp_posterior(x, y, scale * pk.Periodic(period=period), noise)
        assert posterior.sample(new, 3).shape == (3, *posterior.predict(new)[0].shape)
        return [*posterior.predict(new), *([] if batched == "new" else posterior.leave_one_out())]

    each = [arguments(0.0) | {batched: arguments(shift)[batched]} for shift in (0.0, 1.0)]
    together = results(**each[0] | {batched: torch.stack([one[batched] for one in each])})
    assert_close(together, [torch.stack(pair) for pair in zip(*[results(**one) for one in each], strict=True)])


def test_the_variance_is_never_negative():
    x = torch.linspace(0, 30, 40)[:, None]
    _, variance = pk.gp_posterior(x, x[:, 0].sin(), pk.Matern(), 0.0).predict(x)
    assert variance.min() == 0 and variance.max() < 1e-6


@pytest.mark.parametrize("repeats", [1, 3], ids=["regular", "singular"])
def test_samples_have_the_joint_distribution(repeats):
    x, y, new = problem(10, 4)
    new, count = (new / 3).repeat(repeats, 1), 40_000
    draws = pk.gp_posterior(x, y, KERNEL, 0.1).sample(new, count, generator=torch.Generator().manual_seed(1))
    mean, joint = (torch.tensor(part.astype(float)) for part in exact_moments(x, y, 0.1, new))
    variances = joint.diagonal()
    assert ((draws.mean(0) - mean).abs() < 4 * (variances / count).sqrt()).all()
    assert ((draws.T.cov() - joint).abs() < 4 * ((variances.outer(variances) + joint**2) / count).sqrt()).all()
    assert_close(draws[:, -4:], draws[:, :4], rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_samples_on_a_fine_grid_are_smooth_and_have_a_gradient(dtype):
    """Their covariance has a rank of about ten. Jitter would show in their second differences."""
    x, grid = torch.tensor([[0.0], [2.0]], dtype=dtype), torch.linspace(0, 2, 200, dtype=dtype)[:, None]
    scale = torch.tensor(1.0, dtype=dtype, requires_grad=True)
    draws = pk.gp_posterior(x, torch.zeros(2), scale * pk.RBF(), 0.5 * scale).sample(grid, 5)
    assert draws.diff(2).abs().max() < (1e-2 if dtype is torch.float32 else 1e-3)
    # The covariance is in proportion to the scale.
    assert_close(torch.autograd.grad(draws.square().sum(), scale)[0], draws.square().sum(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_variance_does_not_hide_the_small_ones(dtype):
    x = torch.linspace(0, 5, 20, dtype=dtype)[:, None]
    posterior = pk.gp_posterior(x, x[:, 0].sin(), pk.Polynomial(2) + pk.RBF(), 0.5)
    new = torch.cat([x, x, 1e4 * x])
    draws = posterior.sample(new, 4000, generator=torch.Generator().manual_seed(0))
    assert_close(draws.var(0), posterior.predict(new)[1], rtol=5 * math.sqrt(2 / 4000), atol=0)


def test_the_gradient_of_draws_at_equal_points_in_float32():
    """Rounding often leaves their covariance a positive pivot."""
    for _ in range(12):
        (x, y, new), scale = problem(8, 3, torch.float32), torch.tensor(1.0, requires_grad=True)
        draws = pk.gp_posterior(x, 0 * y, scale * pk.RBF(), scale / 4).sample(new[[0, 1, 2, 0]], 3)
        # The covariance is in proportion to the scale.
        assert_close(torch.autograd.grad(draws.square().sum(), scale)[0], draws.square().sum(), rtol=1e-3, atol=0)


def test_samples_repeat_with_their_generator_and_pass_gradcheck():
    x, y, new = problem(4, 3)

    def draw(new, w):
        return pk.gp_posterior(x, y, kernel_of(w), 0.1).sample(new, 2, generator=torch.Generator().manual_seed(0))

    assert torch.autograd.gradcheck(draw, (new.requires_grad_(), parameters().requires_grad_()), fast_mode=True)


def test_empty_sets():
    x, y, new = problem(4, 3)
    prior = pk.gp_posterior(x[:0], y[:0], KERNEL, 0.1)
    assert [part.tolist() for part in prior.predict(new)] == [[0] * 3, [PRIOR] * 3]
    assert prior.sample(new, 2).shape == (2, 3) and prior.leave_one_out()[0].shape == (0,)
    posterior = pk.gp_posterior(x, y, KERNEL, 0.1)
    assert [part.shape for part in posterior.predict(new[:0])] == [(0,), (0,)]
    assert posterior.sample(new[:0], 2).shape == (2, 0) and posterior.sample(new, 0).shape == (0, 3)


def test_inputs_as_users_have_them():
    x, y, new = torch.arange(12).view(4, 3) % 5, torch.tensor([1, 0, 2, 1]), torch.arange(6).view(2, 3)
    expected = pk.gp_posterior(x.double(), y.double(), KERNEL, 0.5).predict(new.double())
    for form, dtype in [
        (lambda t: t, torch.float32),
        (lambda t: t.numpy().astype(float), torch.float64),
        (lambda t: t.tolist(), torch.float32),
        (lambda t: t.half(), torch.float16),
        (lambda t: t.float().repeat_interleave(2, -1)[..., ::2], torch.float32),
    ]:
        found = pk.gp_posterior(form(x), form(y), KERNEL, 0.5).predict(form(new))
        assert_close(found, tuple(part.to(dtype) for part in expected))


def test_autocast_changes_nothing():
    x, y, new = problem(20, dtype=torch.float32)

    def results():
        posterior = pk.gp_posterior(x, y, KERNEL, 0.1)
        return *posterior.predict(new), posterior.sample(new, generator=torch.Generator().manual_seed(0))

    with torch.autocast("cpu"):
        cast = results()
    assert_close(cast, results(), rtol=0, atol=0)


def test_later_edits_do_not_change_it():
    (x, y, new), w, noise = problem(5), parameters(), torch.tensor(0.1)
    learnable = pk.Learnable(kernel_of(w) * pk.RBF(9.0))
    posterior = pk.gp_posterior(x, y, learnable, noise)
    before = *posterior.predict(new), *posterior.leave_one_out()
    with torch.no_grad():
        for tensor in (x, y, w, noise, *learnable.parameters()):
            tensor += 1
    assert_close((*posterior.predict(new), *posterior.leave_one_out()), before, rtol=0, atol=0)


def test_saving():
    x, y, new = problem(5)
    posterior, file = pk.gp_posterior(x, y, pk.Learnable(KERNEL), 0.1), io.BytesIO()
    torch.save(posterior, file)
    with torch.serialization.safe_globals([pk.GPPosterior]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for twin in (loaded, copy.deepcopy(posterior)):
        assert_close(twin.predict(new), posterior.predict(new), rtol=0, atol=0)


def test_errors():
    x, y, new = problem(4)
    posterior = pk.gp_posterior(x, y.expand(2, 4), KERNEL, 0.1)
    for call, error, message in [
        (lambda: pk.gp_posterior(x[[0, 0]], y[:2], pk.RBF(), 0), torch.linalg.LinAlgError, "more noise.*float64"),
        (lambda: pk.gp_posterior(x, y[:3], KERNEL, 0.1), ValueError, "y has shape"),
        (lambda: pk.gp_posterior(x.expand(2, 4, 3), y.expand(3, 4), KERNEL, 0.1), ValueError, "y has"),
        (lambda: pk.gp_posterior(x, y, pk.Energy() + 5, 99).sample(9 * new), torch.linalg.LinAlgError, "semi-def"),
        (lambda: posterior.predict(new[:, :2]), ValueError, "new has 2 columns and x has 3"),
        (lambda: posterior.predict(new[0]), ValueError, "new has shape"),
        (lambda: posterior.predict(new.expand(3, 7, 3)), ValueError, "batch dimensions must broadcast"),
        (lambda: posterior.sample(new, -1), ValueError, "size is -1"),
        (lambda: posterior.sample(new, generator=np.random.default_rng()), TypeError, "torch.Generator"),
        (pk.GPPosterior, TypeError, "gp_posterior makes one"),
    ]:
        with pytest.raises(error, match=message):
            call()


def _many_predictions():
    x, y, new = problem(400, 40_000)
    kernel = pk.Learnable(pk.RBF() + pk.Laplacian())
    pk.gp_posterior(x[:9], y[:9], kernel, 0.1).predict(new[:9])[1].backward(torch.ones(9))
    return lambda: pk.gp_posterior(x, y, kernel, 0.1).predict(new)


def test_memory_does_not_grow_with_the_new_points():
    """Their covariances with the observations would take 122 MiB, and autograd is recording."""
    assert peak_mib(_many_predictions) < 48
