"""What pickles and exported programs of version 0.1 name, and the package no longer has in that form."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch.operators import define_alias
from pairkit._engine.request import Request
from pairkit._inputs.points import computing_dtype
from pairkit._kernels.summands import Summand
from pairkit._pairs import pairsets, reductions, searches, terms
from pairkit._pairs.derivatives import picked
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Operation, PairSet, Points, Reduction
from pairkit.packed import _likelihood, _matrices, _routines
from pairkit.statistics import _mmd, _permutation, _samples


def _term(kind: int) -> terms.Term:
    if kind < 0:
        return terms.Power(-kind)
    return terms.Matern(kind - 3) if kind >= 3 else (terms.Exponential, terms.RationalQuadratic, terms.Negated)[kind]()


class Term(Summand):
    """Loads as a `Summand`. Pickle's protocols 0 and 1 skip `__new__`, so there it stays a `Term` that acts as one."""

    __module__ = "pairkit._engine.lowering"

    def __new__(cls, measure: str, kind: int, *parameters: Any) -> Any:
        return Summand(Measure.named(measure), _term(kind), *parameters)

    def __iter__(self) -> Iterator[Any]:
        written: Any = tuple.__iter__(self)
        return iter(Term(*written))

    measure: Any = property(lambda self: next(iter(self)))
    term: Any = property(lambda self: Summand(*self).term)


_lowering = ModuleType(Term.__module__)
vars(_lowering).update(Term=Term)
for _name, _module in {
    "pairkit._engine.lowering": _lowering,
    "pairkit.packed.likelihood": _likelihood,
    "pairkit.packed.matrices": _matrices,
    "pairkit.packed.routines": _routines,
    "pairkit.statistics.mmd": _mmd,
    "pairkit.statistics.permutation": _permutation,
    "pairkit.statistics.samples": _samples,
}.items():
    _package, _, _attribute = _name.rpartition(".")
    sys.modules[_name] = vars(sys.modules[_package])[_attribute] = _module

# `torch.load` trusts a class by its full name, so that must be the name in the files.
_matrices.PackedSymmetric.__module__ = _matrices.PackedCholesky.__module__ = "pairkit.packed.matrices"
_permutation.MMDTestResult.__module__ = "pairkit.statistics.permutation"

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
    profile = None if params is None else terms.Profile(tuple(map(_term, kinds)), params)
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
