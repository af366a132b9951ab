"""The columns that `Kernel.on` chooses."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from pairkit._dispatch.constants import constant
from pairkit._inputs.arguments import as_integer

# Column numbers, or (":", start, stop, step). Unlike a slice, that can be hashed.
Selection: TypeAlias = tuple[Any, ...]


def as_selection(columns: Any) -> Selection:
    if isinstance(columns, slice):
        ends = [None if end is None else as_integer("columns", end) for end in (columns.start, columns.stop)]
        step = 1 if columns.step is None else as_integer("columns", columns.step)
        if step == 0:
            raise ValueError("columns is a slice with a step of 0")
        return ":", *ends, step
    listed = columns.tolist() if hasattr(columns, "tolist") else columns
    numbers = list(listed) if isinstance(listed, (list, tuple, range)) else [listed]
    if not numbers:
        raise ValueError("columns is empty; a kernel needs at least one")
    for number in numbers:
        number = number.tolist() if hasattr(number, "tolist") else number
        if isinstance(number, bool):
            raise TypeError("columns holds booleans; pass the columns' numbers, as numpy.flatnonzero(mask) gives them")
        if isinstance(number, str):
            raise TypeError(f"columns holds {number!r}; pass numbers, as frame.columns.get_indexer(names) gives them")
    return tuple([as_integer("an entry of columns", number) for number in numbers])


def as_given(selection: Selection) -> slice | tuple[int, ...]:
    return slice(*selection[1:]) if selection[0] == ":" else selection


def chosen(selections: Sequence[Selection], width: int) -> tuple[int, ...] | None:
    """The numbers of the columns, among that many, or None for all."""
    if not selections:
        return None
    numbers = list(range(width))
    for selection in selections:
        given, count = as_given(selection), len(numbers)
        if isinstance(given, slice):
            numbers = numbers[given]
            if not numbers:
                raise ValueError(f"the kernel is on columns {given}, but that is none of the {count} that it is given")
        elif max(given) >= count or min(given) < -count:
            beyond = max(given) if max(given) >= count else min(given)
            raise ValueError(f"the kernel is on column {beyond}, but it is given only {count}")
        else:
            numbers = [numbers[number] for number in given]
    return None if numbers == list(range(width)) else tuple(numbers)


def take(points: Tensor, numbers: tuple[int, ...] | None) -> Tensor:
    if numbers is None:
        return points
    first, count = numbers[0], len(numbers)
    if numbers == tuple(range(first, first + count)):
        return points[..., first : first + count]
    return points.index_select(-1, constant(numbers, points).long())
