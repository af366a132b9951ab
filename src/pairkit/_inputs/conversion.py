"""Makes a tensor of a NumPy array, a data frame or nested lists."""

import array as array_module
import math
import numbers
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pairkit._dispatch.floats import HOST, has_float64
from pairkit._inputs.narrowing import narrowed

_PYTHON_NUMBERS = {float, int}
# Up to this many bytes, copying an array is quicker than finding a way not to.
_SMALL = 2**14
_EMPTY = torch.empty(0, device="cpu")


def item_types(value: Any) -> set[type]:
    """The types of what nested lists hold. Anything else has none."""
    if not isinstance(value, (list, tuple)):
        return set()
    types = set(map(type, value))
    if types <= _PYTHON_NUMBERS:
        return types
    found = {kind for kind in types if not issubclass(kind, (list, tuple))}
    return found if found == types else found.union(*[item_types(item) for item in value])


def has_subclass(types: set[type], *bases: type) -> bool:
    return not types <= _PYTHON_NUMBERS and any([issubclass(kind, bases) for kind in types])  # noqa: C419


def is_read_only(value: Any) -> bool:
    """Whether the value's tensor may view memory that must not be written, and so must not reach the user."""
    if isinstance(value, (Tensor, list, tuple)) or torch.compiler.is_dynamo_compiling():
        return False
    return not np.asarray(value).flags.writeable


def default_device() -> torch.device:
    # It is set by a function mode, and asking for it takes longer than a small call.
    is_set = torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(_EMPTY)
    return torch.empty(0).device if is_set else HOST


def convert(name: str, value: Any, device: torch.device | None, exact: bool = False) -> Tensor:
    """The tensor views an array's memory where it can, even if that is read-only."""
    if isinstance(value, (array_module.array, bytearray, deque)):
        value = list(value)
    types = item_types(value)
    device = device or (_first_device(value) if has_subclass(types, Tensor) else None)
    if not has_float64(target := device or default_device()):
        return narrowed(name, convert(name, value, HOST), target, exact).to(target)
    if not types <= _PYTHON_NUMBERS:
        if has_subclass(types, Tensor, np.ma.MaskedArray):
            return _stacked(name, value, device)
        if has_subclass(types, torch.SymInt, torch.SymFloat):
            return _traced(name, value, types, device)
    if torch.compiler.is_dynamo_compiling():
        return _traced(name, value, types, device)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked entries; fill or drop them")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _not_an_array(name, value, error) from error
    if array.dtype.kind in "OSUT":
        array = _from_objects(name, value, array)
    if types == {int} and array.dtype.kind != "i":
        raise _beyond_int64(name)
    if array.dtype.char in "ef" and types and not has_subclass(types, np.ndarray):
        # Listed numbers count as float64, whatever their type.
        array = array.astype(float)
    try:
        return torch.as_tensor(array if types and array.dtype.isnative else _viewable(array), device=device)
    except TypeError as error:
        raise _not_an_array(name, value, error) from error


def _not_an_array(name: str, value: Any, reason: object) -> TypeError:
    return TypeError(
        f"{name} is a {type(value).__name__} that does not hold a rectangular array of numbers ({reason}); "
        "pass a tensor, a NumPy array or nested lists"
    )


def _beyond_int64(name: str) -> ValueError:
    return ValueError(f"{name} holds an integer beyond the range of int64; subtract an offset")


def _stacked(name: str, items: Any, device: torch.device | None) -> Tensor:
    tensors = [_moved(item, device) if isinstance(item, Tensor) else convert(name, item, device) for item in items]
    # As in torch.as_tensor, a tensor of one element is a number.
    pairs = zip(tensors, items, strict=True)
    are_numbers = all([t.numel() == 1 and (isinstance(item, Tensor) or not t.ndim) for t, item in pairs])  # noqa: C419
    tensors = [tensor.reshape(()) for tensor in tensors] if are_numbers else tensors
    floats = [tensor.is_floating_point() for tensor in tensors]
    # Listed numbers count as float64, and torch would round integers to the type of the floats beside them.
    if any(floats) and (are_numbers or not all(floats)):
        tensors = [tensor.to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in tensors]
    try:
        return torch.stack(tensors)
    except RuntimeError as error:
        if len({tensor.shape for tensor in tensors}) == 1:
            raise
        raise _not_an_array(name, items, error) from error


def _moved(tensor: Tensor, device: torch.device | None) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _first_device(items: Any) -> torch.device | None:
    """The device of the first tensor in nested lists."""
    for item in items:
        if isinstance(item, Tensor):
            return item.device
        if has_subclass(item_types(item), Tensor):
            return _first_device(item)
    return None


def _traced(name: str, value: Any, types: set[type], device: torch.device | None) -> Tensor:
    """A tracer has already made each array a tensor, and NumPy would fix the value of a symbolic number."""
    if has_subclass(types, np.ndarray):
        return _stacked(name, value, device)
    tensor = torch.as_tensor(value, device=device)
    if hasattr(value, "__array__") or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    return torch.as_tensor(value, dtype=torch.promote_types(tensor.dtype, torch.float64), device=device)


def _from_objects(name: str, value: Any, array: np.ndarray) -> np.ndarray:
    types: set[type] = set(map(type, array.flat)) if array.dtype == object else {str}
    if has_subclass(types, str, bytes):
        raise TypeError(
            f"{name} is a {type(value).__name__} with strings, which no tensor can hold; encode them as numbers, or "
            "pass their indices and look the results up"
        )
    if array.ndim == 0 and hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse {type(value).__name__}; only dense data is accepted: call .toarray()")
    if has_subclass(types, np.ndarray, list, tuple, Tensor):
        raise _not_an_array(name, value, "its entries are sequences, which need stacking")
    strangers = sorted([kind.__name__ for kind in types if not issubclass(kind, (numbers.Number, np.bool_))])
    if strangers and not hasattr(value, "astype"):
        raise _not_an_array(name, value, f"found {', '.join(strangers)}")
    try:
        # Only a frame knows that its missing values are NaN.
        source = value if strangers else array
        return np.asarray(source.astype(complex if has_subclass(types, complex, np.complexfloating) else float))
    except OverflowError:
        raise _beyond_int64(name) from None
    except (TypeError, ValueError) as error:
        raise _not_an_array(name, value, error) from error


def _viewable(array: np.ndarray) -> np.ndarray:
    """An array whose memory torch will view without a warning: the same memory, if its layout allows."""
    flags, size = array.flags, array.itemsize or 1
    regular = min((0, *array.strides)) == 0 and math.gcd(size, *array.strides) == size
    if not (regular and array.dtype.isnative and flags.aligned):
        return array.astype(array.dtype.newbyteorder("="), order="C")
    if flags.writeable:
        return array
    if array.nbytes <= _SMALL:
        return array.copy()
    # Torch has no read-only tensors. The namespace keeps the array alive.
    interface = array.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return np.asarray(SimpleNamespace(__array_interface__=interface, array=array))
