"""Checks the values of parameters. A kernel's are checked when it is made, and again at each call: tensors change."""

import math
import numbers
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.constants import constant
from pairkit._dispatch.floats import HOST, check_number, widest
from pairkit._inputs.arguments import ArrayLike, as_number, as_tensor
from pairkit._inputs.conversion import has_subclass, item_types
from pairkit._inputs.extents import check_storage
from pairkit._inputs.narrowing import narrowed
from pairkit._pairs.arithmetic import widen

# A float, the user's own tensor or a stack of them, or nested tuples of floats for any other array.
Parameter: TypeAlias = Any

_MAY_BE_ZERO = ("scale", "constant", "coef0", "noise", "w")


def as_parameter(name: str, value: Any) -> Parameter:
    if isinstance(value, (float, int, numbers.Real)):
        number = as_number(name, value)
        _check_range(name, number, number)
        return number
    has_tensors = isinstance(value, Tensor) or has_subclass(item_types(value), Tensor)
    # The default device may hold no values.
    tensor = as_tensor(name, value, None if has_tensors else HOST)
    per_feature = name in ("lengthscale", "period")
    if (tensor.ndim >= 2 and tensor.shape[-2] != 1) or (not per_feature and tensor.ndim and tensor.shape[-1] != 1):
        accepted = "a scalar, (d,) or (..., 1, d or 1)" if per_feature else "a scalar or (..., 1, 1)"
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {accepted}")
    check_values(name, tensor)
    if tensor is not value and tensor.requires_grad:
        raise TypeError(
            f"{name} is a {type(value).__name__} of tensors that need gradients, whose updates a kernel would not see; "
            "use torch.stack, and make a new kernel at each step"
        )
    if tensor is value or (has_tensors and not modes.is_eager(tensor)):
        return tensor
    # The exporter would read the entries back as float32.
    return tensor if modes.is_exporting_onnx() else _frozen(widen(tensor).tolist())


def check_values(name: str, tensor: Tensor) -> bool:
    """Raises if a value is out of range. Returns False if the values cannot be looked at."""
    if not modes.is_readable(tensor):
        return False
    check_storage(tensor)
    if tensor.numel():
        _check_range(name, *extremes(tensor))
    return True


def extremes(tensor: Tensor) -> tuple[float, float]:
    if tensor.numel() == 1:
        return (tensor.item(),) * 2
    least, most = tensor.detach().aminmax()
    return least.item(), most.item()


def current_value(name: str, parameter: Parameter, points: Tensor) -> float | Tensor:
    """A float, or a tensor (..., 1, d or 1) of the widest float, with NaN for any invalid value that went unchecked."""
    if isinstance(parameter, float):
        if not points.is_cpu:
            check_number(name, parameter, points.device)
        return parameter
    if isinstance(parameter, tuple):
        tensor = constant(parameter, points)
    else:
        tensor = widen(checked_beside(name, parameter, points))
    return tensor if tensor.ndim >= 2 else tensor.reshape(1, tensor.numel())


def checked_beside(name: str, value: ArrayLike, points: Tensor) -> Tensor:
    """Like `checked`, on the points' device. As in torch, a 0-d CPU tensor goes with any device."""
    if isinstance(value, Tensor) and value.ndim == 0 and value.is_cpu and not points.is_cpu:
        is_checked = check_values(name, as_tensor(name, value))
        if widest(points) is torch.float32:
            value = narrowed(name, value, points.device)
        if is_checked:
            # A product takes the number as an argument of its launch, where a copy would wait for the device.
            return torch.ones((), dtype=value.dtype, device=points.device) * value
        value = value.to(points.device)
    return checked(name, as_tensor(name, value, points.device))


def checked(name: str, tensor: Tensor) -> Tensor:
    """The tensor, if its values are in range. Where they cannot be looked at, invalid ones become NaN."""
    if check_values(name, tensor):
        return tensor
    # Finite just where the value is valid, in fewer launches than comparisons take.
    probe = tensor.detach().sqrt() if name in _MAY_BE_ZERO else tensor.detach().log()
    # A product, so that the gradient is NaN too and not 0.
    return tensor * (probe - probe + 1)


def _check_range(name: str, least: Any, most: Any) -> None:
    may_be_zero = name in _MAY_BE_ZERO
    high_enough = least >= 0 if may_be_zero else least > 0
    if not (high_enough and most < math.inf):
        accepted = "not negative" if may_be_zero else "positive"
        raise ValueError(f"{name} has the value {most if high_enough else least}; it must be finite and {accepted}")


def _frozen(values: Any) -> Any:
    return tuple(map(_frozen, values)) if isinstance(values, list) else values
