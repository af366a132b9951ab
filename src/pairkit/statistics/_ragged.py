"""The MMD of each pair of sets, where the sets differ in size."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pairkit._backends import progress
from pairkit._dispatch import modes
from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.layout import Layout
from pairkit._inputs.weights import checked_least, in_range, row_weights
from pairkit._kernels.prepared import PreparedKernel
from pairkit._meeting import meet
from pairkit._pairs.pairsets import SetTriangles, Triangle
from pairkit._pairs.reductions import Contrast, Contrasts
from pairkit.kernels import RBF, prepared
from pairkit.statistics._median import kernel_or_default
from pairkit.statistics._members import uniform_members_by_set, weighted_members_by_set
from pairkit.statistics._samples import joined, pool
from pairkit.statistics._weights import unpadded

# Sets of up to this many pooled rows are one class, as their padding costs less than more calls would.
_SMALL = 16


def contrasts_by_set(
    x: ArrayLike,
    y: ArrayLike,
    kernel: PreparedKernel | None,
    unbiased: bool,
    x_weights: ArrayLike | None,
    y_weights: ArrayLike | None,
    title: str,
) -> Tensor:
    """In the shape of the sets. A set that has no statistic gives NaN, and adds 0 to every gradient."""
    meeting = meet(x, y, ("x", "y"))
    first, second, counted = meeting.first, meeting.second, None
    pooled, _, dtype = pool(meeting.x1, meeting.x2, 0)
    # The default kernel's lengthscale has no bearing on what is padding.
    ready = prepared(RBF()) if kernel is None else kernel
    ready.check_unbatched()
    if x_weights is None and y_weights is None:
        of_x, of_y = uniform_members_by_set(first, 0, unbiased), uniform_members_by_set(second, 1, unbiased)
    else:
        a, b = _packed("x_weights", x_weights, first, pooled), _packed("y_weights", y_weights, second, pooled)
        pooled, a, b = unpadded(ready.summands, pooled, a, b)
        of_x, of_y = weighted_members_by_set(a, first, 0, unbiased), weighted_members_by_set(b, second, 1, unbiased)
        counted = joined(a, b) != 0
    order = joined(first.owners(), second.owners()).argsort(stable=True)
    pooled, members = (rows.index_select(0, order) for rows in (pooled, joined(of_x.members, of_y.members, -2)))
    offsets, longest = first.offsets + second.offsets, first.longest + second.longest
    pairs = SetTriangles.of(torch.stack([offsets, offsets], -1), longest, longest, diagonal=not unbiased)
    if kernel is None:
        totals = _at_own_medians(pooled, members, None if counted is None else counted[order], pairs, dtype, title)
    else:
        totals = ready.reduce(pooled, None, pairs, Contrasts(members), dtype, None, title).squeeze(-1)
    return torch.where(of_x.is_defined & of_y.is_defined, totals, torch.nan).reshape(first.shape)


def _packed(name: str, given: ArrayLike | None, layout: Layout, points: Tensor) -> Tensor:
    weights = row_weights(name, given, layout, points)
    if given is None:
        return weights
    if modes.is_readable(weights):
        checked_least(name, weights)
        return weights
    # A set with no weight above zero has no statistic.
    faults = layout.sums((~in_range(weights)).float())
    return torch.where(layout.spread(faults) == 0, weights, 0)


def _at_own_medians(
    pooled: Tensor, members: Tensor, counted: Tensor | None, pairs: SetTriangles, dtype: torch.dtype, title: str
) -> Tensor:
    """Sets of like sizes are padded to a batch, whose entries can each have a lengthscale.

    Dividing each set by its median would make one operation of all. But that rounds the coordinates, which loses the
    distances within a cluster that is far from the rest.
    """
    sizes = pairs.cuts[:, 0].diff()
    # Empty sets read one more row, so that they cannot reach another set's.
    starts = torch.where(sizes > 0, pairs.cuts[:-1, 0], pooled.shape[0])
    pooled, members = pad(pooled, (0, 0, 0, 1)), pad(members, (0, 0, 0, 1))

    def batch_of(sets: Tensor, room: int) -> tuple[PreparedKernel, Tensor, Contrast]:
        places, start, size = torch.arange(room, device=sets.device), starts[sets, None], sizes[sets, None].clamp(min=1)
        # The padding is the set's own rows again, as members of its last sample with a weight of 0.
        rows, is_real = start + places % size, places < size
        shares, rest = _rows_of(members, start + places.minimum(size - 1)).split([1, 2], -1)
        points, contrast = _rows_of(pooled, rows), Contrast(torch.cat([shares * is_real.unsqueeze(-1), rest], -1))
        in_median = is_real if counted is None else is_real & pad(counted, (0, 1))[rows]
        return kernel_or_default(None, points, in_median), points, contrast

    def total(batch: tuple[PreparedKernel, Tensor, Contrast]) -> Tensor:
        kernel, points, contrast = batch
        return kernel.reduce(points, None, Triangle(diagonal=pairs.diagonal), contrast, dtype).flatten()

    classes = _classes(sizes, pairs.longest_first)
    # The medians come first, or their distances would move the bar.
    totals = progress.each(title, [batch_of(sets, max(room, 2)) for sets, room in classes], total)
    return torch.cat(totals).index_select(0, torch.cat([sets for sets, _ in classes]).argsort())


def _rows_of(matrix: Tensor, indices: Tensor) -> Tensor:
    return matrix.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _classes(sizes: Tensor, longest: int) -> list[tuple[Tensor, int]]:
    """The sets of each class, and its largest size. Padding to that at most doubles the pairs of any but small sets."""
    if modes.is_observed() or sizes.is_meta or not sizes.numel():
        return [(torch.arange(sizes.shape[0], device=sizes.device), longest)]
    ordered, order = sizes.cpu().sort(stable=True)
    counts = (2 * ordered.clamp(min=_SMALL).float().log2()).ceil().unique_consecutive(return_counts=True)[1]
    # Under functionalize, a tensor has no storage for tolist to read.
    lengths, rooms = ([int(number) for number in numbers] for numbers in (counts, ordered[counts.cumsum(0) - 1]))
    return list(zip(order.to(sizes.device).split(lengths), rooms, strict=True))
