"""The permutation test of MMD, with one kernel or several."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from pairkit._dispatch.precision import full_precision
from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.points import computing_dtype
from pairkit._kernels.prepared import PreparedKernel
from pairkit.kernels import KernelLike, prepared
from pairkit.statistics._fusion import adaptive_kernels, fused
from pairkit.statistics._labellings import Labellings, statistics_of
from pairkit.statistics._samples import kernel_or_default, pool
from pairkit.statistics._verdict import MMDTestResult, checked_permutations, random_order, verdict

# Pickles look for the result's class here.
__all__ = ["MMDTestResult", "mmd_test"]


def mmd_test(
    x: ArrayLike,
    y: ArrayLike,
    kernel: KernelLike | Sequence[KernelLike] | Literal["adaptive"] | None = None,
    *,
    permutations: int = 999,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> MMDTestResult:
    """Test whether ``x`` (n, d) and ``y`` (m, d) come from one distribution. Returns (statistic, pvalue).

    With one kernel the statistic is the unbiased :func:`mmd2`, without a gradient. With a list of several it is a
    soft maximum of their normalised statistics (MMD-FUSE), and ``"adaptive"`` takes ten from the pooled distances.
    The p-value is the share of the observed labelling and ``permutations`` random ones whose statistic is at least as
    large, so it is never 0. Memory is a few blocks, and one bit per row and permutation.

    >>> pk.mmd_test(torch.randn(50, 2), torch.randn(50, 2) + 3, "adaptive").pvalue
    tensor(0.0010)
    """
    permutations = checked_permutations(permutations, generator)
    pooled, n, dtype = pool(x, y, 2)
    if pooled.ndim != 2:
        raise ValueError(f"x and y have batch shape {tuple(pooled.shape[:-2])}; they must be (n, d) and (m, d)")
    # Products of a lower precision would split the ties between labellings.
    with torch.no_grad(), full_precision(pooled.new_empty(0, dtype=computing_dtype(pooled, None))):
        kernels = _given_kernels(kernel, pooled)
        order = random_order(pooled, generator)
        labellings = Labellings(order < n, permutations, generator, computing_dtype(pooled, None))
        points = pooled[order]
        each = statistics_of(kernels or adaptive_kernels(points), points, n, labellings, "mmd_test" if progress else "")
    values, rounding, squares = [torch.stack(field) for field in zip(*each, strict=True)]
    if len(each) == 1:
        return verdict(values[0], rounding[0], dtype, pooled.device)
    return verdict(*fused(values, rounding, squares, min(n, len(pooled) - n)), dtype, pooled.device)


def _given_kernels(kernel: Any, pooled: Tensor) -> list[PreparedKernel]:
    """None of them for "adaptive"."""
    if isinstance(kernel, str):
        if kernel != "adaptive":
            raise TypeError(f"kernel is {kernel!r}; it must be a pairkit kernel, a list of them, or 'adaptive'")
        return []
    if not isinstance(kernel, (list, tuple, torch.nn.ModuleList)):
        return [kernel_or_default(kernel, pooled)]
    if len(kernel) == 0:
        raise ValueError("kernel is an empty list; it must hold at least one")
    return [prepared(one) for one in kernel]
