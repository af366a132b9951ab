import warnings

import numpy as np
import oracle
import pytest
import torch
from footprint import peak_mib
from gp_oracle import covariance, dense_of, kernel_of, parameters
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import pairkit as pk
from pairkit._gp import nystrom
from pairkit._gp.system import System

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KERNEL = kernel_of(parameters().tolist())


@pytest.fixture
def weak_preconditioner(monkeypatch):
    """Or a small system would take one iteration."""
    monkeypatch.setattr(nystrom, "_MOST_ROWS", 4)


@pytest.fixture
def products(monkeypatch):
    calls, times = [], System.times
    monkeypatch.setattr(System, "times", lambda system, v: calls.append(1) or times(system, v))
    return calls


def residuals(matrix, solution, y):
    columns = [oracle.wide(tensor).reshape(len(y), -1) for tensor in (solution, y)]
    return oracle.norm((oracle.matmul(matrix, columns[0]) - columns[1]).T) / oracle.norm(columns[1].T)


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
def test_the_residual(engine, dtype, tol):
    x, y = torch.randn(2, 20 if engine == "triton" else 300, 3, dtype=dtype)
    solution = pk.kernel_solve(x, y, KERNEL, 0.125, tol=tol)
    assert solution.dtype == dtype and solution.shape == y.shape
    assert (residuals(covariance(x, x, 0.125), solution, y) <= tol).all()


@pytest.mark.parametrize("kind", oracle.CROWDED)
def test_hard_data(isa, kind):
    x, y = oracle.sample(kind, 250, 0, 3, torch.float32)[0], torch.randn(250)
    assert residuals(covariance(x, x, 0.5), pk.kernel_solve(x, y, KERNEL, 0.5), y) <= 1e-4


