"""The Sinkhorn divergence: its arguments, and how autograd is given its gradients."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import check_number
from pairkit._inputs.arguments import ArrayLike, as_integer, as_number, device_of, warn
from pairkit._inputs.parameters import as_parameter
from pairkit._inputs.points import common_batch
from pairkit._inputs.weights import checked_least, in_range, row_weights
from pairkit._pairs.masking import spoiler
from pairkit.clouds._cloud import Cloud, as_clouds
from pairkit.clouds._first_order import displacements
from pairkit.clouds._solution import Problem, solve


def sinkhorn_divergence(
    x: ArrayLike,
    y: ArrayLike,
    blur: float = 0.05,
    *,
    p: int = 2,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    tol: float | None = 1e-3,
    max_iterations: int = 1000,
    progress: bool = False,
) -> Tensor:
    """The Sinkhorn divergence: the smoothed and debiased cost of transporting one cloud onto the other.

    It is 0 for equal clouds, and tends to the exact transport cost as `blur` falls. The solver lowers the blur in
    halves from the size of the clouds (annealing), and iterates until it meets `tol`. Points and weights get gradients.

    Formula:
        ```text
        S(x, y)  = OT(x, y) − OT(x, x) / 2 − OT(y, y) / 2
        OT(x, y) = min over plans π with marginals a and b of  Σ_ij π[i, j] C[i, j] + ε KL(π ‖ a ⊗ b)
        C[i, j]  = ‖x[i] − y[j]‖^p / p,   ε = blur^p,   a and b are the normalised weights
        ```

    Args:
        x: Points, `(..., n, d)`, or a [`Ragged`][pairkit.Ragged].
        y: Points, `(..., m, d)`, or a `Ragged`.
        blur: A length in the units of the points, below which detail is smoothed away. The default suits clouds about
            1 across. Smaller ones take more passes over the pairs.
        p: The power of the distance in the cost, 1 or 2.
        x_weights: The mass of each row of `x`: `(..., n)`, or in the layout of its `Ragged`. Weights are normalised to
            sum to 1, and are equal by default.
        y_weights: The same for `y`.
        tol: The L1 error of the plan's marginals that every set must get below. `None` stops after annealing, with
            no test, as GeomLoss does.
        max_iterations: The most iterations at the last blur. Each earlier blur takes at most about half as many.
        progress: Whether long calls show a bar. It needs `tqdm`.

    Returns:
        One value for each pair of sets, `(...)`.

    Raises:
        ValueError: If `blur` or `tol` is not finite and positive, `p` is not 1 or 2, `max_iterations` is below 1, a
            shape does not fit, a weight is negative or not finite, or all the weights of a set are 0.
        TypeError: If `y` is `None`, `max_iterations` is not an integer, or `blur` is a tensor that requires grad.
        RuntimeError: For any second derivative, under `torch.export` or `functionalize`, and for meta tensors.
        ImportError: If `progress` is true and `tqdm` is not installed.

    Warns:
        UserWarning: If the error is still above `tol` after `max_iterations`, or rounding keeps it from falling.

    Notes:
        - The error that `tol` leaves is absolute. So equal clouds give exactly 0 only with `tol=None`, and nearly equal
          ones need a lower `tol`. See Accuracy in the manual.
        - A row of weight 0 is left out, may hold anything, and gets a gradient of 0. Its weight gets its true
          gradient, or 0 if that is not finite.
        - In a call with a `Ragged`, a set whose weights are all 0 counts as empty and raises nothing.
        - If either set of a pair is empty, the value is NaN and the gradient is 0.
        - If a set holds NaN, its value is NaN. Its gradient may be NaN too, unless the loss masks that value, as
          `nanmean` does. Other sets are not affected.
        - Gradients come from the solution, not through the iterations. The forward call finds them, with two more
          passes for each side that needs them, so use `torch.no_grad()` for a value that you only log.

    Examples:
        >>> pk.sinkhorn_divergence(torch.tensor([[0.0], [1.0]]), torch.tensor([[3.0], [4.0]]))
        tensor(4.5000)
    """
    # The number of steps depends on the values, so there is no graph to compile.
    eager = torch.compiler.disable(_divergence) if modes.is_compiling() else _divergence
    return eager(x, y, blur, p, x_weights, y_weights, tol, max_iterations, progress)


def _divergence(
    x: ArrayLike,
    y: ArrayLike,
    blur: float,
    p: float,
    x_weights: ArrayLike | None,
    y_weights: ArrayLike | None,
    tol: float | None,
    most: int,
    progress: bool,
) -> Tensor:
    blur, p = as_parameter("blur", as_number("blur", blur)), as_number("p", p)
    tol, most = None if tol is None else as_parameter("tol", as_number("tol", tol)), as_integer("max_iterations", most)
    if p not in (1, 2):
        raise ValueError(f"p is {p}; it must be 1 or 2")
    if most < 1:
        raise ValueError(f"max_iterations is {most}; it must be at least 1")
    first, second, dtype = as_clouds(x, y, device_of(x_weights, y_weights))
    _check_has_values(first.points)
    check_number("blur", blur, first.points.device)
    a, b = _weights("x_weights", x_weights, first), _weights("y_weights", y_weights, second)
    common_batch({"x": first.points, "y": second.points, "x_weights": a[..., None], "y_weights": b[..., None]})
    inputs, records = (first.points, second.points, a, b), torch.is_grad_enabled() or modes.in_forward_mode()
    needed = [place for place, tensor in enumerate(inputs) if records and modes.is_differentiated(tensor)]
    title = "sinkhorn_divergence" if progress else ""
    problem = Problem(blur, int(p), tol, most, title, (first.layout, second.layout), needed)
    worst, (value, is_spoilt, *gradients) = solve(problem, inputs)
    if tol is not None and worst.error >= tol:
        cure = f"It is rounding in {a.dtype}, so raise" if worst.is_noise else f"Raise max_iterations={most},"
        warn(
            f"sinkhorn_divergence did not converge: the marginals' error is {worst.error:.2g}. {cure} "
            f"tol={tol:g} or blur={blur:g}, which is in the units of the points"
        )
    if needed:
        change, moves = torch.zeros_like(value), displacements(*[inputs[place] for place in needed])
        for place, gradient, move in zip(needed, gradients, moves, strict=True):
            by_row = (gradient * move).sum(-1) if place < 2 else gradient * move
            change = change + (first, second)[place % 2].sums(by_row)
        # An empty set's incoming gradient may be NaN, which its stored gradient of 0 would not stop.
        value = value + torch.where(is_spoilt, spoiler(change), torch.where(value.isnan(), 0, change))
    return value.to(dtype)


def _check_has_values(points: Tensor) -> None:
    if points.is_meta or torch.compiler.is_exporting() or modes.is_functionalizing():
        raise RuntimeError(
            "sinkhorn_divergence cannot run under torch.export or functionalize, or on meta tensors, as its steps "
            "depend on the points' values. Call it outside them, or use mmd2 or chamfer_distance"
        )


def _weights(name: str, given: ArrayLike | None, cloud: Cloud) -> Tensor:
    """One for each row, in the widest float. Where they cannot be looked at, invalid ones become NaN."""
    weights = row_weights(name, given, cloud.layout or cloud.points.shape[-2], cloud.points)
    if given is None:
        return weights
    if not modes.is_readable(weights):
        return weights + torch.where(in_range(weights), 0, torch.nan)
    if checked_least(name, weights) == 0 and cloud.layout is None and not weights.any(-1).all():
        raise ValueError(f"{name} must have at least 1 weight above zero")
    return weights
