"""The squared maximum mean discrepancy, between two samples or many groups, each as one pass over the pairs."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._dispatch.constants import Place, place_of
from pairkit._engine.entry import Outline, enter, recipe
from pairkit._inputs.arguments import ArrayLike, device_of
from pairkit._inputs.extents import check_storage
from pairkit._inputs.parameters import extremes
from pairkit._inputs.points import as_points, common_batch
from pairkit._inputs.weights import checked_least, in_range, row_weights
from pairkit._kernels.prepared import PreparedKernel
from pairkit._meeting import is_ragged
from pairkit._pairs.pairsets import ABOVE_DIAGONAL, WITH_DIAGONAL, Segments
from pairkit._pairs.reductions import Contrast
from pairkit.kernels import KernelLike, prepared
from pairkit.statistics._groups import arranged, combined, label_columns
from pairkit.statistics._median import kernel_or_default
from pairkit.statistics._members import uniform_members, weighted_members
from pairkit.statistics._ragged import contrasts_by_set
from pairkit.statistics._samples import joined, pool
from pairkit.statistics._weights import unpadded

# Up to this many rows, building the table of members would be a fair share of the call.
_CACHED_ROWS = 1024
# Beyond this many, the native entry saves less than finding the gradients in forward does.
_ENTERED_ROWS = 256


def mmd2(
    x: ArrayLike,
    y: ArrayLike,
    kernel: KernelLike | None = None,
    *,
    unbiased: bool = False,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    progress: bool = False,
) -> Tensor:
    """The squared maximum mean discrepancy (MMD) between two samples, without building a kernel matrix.

    Formula:
        ```text
        a and b are the weights of x and y, each normalised to sum to 1.

        out = Sxx + Syy − 2 Σ_ij a[i] b[j] k(x[i], y[j])

        biased:    Sxx = Σ_ij a[i] a[j] k(x[i], x[j])
        unbiased:  Sxx = Σ_(i ≠ j) a[i] a[j] k(x[i], x[j]) / (1 − Σ_i a[i]²)
        Syy is the same, for y and b.
        ```

    Args:
        x: A sample: `(..., n, d)`, `(n,)` for n scalars, or a `Ragged`.
        y: The other sample: `(..., m, d)`, `(m,)`, or a `Ragged`.
        kernel: Any kernel. None means `RBF(median_distance(x, y))`, with no gradient through the median.
        unbiased: Whether to leave out the pairs of a row with itself.
        x_weights: A weight for each row of `x`, `(..., n)`, finite and not negative. None means equal weights.
        y_weights: The same for `y`, `(..., m)`.
        progress: Whether to show a bar on a long call. It needs `tqdm`, from the `progress` extra.

    Returns:
        The statistic, `(...)`, or one for each set of a `Ragged`. The points, the weights and the kernel's tensors get
        gradients.

    Raises:
        TypeError: If `y` is None, or `kernel` is not a pairkit kernel.
        ValueError: If the shapes do not fit each other; a weight or a kernel parameter is out of range; a sample has
            no row of non-zero weight, or only one with `unbiased`; or `kernel` is None and all rows are equal.

    Notes:
        - The biased statistic is never negative, unless the kernel is a product with an `Energy` factor. The unbiased
          one may be.
        - A row of weight 0 is left out, also from the default kernel's median. It may hold anything, and gets a
          gradient of 0. Its weight gets its true gradient, unless the row holds NaN, inf or huge values, where that
          gradient is 0. Limits in the manual says how huge.
        - With `kernel=None`, the check that the rows are not all equal is skipped if any weight is 0, while tracing,
          and under `vmap`. Rows that are all equal then give 0, as they would at any lengthscale.
        - On the CPU, a single statistic that requires grad may find its gradients during forward, so that backward
          only scales them. Under `torch.no_grad()` the value comes sooner, and may differ in its last bits.
        - With a `Ragged`, a plain `(m, d)` sample meets every set. Weights have the layout of their points, and are
          normalised within each set. The kernel must have no batch dimensions.
        - With a `Ragged`, the default kernel uses each set's own median, and a set of equal rows gives 0.
        - With a `Ragged`, a set with too few rows of non-zero weight does not raise. It gives NaN, and adds 0 to every
          gradient. A NaN in one set's rows reaches no other set's value. `nanmean()` of the result leaves out both
          kinds of set, from the gradients too.

    Examples:
        >>> pk.mmd2(torch.zeros(3, 1), torch.ones(2, 1), pk.Energy())
        tensor(2.)
    """
    unbiased, title = bool(unbiased), "mmd2" if progress else ""
    # Small calls notice the slower test.
    if (type(x) is not Tensor or type(y) is not Tensor) and is_ragged(x, y):
        given = None if kernel is None else prepared(kernel)
        return _finished(contrasts_by_set(x, y, given, unbiased, x_weights, y_weights, title), unbiased, given)
    has_weights = x_weights is not None or y_weights is not None
    pooled, n, dtype = pool(x, y, 2 if unbiased else 1, device_of(x_weights, y_weights) if has_weights else None)
    m = pooled.shape[-2] - n
    others: dict[str, Tensor | None] | None = None
    if has_weights:
        ready, pooled, contrast = _weighted(kernel, pooled, n, x_weights, y_weights, unbiased)
        others = {"the weights": contrast.members}
    else:
        ready = kernel_or_default(kernel, pooled)
        enters = ready.is_fixed and pooled.dtype is dtype and n + m <= _ENTERED_ROWS and not progress
        if enters and (total := enter(_statistic, pooled, None, ready, pooled.shape[-1], n, m, unbiased)) is not None:
            return _finished(total, unbiased, ready)
        place = place_of(pooled)
        is_small = place and n + m <= _CACHED_ROWS
        contrast = _kept_contrast(n, m, unbiased, place) if is_small else _uniform_contrast(n, m, unbiased, pooled)
    pairs = ABOVE_DIAGONAL if unbiased else WITH_DIAGONAL
    total = ready.reduce(pooled, None, pairs, contrast, dtype, others, title)
    return _finished(total.squeeze(-2, -1), unbiased, ready)


@recipe
def _statistic(kernel: PreparedKernel, width: int, n: int, m: int, unbiased: bool) -> Outline | None:
    contrast = _uniform_contrast(n, m, unbiased, torch.empty(0, device="cpu"))
    return kernel.outline(width, ABOVE_DIAGONAL if unbiased else WITH_DIAGONAL, contrast, dropped=2)


def _finished(total: Tensor, unbiased: bool, kernel: PreparedKernel | None) -> Tensor:
    if unbiased or (total.ndim == 0 and modes.is_readable(total) and total.item() >= 0):
        return total
    if kernel is not None and kernel.has_signed_mmd():
        return total
    # Only rounding makes it negative, which is no reason to lose the gradient.
    return total - total.detach().clamp(max=0)


def _uniform_contrast(n: int, m: int, unbiased: bool, like: Tensor) -> Contrast:
    return Contrast(torch.cat([uniform_members(n, n, 0.0, unbiased, like), uniform_members(m, m, 1.0, unbiased, like)]))


@functools.lru_cache(maxsize=64)
def _kept_contrast(n: int, m: int, unbiased: bool, place: Place) -> Contrast:
    return _uniform_contrast(n, m, unbiased, torch.empty(0, device=place[0]))


class _Weights(NamedTuple):
    values: Tensor
    positive: bool  # whether all are known to be above zero
    valid: Tensor | None = None  # for each batch entry, if they could not be checked; the invalid ones are all 1


def _weighted(
    kernel: KernelLike | None,
    pooled: Tensor,
    n: int,
    x_weights: ArrayLike | None,
    y_weights: ArrayLike | None,
    unbiased: bool,
) -> tuple[PreparedKernel, Tensor, Contrast]:
    """The kernel, the points and the contrast of a call with weights."""
    m = pooled.shape[-2] - n
    x, y = _checked("x_weights", x_weights, n, unbiased, pooled), _checked("y_weights", y_weights, m, unbiased, pooled)
    if x.values.ndim > 1 or y.values.ndim > 1:
        common_batch({"the points": pooled, "x_weights": x.values[..., None], "y_weights": y.values[..., None]})
    if x.positive and y.positive:
        ready = kernel_or_default(kernel, pooled)
    else:
        ready = kernel_or_default(None, pooled, joined(x.values, y.values) != 0) if kernel is None else prepared(kernel)
        pooled, of_x, of_y = unpadded(ready.summands, pooled, x.values, y.values)
        x, y = _Weights(of_x, x.positive, x.valid), _Weights(of_y, y.positive, y.valid)
    return ready, pooled, Contrast(joined(_members(x, 0, unbiased), _members(y, 1, unbiased), -2))


def _checked(name: str, given: ArrayLike | None, size: int, unbiased: bool, points: Tensor) -> _Weights:
    weights = row_weights(name, given, size, points)
    if given is None:
        return _Weights(weights, True)
    if not modes.is_readable(weights):
        valid = in_range(weights).all(-1, keepdim=True)
        valid = valid & ((weights > 0).sum(-1, keepdim=True) > int(unbiased))
        return _Weights(torch.where(valid, weights, 1), False, valid)
    least = checked_least(name, weights)
    if least == 0 and extremes(weights.count_nonzero(-1))[0] <= unbiased:
        raise ValueError(f"{name} must have at least {1 + unbiased} weights above zero")
    return _Weights(weights, least > 0)


def _members(given: _Weights, sample: int, unbiased: bool) -> Tensor:
    members = weighted_members(given.values, given.values.detach().amax(-1, keepdim=True), sample, unbiased)
    if given.valid is None:
        return members
    # Added last, as dividing by NaN would turn a gradient of 0 into NaN.
    return members + torch.nn.functional.pad(torch.where(given.valid, 0.0, torch.nan).unsqueeze(-1), (0, 2))


def grouped_mmd2(z: ArrayLike, groups: ArrayLike, kernel: KernelLike, *, strata: ArrayLike | None = None) -> Tensor:
    """The sum of the biased [`mmd2`][pairkit.mmd2] over all pairs of groups inside each stratum.

    Formula:
        ```text
        z[s, g] is the rows that are in stratum s and group g.

        out = Σ_s Σ_(g < h) mmd2(z[s, g], z[s, h], kernel)
        ```

    Args:
        z: Points, `(n, d)`, in any order.
        groups: Each row's group, as `(n,)` labels or `(n, columns)`. Rows belong together if all their columns agree.
        kernel: Any kernel.
        strata: Each row's stratum, in the same form. None puts all rows in one.

    Returns:
        The sum: a scalar, or `(...)` for a kernel with batch dimensions. `z` and the kernel's tensors get gradients.

    Raises:
        TypeError: If `kernel` is not a pairkit kernel.
        ValueError: If `z` is empty or is not `(n, d)`, the labels do not have n rows, a label is missing (None, NaN,
            NA or NaT), or a kernel parameter is out of range.

    Notes:
        - Labels are numbers, strings, dates or categories, in tensors, lists, arrays, series or frames. `"1"`, `"01"`
          and `1` are three different labels.
        - Labels are matched to rows by position, and not by a pandas index.
        - A stratum with one group adds 0.

    Examples:
        >>> pk.grouped_mmd2(torch.tensor([[0.0], [1.0], [5.0]]), ["a", "b", "b"], pk.Energy(), strata=[7, 7, 8])
        tensor(2.)
    """
    onnx.refuse_if_exporting("grouped_mmd2", "its sizes depend on the groups; export mmd2")
    ready = prepared(kernel)
    points, _, dtype = as_points(z, None, ("z", ""), device_of(groups, strata))
    if points.ndim != 2 or points.shape[0] == 0:
        raise ValueError(f"z has shape {tuple(points.shape)}; it must be (n, d), and not empty")
    check_storage(points)
    group_labels = combined(label_columns("groups", groups, points))
    order, members, bounds = arranged(group_labels, () if strata is None else label_columns("strata", strata, points))
    pairs = Segments(diagonal=True, bounds=bounds)
    total = ready.reduce(points.index_select(0, order), None, pairs, Contrast(members), dtype)
    return _finished(total.squeeze(), False, ready)
