"""Turns labels of any kind into integers."""

import numpy as np
import torch
from torch import Tensor

from pairkit._inputs.arguments import ArrayLike, as_tensor
from pairkit._pairs.arithmetic import widen


def is_label(value: ArrayLike) -> bool:
    return isinstance(value, (str, bytes, int, float)) or getattr(value, "ndim", None) == 0


def label_codes(name: str, first: ArrayLike, second: ArrayLike, device: torch.device) -> tuple[Tensor, Tensor]:
    """int64 tensors that are equal where the labels are."""
    if not (isinstance(first, Tensor) or isinstance(second, Tensor) or torch.compiler.is_compiling()):
        arrays = np.asarray(first), np.asarray(second)
        if all([array.size and isinstance(array.flat[0], (str, bytes)) for array in arrays]):  # noqa: C419
            codes = np.unique(np.concatenate([array.ravel().astype(str) for array in arrays]), return_inverse=True)[1]
            first, second = [c.reshape(a.shape) for c, a in zip(np.split(codes, [arrays[0].size]), arrays, strict=True)]
    left, right = [as_tensor(name, labels, device, exact=True).detach() for labels in (first, second)]
    if not (left.is_floating_point() or right.is_floating_point()):
        return left.long(), right.long()
    # NaN equals nothing, so each side has a code of its own for it. No number has those bits.
    return _float_codes(left, -1), _float_codes(right, -2)


def _float_codes(labels: Tensor, of_nan: int) -> Tensor:
    wide = widen(labels) + 0.0
    bits = wide.view(torch.int64 if wide.dtype is torch.float64 else torch.int32)
    return bits.long().masked_fill(wide.isnan(), of_nan)
