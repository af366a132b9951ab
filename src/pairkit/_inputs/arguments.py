"""Turns what users pass into tensors and numbers, or says what is wrong with it."""

import inspect
import numbers
import operator
import warnings
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit._dispatch.modes import is_compiling
from pairkit._inputs.conversion import convert

# A tensor, a NumPy array, a data frame, a number, or nested lists of these.
ArrayLike: TypeAlias = Any

# Only an expanded tensor gets past these, and a call would overflow its sizes or never end.
LONGEST, _MOST_ELEMENTS = 2**40, 2**48


def device_of(*values: ArrayLike) -> torch.device | None:
    """The device of the first tensor among the values, or else at the head of their lists."""
    for value in values:
        if isinstance(value, Tensor):
            return value.device
    for value in values:
        if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            return value[0].device
    return None


def as_tensor(
    name: str, value: ArrayLike, device: torch.device | None = None, *, opaque: bool = False, exact: bool = False
) -> Tensor:
    """A dense real tensor on ``device``. Tensors pass through untouched; Python floats become float64.

    An ``opaque`` one is only indexed, so it may have any dtype and size. On a device without float64, floats are
    rounded to float32, or refused if that would change an ``exact`` one.
    """
    tensor = value if isinstance(value, Tensor) else convert(name, value, device, exact)
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise TypeError(f"{name} is a {kind} tensor; only dense tensors are accepted")
    if not opaque and (tensor.dtype.is_complex or tensor.is_quantized):
        raise TypeError(f"{name} has dtype {tensor.dtype}; only floats, integers and booleans are accepted")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")
    # Comparing a symbolic size would bound it.
    if not (opaque or is_compiling()) and type(count := tensor.numel()) is int and count > LONGEST:
        check_size(name, tensor)
    return tensor


def check_size(name: str, tensor: Tensor) -> None:
    if not tensor.is_meta and (tensor.numel() > _MOST_ELEMENTS or max(tensor.shape) > LONGEST):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; at most 2**40 entries along a dimension and 2**48 in all are "
            "accepted, so pass it in parts or without expanding it"
        )


def warn(message: str) -> None:
    """A ``UserWarning`` that points at the line that called pairkit. A compiled graph has no place for one."""
    if torch.compiler.is_dynamo_compiling():
        return
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "pairkit":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)


def as_number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, (float, int, numbers.Real)):
        if getattr(value, "ndim", None) != 0 or not isinstance(value.item(), (float, int)):
            raise TypeError(f"{name} is {value!r}; it must be a real number")
        if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
            raise TypeError(f"{name} is a tensor that requires grad, but it gets no gradient; pass a number")
        value = value.item()
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is beyond the range of float64") from None


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
