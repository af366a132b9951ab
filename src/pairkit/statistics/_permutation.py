"""The permutation test of MMD, with one kernel or several."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from pairkit._dispatch.precision import full_precision
from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.dtypes import computing_dtype
from pairkit._kernels.prepared import PreparedKernel
from pairkit.kernels import KernelLike, prepared
from pairkit.statistics._fusion import adaptive_kernels, fused
from pairkit.statistics._labellings import Labellings, statistics_of
from pairkit.statistics._median import kernel_or_default
from pairkit.statistics._samples import pool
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
    """A permutation test of whether two samples come from one distribution.

    The rows must be exchangeable. The p-value is not valid for a correlated time series, for example.

    Formula:
        ```text
        One kernel:
            statistic = mmd2(x, y, kernel, unbiased=True)

        Several kernels (MMD-FUSE; Biggs, Schrab and Gretton, 2023):
            λ²        = s (s − 1), where s = min(n, m)
            N[k]      = Σ_(i ≠ j) k(z[i], z[j])² / λ², over the pooled rows z
            statistic = log(mean_k exp(λ · mmd2(x, y, k, unbiased=True) / √N[k])) / λ

        pvalue = (1 + the number of permutations whose statistic is at least as large) / (1 + permutations)
        ```

    Args:
        x: A sample: `(n, d)`, or `(n,)` for n scalars.
        y: The other sample: `(m, d)` or `(m,)`.
        kernel: A kernel, a list of kernels, or `"adaptive"` for ten `RBF` kernels that are chosen from the data. None
            means `RBF(median_distance(x, y))`.
        permutations: How many times the pooled rows are split at random into n and m.
        generator: The source of the permutations. None means torch's default generator.
        progress: Whether to show a bar on a long call. It needs `tqdm`, from the `progress` extra.

    Returns:
        An [`MMDTestResult`][pairkit.MMDTestResult], which unpacks as `(statistic, pvalue)`. It has no gradient.

    Raises:
        TypeError: If `kernel` is none of those, `permutations` is not an integer, or `generator` is not a
            `torch.Generator`.
        ValueError: If a sample has fewer than 2 rows; the widths differ; the points or a kernel have batch dimensions;
            `permutations` is below 1; the list of kernels is empty; or all rows are equal and `kernel` is None or
            `"adaptive"`.

    Notes:
        - The least p-value is 1 / (permutations + 1). A statistic within rounding of the observed one counts as at
          least as large.
        - A statistic that is not finite gives a p-value of NaN.
        - Several kernels give one number for each permutation, so the test's level stays exact with no correction.
          A list of one kernel is the plain test.
        - The lengthscales of `"adaptive"` rise geometrically from half the 1% quantile of the non-zero distances to
          twice their 95% quantile. The distances are those among 256 random pooled rows.

    Examples:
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
