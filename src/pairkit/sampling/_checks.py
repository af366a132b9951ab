"""Checks of the arguments that the samplers share. The weights' values are checked as they are read."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Generator, Tensor

from pairkit._dispatch.floats import HOST, has_float64
from pairkit._dispatch.modes import is_compiling
from pairkit._inputs.arguments import ArrayLike, as_integer, as_tensor
from pairkit._inputs.conversion import default_device, has_subclass, item_types
from pairkit._inputs.narrowing import narrowed

Size: TypeAlias = int | Sequence[int] | None

LARGEST = 2**63 - 1


def as_shape(name: str, size: Any) -> tuple[tuple[int, ...], int]:
    """The shape that a NumPy `size` stands for, and the number of draws in it."""
    if size is None:
        return (), 1
    is_array = not isinstance(size, int) and getattr(size, "ndim", 0) == 1
    listed = is_array or isinstance(size, (tuple, list, range))
    shape = tuple([as_integer(name, length) + 0 for length in (size if listed else (size,))])
    for length in shape:
        if length < 0:
            raise ValueError(f"{name} is {size!r}; it must not be negative")
    count = math.prod(shape)
    if type(count) is int and count > LARGEST // 8:
        raise ValueError(f"{name} is {size!r}, which is more draws than a tensor can hold")
    return shape, count


def as_num_samples(num_samples: int) -> int:
    if type(num_samples) is int and 0 <= num_samples < 2**40:
        return num_samples
    return as_shape("num_samples", as_integer("num_samples", num_samples))[1]


def as_row(weights: ArrayLike, count: int, replace: bool = True, device: torch.device | None = None) -> Tensor:
    row = as_weights("weights", weights, device)
    if row.ndim != 1:
        raise ValueError(f"weights has shape {tuple(row.shape)}; it must have one dimension")
    check_population("weights", row.shape[0], count, replace)
    return row


def as_weights(name: str, value: ArrayLike, device: torch.device | None = None) -> Tensor:
    # Straight to float64, where large integers may round. If that fails, as_tensor says why.
    if (type(value) is list or type(value) is tuple) and _are_real_numbers(value):
        if not has_float64(target := device or default_device()):
            return narrowed(name, as_weights(name, value, HOST), target).to(target)
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return torch.as_tensor(value, dtype=torch.float64, device=device)
    return as_tensor(name, value, device)


def _are_real_numbers(items: Sequence[Any]) -> bool:
    others = item_types(items) - {float, int}
    if not others:
        return True
    if has_subclass(others, Tensor):
        return not is_compiling() and all(map(_is_real_number, items))
    return not has_subclass(others, np.ndarray, np.complexfloating)


def _is_real_number(item: Any) -> bool:
    """As in torch's samplers, a tensor of one element counts."""
    return (item.numel() == 1 and not item.is_complex()) if isinstance(item, Tensor) else isinstance(item, (float, int))


def as_flag(name: str, value: Any) -> bool:
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
        hint = "; pass weights as p=..." if name == "replace" else ""
        raise ValueError(f"{name} is a {type(value).__name__}, but it must be True or False{hint}")
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def check_generator(generator: Any) -> None:
    if not isinstance(generator, Generator):
        raise TypeError(f"generator is {generator!r}; it must be a torch.Generator or None")


def check_population(name: str, population: int, count: int, replace: bool) -> None:
    if count > 0 and population == 0:
        raise ValueError(f"{name} is an empty population; nothing can be drawn from it")
    if not replace and count > population:
        raise ValueError(f"cannot make {count} draws without replacement: {name} has only {population} items")
