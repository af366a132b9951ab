"""Turns what users pass into tensors and numbers, or says what is wrong with it."""

import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

# A tensor, a NumPy array, a number, or nested lists of these.
ArrayLike: TypeAlias = Any


def device_of(*values: ArrayLike) -> torch.device | None:
    """The device of the first tensor among the values."""
    for value in values:
        if isinstance(value, Tensor):
            return value.device
    return None


def as_tensor(name: str, value: ArrayLike, device: torch.device | None = None, *, any_dtype: bool = False) -> Tensor:
    """A dense real tensor on ``device``. Tensors pass through untouched; Python floats become float64."""
    tensor = value if isinstance(value, Tensor) else _convert(name, value, device)
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise TypeError(f"{name} is a {kind} tensor; only dense tensors are accepted")
    if not any_dtype and (tensor.dtype.is_complex or tensor.is_quantized):
        raise TypeError(f"{name} has dtype {tensor.dtype}; only floats, integers and booleans are accepted")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")
    return tensor


def unusual_items(value: ArrayLike) -> list[Any]:
    """What nested lists hold besides Python's floats and integers."""
    if not isinstance(value, (list, tuple)):
        return [value]
    if set(map(type, value)) <= {float, int}:
        return []
    return [found for item in value if not isinstance(item, (float, int)) for found in unusual_items(item)]


def _convert(name: str, value: ArrayLike, device: torch.device | None) -> Tensor:
    try:
        if hasattr(value, "__array__"):
            # Dynamo has already made the array a tensor, and cannot trace a look at its memory.
            if torch.compiler.is_dynamo_compiling():
                return torch.as_tensor(value, device=device)
            if not sys.modules["numpy"].ma.is_masked(value):
                return torch.as_tensor(_shareable(value), device=device)
            problem = "has masked entries; fill or drop them"
        elif any(_has_derivative(item) for item in unusual_items(value)):
            problem = f"is a {type(value).__name__} of tensors, which would lose their gradients; use torch.stack"
        else:
            tensor = torch.as_tensor(value, device=device)
            return torch.as_tensor(value, dtype=torch.float64, device=device) if tensor.is_floating_point() else tensor
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        if isinstance(error, OverflowError) or "Overflow" in str(error):
            raise ValueError(f"{name} holds an integer beyond the range of int64; subtract an offset") from error
        raise TypeError(
            f"{name} is a {type(value).__name__} that does not hold a rectangular array of numbers "
            f"({error}); pass a tensor, a NumPy array or nested lists"
        ) from error
    raise TypeError(f"{name} {problem}")


def _has_derivative(item: Any) -> bool:
    if not isinstance(item, Tensor):
        return False
    return (item.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(item).tangent is not None


def _shareable(value: Any) -> Any:
    """The NumPy array itself, or a copy where torch cannot view its memory."""
    array = sys.modules["numpy"].asarray(value)
    viewable = all(stride >= 0 and stride % max(array.itemsize, 1) == 0 for stride in array.strides)
    if viewable and array.dtype.isnative and array.flags.writeable and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def as_number(name: str, value: Any) -> float:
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


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """The shape that all broadcast to, if any. ``torch.broadcast_shapes`` is slow and imports SymPy."""
    if len(shapes) == 1 or (len(shapes) == 2 and shapes[0] == shapes[1]):
        return tuple(shapes[0])
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if shape[dim] != 1:
                if result[dim] != 1 and result[dim] != shape[dim]:
                    return None
                result[dim] = shape[dim]
    return tuple(result)
