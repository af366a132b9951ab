"""From the `r` of a radius search to the largest value of the computing type that each query accepts."""

import math

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._inputs.arguments import ArrayLike, as_tensor
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.parameters import extremes
from pairkit._pairs.arithmetic import widen
from pairkit._search.scope import Scope


def radii_of(r: ArrayLike, scope: Scope, may_be_negative: bool) -> Tensor:
    """(..., n, 1). A computed value is within its radius exactly when torch finds the returned distance <= r."""
    first, _, _, dtype = scope.sides
    if r is None:
        raise TypeError("r is None; it must be a number, or one for each query")
    given = as_tensor("r", r, first.data.device).detach()
    radii = widen(given if given.ndim == 0 else scope.column("r", given, of_queries=True))
    if modes.is_readable(radii) and radii.numel():
        _check(extremes(radii)[0], may_be_negative)
    elif isinstance(r, (int, float)) and not modes.is_compiling():
        _check(r, may_be_negative)
    rounded = radii.to(dtype)
    # Torch rounds a number to the dtype that it is compared with, but promotes beside a vector.
    if given.ndim and not isinstance(r, (list, tuple)):
        rounded = torch.where(rounded > radii, _step(rounded, -math.inf), rounded)
    computing = computing_dtype(first.data, scope.rows.data)
    for wider in (torch.float32, torch.float64):
        if rounded.itemsize < wider.itemsize <= computing.itemsize:
            rounded = _largest_that_rounds_to(rounded, wider)
    return rounded.to(computing) if given.ndim else rounded.to(computing).expand(first.count, 1)


def _check(least: float, may_be_negative: bool) -> None:
    if math.isnan(least) or (least < 0 and not may_be_negative):
        raise ValueError(f"r has the value {least}; a radius must not be negative or NaN")


def _step(values: Tensor, towards: float) -> Tensor:
    return values.nextafter(values.new_full((), towards))


def _largest_that_rounds_to(values: Tensor, wider: torch.dtype) -> Tensor:
    own, above, below = values.to(wider), _step(values, math.inf).to(wider), _step(values, -math.inf).to(wider)
    middle = own + torch.where(above < math.inf, above - own, own - below) / 2
    largest = torch.where(middle.to(values.dtype) > values, _step(middle, -math.inf), middle)
    return torch.where(own.isfinite(), largest, own)
