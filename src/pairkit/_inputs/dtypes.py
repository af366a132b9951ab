"""Makes floats of a call's points with no value changed, and settles the result's dtype."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import widest
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.extents import check_storage

_HALVES = (torch.float16, torch.bfloat16)
_NATIVE = (torch.float32, torch.float64)
_FLOATS = (*_NATIVE, *_HALVES)
BYTES = (torch.bool, torch.uint8)
_STRIDED = torch.strided
# Each float holds every integer of so many bits.
_INTEGER_BITS = {torch.float32: 24, torch.float64: 53}


def as_floats(
    x1: ArrayLike,
    x2: ArrayLike | None,
    names: tuple[str, str] = ("x1", "x2"),
    device: torch.device | None = None,
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """Both as floating-point tensors with no value changed, and the result's dtype."""
    return (x1, x2, x1.dtype) if are_usual(x1, x2) else converted_points(x1, x2, names, device)


def converted_points(
    x1: ArrayLike, x2: ArrayLike | None, names: tuple[str, str], device: torch.device | None, keeps_bytes: bool = False
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    device = device_of(x1, x2) or device
    first = as_tensor(names[0], x1, None if isinstance(x1, Tensor) else device, exact=True)
    second = None if x2 is None else as_tensor(names[1], x2, first.device, exact=True)
    dtype = first.dtype
    if dtype in _FLOATS and (second is None or second.dtype is dtype):
        return first, second, _under_autocast(dtype, first) if dtype in _HALVES else dtype
    given = [(name, t) for name, t in zip(names, (first, second), strict=True) if t is not None]
    for name, tensor in given:
        if tensor.is_floating_point() and tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} has dtype {tensor.dtype}; the floats accepted have 16, 32 or 64 bits")
    floats = [tensor for _, tensor in given if tensor.is_floating_point()]
    dtype = torch.get_default_dtype() if not floats else floats[0].dtype
    if len(floats) == 2:
        # As in torch, a 0-d tensor does not widen the other.
        sized = [tensor for tensor in floats if tensor.ndim] or floats
        dtype = torch.promote_types(sized[0].dtype, sized[-1].dtype)
    kept = (*_FLOATS, *BYTES) if keeps_bytes else _FLOATS
    converted = [t if t.dtype in kept else _from_integers(name, t, dtype) for name, t in given]
    return converted[0], None if second is None else converted[1], _under_autocast(dtype, first)


def are_usual(x1: ArrayLike, x2: ArrayLike | None) -> bool:
    """A quick test for points that need no conversion and raise no error."""
    if type(x1) is not Tensor or (dtype := x1.dtype) not in _NATIVE or x1.layout is not _STRIDED or x1.is_nested:
        return False
    return x2 is None or (
        type(x2) is Tensor
        and x2.dtype is dtype
        and x2.layout is _STRIDED
        and not x2.is_nested
        and ((x2.is_cpu and x1.is_cpu) or x2.device == x1.device)
    )


def computing_dtype(x1: Tensor, x2: Tensor | None) -> torch.dtype:
    wide = x1.dtype is torch.float64 or (x2 is not None and x2.dtype is torch.float64)
    return torch.float64 if wide else torch.float32


def _under_autocast(dtype: torch.dtype, points: Tensor) -> torch.dtype:
    if dtype in _HALVES and not points.is_meta and torch.is_autocast_enabled(points.device.type):
        return torch.float32
    return dtype


def _from_integers(name: str, points: Tensor, result_dtype: torch.dtype) -> Tensor:
    wide = widest(points)
    bits = _INTEGER_BITS[wide]
    may_round = 8 * points.itemsize > bits
    if modes.is_observed() or not modes.is_plain(points):
        floats = points.to(wide)
        return torch.where(_is_inexact(points, floats), torch.nan, floats) if may_round else floats
    check_storage(points)
    # A broadcast is converted once, not per copy.
    distinct = points[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in points.stride())]
    if may_round and points.numel():
        least, most = distinct.view(torch.int64 if points.itemsize == 8 else torch.int32).aminmax()
        if least.item() < (-(2**bits) if points.is_signed() else 0) or most.item() > 2**bits:
            kind = "float64" if wide is torch.float64 else f"float32, the widest float of {points.device},"
            raise ValueError(
                f"{name} holds integers above 2**{bits} in magnitude, which {kind} cannot tell apart; subtract an "
                "offset"
            )
    floats = distinct.to(torch.float32 if points.itemsize <= 2 and result_dtype is not torch.float64 else wide)
    return floats.expand(points.shape)


def _is_inexact(integers: Tensor, floats: Tensor) -> Tensor:
    # The first integer past the limit rounds down to it.
    return (floats.abs() > 2 ** _INTEGER_BITS[floats.dtype]) | (floats.to(torch.int64) != integers.to(torch.int64))
