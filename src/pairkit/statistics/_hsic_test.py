"""The permutation test of independence.

Small matrices are kept, and one is read in each order. Otherwise a block of one matrix meets that block of many
permutations of the other, which is computed anew.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from pairkit import _backends, _native
from pairkit._backends import progress as bars
from pairkit._dispatch.floats import float64_device
from pairkit._engine.products import dot_products
from pairkit._engine.several import sum_of
from pairkit._inputs.arguments import ArrayLike
from pairkit._pairs.operation import Points
from pairkit._pairs.sums import summed
from pairkit.kernels import KernelLike
from pairkit.sampling._draws import draw_subsets
from pairkit.statistics._alignment import Settings, inner_products
from pairkit.statistics._centred import Centred, centred, side_of, upper_blocks
from pairkit.statistics._hsic import kernel_for, paired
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
    """Test whether the paired rows of ``x`` (n, d) and ``y`` (n, e) are independent. Returns (statistic, pvalue).

    The statistic is the biased :func:`hsic`, without a gradient. The p-value is the share of the observed pairing and
    ``permutations`` random ones whose statistic is at least as large, so it is never 0. Memory is O(n).

    >>> x = torch.linspace(-1, 1, 100)
    >>> pk.hsic_test(x, x**2).pvalue
    tensor(0.0010)
    """
    count = 1 + checked_permutations(permutations, generator)
    x, y, dtype = paired(x, y, 2)
    computed, n, backend = torch.promote_types(dtype, torch.float32), x.shape[-2], _backends.forced()
    for name, points in (("x", x), ("y", y)):
        if points.ndim != 2:
            raise ValueError(f"{name} has batch shape {tuple(points.shape[:-2])}; hsic_test takes no batches")
    with torch.no_grad():
        kernels, order = [kernel_for("x", x_kernel, x), kernel_for("y", y_kernel, y)], random_order(x, generator)
        kept_bytes = _KEPT_BYTES if _backends.choose(x) == "cpu" else 0
        sides = [
            centred(kernel, points[order], computed, False, kept_bytes)
            for kernel, points in zip(kernels, (x, y), strict=True)
        ]
        if any(side.offsets.ndim != 2 for side in sides):
            raise ValueError("a kernel has batch dimensions; hsic_test takes no batches")
        # The narrower side is the one that is computed for each permutation.
        moved, fixed = sorted(sides, key=lambda side: sum(part.x1.width for part in side.passes))
        statistics = _statistics(fixed, moved, count, generator, backend, "hsic_test" if progress else "")
        _, of_fixed, of_moved = inner_products(fixed, moved, Settings(backend, False, True)).to(statistics)
        size = of_fixed.sqrt() * (of_moved + 4 * n * moved.offsets.to(statistics.device).double().square().sum()).sqrt()
    # In a random order, the n² errors add up as a random walk.
    rounding = torch.finfo(computed).eps * (size / n + statistics[0].abs())
    if not (kernels[0].has_signed_mmd() or kernels[1].has_signed_mmd()):
        statistics = statistics.clamp(min=0)
    return verdict(statistics / n**2, rounding / n**2, dtype, x.device)


def _statistics(
    fixed: Centred, moved: Centred, count: int, generator: torch.Generator | None, backend: str, title: str
) -> Tensor:
    """n² HSIC in float64, for the pairing as it is and then for random ones."""
    n, device, are_kept = len(moved.offsets), moved.offsets.device, fixed.whole is not None and moved.whole is not None
    lot, side = max(_INDICES // n, _GROUP), n if are_kept else side_of(moved.offsets, _GROUP)
    totals = torch.zeros(count, dtype=torch.float64, device=float64_device(moved.offsets))
    corners, orders = upper_blocks(n, side), moved.offsets.new_empty(0)

    def add_block(step: tuple[int, tuple[slice, slice]]) -> None:
        nonlocal orders
        first, corner = step
        if corner == corners[0]:
            orders = draw_subsets(n, min(lot, count - first), n, generator).to(device)
            if first == 0:
                orders[0] = torch.arange(n, device=device)
        if are_kept:
            _native.module.sum_permuted(fixed.whole, moved.whole, orders, totals[first:][:lot], torch.get_num_threads())
        else:
            totals[first:][:lot] += _of_block(fixed, moved, orders, *corner, backend)

    bars.each(title, list(itertools.product(range(0, count, lot), corners)), add_block)
    return totals


def _of_block(fixed: Centred, moved: Centred, orders: Tensor, rows: slice, columns: slice, backend: str) -> Tensor:
    """What a block and its mirror image add for each order."""
    block, home, is_diagonal = fixed.block(rows, columns, backend, False), float64_device(orders), rows == columns
    # A group's blocks hold as many numbers as one of `hsic`, and so do its points.
    longest = max(*block.shape, *[part.x1.width for part in moved.passes])
    group, sums = max(side_of(block, 1) ** 2 // (max(block.shape) * longest), 1), []
    for left, right in zip(orders[:, rows].split(group), orders[:, columns].split(group), strict=True):
        parts = [
            replace(part, x1=Points(part.x1.data[left]), x2=None if is_diagonal else Points(part.x1.data[right]))
            for part in moved.passes
        ]
        sums.append(_products(sum_of(parts, backend), block))
    # This centres the other matrix, with no pass over it.
    offsets, orders = moved.offsets.squeeze(-1).to(home).double(), orders.to(home)
    row_sums, column_sums = [summed(block, dim).to(home).double() for dim in (1, 0)]
    excess = offsets[orders[:, rows]] @ row_sums + offsets[orders[:, columns]] @ column_sums
    return (torch.cat(sums).to(home).double() - excess) * (1 if is_diagonal else 2)


def _products(blocks: Tensor, block: Tensor) -> Tensor:
    if blocks.is_cpu:
        return dot_products(blocks.flatten(1), block.reshape(1, -1)).squeeze(-1)
    return summed(blocks.mul_(block).flatten(1))
