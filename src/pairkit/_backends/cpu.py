"""The native kernels."""

import torch
from torch import Tensor

from pairkit import _native
from pairkit._backends.progress import listener
from pairkit._backends.queries import as_one_set
from pairkit._dispatch import modes
from pairkit._pairs.operation import Gradients, Operation

# Every instruction set has the same tables.
_COMBINATIONS: frozenset[tuple[str, str, str, bool, bool, bool]] = _native.module.COMBINATIONS
_MEASURES: frozenset[str] = _native.module.MEASURES
_TERMS: frozenset[str] = _native.module.TERMS
# From this width on, reading the result in backward is faster than computing it again.
REUSE_WIDTH = 32


def supports(operation: Operation) -> bool:
    measure, profile = operation.measure, operation.profile
    combination = (
        operation.pairs.name,
        measure.name,
        operation.reduction.name,
        operation.x2 is None,
        measure.weights is not None,
        profile is not None,
    )
    if profile is not None:
        for term in profile.terms:
            if term.name not in _TERMS:
                return False
        for factor in measure.parts():
            if factor.measure.name not in _MEASURES:
                return False
    return combination in _COMBINATIONS


def forward(operation: Operation, result: Tensor) -> None:
    if operation.reduction.searches:
        operation, result = as_one_set(operation, result)
    _native.module.forward(operation, result, torch.get_num_threads(), listener.report)


def list_pairs(operation: Operation, counts: Tensor, most: int) -> tuple[Tensor, Tensor] | None:
    """Fills the counts of `Within`, and gives its indices and values, or None if there are more than `most`."""
    operation, counts = as_one_set(operation, counts)
    found = _native.module.list_pairs(
        operation, counts, most, modes.allocate_on_cpu, torch.get_num_threads(), listener.report
    )
    return found and (found[0], found[1].to(operation.dtype))


def new_store() -> object:
    """For `Points.store`."""
    return _native.module.new_store()


def reads_result(operation: Operation) -> bool:
    return operation.x1.data.shape[-1] >= REUSE_WIDTH


def sums_in_backward(operation: Operation) -> bool:
    return True


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    _native.module.backward(operation, result, upstream, gradients, torch.get_num_threads())
