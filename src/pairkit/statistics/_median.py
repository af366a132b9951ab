"""The median distance of pooled rows, and the default kernel that has it as its lengthscale."""

import itertools
import math

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.extents import check_storage
from pairkit._inputs.points import as_points, as_sample, common_batch
from pairkit._kernels.prepared import PreparedKernel
from pairkit.distances import cdist, pdist
from pairkit.kernels import RBF, KernelLike, prepared
from pairkit.statistics._samples import pool
from pairkit.statistics._selection import non_zero_median, subsample

# Above this many pooled rows, the median is that of a subsample.
_MEDIAN_ROWS = 2048
# From this many rows on, batch entries are worth a call each.
_MANY_ROWS = 192


def kernel_or_default(kernel: KernelLike | None, pooled: Tensor, counted: Tensor | None = None) -> PreparedKernel:
    """`counted`, (..., n), marks the rows that the default kernel's median is taken from."""
    if kernel is not None:
        return prepared(kernel)
    # The default kernel may wait for a device.
    return median_kernel(pooled, not modes.is_observed() and modes.is_plain(pooled), counted)


def median_kernel(pooled: Tensor, checks: bool, counted: Tensor | None = None) -> PreparedKernel:
    """The `RBF` of the median distance. With `checks`, rows that are all equal raise."""
    median = _median(pooled.detach(), checks, counted)
    # Points that are not finite will show in the statistic. Equal rows give 0 at any lengthscale.
    return prepared(RBF(torch.where(median < math.inf, median, 1)[..., None, None]))


def median_distance(x: ArrayLike, y: ArrayLike | None = None) -> Tensor:
    """The median Euclidean distance between the pooled rows of `x` and `y`: a usual choice of lengthscale.

    Distances of 0 are left out, so repeated rows cannot make it 0.

    Formula:
        ```text
        z is the rows of x, then those of y.

        out = the lower median of { ‖z[i] − z[j]‖₂ : i < j and z[i] ≠ z[j] }
        ```

    Args:
        x: A sample: `(..., n, d)`, or `(n,)` for n scalars.
        y: Another sample, `(..., m, d)` or `(m,)`, or None for `x` alone.

    Returns:
        The median for each batch entry, `(...)`.

    Raises:
        ValueError: If the shapes do not fit each other, there are fewer than 2 rows, or all rows are equal.

    Notes:
        - On a GPU, while tracing or under `vmap`, rows that are all equal give NaN and do not raise.
        - A NaN in the points gives NaN.
        - Above 2048 pooled rows, it is the median of a fixed subsample, which takes one row from each of 2048 equal
          runs of rows and uses no random numbers. If those rows are all equal, it is the median of the non-zero
          distances from the first row to all the others.

    Examples:
        >>> pk.median_distance(torch.tensor([[0.0], [0.0], [1.0], [3.0]]))
        tensor(2.)
    """
    if y is None:
        pooled, _, dtype = as_points(as_sample("x", x, None), None, ("x", "y"))
        check_storage(pooled)
    else:
        pooled, _, dtype = pool(x, y, 0)
    return _median(pooled, checks=modes.is_readable(pooled)).to(dtype)


@onnx.translated
def _median(pooled: Tensor, checks: bool, counted: Tensor | None = None) -> Tensor:
    count = None
    if counted is not None:
        if counted.ndim > 1 and modes.is_readable(counted) and counted.numel() and counted.shape[-1] >= _MANY_ROWS:
            return _median_by_entry(pooled, counted)
        # Where the rows that count are equal, the statistic is 0 at any lengthscale.
        (pooled, count), checks = _counted_first(pooled, counted), False
    pooled, rows = pooled.to(computing_dtype(pooled, None)), pooled.shape[-2]
    if rows < 2:
        raise ValueError(f"the pooled samples have {rows} rows; a median distance needs at least 2")
    if type(rows) is not int and modes.is_exporting_onnx():
        # The graph would keep only the example's branch.
        onnx.refuse("a median distance of a dynamic number of rows", "fix the number, or pass a kernel")
    if rows <= _MEDIAN_ROWS:
        median = non_zero_median(_leading_distances(pooled, count))
    else:
        chosen = subsample(rows if count is None else count.clamp(min=_MEDIAN_ROWS), _MEDIAN_ROWS, pooled)
        median = non_zero_median(_leading_distances(_take_rows(pooled, chosen), count))
        # The subsample may have missed the few rows that differ.
        from_first = cdist(pooled[..., :1, :], pooled).squeeze(-2)
        if count is not None:
            from_first = torch.where(torch.arange(rows, device=pooled.device) < count, from_first, 0)
        median = torch.where(median.isnan(), non_zero_median(from_first), median)
    has_nan = pooled.isnan().any((-2, -1))
    if checks and (median.isnan() & ~has_nan).any():
        raise ValueError("all rows are equal, so there is no median distance; pass a kernel with a lengthscale")
    return torch.where(has_nan, torch.nan, median)


def _median_by_entry(points: Tensor, counted: Tensor) -> Tensor:
    """A bootstrap has many weights for one set of points, and must not hold the distances of them all."""
    batch = common_batch({"the points": points, "the weights": counted.unsqueeze(-1)})
    points, counted = points.expand(*batch, -1, -1), counted.expand(*batch, -1)
    entries = itertools.product(*map(range, batch))
    medians = [_median(points[entry], False, counted[entry]) for entry in entries]
    return torch.stack(medians).view(batch) if medians else points.new_empty(batch)


def _counted_first(points: Tensor, counted: Tensor) -> tuple[Tensor, Tensor | None]:
    """The counted rows in their order, and unless that is all, their number (..., 1) before they start to repeat.

    Repeats keep the shape fixed, so that nothing waits for a device.
    """
    if counted.ndim == 1 and modes.is_readable(counted):
        return points[..., counted, :], None
    count = counted.sum(-1, keepdim=True)
    order = counted.argsort(dim=-1, descending=True, stable=True)
    places = torch.arange(counted.shape[-1], device=counted.device) % count.clamp(min=1)
    return _take_rows(points, order.gather(-1, places)), count


def _take_rows(points: Tensor, indices: Tensor) -> Tensor:
    if indices.ndim == 1:
        return points.index_select(-2, indices)
    batch = common_batch({"the points": points, "the weights": indices.unsqueeze(-1)})
    return points.expand(*batch, -1, -1).gather(-2, indices.unsqueeze(-1).expand(*batch, -1, points.shape[-1]))


def _leading_distances(points: Tensor, count: Tensor | None) -> Tensor:
    """`pdist`, with 0 for each pair that is not among the first `count` rows."""
    distances = pdist(points)
    if count is None:
        return distances
    later = torch.triu_indices(points.shape[-2], points.shape[-2], 1, device=points.device, dtype=torch.int32)[1]
    return torch.where(later < count.int(), distances, 0)
