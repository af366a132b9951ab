"""Runs torch's own distance functions on pairkit."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.overrides import Overrides, composite
from pairkit._handle import Acceleration
from pairkit._pairs.shapes import broadcast
from pairkit.config import VERSION
from pairkit.distances import cdist, pdist
from pairkit.rowwise import cosine_similarity, pairwise_distance

_FLOATS = frozenset([torch.float32, torch.float64, torch.float16, torch.bfloat16])
_STRIDED = torch.strided
_INF = math.inf
_COMPUTE_MODES = (None, 0, 1, 2)


def _are_served(x1: Tensor, x2: Tensor) -> bool:
    """Whether both are dense floats of one dtype, on one CPU or CUDA device."""
    return (
        (dtype := x1.dtype) in _FLOATS
        and x2.dtype is dtype
        and x1.layout is _STRIDED
        and x2.layout is _STRIDED
        and ((x1.is_cpu and x2.is_cpu) or (x1.is_cuda and x1.device == x2.device))
        and modes.takes_any_operator(x1)
        and (x2 is x1 or modes.takes_any_operator(x2))
    )


def _common_shape(x1: Tensor, x2: Tensor) -> tuple[int, ...] | None:
    shape, other = x1.shape, x2.shape
    return shape if shape == other else broadcast([shape, other])


def _in_torchs_dtype(result: Tensor, points: Tensor) -> Tensor:
    """Torch's autocast widens its row-wise functions only on CUDA."""
    return result if result.dtype is points.dtype or points.is_cuda else result.to(points.dtype)


# The dispatcher leaves out trailing arguments that have their schema's default.
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor | None:
    if not (p >= 0 and compute_mode in _COMPUTE_MODES and _are_served(x1, x2)):
        return None
    shape, other = x1.shape, x2.shape
    if len(shape) < 2 or len(other) < 2 or shape[-1] != other[-1]:
        return None
    if len(shape) > 2 and len(other) > 2 and broadcast([shape[:-2], other[:-2]]) is None:
        return None
    return cdist(x1, x2, p)


def _pdist(x: Tensor, p: float = 2.0) -> Tensor | None:
    return pdist(x, p) if p >= 0 and x.ndim == 2 and _are_served(x, x) else None


def _pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor | None:
    if not (p >= 0 and -_INF < eps < _INF and _are_served(x1, x2)):
        return None
    shape = _common_shape(x1, x2)
    # Torch has no largest difference of no features.
    if not shape or (p == _INF and shape[-1] == 0):
        return None
    return _in_torchs_dtype(pairwise_distance(x1, x2, p, eps, keepdim), x1)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor | None:
    if not (0 <= eps < _INF and _are_served(x1, x2)):
        return None
    shape = _common_shape(x1, x2)
    if not (shape and -len(shape) <= dim < len(shape)):
        return None
    return _in_torchs_dtype(cosine_similarity(x1, x2, dim, eps), x1)


def _triplet_margin_loss(anchor: Tensor, positive: Tensor, negative: Tensor, *options: Any) -> Tensor | None:
    """Taken apart before a transform begins on it, so that its distances are calls like any other."""
    # That skips autocast, which would widen half types.
    if anchor.itemsize < 4 or not (_are_served(anchor, positive) and _are_served(anchor, negative)):
        return None
    return composite("triplet_margin_loss", anchor, positive, negative, *options)


_OVERRIDES = Overrides(
    {
        "cdist": _cdist,
        "pdist": _pdist,
        "pairwise_distance": _pairwise_distance,
        "cosine_similarity": _cosine_similarity,
    },
    in_transforms={"triplet_margin_loss": _triplet_margin_loss},
    tag=f"pairkit-{VERSION}",
)


def accelerate() -> Acceleration:
    """Runs `torch.cdist`, `torch.pdist`, `F.pairwise_distance` and `F.cosine_similarity` on pairkit.

    It replaces their kernels in torch's dispatcher. So it takes effect at once and in every thread: inside other
    libraries, under names that were imported earlier, and in `nn.PairwiseDistance`, `nn.CosineSimilarity` and the
    triplet losses. No other operator is affected.

    Returns:
        A handle. Its `undo()` puts torch's own kernels back, however often `accelerate` was called. In a `with`
        statement, it restores at the end whatever was in effect before the call.

    Notes:
        - pairkit serves dense tensors of one float dtype on one CPU or CUDA device, in every mode that it supports.
          That includes calls for which torch has no kernel, such as `pdist` of half types, and second derivatives.
        - Any other call goes to torch, and keeps torch's results and errors: integer, complex and mixed dtypes; sparse
          and nested tensors; other devices; subclasses with their own `__torch_dispatch__`, such as `DTensor`; p < 0;
          and arguments that torch refuses, such as a batch in `torch.pdist`.
        - `nn.CosineEmbeddingLoss` calls none of the four functions, so it does not change.
        - A second call does nothing more.
        - A compiled function keeps the kernels that it was compiled with. After switching, call
          `torch.compiler.reset()`. Limits in the manual covers threads, processes and exported programs.

    Examples:
        >>> times = 20000 + torch.arange(30.0)[:, None]
        >>> with pk.accelerate():
        ...     torch.cdist(times, times)[0, :4]
        tensor([0., 1., 2., 3.])
    """
    was_on = _OVERRIDES.switch(True)
    return Acceleration(partial(_OVERRIDES.switch, False), partial(_OVERRIDES.switch, was_on))
