"""Tensor code as ``torch.onnx.export`` must see it, for the graph to give torch's values.

The exporter rounds Python numbers to float32, drops a factor close to 1 or a term close to 0, and writes ``log1p`` as
``log(1 + x)``. Runtimes lack some float64 functions, and their maxima and sorts pass over NaN. So while pairkit's
code is being exported, each such call is replaced by others that survive.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pairkit._dispatch import modes

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_thread = threading.local()


def refuse(what: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"pairkit cannot export {what} to ONNX: {reason}")


def refuse_if_exporting(what: str, reason: str) -> None:
    if modes.is_exporting_onnx():
        refuse(what, reason)


def translated(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The same function, whose calls of torch are replaced as needed while it is exported to ONNX."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not modes.is_exporting_onnx():
            return function(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            # The exporter tries strict capture after a failure, and reports that failure only if this fails too.
            refuse("a call that Dynamo traces", "move it out of torch.cond, or mend the non-strict export")
        if modes.is_jit_tracing():
            refuse("with dynamo=False", "that exporter would fix sizes and round constants; leave dynamo at True")
        if getattr(_thread, "is_translating", False):
            return function(*args, **kwargs)
        _thread.is_translating = True
        try:
            with _Translation():
                return function(*args, **kwargs)
        finally:
            _thread.is_translating = False

    return call


class _Translation(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.removeprefix("__").removesuffix("__"), kwargs or {}
        if name.rstrip("_") in _TAKE_NUMBERS:
            return _with_exact_numbers(function, *args, **kwargs)
        return _REPLACEMENTS.get(name, function)(*args, **kwargs)


def _exact(number: float, like: Tensor) -> Tensor:
    """As an integer times a power of two, for the exporter's later steps take no tensor constants.

    It has a dimension, or the optimiser could take it for 0 or 1.
    """
    if not _is_fragile(number):
        return like.new_full((1,), number)
    exponent = max(math.frexp(number)[1] - 53, -1074)
    digits = like.new_full((1,), int(math.ldexp(number, -exponent)), dtype=torch.int64)
    return (digits * like.new_full((1,), 2, dtype=torch.float64) ** exponent).to(like.dtype)


def _is_fragile(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and (value % 1 != 0 or abs(value) > 2**24)


def _with_exact_numbers(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    # Torch 2.11 fails to convert some numbers in a clamp.
    if like is None or not (function.__name__ == "clamp" or any(map(_is_fragile, values))):
        return function(*args, **kwargs)
    values = [_exact(value, like) if type(value) in (int, float) else value for value in values]
    result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    return result if any(tensor.ndim for tensor in tensors) else result.reshape(())


def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = 1 + x
    return torch.where((rounded == 1) | (x == torch.inf), x, rounded.log() * (x / (rounded - 1)))


def _asin(x: Tensor) -> Tensor:
    """For x from 0 to 1, by Newton's steps from the float32 value. They converge fast only away from 1."""
    is_large = 2 * x > 1
    sine = torch.where(is_large, ((1 - x) / 2).sqrt(), x)
    angle, slope = sine.float().asin().to(x.dtype), (1 - sine * sine).sqrt()
    for _ in range(2):
        angle = angle - (angle.sin() - sine) / slope
    return torch.where(is_large, _exact(math.pi / 2, x) - 2 * angle, angle)


def _nan_to_num(x: Tensor, nan: float, posinf: float, neginf: float) -> Tensor:
    """The exporter's own looks for infinities in float32."""
    return torch.where(x.isnan(), nan, torch.where(x == torch.inf, posinf, torch.where(x == -torch.inf, neginf, x)))


def _extreme(function: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return torch.where(x.isnan().any(dim, keepdim), torch.nan, function(x, dim, keepdim))


def _argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """ONNX's sort is always stable, but has no place for NaN."""
    if not x.is_floating_point():
        return x.long().sort(dim, descending).indices
    order = torch.where(x.isnan(), torch.inf, x).sort(dim, descending).indices
    return order.gather(dim, _argsort(x.gather(dim, order).isnan(), dim, descending))


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    order = _argsort(x, dim, descending)
    return torch.return_types.sort((x.gather(dim, order), order))


def _nanmedian(x: Tensor, dim: int) -> Any:
    middle = ((~x.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    place = _argsort(x, dim).gather(dim, middle)
    return torch.return_types.nanmedian((x.gather(dim, place).squeeze(dim), place.squeeze(dim)))


def triu_indices(
    rows: int, columns: int, offset: int, device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """For rows <= columns and an offset of 0 or 1. Torch's own would fix the sizes."""
    width = columns - offset
    places = torch.arange(rows * (2 * width + 1 - rows) // 2, device=device)
    # Row i starts at i (b - i) / 2. The root is of an integer, and so is exact where a row starts.
    b = torch.full_like(places, 2 * width + 1)
    i = ((b.double() - (b * b - 8 * places).double().sqrt()) / 2).floor().long()
    return torch.stack([i, places - i * (b - i) // 2 + i + offset]).to(dtype)


def _refuse_linear_algebra(*args: Any, **kwargs: Any) -> NoReturn:
    refuse(
        "metric='mahalanobis', Gaussian processes or packed factorisations",
        "it has no Cholesky factorisation and no triangular solve",
    )


_ARITHMETIC = ("add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "rtruediv", "fmod")
_TAKE_NUMBERS = {*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "where", "clamp"}
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "full_like": lambda like, number: _exact(number, like).squeeze(0).expand_as(like),
    "log1p": _log1p,
    "expm1": lambda x: (x / 2).tanh() * (x.exp() + 1),
    "atanh": lambda x: _log1p(2 * x / (1 - x)) / 2,
    "asin": _asin,
    "isfinite": lambda x: x.abs() < torch.inf,
    "nan_to_num": _nan_to_num,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "fmin": lambda x, y: torch.where(y.isnan() | (x < y), x, y),
    "rshift": lambda x, count: (x.long() // 2**count).to(x.dtype),
    "amax": functools.partial(_extreme, torch.amax),
    "amin": functools.partial(_extreme, torch.amin),
    "argsort": _argsort,
    "sort": _sort,
    "nanmedian": _nanmedian,
    "triu_indices": triu_indices,
    **dict.fromkeys(["linalg_cholesky", "linalg_cholesky_ex", "linalg_solve_triangular"], _refuse_linear_algebra),
}
