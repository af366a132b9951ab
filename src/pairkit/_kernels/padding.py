"""Finds padding: rows that a sum leaves out, but that could still spoil it, as 0 times NaN or inf is NaN."""

import math

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.extents import check_storage
from pairkit._inputs.parameters import current_value, extremes
from pairkit._inputs.points import common_batch
from pairkit._kernels.columns import chosen, take
from pairkit._kernels.summands import Product, Summand, Summands, leaves

# What a value must leave for its scale and its slope.
_HEADROOM = 2.0**16


def is_harmless(summands: Summands, points: Tensor) -> bool:
    """A quick test for points among which no row can be padding."""
    if not modes.is_readable(points):
        return False
    check_storage(points)
    least, most = extremes(points) if points.numel() else (0, 0)
    largest = _largest_value(summands, points)
    if not (least >= -largest / points.shape[-1] and most <= largest / points.shape[-1]):
        return False
    size = max(-least, most)
    for summand in _polynomials(summands):
        own = _own_columns(summand, points)
        base = _highest(_gamma(summand, own)) * size * size * own.shape[-1]
        if not base + _highest(current_value(*summand.shape, own)) <= summand.term.largest_argument(largest):
            return False
    return True


def _largest_value(summands: Summands, points: Tensor) -> float:
    """That a distance or a term may have, so that no product of them overflows."""
    return (torch.finfo(computing_dtype(points, None)).max / _HEADROOM) ** (1 / max(_growing(summands), 1))


def _growing(summands: Summands) -> int:
    """The most terms that do not decay in one product."""
    counts = [
        sum([_growing(factor) for factor in one.factors]) if isinstance(one, Product) else int(not one.term.decays)
        for one in summands
    ]
    return max(counts)


def _polynomials(summands: Summands) -> list[Summand]:
    return [summand for summand in leaves(summands) if not summand.measure.is_stationary]


def _own_columns(summand: Summand, points: Tensor) -> Tensor:
    return take(points, chosen(summand.columns, points.shape[-1]))


def _read_columns(summands: Summands, points: Tensor) -> Tensor:
    own = [chosen(summand.columns, points.shape[-1]) for summand in leaves(summands) if not summand.term.is_constant]
    if not own or any([numbers is None for numbers in own]):  # noqa: C419
        return points
    return take(points, tuple(sorted({number for numbers in own for number in numbers or ()})))


def _highest(value: float | Tensor) -> float:
    if not isinstance(value, Tensor):
        return value
    return extremes(value)[1] if modes.is_readable(value) and value.numel() else math.inf


def _gamma(summand: Summand, points: Tensor) -> float | Tensor:
    return 1 / points.shape[-1] if summand.gamma is None else current_value("gamma", summand.gamma, points)


@onnx.translated
def find_padding(summands: Summands, points: Tensor, left_out: Tensor) -> Tensor:
    """Those of the rows left out, (..., n, 1), that are NaN or could overflow. The rest give weights a gradient."""
    points, largest = points.detach().to(computing_dtype(points, None)), _largest_value(summands, points)
    ordinary = _read_columns(summands, points).abs().amax(-1, keepdim=True) <= largest / points.shape[-1]
    for summand in _polynomials(summands):
        base = _base(summand, _own_columns(summand, points), left_out)
        ordinary = ordinary & (base <= summand.term.largest_argument(largest))
    return left_out & ~ordinary


def _base(summand: Summand, points: Tensor, left_out: Tensor) -> Tensor:
    """Of each row with itself. No pair's polynomial is larger than that of one of its rows."""
    gamma, coef0 = _gamma(summand, points), current_value(*summand.shape, points)
    given = {"the points": points, "the weights": left_out, "gamma": gamma, "coef0": coef0}
    common_batch({name: value for name, value in given.items() if isinstance(value, Tensor)})
    return gamma * points.square().sum(-1, keepdim=True) + coef0


def without_padding(points: Tensor, padding: Tensor) -> Tensor:
    """The points, with zeros standing in for the padding."""
    # Batches of weights need not cost a copy of the points each.
    return points if modes.is_readable(padding) and not padding.any() else torch.where(padding, 0, points)


def detached_at(padding: Tensor, weights: Tensor) -> Tensor:
    """The weights, with no gradient where it would be a stand-in's."""
    return torch.where(padding, weights.detach(), weights)
