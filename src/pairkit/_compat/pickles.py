"""The modules and classes that pickles of version 0.1 name, and the package no longer has in that form."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from pairkit._compat.numbering import numbered_term
from pairkit._kernels.summands import Summand
from pairkit._pairs.measures import Measure
from pairkit.packed import _likelihood, _matrices, _routines
from pairkit.statistics import _median, _mmd, _permutation


class Term(Summand):
    """Loads as a `Summand`. Pickle's protocols 0 and 1 skip `__new__`, so there it stays a `Term` that acts as one."""

    __module__ = "pairkit._engine.lowering"

    def __new__(cls, measure: str, kind: int, *parameters: Any) -> Any:
        return Summand(Measure.named(measure), numbered_term(kind), *parameters)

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
    "pairkit.statistics.samples": _median,
}.items():
    _package, _, _attribute = _name.rpartition(".")
    sys.modules[_name] = vars(sys.modules[_package])[_attribute] = _module

# `torch.load` trusts a class by its full name, so that must be the name in the files.
_matrices.PackedSymmetric.__module__ = _matrices.PackedCholesky.__module__ = "pairkit.packed.matrices"
_permutation.MMDTestResult.__module__ = "pairkit.statistics.permutation"