@given(st.integers(1, 200), st.integers(1, 3), st.sampled_from([0.5, 1e-3, 1e-9]), st.integers(0, 2**16))
def test_any_shape_with_a_noise_for_each_row(n, columns, tol, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(n, 3).double(), torch.randn(n, columns).double() * 10.0 ** torch.randint(-30, 30, (columns,))
    noise = 10 ** (4 * torch.rand(n).double() - 3)
    assert (residuals(covariance(x, x, noise), pk.kernel_solve(x, y, KERNEL, noise, tol=tol), y) <= tol).all()


@pytest.mark.parametrize(
    ("points", "kernel", "noise", "most"),
    [
        (lambda: torch.randn(3000, 4), pk.RBF(2.0), 0.1, 12),
        (lambda: torch.randint(4, (3000, 3)).float(), pk.Matern(), 0.1, 5),
        (lambda: torch.zeros(1000, 2), pk.RBF(), 0.1, 8),
        (lambda: torch.randn(1000, 6), pk.Matern(nu=0.5), 0.0, 40),
        (lambda: torch.randn(1000, 5), pk.Polynomial(2), 1.0, 6),
        (lambda: torch.randn(1000, 2), 0 * pk.RBF(), 0.1, 2),
        (lambda: torch.randn(1000, 2), 1e-20 * pk.RBF(), 1e-21, 8),
        (lambda: torch.randn(1000, 2), 1e20 * pk.RBF(), 1e19, 8),
        (lambda: torch.randn(500, 2), 1e36 * pk.RBF(), 1e35, 8),
    ],
    ids=["smooth", "duplicates", "one point", "no noise", "low rank", "no kernel", "tiny", "huge", "near overflow"],
)
def test_few_products_suffice(products, points, kernel, noise, most):
    x = points()
    y = 3 + x.sum(-1).sin() + 0.1 * torch.randn(len(x))
    solution = pk.kernel_solve(x, y, kernel, noise).double()
    assert len(products) <= most
    assert (kernel(x.double()) @ solution + noise * solution - y).norm() <= 1e-4 * y.norm()


@pytest.mark.parametrize("order", [1, 2])
def test_gradients(weak_preconditioner, order):
    x, y, noise = torch.randn(12, 3).double(), torch.randn(2, 12, 2).double(), torch.rand(12).double() + 0.5
    inputs = [tensor.requires_grad_() for tensor in (x, y, parameters(), noise)]

    def derivative(solution):
        found = [solution]
        for step in range(order):
            found = torch.autograd.grad(sum(part.sin().sum() for part in found), inputs, create_graph=step + 1 < order)
        return found

    ours = pk.kernel_solve(x, y, kernel_of(inputs[2]), noise, tol=1e-12)
    assert_close(derivative(ours), derivative((dense_of(x, x, inputs[2]) + noise.diag()).inverse() @ y))


def test_backward_is_one_solve_unless_the_result_was_edited(products):
    x, y, scale = torch.randn(9, 3).double(), torch.randn(9).double(), torch.tensor(2.0, requires_grad=True)
    (plain,) = torch.autograd.grad(pk.kernel_solve(x, y, scale * KERNEL, 0.1).sum(), scale)
    assert len(products) == 4
    (edited,) = torch.autograd.grad(pk.kernel_solve(x, y, scale * KERNEL, 0.1).mul_(2).sum(), scale)
    assert_close(edited, 2 * plain)


def test_batches_broadcast(weak_preconditioner):
    x, y = torch.randn(2, 1, 1, 1, 30, 3).double(), torch.randn(2, 1, 1, 30, 2).double()
    lengthscale, noise = torch.rand(3, 1, 1, 1).double() + 1, torch.rand(2, 1).double() + 0.1
    matrices = pk.Matern(lengthscale)(x) + noise.unsqueeze(-1) * torch.eye(30)
    assert_close(pk.kernel_solve(x, y, pk.Matern(lengthscale), noise, tol=1e-11), matrices.inverse() @ y)
    assert pk.kernel_solve(x, y[0, 0, 0, :, 0], pk.RBF(), 0.1).shape == (2, 1, 1, 1, 30)


def test_columns_of_zeros_and_of_nan_stay_alone(weak_preconditioner):
    x, y = torch.randn(30, 3), torch.randn(30, 4)
    y[:, 1], y[3, 2], y[4, 3] = 0, torch.nan, torch.inf
    solution = pk.kernel_solve(x, y, KERNEL, 0.5)
    assert residuals(covariance(x, x, 0.5), solution[:, 0], y[:, 0]) <= 1e-4
    assert (solution[:, 1] == 0).all() and solution[:, 2:].isnan().all()


def test_it_warns_with_the_true_residual(weak_preconditioner):
    x, y, kernel = torch.randn(100, 3), torch.randn(100), pk.Matern()
    matrix = oracle.wide(kernel(x.double())) + 0.125 * np.eye(100)
    for limits, cure in [({"max_iterations": 3}, "raise max_iterations"), ({"tol": 1e-12}, "no further; use float64")]:
        with pytest.warns(UserWarning, match=cure) as caught:
            solution = pk.kernel_solve(x, y, kernel, 0.125, **limits)
        (warning,) = caught
        assert f"residual of {float(residuals(matrix, solution, y)[0]):.2g}," in str(warning.message)
        assert warning.filename == __file__


@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [(torch.bfloat16, 1.0, 1.0), (torch.half, 1e3, 1e-3), (torch.float32, 1e-37, 1e6)],
    ids=["few digits", "overflow", "underflow"],
)
def test_it_warns_if_the_type_cannot_hold_the_solution(dtype, size, scale):
    x, y, kernel = torch.randn(50, 3).to(dtype), size * torch.randn(50), scale * pk.Matern()
    with pytest.warns(UserWarning, match="no further; use float64") as caught:
        solution = pk.kernel_solve(x, y, kernel, scale / 8)
    matrix = oracle.wide(kernel(x.double())) + scale / 8 * np.eye(50)
    residual = float(residuals(matrix, solution, y)[0]) if solution.isfinite().all() else np.inf
    assert f"residual of {residual:.2g}," in str(caught[0].message)


def test_a_periodic_kernel_of_float32_points_meets_the_tolerance():
    """Rounding their places on the circle would leave twice the residual."""
    x, period = 100 * torch.randn(800, 1), torch.tensor(3.25, requires_grad=True)
    y, kernel = torch.randn(800), pk.Periodic(0.2, period=period)
    solution = pk.kernel_solve(x, y, kernel, 2**-8)
    matrix = kernel(x.double()) + 2**-8 * torch.eye(800)
    assert residuals(oracle.wide(matrix.detach()), solution.detach(), y) <= 1e-4


