"""A sum of terms, as a value, centred or as a logarithm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.numerics import at_most, largest_finite
from pairkit._backends.triton.places import wide
from pairkit._backends.triton.terms import TERMS, term_code
from pairkit._pairs.operation import Operation
from pairkit._pairs.terms import Profile

_EPS = torch.finfo(torch.float32).eps


def has_profile(operation: Operation) -> bool:
    profile, takes_logarithm = operation.profile, operation.reduction.form == "log"
    if profile is None:
        return not takes_logarithm
    codes = [term_code(term, _EPS) if type(term) in TERMS else None for term in profile.terms]
    return type(profile) is Profile and all(code and (code.decays or not takes_logarithm) for code in codes)


def _largest_in_factor(scales: Tensor, operation: Operation) -> Tensor:
    counts = [factor.terms for factor in operation.measure.parts()] or [scales.shape[-2]]
    largest = [rows.amax(-2, keepdim=True).expand_as(rows) for rows in scales.split(counts, -2)]
    return torch.cat(largest, -2) if len(largest) > 1 else largest[0]


def with_offsets(operation: Operation) -> Operation:
    """In the "log" form, params get a fourth column: the logarithm of a scale that float32 could not hold."""
    if operation.profile is None or operation.reduction.form != "log":
        return operation
    scales, others = operation.profile.params.split([1, 2], -1)
    # A scale of 0 has a gradient, which is in proportion to the largest one's.
    logs = torch.where(scales == 0, _largest_in_factor(scales, operation), scales).log()
    extreme = (logs.abs() > 20) & (logs > -torch.inf)
    params = torch.cat([torch.where(extreme, scales.sign(), scales), others, torch.where(extreme, logs, 0)], -1)
    return operation.holding({"params": params})


def undo_offsets(operation: Operation, of_params: Tensor) -> None:
    """Takes an operation from `with_offsets`, and makes the gradient of its params that of the original's."""
    if operation.profile is not None and operation.reduction.form == "log":
        of_params[..., :1] *= (-operation.profile.params[..., 3:]).exp()


@triton.jit
def load_settings(params: tl.tensor, row: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Each term's scale, rate, shape and offset."""
    settings = ()
    for index in tl.static_range(len(S.terms)):
        line, step = params + index * wide(row), wide(column)
        scale, rate, shape = tl.load(line), tl.load(line + step), tl.load(line + 2 * step)
        offset = tl.load(line + 3 * step) if S.form == "log" else 0 * scale
        settings += ((scale.to(S.dtype), rate.to(S.dtype), shape.to(S.dtype), offset.to(S.dtype)),)  # type: ignore[assignment]
    return settings


@triton.jit
def term(measured: tl.tensor, settings: tl.tuple, peak: tl.tensor, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """A term's scale and rate; then, without that scale, its value and its derivatives in u and its shape.

    In the "log" form, the last three are divided by exp(peak).
    """
    T: tl.constexpr = S.terms[INDEX]
    scale, rate, shape, offset = settings[S.first_term + INDEX]
    u = measured * rate
    exponent, value, slope, shape_slope = T.parts(u, shape, T, S)
    if T.decays:
        if S.form == "log":
            decay = tl.exp(at_most(exponent + offset - peak, 80.0))
        elif T.has_large_factor:
            decay = tl.exp(0.5 * exponent)
            value, slope = value * decay, slope * decay
        else:
            decay = tl.exp(exponent)
        value, slope, shape_slope = value * decay, slope * decay, shape_slope * decay
        if S.form != "log":
            value = at_most(value, 1.0)
        if S.form == "centred":
            near = T.near(u, exponent, decay * decay if T.has_large_factor else decay, T)
            value = tl.where(-exponent < T.reach, near, value - 1)
    return scale, rate, value, slope, shape_slope


@triton.jit
def _exponent(u: tl.tensor, shape: tl.tensor, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    T: tl.constexpr = S.terms[INDEX]
    return T.parts(u, shape, T, S)[0]


@triton.jit
def scaled_sum(measured: tl.tensor, settings: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """(total, peak): the sum is total * exp(peak). The peak is 0 except in the "log" form."""
    total = tl.full(measured.shape, 0, S.dtype)
    peak = total
    if S.form == "log":
        peak -= largest_finite(S.dtype)
        for index in tl.static_range(len(S.terms)):
            scale, rate, shape, offset = settings[S.first_term + index]
            exponent = _exponent(measured * rate, shape, index, S) + offset
            peak = tl.where(scale == 0, peak, tl.where(exponent > peak, exponent, peak))
    for index in tl.static_range(len(S.terms)):
        scale, _, value, _, _ = term(measured, settings, peak, index, S)
        total += scale * value
    return total, peak


@triton.jit
def centre_of_sum(settings: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """What the "centred" form takes from the sum."""
    centre = tl.full([], 0, S.dtype)
    for index in tl.static_range(len(S.terms)):
        if S.terms[index].decays:
            centre += settings[S.first_term + index][0]
    return centre
