"""Sums the slopes of a tile's pairs into the gradients of its own points, feature by feature."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.features import Pairs, read, stop_of
from pairkit._backends.triton.totals import accumulate


class Place(NamedTuple):
    """Where a program's sums go: its scratch, its own points and their number."""

    slot: Any
    own: Any
    n: Any


class Totals(NamedTuple):
    """Of each gradient, or None where that is not wanted."""

    points: Any
    weights: Any
    params: Any
    reduction: Any


@triton.jit
def add_line(totals: tl.tensor, line: tl.tensor, lines: tl.tensor, sums: tl.tensor, place: Place) -> None:
    """Adds a sum for each own point to one of the slot's lines."""
    accumulate(totals, (place.slot * lines + line) * place.n + place.own, sums, place.own < place.n)


@triton.jit
def radial_factors(values: tl.tensor, pull: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """What multiplies each pair's difference; its distance; and whether it is wild, so that only `slopes` is right."""
    factor, distance = S.measure.radial(values)
    factor *= pull
    largest = tl.full([], 2.0**80 if S.dtype == tl.float32 else 2.0**900, S.dtype)
    least = tl.full([], 2.0**-126 if S.dtype == tl.float32 else 2.0**-1022, S.dtype)
    underflows = (tl.abs(factor) < least) & (tl.abs(pull) > least * 2.0**13)
    return factor, distance, underflows | ~((values < largest) & (tl.abs(factor) < largest))


@triton.jit
def _sums(
    pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tensor, RADIAL: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Of the gradients of feature k and of its weight. If RADIAL, the pull is a factor from `radial_factors`."""
    if RADIAL:
        _own, _partner, difference, weight = read(pairs, k, S)
        of_feature = pull * difference
        return tl.sum(of_feature, 0) * weight, tl.sum(of_feature * difference, 0) * 0.5
    else:
        of_feature, of_weight = S.measure.slopes(pairs, k, pull, kept, S)
        return tl.sum(of_feature, 0), tl.sum(of_weight, 0)


@triton.jit
def no_sums(S: tl.constexpr) -> tl.tuple:
    zero = tl.full([S.columns], 0, S.dtype)
    HELD: tl.constexpr = S.held
    sums = ()
    for _ in tl.static_range(HELD):
        sums += ((zero, zero),)  # type: ignore[assignment]
    return sums


@triton.jit
def _add_feature(totals: Totals, k: tl.tensor, d: tl.tensor, sums: tl.tuple, place: Place) -> None:
    if totals.points is not None:
        add_line(totals.points, k, d, sums[0], place)
    if totals.weights is not None:
        add_line(totals.weights, k, d, sums[1], place)


@triton.jit
def contract(
    held: tl.tuple,
    pairs: Pairs,
    pull: tl.tensor,
    kept: tl.tensor,
    totals: Totals,
    place: Place,
    RADIAL: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Adds to the sums in registers if the points are held there, and otherwise to the totals. Returns those sums."""
    if S.held > 0:
        added = ()
        for k in tl.static_range(len(held)):
            sums = held[k]
            if k >= S.start and k < S.held_stop:
                of_feature, of_weight = _sums(pairs, k, pull, kept, RADIAL, S)
                sums = (sums[0] + of_feature, sums[1] + of_weight)
            added += (sums,)  # type: ignore[assignment]
        return added
    else:
        for k in tl.range(S.start, stop_of(pairs, S), loop_unroll_factor=S.unroll):
            _add_feature(totals, k, pairs.d, _sums(pairs, k, pull, kept, RADIAL, S), place)
        return held


@triton.jit
def release(held: tl.tuple, totals: Totals, place: Place, S: tl.constexpr) -> None:
    for k in tl.static_range(len(held)):
        _add_feature(totals, k, S.held, held[k], place)
    tl.debug_barrier()