def test_a_periodic_kernel_of_float32_points_under_transforms():
    def solved(x, period):
        return pk.kernel_solve(x, x[..., :1], pk.Periodic(period=period) + pk.RBF(), 0.5, tol=1e-6)

    def results(x):
        period = torch.tensor(3.0, dtype=x.dtype, requires_grad=True)
        traced = make_fx(solved)(x[0], period)(x[1], period)
        return traced, torch.vmap(solved, (0, None))(x, period), *torch.autograd.grad(traced.square().sum(), period)

    x = torch.randn(2, 6, 2)
    assert_close(results(x), tuple(part.float() for part in results(x.double())), rtol=1e-4, atol=1e-5)


def test_it_repeats_and_leaves_the_random_numbers_alone():
    x, y = torch.randn(2, 400, 3)
    state, first = torch.get_rng_state(), pk.kernel_solve(x, y, KERNEL, 0.1)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.autocast("cpu"), torch.inference_mode():
        assert torch.equal(pk.kernel_solve(x, y, KERNEL, 0.1), first)


def test_inputs_as_users_have_them():
    x, y = torch.arange(12).view(4, 3) % 5, torch.tensor([1, 0, 2, 1])
    expected = pk.kernel_solve(x.double(), y.double(), KERNEL, 0.5, tol=1e-12)
    for form in (torch.Tensor.numpy, torch.Tensor.tolist):
        assert_close(pk.kernel_solve(form(x), form(y), pk.Learnable(KERNEL), 0.5, tol=1e-6), expected.float())
    with pytest.warns(UserWarning, match="rounding"):
        assert_close(pk.kernel_solve(x.half(), y.half(), KERNEL, 0.5, tol=1e-6), expected.half())
    assert pk.kernel_solve(x[:0], y[:0], KERNEL, 0.5).shape == (0,)
    assert pk.kernel_solve(x, torch.zeros(0, 4, 2), KERNEL, 0.5).shape == (0, 4, 2)


def test_progress(monkeypatch, weak_preconditioner):
    from tqdm.auto import tqdm

    shares, update = [], tqdm.update
    monkeypatch.setattr(tqdm, "update", lambda bar, step: (update(bar, step), shares.append(bar.n)))
    pk.kernel_solve(torch.randn(50, 3), torch.randn(50), KERNEL, 0.1, progress=True)
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1) and len(set(shares)) > 5


def test_errors():
    x, y = torch.randn(40, 3), torch.randn(40)
    for arguments, limits, error, message in [
        ((x, y, pk.Energy(), 0.1), {}, torch.linalg.LinAlgError, "not positive definite.*more noise.*float64"),
        ((x.log(), y, pk.RBF(), 0.1), {}, torch.linalg.LinAlgError, "NaN"),
        ((x, y.expand(2, 40), KERNEL, 0.1), {}, ValueError, r"y has shape \(2, 40\)"),
        ((x.expand(2, 40, 3), torch.ones(3, 40, 1), KERNEL, 0.1), {}, ValueError, "batch dimensions"),
        ((x, y, KERNEL, -1), {}, ValueError, "noise has the value -1"),
        ((x, y, KERNEL, 0.1), {"tol": 0}, ValueError, "tol is 0"),
        ((x, y, KERNEL, 0.1), {"max_iterations": 0}, ValueError, "max_iterations is 0"),
        ((x, y, KERNEL, torch.ones(40, 1)), {}, UserWarning, "batch of 40 diagonals"),
    ]:
        with pytest.raises(error, match=message):
            pk.kernel_solve(*arguments, **limits)


def test_a_singular_matrix_is_never_solved_in_silence():
    with warnings.catch_warnings(action="error"), pytest.raises((UserWarning, torch.linalg.LinAlgError), match="noise"):
        pk.kernel_solve(torch.zeros(20, 1), torch.randn(20), pk.RBF(), 0.0)


def _large_solve():
    x, kernel = torch.randn(12_000, 2), pk.Learnable(pk.RBF())
    pk.kernel_solve(x[:300], x[:300, 0], kernel, 1.0).sum().backward()
    return lambda: pk.kernel_solve(x, x[:, 0], kernel, 1.0).sum().backward()


def test_memory():
    """The matrix would take 549 MiB."""
    assert peak_mib(_large_solve) < 64
