"""Turns a metric, the points and the `w`, `V` or `VI` of a call into the points and the measure of an operation."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch import modes
from pairkit._dispatch.floats import widest
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.extents import check_storage
from pairkit._inputs.narrowing import split
from pairkit._inputs.parameters import checked, extremes
from pairkit._inputs.points import as_bit_rows, as_points, with_a_feature
from pairkit._metrics import whitening
from pairkit._metrics.catalogue import Metric
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Points
from pairkit._pairs.shapes import broadcast

# x1, x2, the measure and the result's dtype.
Compared: TypeAlias = tuple[Points, Points | None, Measure, torch.dtype]

# Weights within this factor of 1 cannot take a float32 sum out of range before the points do.
_ORDINARY_BITS = 30
_ORDINARY_WEIGHT = 2.0**_ORDINARY_BITS


def compared(
    metric: Metric,
    x1: ArrayLike,
    x2: ArrayLike | None,
    w: ArrayLike | None,
    V: ArrayLike | None,
    VI: ArrayLike | None,
    one_set: bool = False,
    searching: bool = False,
    names: tuple[str, str] = ("x1", "x2"),
) -> Compared:
    """Checks the arguments, and prepares the points for the metric's measure.

    `one_set` is for `pdist`. Otherwise a missing x2 stands for x1 again, so an estimated V or VI counts each row twice.
    `searching` leaves the points unprepared if the native search can prepare them itself.
    """
    names = ("input", "") if one_set else names
    has_parameter = w is not None or V is not None or VI is not None
    if not has_parameter and (metric.of_booleans is not None or metric.reads_bits):
        return _counted(metric, x1, x2, names)
    if not has_parameter and metric.takes_raw_points:
        x1, x2, dtype = as_points(x1, x2, names)
        return *_sets(x1, x2), metric.measure, dtype
    value = _taken(metric, {"w": w, "V": V, "VI": VI}) if has_parameter else None
    x1, x2, dtype = as_points(x1, x2, names, device_of(value), needs_a_feature=False)
    if metric.split is not None and widest(x1) is torch.float32:
        return *_prepared_on_the_host(metric, x1, x2, value, one_set), metric.split, dtype
    if metric.columns is not None and x1.shape[-1] != metric.columns[0]:
        width, meaning = metric.columns
        raise ValueError(f"the points have {x1.shape[-1]} columns; metric {metric.name!r} takes {width}: {meaning}")
    given = _as_parameter(metric.takes, value, x1, x2) if has_parameter else None
    if x1.shape[-1] == 0:
        x1, x2 = _both(with_a_feature, x1, x2)
    measure, weights = metric.measure, None
    check_storage(x1, x2, given)
    if searching and not has_parameter and metric.in_search is not None and _backends.choose(x1) == "cpu":
        return *_sets(x1, x2), metric.in_search, dtype

    if metric.takes == "VI":
        x1, x2 = whitening.whitened(x1, x2, given, one_set)
    elif metric.takes == "V":
        variances = whitening.variances(x1, x2, one_set) if given is None else checked("V", widen(given))
        weights = variances.reciprocal().unsqueeze(-2)
    elif given is not None:
        weights = checked("w", widen(given)).unsqueeze(-2)
    if weights is not None:
        x1, x2, weights = _weighted(metric, x1, x2, weights)
        measure = measure.holding({"weights": weights})
    if (prepare := metric.prepare) is not None:
        wide = computing_dtype(x1, x2)
        x1, x2 = _both(lambda x: prepare(x.to(wide), weights), x1, x2)
        measure = measure.for_points_of(wide)
    return *_sets(x1, x2), measure, dtype


def _sets(x1: Tensor, x2: Tensor | None) -> tuple[Points, Points | None]:
    return Points(x1), None if x2 is None else Points(x2)


def _both(change: Callable[[Tensor], Tensor], x1: Tensor, x2: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return change(x1), None if x2 is None else change(x2)


def _counted(metric: Metric, x1: ArrayLike, x2: ArrayLike | None, names: tuple[str, str]) -> Compared:
    if metric.reads_bits:
        x1, x2, dtype = as_bit_rows(x1, x2, names)
        return *_sets(x1, x2), metric.measure, dtype
    x1, x2, dtype = as_points(x1, x2, names, keeps_bytes=True)
    are_booleans = x1.dtype is torch.bool and (x2 is None or x2.dtype is torch.bool)
    if dtype is torch.float64 and computing_dtype(x1, x2) is not dtype:
        # Only float64 points make the back ends divide in float64.
        x1 = x1.double()
    measure = metric.of_booleans if are_booleans and metric.of_booleans is not None else metric.measure
    return *_sets(x1, x2), measure, dtype


def _prepared_on_the_host(
    metric: Metric, x1: Tensor, x2: Tensor | None, value: ArrayLike | None, one_set: bool
) -> tuple[Points, Points | None]:
    """Only the work on single points goes there. The pairs stay on the device."""
    check_storage(x1, x2)
    if isinstance(value, Tensor):
        value = as_tensor(metric.takes, value, x1.device).cpu()
    w, V, VI = [value if name == metric.takes else None for name in ("w", "V", "VI")]
    first, second, _, _ = compared(metric, *_both(lambda x: x.cpu(), x1, x2), w, V, VI, one_set)
    return _sets(split(first.data, x1.device), None if second is None else split(second.data, x1.device))


def _taken(metric: Metric, values: dict[str, ArrayLike | None]) -> ArrayLike:
    for name, value in values.items():
        if value is not None and name != metric.takes:
            accepted = f"only {metric.takes}" if metric.takes else "none of w, V and VI"
            raise ValueError(f"{name} was given, but metric {metric.name!r} takes {accepted}")
    return values[metric.takes]


def _as_parameter(name: str, value: ArrayLike, x1: Tensor, x2: Tensor | None) -> Tensor:
    tensor = as_tensor(name, value, x1.device)
    d, rank = x1.shape[-1], 2 if name == "VI" else 1
    batch = broadcast([points.shape[:-2] for points in (x1, x2) if points is not None]) or ()
    own_batch = tensor.shape[:-rank]
    fits = tensor.shape[-rank:] == (d,) * rank and len(own_batch) <= len(batch)
    if not fits or broadcast([own_batch, batch]) is None:
        accepted = f"{(d,) * rank}" + (f", after dimensions that broadcast with the batch {batch}" if batch else "")
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; for these points it must be {accepted}")
    # Points with no features are given one.
    return torch.nn.functional.pad(tensor, (0, 1) * rank, value=1) if d == 0 else tensor


def _weighted(
    metric: Metric, x1: Tensor, x2: Tensor | None, weights: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Keeps weights that are 0 or extreme from taking a sum out of range."""
    measure, has_zeros = metric.measure, True
    if modes.is_readable(weights) and weights.numel():
        least, most = extremes(weights)
        has_zeros = least == 0
        if has_zeros:
            least = weights.detach().where(weights > 0, math.inf).amin().item()
        if least < 1 / _ORDINARY_WEIGHT or most > _ORDINARY_WEIGHT:
            x1, x2 = _both(widen, x1, x2)
    elif measure.sums_squares and metric.prepare is None and computing_dtype(x1, x2) is torch.float32:
        # Float64 would slow every call. A power of two moves exactly from an extreme weight into its feature.
        steps = (weights.detach().log2().nan_to_num(0.0, 0.0, 0.0) / _ORDINARY_BITS).trunc()
        scale = (steps * (_ORDINARY_BITS / 2)).clamp(-126, 126).exp2()
        x1, x2 = _both(lambda x: x * scale.float(), x1, x2)
        weights = weights / scale / scale
    # A feature of weight 0 is zeroed where it could be the largest difference, or have an infinite square. For the
    # square that would lose the derivative in the weight.
    masks = measure.scaled_by_largest or (measure.sums_squares and not modes.is_differentiated(weights))
    if not measure.weighs or (masks and has_zeros):
        # A product, so that NaN in the points or the weights still shows.
        mask = torch.where(weights.isnan(), weights, weights.sign())
        x1, x2 = _both(lambda x: x * mask.to(x.dtype), x1, x2)
    return x1, x2, weights if measure.weighs else None
