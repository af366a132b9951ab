"""The points as each summand sees them: some of their columns, perhaps lifted to circles."""

from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch.constants import constant
from pairkit._dispatch.floats import HOST
from pairkit._inputs.extents import check_storage
from pairkit._inputs.parameters import Parameter
from pairkit._kernels.circles import lifted
from pairkit._kernels.columns import take

Sides = tuple[Tensor, Tensor | None]


class Views:
    """Makes each view once, so that summands which share one can tell."""

    def __init__(self, x1: Tensor, x2: Tensor | None) -> None:
        self.x1, self.x2 = x1, x2
        self._made: dict[Any, Sides] = {}

    def of(self, columns: tuple[int, ...] | None, period: Parameter | None, value: Any) -> Sides:
        """`value` is the period's current one."""
        if columns is None and period is None:
            return self.x1, self.x2
        key = columns, key_of(period)
        if key not in self._made:
            check_storage(self.x1, self.x2)
            x1, x2 = take(self.x1, columns), None if self.x2 is None else take(self.x2, columns)
            self._made[key] = (x1, x2) if period is None else lifted(x1, x2, _unrounded(period, value))
        return self._made[key]


def _unrounded(period: Parameter, value: Any) -> Any:
    """A device without float64 has rounded a list of periods, but the host finds its angles."""
    if isinstance(period, tuple) and period and value.dtype is not torch.float64:
        return constant(period, torch.empty(0, device=HOST))
    return value


def key_of(parameter: Parameter) -> Any:
    """A tensor is hashed by its identity and a tuple by its values, unless an export has made those symbols."""
    number = parameter
    while isinstance(number, tuple) and number:
        number = number[0]
    return id(parameter) if isinstance(number, torch.SymFloat) else parameter
