"""Checks of the arguments that the samplers share. The weights' values are checked as they are read."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Generator, Tensor

from pairkit._arguments import as_integer

Size: TypeAlias = int | Sequence[int] | None

LARGEST = 2**63 - 1


def as_shape(name: str, size: Any) -> tuple[tuple[int, ...], int]:
    """The shape that a NumPy ``size`` stands for, and the number of draws in it."""
    if size is None:
        return (), 1
    listed = isinstance(size, (tuple, list, range)) or getattr(size, "ndim", 0) == 1
    shape = tuple([as_integer(name, length) + 0 for length in (size if listed else (size,))])
    for length in shape:
        if length < 0:
            raise ValueError(f"{name} is {size!r}; it must not be negative")
    count = math.prod(shape)
    if count > LARGEST // 8:
        raise ValueError(f"{name} is {size!r}, which is more draws than a tensor can hold")
    return shape, count


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
        hint = "; pass weights as p=..." if name == "replace" else ""
        raise ValueError(f"{name} is a {type(value).__name__}, but it must be True or False{hint}")
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def check_generator(generator: Any, like: Tensor | None = None) -> None:
    if not isinstance(generator, Generator):
        raise TypeError(f"generator is {generator!r}; it must be a torch.Generator or None")
    if like is not None and not like.is_meta and generator.device.type != like.device.type:
        raise ValueError(f"generator is on {generator.device}, but the tensors are on {like.device}")


def check_population(name: str, population: int, count: int, replace: bool) -> None:
    if count > 0 and population == 0:
        raise ValueError(f"{name} is an empty population; nothing can be drawn from it")
    if not replace and count > population:
        raise ValueError(f"cannot make {count} draws without replacement: {name} has only {population} items")
