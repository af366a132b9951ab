"""Turns labels of any kind into integers."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from pairkit._inputs.arguments import ArrayLike, as_tensor
from pairkit._inputs.conversion import has_subclass, item_types
from pairkit._pairs.arithmetic import widen

# From here on, float64 no longer tells all integers apart.
_EXACT_INTEGERS = 2.0**53
_NOT_LABELS = (tuple, Tensor, complex, np.complexfloating)


def is_label(value: ArrayLike) -> bool:
    return isinstance(value, (str, bytes, int, float)) or getattr(value, "ndim", None) == 0


def as_labels(name: str, labels: ArrayLike, device: torch.device) -> Tensor:
    """int64 or floats that are equal where the labels are. A missing label raises."""
    if not isinstance(labels, (Tensor, np.ndarray)) and torch.compiler.is_dynamo_compiling():
        types = item_types(labels)
        if not types or not types <= {bool, int, float}:
            # The compiler fails on text, with an error that cannot be caught here.
            return torch.compiler.disable(as_labels)(name, labels, device)
    try:
        tensor = as_tensor(name, labels, device, exact=True).detach()
    except TypeError:
        objects = _as_objects(labels)
        if objects is None:
            raise
        return _object_codes(name, objects, device)
    if not tensor.is_floating_point():
        return tensor.long()
    if not isinstance(labels, Tensor) and tensor.numel():
        if tensor.abs().max().item() < _EXACT_INTEGERS:
            return tensor
        # Integers were rounded if they were objects, or stood beside floats.
        is_unconverted = isinstance(labels, np.ndarray) and labels.dtype.kind == "f"
        if not is_unconverted and (objects := _as_objects(labels)) is not None:
            return _object_codes(name, objects, device)
    if tensor.isnan().any():
        raise _missing(name, "NaN")
    return tensor


def _as_objects(labels: ArrayLike) -> np.ndarray | None:
    """Each label as it was given, or None unless they are an array of single values that compare by equality."""
    if isinstance(labels, Tensor) or has_subclass(item_types(labels), Tensor, np.ma.MaskedArray):
        return None
    if isinstance(labels, np.ma.MaskedArray) and np.ma.is_masked(labels):
        return None
    try:
        # A frame would first give all its columns one type.
        objects = np.asarray(labels.astype(object) if hasattr(labels, "astype") else labels, dtype=object)
    except ValueError:
        return None
    types = set(map(type, objects.flat))
    are_values = all([issubclass(kind, Hashable) for kind in types]) and not has_subclass(types, *_NOT_LABELS)  # noqa: C419
    return objects if objects.ndim and are_values else None


def _object_codes(name: str, objects: np.ndarray, device: torch.device) -> Tensor:
    codes: dict[Hashable, int] = {}
    numbered = _numbered(objects, codes)
    for label in codes:
        if _is_missing(label):
            raise _missing(name, "NaN" if isinstance(label, float) else repr(label))
    return torch.as_tensor(numbered, device=device)


def _numbered(objects: np.ndarray, codes: dict[Hashable, int]) -> np.ndarray:
    """Each label's code. New labels are added to the codes."""
    numbers = [codes.setdefault(label, len(codes)) for label in objects.ravel().tolist()]
    return np.array(numbers, np.int64).reshape(objects.shape)


def _is_missing(label: Hashable) -> bool:
    # NaN and NaT differ from themselves, and comparing pandas' NA gives no boolean.
    is_itself = label == label
    return label is None or not (isinstance(is_itself, (bool, np.bool_)) and is_itself)


def _missing(name: str, label: str) -> ValueError:
    return ValueError(f"{name} holds {label}, a missing label; drop those rows, or give them a label of their own")


def label_codes(name: str, first: ArrayLike, second: ArrayLike, device: torch.device) -> tuple[Tensor, Tensor]:
    """int64 tensors that are equal where the labels are."""
    if not torch.compiler.is_compiling():
        first, second = _text_codes(name, first, second) or (first, second)
    left, right = [as_tensor(name, labels, device, exact=True).detach() for labels in (first, second)]
    if not (left.is_floating_point() or right.is_floating_point()):
        return left.long(), right.long()
    # NaN equals nothing, so each side has a code of its own for it. No number has those bits.
    return _float_codes(left, -1), _float_codes(right, -2)


def _text_codes(name: str, first: ArrayLike, second: ArrayLike) -> tuple[np.ndarray, np.ndarray] | None:
    """None if neither has text among their labels. A missing label equals nothing, and bytes equal their text."""
    left, right = _with_text(first), _with_text(second)
    if left is None and right is None:
        return None
    if left is None or right is None:
        raise TypeError(f"{name} has strings on one side only; give both sides strings, or both numbers")
    codes: dict[Hashable, int] = {}
    sides = _numbered(left, codes), _numbered(right, codes)
    texts = [label.decode(errors="surrogateescape") if isinstance(label, bytes) else label for label in codes]
    merged: dict[Hashable, int] = {}
    table = np.array([-1 if _is_missing(label) else merged.setdefault(label, len(merged)) for label in texts])
    return table[sides[0]], np.where(table < 0, -2, table)[sides[1]]


def _with_text(labels: ArrayLike) -> np.ndarray | None:
    if isinstance(labels, Tensor) or np.asarray(labels).dtype.kind not in "OSUT":
        return None
    objects = _as_objects(labels)
    return objects if objects is not None and any(isinstance(label, (str, bytes)) for label in objects.flat) else None


def _float_codes(labels: Tensor, of_nan: int) -> Tensor:
    wide = widen(labels) + 0.0
    bits = wide.view(torch.int64 if wide.dtype is torch.float64 else torch.int32)
    return bits.long().masked_fill(wide.isnan(), of_nan)
