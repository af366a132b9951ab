"""Refuses tensors that are too large to work on, or larger than their storage."""

from torch import Tensor

from pairkit._dispatch import modes
from pairkit._inputs.arguments import check_size

# The back ends multiply a width by their tiles' sizes, in 64 bits.
_WIDEST = 2**32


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
