"""The permutation test of independence.

Small matrices are kept, and one is read in each order. Otherwise a block of one matrix meets that block of many
permutations of the other, which is computed anew.

A narrow kernel's diagonal adds far more to every pairing than the pairings differ by, so it is kept apart. With U the
U-centred matrix and a the diagonal less twice U's offsets, HKH = U + H diag(a) H. With V and b for the other sample,

    n² HSIC = ⟨U, V⟩ + (1 - 2/n) ⟨a - mean a, b - mean b⟩ + (n - 1) mean a mean b.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from pairkit import _backends, _native
from pairkit._backends import progress as bars
from pairkit._dispatch.floats import float64_device, widest
from pairkit._engine.products import dot_products
from pairkit._engine.several import sum_of
from pairkit._inputs.arguments import ArrayLike
from pairkit._kernels.passes import diagonal_of
from pairkit._pairs.operation import Points
from pairkit._pairs.sums import summed
from pairkit.kernels import KernelLike
from pairkit.sampling._draws import draw_subsets
from pairkit.statistics._alignment import Settings
from pairkit.statistics._centred import Centred, side_of, upper_blocks
from pairkit.statistics._hsic import aligned, kernel_for, paired
from pairkit.statistics._verdict import MMDTestResult, checked_permutations, random_order, verdict

# Permutations that share a block at the least, and the indices that are drawn at a time.
_GROUP, _INDICES = 16, 2**21
# Of each matrix.
_KEPT_BYTES = 2**25


def hsic_test(
    x: ArrayLike,
    y: ArrayLike,
    x_kernel: KernelLike | None = None,
    y_kernel: KernelLike | None = None,
    *,
    permutations: int = 999,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> MMDTestResult:
    """A permutation test of whether two paired samples are independent.

    It shuffles the rows of one sample against the other's, so the pairs must be exchangeable.

    Formula:
        ```text
        statistic = hsic(x, y, x_kernel, y_kernel)
        pvalue    = (1 + the number of permutations whose statistic is at least as large) / (1 + permutations)
        ```

    Args:
        x: A sample: `(n, d)`, or `(n,)` for n scalars.
        y: The sample that is paired with it row by row: `(n, e)` or `(n,)`.
        x_kernel: Any kernel. None means `RBF(median_distance(x))`.
        y_kernel: The same for `y`.
        permutations: How many random pairings to try.
        generator: The source of the permutations. None means torch's default generator.
        progress: Whether to show a bar on a long call. It needs `tqdm`, from the `progress` extra.

    Returns:
        An [`MMDTestResult`][pairkit.MMDTestResult], which unpacks as `(statistic, pvalue)`. It has no gradient.

    Raises:
        TypeError: If a kernel is not a pairkit kernel, `permutations` is not an integer, or `generator` is not a
            `torch.Generator`.
        ValueError: If the samples have different numbers of rows, or fewer than 2; the points or a kernel have batch
            dimensions; or `permutations` is below 1.

    Notes:
        - The least p-value is 1 / (permutations + 1). A statistic within rounding of the observed one counts as at
          least as large.
        - A statistic that is not finite gives a p-value of NaN.
        - Pairings are compared without the part of the statistic that they all share. So a very narrow kernel keeps
          its power, even where the returned statistics all round to one number.

    Examples:
        >>> x = torch.linspace(-1, 1, 100)
        >>> pk.hsic_test(x, x**2).pvalue
        tensor(0.0010)
    """
    count = 1 + checked_permutations(permutations, generator)
    x, y, dtype = paired(x, y, 2)
    n, backend = x.shape[-2], _backends.forced()
    for name, points in (("x", x), ("y", y)):
        if points.ndim != 2:
            raise ValueError(f"{name} has batch shape {tuple(points.shape[:-2])}; hsic_test takes no batches")
    with torch.no_grad():
        kernels, order = [kernel_for("x", x_kernel, x), kernel_for("y", y_kernel, y)], random_order(x, generator)
        kept_bytes = _KEPT_BYTES if _backends.choose(x) == "cpu" else 0
        matrices, (_, *squares) = aligned(
            kernels, (x[order], y[order]), dtype, Settings(backend, True, True), kept_bytes
        )
        if any(matrix.offsets.ndim != 2 for matrix in matrices):
            raise ValueError("a kernel has batch dimensions; hsic_test takes no batches")
        # The narrower side is the one that is computed for each permutation.
        moved, fixed = sorted(
            map(_Side, matrices, squares), key=lambda side: sum(part.x1.width for part in side.matrix.passes)
        )
        varying = _statistics(fixed, moved, count, generator, backend, "hsic_test" if progress else "")
    size = fixed.noise_against(moved) + moved.noise_against(fixed) + varying[0].abs()
    rounding = torch.finfo(fixed.matrix.offsets.dtype).eps * size
    # An overflow must not make every pairing a tie.
    varying = torch.where(rounding.isfinite(), varying, torch.nan)
    statistics = (varying + (n - 1) * fixed.mean * moved.mean) / n**2
    if not (kernels[0].has_signed_mmd() or kernels[1].has_signed_mmd()):
        statistics = statistics.clamp(min=0)
    return verdict(statistics, rounding, dtype, x.device, ranked=varying)


class _Side:
    """A U-centred matrix, and in float64 its offsets, its norm, and the mean of a and the deviations from that."""

    def __init__(self, matrix: Centred, squares: Tensor) -> None:
        home = float64_device(squares)
        diagonal = diagonal_of(matrix.passes, widest(squares), _backends.forced()).squeeze(-1).to(home).double()
        self.matrix, self.offsets = matrix, matrix.offsets.squeeze(-1).to(home).double()
        self.norm = squares.to(home).double().sqrt()
        # A constant diagonal goes exactly, before it can swallow the offsets.
        rest = (diagonal - diagonal[0]) - 2 * self.offsets
        self.mean, self.deviations = diagonal[0] + rest.mean(), rest - rest.mean()

    def noise_against(self, other: "_Side") -> Tensor:
        """What its rounding adds to a statistic, in units of eps. In a random order, errors add up as a random walk."""
        n, offsets = len(self.offsets), self.offsets.norm()
        of_entries = (self.norm + 2 * n**0.5 * offsets) / n
        return of_entries * other.norm + (offsets + self.deviations.norm()) / n**0.5 * other.deviations.norm()


def _statistics(
    fixed: _Side, moved: _Side, count: int, generator: torch.Generator | None, backend: str, title: str
) -> Tensor:
    """The first two terms of n² HSIC in float64, for the pairing as it is and then for random ones."""
    like, wholes = moved.matrix.offsets, (fixed.matrix.whole, moved.matrix.whole)
    n, device, are_kept = len(like), like.device, all(whole is not None for whole in wholes)
    lot, side = max(_INDICES // n, _GROUP), n if are_kept else side_of(like, _GROUP)
    totals, of_diagonals = moved.offsets.new_zeros(2, count)
    corners, orders = upper_blocks(n, side), like.new_empty(0)

    def add_block(step: tuple[int, tuple[slice, slice]]) -> None:
        nonlocal orders
        first, corner = step
        if corner == corners[0]:
            orders = draw_subsets(n, min(lot, count - first), n, generator).to(device)
            if first == 0:
                orders[0] = torch.arange(n, device=device)
            of_diagonals[first:][:lot] = moved.deviations.take(orders.to(totals.device)) @ fixed.deviations
        if are_kept:
            _native.module.sum_permuted(*wholes, orders, totals[first:][:lot], torch.get_num_threads())
        else:
            totals[first:][:lot] += _of_block(fixed.matrix, moved, orders, *corner, backend)

    bars.each(title, list(itertools.product(range(0, count, lot), corners)), add_block)
    return totals + (1 - 2 / n) * of_diagonals


def _of_block(fixed: Centred, moved: _Side, orders: Tensor, rows: slice, columns: slice, backend: str) -> Tensor:
    """What a block and its mirror image add for each order."""
    block, home, is_diagonal = fixed.block(rows, columns, backend, True), float64_device(orders), rows == columns
    # A group's blocks hold as many numbers as one of `hsic`, and so do its points.
    longest = max(*block.shape, *[part.x1.width for part in moved.matrix.passes])
    group, sums = max(side_of(block, 1) ** 2 // (max(block.shape) * longest), 1), []
    for left, right in zip(orders[:, rows].split(group), orders[:, columns].split(group), strict=True):
        parts = [
            replace(part, x1=Points(part.x1.data[left]), x2=None if is_diagonal else Points(part.x1.data[right]))
            for part in moved.matrix.passes
        ]
        sums.append(_products(sum_of(parts, backend), block))
    # This centres the other matrix, with no pass over it.
    offsets, orders = moved.offsets, orders.to(home)
    row_sums, column_sums = [summed(block, dim).to(home).double() for dim in (1, 0)]
    excess = offsets[orders[:, rows]] @ row_sums + offsets[orders[:, columns]] @ column_sums
    return (torch.cat(sums).to(home).double() - excess) * (1 if is_diagonal else 2)


def _products(blocks: Tensor, block: Tensor) -> Tensor:
    if blocks.is_cpu:
        return dot_products(blocks.flatten(1), block.reshape(1, -1)).squeeze(-1)
    return summed(blocks.mul_(block).flatten(1))
