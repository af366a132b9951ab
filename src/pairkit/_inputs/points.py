"""Checks that the points of a call are sets of rows whose shapes fit each other."""

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.dtypes import BYTES, are_usual, converted_points
from pairkit._inputs.extents import check_extent, check_storage
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.shapes import broadcast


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
    if are_usual(x1, distinct):
        first, second, dtype = x1, distinct, x1.dtype
    else:
        first, second, dtype = converted_points(x1, distinct, names, device, keeps_bytes)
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
    is_vector = not sample.is_nested and sample.ndim == 1 and sample.layout is torch.strided
    return sample.unsqueeze(-1) if is_vector else sample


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
    if integers.dtype in BYTES:
        return integers
    onnx.refuse_if_exporting("metric='bit_hamming' on integers other than uint8", "pass the bits as uint8")
    if modes.in_transform():
        # Torch 2.11 has no vmap rule for a view as another dtype.
        words = integers.long()
        return torch.stack([(words >> 8 * byte).to(torch.uint8) for byte in range(integers.itemsize)], -1).flatten(-2)
    if integers.itemsize > 1 and integers.stride(-1) != 1:
        integers = integers.clone(memory_format=torch.contiguous_format)
    return integers.view(torch.uint8)


def _as_rows(points: ArrayLike) -> ArrayLike:
    """Elsewhere a list of tensors of one element is a list of numbers, but here they can only be rows."""
    if not (isinstance(points, (list, tuple)) and points and isinstance(points[0], Tensor) and points[0].ndim):
        return points
    are_single = all([isinstance(row, Tensor) and row.shape == (1,) * points[0].ndim for row in points])  # noqa: C419
    return torch.stack(list(points)) if are_single else points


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
