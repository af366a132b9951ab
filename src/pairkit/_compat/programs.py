"""The operator that exported programs of version 0.1 call, in terms of the present one."""

from typing import Any

import torch
from torch import Tensor

from pairkit._compat.numbering import numbered_term
from pairkit._dispatch.operators import define_alias
from pairkit._engine.request import Request
from pairkit._inputs.dtypes import computing_dtype
from pairkit._pairs import pairsets, reductions, searches, terms
from pairkit._pairs.derivatives import picked
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Operation, PairSet, Points, Reduction

_OPERANDS = 6


def _pairs_and_reduction(sink: str, option: float, left: Any, right: Any) -> tuple[PairSet, Reduction]:
    triangle = pairsets.Triangle(not option) if right is None else pairsets.Segments(not option, right)
    return {
        "dense": (pairsets.ALL, reductions.Dense(bool(option))),
        "condensed": (pairsets.ABOVE_DIAGONAL, reductions.CONDENSED),
        "packed": (pairsets.WITH_DIAGONAL, reductions.Packed()),
        "matmul": (pairsets.ALL, reductions.Matmul(right, bool(option))),
        "logsumexp": (pairsets.ALL, reductions.LogSumExp(right)),
        "contrast": (triangle, reductions.Contrast(left)),
        "nearest": (pairsets.ALL, searches.Nearest(int(option))),
        "indexed": (pairsets.Listed(right), reductions.DENSE),
        "rowwise": (pairsets.Rowwise(option), reductions.DENSE),
    }[sink]


def _pairs(
    sink: str,
    measure: str,
    p: float,
    kinds: list[int],
    option: float,
    dtype: torch.dtype,
    backend: str,
    masks: list[int],
    slots: list[int],
    tensors: list[Tensor],
) -> list[Tensor]:
    """`slots` numbers the tensors: those of six operands that are there, and then a derivative's cotangents."""
    by_slot: dict[int, Any] = dict(zip(slots, tensors, strict=True))
    x1, x2, weights, params, left, right = [by_slot.get(slot) for slot in range(_OPERANDS)]
    assert x1 is not None
    kind = Measure.named(measure)
    # A row-wise option was the floor of a similarity, and otherwise the shift.
    floor, option = (option, 0.0) if measure == "similarity" else (0.0, option)
    settings = {name: value for name, value in (("p", p), ("floor", floor)) if name in kind.settings}
    record = kind(**settings, weights=weights).for_points_of(computing_dtype(x1, x2))
    profile = None if params is None else terms.Profile(tuple(map(numbered_term, kinds)), params)
    pairs, reduction = _pairs_and_reduction(sink, option, left, right)
    operation = Operation(Points(x1), None if x2 is None else Points(x2), pairs, record, profile, reduction, dtype)

    names = list(operation.tensors())
    old_names = ("x1", "x2", "weights", "params", "members", "v" if "v" in names else "bias")

    def place(slot: int) -> int:
        return names.index(old_names[slot]) if slot < _OPERANDS else slot - _OPERANDS + len(names)

    moved = tuple([sum(1 << place(slot) for slot in picked(mask)) for mask in masks])
    return list(Request(operation, backend, moved, tensors[len(names) :]).call_operator())


define_alias(
    "pairs(str sink, str measure, float p, int[] terms, float option, ScalarType dtype, str backend, int[] masks,"
    " int[] slots, Tensor[] tensors) -> Tensor[]",
    _pairs,
)
