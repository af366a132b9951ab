"""The variances of the standardised Euclidean distance, and the map that makes the Mahalanobis one Euclidean."""

import math
from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._engine.products import dot_products
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.shapes import broadcast
from pairkit._pairs.sums import spread, summed

# The rows whose median is taken as the origin.
_SAMPLE = 15
# The factors by which an addition to the diagonal is cut, each in turn if the matrix still factorises.
_STEPS = (0.0, 2.0**-32, 2.0**-16, 2.0**-8, 2.0**-4, 2.0**-2)


def variances(x1: Tensor, x2: Tensor | None, one_set: bool) -> Tensor:
    """(..., d), of the pooled rows."""
    deviations, count = _deviations(x1, x2, one_set)
    estimate = torch.stack([summed(part.square(), -2) for part in deviations]).sum(0) / max(count - 1, 1)
    # An overflow must not pass for a feature that does not matter.
    return torch.where(estimate == math.inf, torch.nan, estimate)


@onnx.translated
def whitened(x1: Tensor, x2: Tensor | None, inverse: Tensor | None, one_set: bool) -> tuple[Tensor, Tensor | None]:
    """Float64 points whose Euclidean distances are the Mahalanobis distances of these."""
    is_empty = x1.numel() == 0 or (x2 is not None and x2.numel() == 0)
    if is_empty and inverse is None:
        return x1, x2
    transform = _from_covariance(x1, x2, one_set) if inverse is None else _from_inverse(inverse)
    if is_empty:
        # There are no pairs, but VI stays in the autograd graph.
        return widen(x1) @ transform.mT, None if x2 is None else widen(x2) @ transform.mT
    if x2 is None:
        return _transformed(widen(x1), transform), None
    # Both sets go through one product, which gives equal rows equal bits.
    batch = broadcast([x1.shape[:-2], x2.shape[:-2], transform.shape[:-2]]) or ()
    if transform.ndim == 2 and x1.shape[:-2] != x2.shape[:-2]:
        sides = [widen(x).flatten(0, -2) for x in (x1, x2)]
        shapes = [x1.shape, x2.shape]
    else:
        sides = [widen(x).expand(*batch, -1, -1) for x in (x1, x2)]
        shapes = [side.shape for side in sides]
    counts = [side.shape[-2] for side in sides]
    first, second = _transformed(torch.cat(sides, -2), transform).split(counts, -2)
    return first.reshape(shapes[0]), second.reshape(shapes[1])


def _transformed(points: Tensor, transform: Tensor) -> Tensor:
    # The product rounds each point in proportion to its size, so an offset goes first.
    # A slice's step would fix the number of rows in an exported program.
    rows = torch.arange(_SAMPLE, device=points.device) * points.shape[-2] // _SAMPLE
    sample = points.detach().index_select(-2, rows).nan_to_num(0.0, 0.0, 0.0)
    centre = sample.sort(-2).values.narrow(-2, _SAMPLE // 2, 1)
    return dot_products(points - centre, transform)


def _deviations(x1: Tensor, x2: Tensor | None, one_set: bool) -> tuple[list[Tensor], int]:
    """Each set less the pooled mean, and the number of rows. As in SciPy's cdist(x, x), x1 may count twice."""
    sides = [widen(x) for x in (x1, x2) if x is not None]
    count = sum(side.shape[-2] for side in sides)
    # The second round removes the rounding of the first, which leaves a constant feature exactly 0.
    for _ in range(2):
        mean: Any = sum(summed(side, -2, keepdim=True) for side in sides) / max(count, 1)
        sides = [side - spread(mean, side) for side in sides]
    return (sides * 2, 2 * count) if x2 is None and not one_set else (sides, count)


def _from_covariance(x1: Tensor, x2: Tensor | None, one_set: bool) -> Tensor:
    d, distinct = x1.shape[-1], x1.shape[-2] + (0 if x2 is None else x2.shape[-2])
    if distinct <= d:
        raise ValueError(
            f"VI is None, and {distinct} rows are too few to estimate it; {d} features need at least {d + 1}"
        )
    deviations, count = _deviations(x1, x2, one_set)
    covariance = torch.stack([part.mT @ part for part in deviations]).sum(0) / (count - 1)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    # A pivot at the level of rounding means that a feature is a combination of the others.
    noise = 4 * math.sqrt(d) * torch.finfo(factor.dtype).eps * covariance.diagonal(0, -2, -1)
    singular = (failed > 0) | (factor.diagonal(0, -2, -1).square() <= noise).any(-1)
    if modes.is_readable(singular) and (singular & covariance.isfinite().all((-2, -1))).any():
        raise ValueError(
            "VI is None, and the covariance of the rows is singular; drop the constant or dependent features, or "
            "pass a pseudo-inverse as VI"
        )
    identity = torch.eye(d, dtype=factor.dtype, device=factor.device)
    return _unless(singular, torch.linalg.solve_triangular(factor, identity, upper=False))


def _from_inverse(inverse: Tensor) -> Tensor:
    # Only the symmetric part counts in the quadratic form.
    matrix = (widen(inverse) + widen(inverse).mT) / 2
    fixed, wide = matrix.detach(), torch.finfo(matrix.dtype)
    # A row of zeros meets no other, so any pivot will do. A negligible one keeps the derivative in that row.
    unused = (fixed == 0).all(-1)
    shift = unused * (wide.eps**4 * fixed.diagonal(0, -2, -1).amax(-1, keepdim=True) + wide.tiny)
    if not (modes.is_readable(fixed) and _factorises(fixed, shift).all()):
        eps = torch.finfo(inverse.dtype).eps if inverse.is_floating_point() else wide.eps
        shift = shift + _repair(fixed + shift.diag_embed(), eps)
    factor, failed = torch.linalg.cholesky_ex(matrix + shift.diag_embed())
    invalid = (failed > 0) | ~matrix.isfinite().all((-2, -1))
    if modes.is_readable(invalid) and invalid.any():
        raise ValueError("VI has a negative eigenvalue, inf or NaN; it must be finite and positive semi-definite")
    return _unless(invalid, factor.mT if modes.is_differentiated(inverse) else factor.mT * ~unused.unsqueeze(-2))


def _repair(matrix: Tensor, eps: float) -> Tensor:
    """Close to the least addition to the diagonal that lets a singular matrix, rounded to `eps`, factorise."""
    diagonal = matrix.diagonal(0, -2, -1)
    # Each feature pays in proportion to its own entry, as their scales may be far apart.
    own = max(4 * matrix.shape[-1] * eps, math.sqrt(eps)) * diagonal.abs()
    # That cannot mend a row of rounding noise, which a pseudo-inverse has for a constant feature. Below float64
    # the allowance is wide enough to hide a real negative entry, so less of it goes to those.
    noise = (4 * eps * diagonal).sum(-1, keepdim=True)
    lowest = -noise if eps == torch.finfo(torch.float64).eps else -noise / 16
    shared = noise * ((lowest <= diagonal) & (diagonal <= noise))
    # Bisections of the exponents, which need not read a value.
    for step in _STEPS:
        shared = torch.where(_factorises(matrix, own + step * shared), step * shared, shared)
    for step in _STEPS:
        own = torch.where(_factorises(matrix, step * own + shared), step * own, own)
    return own + shared


def _factorises(matrix: Tensor, shift: Tensor) -> Tensor:
    return (torch.linalg.cholesky_ex(matrix + shift.diag_embed())[1] == 0).unsqueeze(-1)


def _unless(invalid: Tensor, matrices: Tensor) -> Tensor:
    return torch.where(invalid[..., None, None], torch.nan, matrices)
