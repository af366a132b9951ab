"""Checks the points of a call, and settles the result's dtype."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import widest
from pairkit._inputs.arguments import ArrayLike, as_tensor, check_size, device_of
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.shapes import broadcast

_HALVES = (torch.float16, torch.bfloat16)
_NATIVE = (torch.float32, torch.float64)
_FLOATS = (*_NATIVE, *_HALVES)
_BYTES = (torch.bool, torch.uint8)
_STRIDED = torch.strided
# Each float holds every integer of so many bits.
_INTEGER_BITS = {torch.float32: 24, torch.float64: 53}
# The back ends multiply a width by their tiles' sizes, in 64 bits.
_WIDEST = 2**32


def as_floats(
    x1: ArrayLike,
    x2: ArrayLike | None,
    names: tuple[str, str] = ("x1", "x2"),
    device: torch.device | None = None,
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """Both as floating-point tensors with no value changed, and the result's dtype."""
    return (x1, x2, x1.dtype) if _are_usual(x1, x2) else _converted(x1, x2, names, device)


def _converted(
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
    kept = (*_FLOATS, *_BYTES) if keeps_bytes else _FLOATS
    converted = [t if t.dtype in kept else _from_integers(name, t, dtype) for name, t in given]
    return converted[0], None if second is None else converted[1], _under_autocast(dtype, first)


def _are_usual(x1: ArrayLike, x2: ArrayLike | None) -> bool:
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


def as_points(
    x1: ArrayLike,
    x2: ArrayLike | None,
    names: tuple[str, str] = ("x1", "x2"),
    device: torch.device | None = None,
    needs_a_feature: bool = True,
    keeps_bytes: bool = False,
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """Like `as_floats`, for sets of rows. The second is None if it is the first."""
    distinct = None if x2 is x1 else x2
    if _are_usual(x1, distinct):
        first, second, dtype = x1, distinct, x1.dtype
    else:
        first, second, dtype = _converted(x1, distinct, names, device, keeps_bytes)
    shape = first.shape
    other = shape if second is None else second.shape
    if len(shape) < 2 or len(other) < 2:
        name, given, found = (names[0], x1, shape) if len(shape) < 2 else (names[1], x2, other)
        if _as_rows(given) is given:
            raise ValueError(f"{name} has shape {tuple(found)}; points are rows, so it must be (..., n, d)")
        return as_points(_as_rows(x1), None if x2 is x1 else _as_rows(x2), names, device, needs_a_feature, keeps_bytes)
    if shape[-1] != other[-1]:
        raise ValueError(
            f"{names[0]} has {shape[-1]} columns and {names[1]} has {other[-1]}; points must have the same width"
        )
    if len(shape) > 2 and len(other) > 2:
        common_batch({names[0]: first, names[1]: second})
    check_extent(first, second, names)
    if shape[-1] == 0 and needs_a_feature:
        return with_a_feature(first), None if second is None else with_a_feature(second), dtype
    return first, second, dtype


def as_sample(name: str, sample: ArrayLike, device: torch.device | None) -> Tensor:
    """Ready for `as_points`, with (n,) as n points of one feature."""
    if not isinstance(sample, Tensor):
        sample = as_tensor(name, _as_rows(sample), device, exact=True)
    return sample.unsqueeze(-1) if not sample.is_nested and sample.ndim == 1 and sample.layout is _STRIDED else sample


def as_bit_rows(
    x1: ArrayLike, x2: ArrayLike | None, names: tuple[str, str] = ("x1", "x2")
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """Like `as_points`, for rows of integers, which become rows of their bytes."""
    first = as_tensor(names[0], x1, None if isinstance(x1, Tensor) else device_of(x1, x2))
    second = None if x2 is None or x2 is x1 else as_tensor(names[1], x2, first.device)
    other = first if second is None else second
    for name, tensor in zip(names, (first, other), strict=True):
        if tensor.is_floating_point():
            raise TypeError(
                f"{name} has dtype {tensor.dtype}; metric 'bit_hamming' takes bits that are packed in integers, as "
                "numpy.packbits gives them. For one value a feature, use metric='hamming'"
            )
    if first.dtype is not other.dtype:
        raise TypeError(
            f"{names[0]} has dtype {first.dtype} and {names[1]} has {other.dtype}; bits must be packed alike in both"
        )
    if min(first.ndim, other.ndim) < 2 or first.shape[-1] != other.shape[-1]:
        as_points(first != 0, other != 0, names)  # raises, with the shapes that were given
    check_storage(first, second)
    check_extent(first, second, names)
    first, second = _bytes_of(first), None if second is None else _bytes_of(second)
    return as_points(first, second, names, keeps_bytes=True)


def _bytes_of(integers: Tensor) -> Tensor:
    if integers.dtype in _BYTES:
        return integers
    if integers.itemsize > 1 and integers.stride(-1) != 1:
        integers = integers.clone(memory_format=torch.contiguous_format)
    return integers.view(torch.uint8)


def _as_rows(points: ArrayLike) -> ArrayLike:
    """Elsewhere a list of tensors of one element is a list of numbers, but here they can only be rows."""
    if not (isinstance(points, (list, tuple)) and points and isinstance(points[0], Tensor) and points[0].ndim):
        return points
    are_single = all([isinstance(row, Tensor) and row.shape == (1,) * points[0].ndim for row in points])  # noqa: C419
    return torch.stack(list(points)) if are_single else points


def check_extent(x1: Tensor, x2: Tensor | None, names: tuple[str, str] = ("x1", "x2")) -> None:
    """Refuses sets of rows that are too large to work on. A graph is checked as it runs: its sizes may be symbols."""
    if modes.is_compiling():
        return
    count = x1.numel() if x2 is None else x1.numel() + x2.numel()
    if type(count) is not int or count < _WIDEST or x1.is_meta:
        return
    if x1.shape[-1] > _WIDEST:
        raise ValueError(f"{names[0]} has {x1.shape[-1]} features; at most 2**32 are accepted, so pass them in parts")
    check_size(names[0], x1)
    if x2 is not None:
        check_size(names[1], x2)
    n, m = x1.shape[-2], (x1 if x2 is None else x2).shape[-2]
    if n * m >= 2**64:
        raise ValueError(f"the points make {n} × {m} pairs; at most 2**64 - 1 are accepted, so pass them in parts")


def check_storage(*tensors: Tensor | None) -> None:
    """Refuses a tensor whose storage was freed or shrunk. The native module checks that too, but torch would crash."""
    for tensor in () if modes.is_observed() else tensors:
        if tensor is None or not modes.is_plain(tensor) or not (span := tensor.nbytes):
            continue
        if not tensor.is_contiguous():
            steps = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
            span = (sum(steps) + 1) * tensor.itemsize
        if tensor.storage_offset() * tensor.itemsize + span > tensor.untyped_storage().nbytes():
            raise ValueError("a tensor is larger than its storage, which was freed or resized")


def with_a_feature(points: Tensor) -> Tensor:
    """A feature of 0 changes no distance, and spares the back ends a special case."""
    return torch.nn.functional.pad(points, (0, 1))


def as_factors(name: str, value: ArrayLike, points: Tensor) -> Tensor:
    """Numbers that go with the points, as floats of at least 16 bits."""
    tensor = as_tensor(name, value, points.device)
    return tensor if tensor.is_floating_point() and tensor.itemsize > 1 else widen(tensor)


def as_product(x1: ArrayLike, x2: ArrayLike | None, v: ArrayLike) -> tuple[Tensor, Tensor | None, Tensor, torch.dtype]:
    """The points and `v` of a kernel product, and its dtype."""
    x1, x2, dtype = as_points(x1, x2, device=device_of(v))
    v, m = as_factors("v", v, x1), (x1 if x2 is None else x2).shape[-2]
    if v.ndim == 0 or v.shape[-2 if v.ndim > 1 else 0] != m:
        raise ValueError(f"v has shape {tuple(v.shape)}; it must be ({m},) or (..., {m}, c)")
    return x1, x2, v, dtype


def common_batch(matrices: dict[str, Tensor | None]) -> tuple[int, ...]:
    shapes = {name: matrix.shape[:-2] for name, matrix in matrices.items() if matrix is not None}
    batch = broadcast(list(shapes.values()))
    if batch is None:
        listed = ", ".join([f"{name} has {tuple(shape)}" for name, shape in shapes.items() if shape])
        raise ValueError(f"batch dimensions must broadcast, but {listed}")
    return batch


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
