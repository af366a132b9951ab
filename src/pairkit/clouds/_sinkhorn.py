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
from pairkit.clouds._solution import NEEDS_VALUES, Problem, solve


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
    """``OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2`` for ``x`` (..., n, d) and ``y`` (..., m, d), as (...).

    OT is entropic optimal transport, with cost ``‖x - y‖^p / p``, ``p`` 1 or 2, and ``ε = blur^p``. It anneals ε, then
    iterates until the marginals' L1 error is below ``tol``, and warns if ``max_iterations`` do not reach that.
    The error that is left is absolute, so nearly equal clouds need a lower ``tol``. ``tol=None`` stops after annealing,
    as GeomLoss does. ``progress`` shows a bar on long calls.

    Weights are (..., n) and (..., m), and are normalised to sum to 1. A row of weight 0 is left out, whatever it holds.
    Either side may be a :class:`Ragged`, which gives one value a set, and its weights have the layout of its points. An
    empty set gives NaN. It takes O(n + m) memory for each pair of sets: plain points that meet a :class:`Ragged` are
    copied for each of its sets. Points and weights get gradients, but a second derivative raises.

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
    if first.points.is_meta or torch.compiler.is_exporting():
        raise RuntimeError(NEEDS_VALUES)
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
