"""The MMD of many labellings of the same rows. Each block of a kernel matrix is computed once, and serves them all."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._backends import progress as bars
from pairkit._dispatch.floats import float64_device
from pairkit._dispatch.sizes import for_device
from pairkit._engine.products import dot_products
from pairkit._inputs.dtypes import computing_dtype
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import Dense
from pairkit._pairs.sums import summed
from pairkit.sampling._draws import draw_subsets
from pairkit.statistics._fusion import blocks_of

# A block of the kernel matrix has this shape. Short blocks waste little below the diagonal.
_HEIGHT, _WIDTH = 256, 2048
# Off the CPU it is a square. A wider one would round its longer sums by more than a tie allows.
_DEVICE_SIDE = 4096
# Labellings in one product with a block: a few MiB.
_LOT = 1024


class Labellings:
    """The observed split of the rows and some random ones, at one bit each."""

    def __init__(
        self, observed: Tensor, permutations: int, generator: torch.Generator | None, dtype: torch.dtype
    ) -> None:
        rows, n, device = len(observed), int(observed.sum()), observed.device
        self.count = permutations + 1
        self._share, self._dtype = n / rows, dtype
        self._shifts = torch.arange(8, dtype=torch.uint8, device=device).unsqueeze(-1)
        self._bytes = torch.empty(-(-self.count // 8), rows, dtype=torch.uint8, device=device)
        # The smaller side is drawn, on the CPU: one launch per labelling would take longer on any device.
        fewer = min(n, rows - n)
        for packed in self._bytes.split(max(2**17 // rows, 1)):
            drawn = draw_subsets(rows, 8 * len(packed), fewer, generator).to(device)
            bits = packed.new_full((len(drawn), rows), fewer != n).scatter_(1, drawn, fewer == n)
            torch.sum(bits.view(-1, 8, rows) << self._shifts, 1, dtype=torch.uint8, out=packed)
        self._bytes[0] = self._bytes[0] & 254 | observed

    def centred(self, begin: int, end: int, first: int) -> Tensor:
        """(labellings, rows): 1 for x and 0 for y, less their mean, for a lot of labellings from `first` on."""
        bits = (self._bytes[first // 8 : (first + _LOT) // 8, None, begin:end] >> self._shifts).bitwise_and_(1)
        return bits.flatten(0, 1)[: self.count - first].to(self._dtype).sub_(self._share)


def _products(first: Tensor, second: Tensor) -> Tensor:
    """first @ second.T. On AMD processors the native dot product is twice as fast as torch's."""
    return dot_products(first, second) if _backends.choose(first) == "cpu" else first @ second.T


class Statistics(NamedTuple):
    """Of one kernel, in float64."""

    values: Tensor  # for each labelling, with the observed one first
    rounding: Tensor  # the size of their error
    squares: Tensor  # Σ k² off the diagonal, if there are several kernels


class _Sums:
    """With a the centred labels and K without its diagonal: aᵀKa, the sums of K's rows, and those of |K| and K²."""

    def __init__(self, kernel: PreparedKernel, points: Tensor, count: int) -> None:
        corner, dtype = points[:64], computing_dtype(points, None)
        forms = [kernel.reduce(corner, None, ALL, Dense(centred), dtype) for centred in (False, True)]
        if forms[0].ndim != 2:
            raise ValueError(f"kernel has batch shape {tuple(forms[0].shape[:-2])}; mmd_test takes no batches")
        # A constant added to k changes no statistic, so take whichever of k and k - k(0) has more digits left. The
        # median is an offset that one outlier cannot spoil.
        i, j = torch.triu_indices(len(corner), len(corner), 1, device=points.device)
        offsets = [form[i, j].median() for form in forms]
        self.centred = bool(offsets[1].abs() < offsets[0].abs())
        self.offset, self.home = offsets[self.centred], float64_device(points)
        self.level = offsets[0].to(self.home).double()
        self.quadratic = torch.zeros(count, dtype=torch.float64, device=self.home)
        self.row_sums = self.quadratic.new_zeros(len(points))
        self.size, self.squares = self.quadratic.new_zeros(()), self.quadratic.new_zeros(())

    def add(self, values: Tensor, a: slice, b: slice, adds_squares: bool) -> None:
        """Leaves the block less its offset, with 0 up to the diagonal."""
        on_diagonal = values[:, : len(values) * (a.start == b.start)].triu_(1)
        self.size += self._total(values.abs().sum(1))
        values -= self.offset
        on_diagonal.triu_(1)
        self.row_sums[a] += summed(values, 1).to(self.home)
        self.row_sums[b] += summed(values, 0).to(self.home)
        if adds_squares:
            self.squares += self._total(torch.linalg.vector_norm(values, 2, 1).square())

    def _total(self, by_row: Tensor) -> Tensor:
        return 2 * by_row.to(self.home).sum(dtype=torch.float64)


def statistics_of(
    kernels: Sequence[PreparedKernel], points: Tensor, n: int, labellings: Labellings, title: str
) -> list[Statistics]:
    rows, dtype = len(points), computing_dtype(points, None)
    height, width = for_device(points, _HEIGHT, _DEVICE_SIDE), for_device(points, _WIDTH, _DEVICE_SIDE)
    every = [_Sums(kernel, points, labellings.count) for kernel in kernels]
    lots, panels = range(0, labellings.count, _LOT), range(0, rows, width)
    # With one lot, a panel's labels serve all its blocks, and a block's labels all the kernels.
    panel_labels, block_labels = [functools.lru_cache(maxsize=1)(labellings.centred) for _ in range(2)]

    def add_block(corner: tuple[int, int]) -> None:
        top, panel = corner
        a, b = slice(top, top + height), slice(max(top, panel), panel + width)
        blocks = blocks_of(kernels, [sums.centred for sums in every], points[a], points[b], dtype)
        for sums, values in zip(every, blocks, strict=True):
            sums.add(values, a, b, len(kernels) > 1)
            for first in lots:
                right = panel_labels(panel, b.stop, first)[:, b.start - panel :]
                left = right[:, :height] if top >= panel else block_labels(top, a.stop, first)
                products = summed(_products(right, values).mul_(left))
                sums.quadratic[first : first + len(left)] += 2 * products.to(sums.home)

    def finished(sums: _Sums) -> Statistics:
        total = sums.row_sums.sum()
        deviations = (sums.row_sums - total / rows).to(dtype).to(points.device)
        linear = torch.zeros_like(sums.quadratic)
        for panel, first in itertools.product(panels, lots):
            labels = panel_labels(panel, panel + width, first)
            linear[first : first + len(labels)] += (labels @ deviations[panel : panel + width]).to(sums.home)
        # The three sums of MMD, with x's indicator written as a + n/rows.
        m = rows - n
        xx, yy, xy = 1 / (n * (n - 1)), 1 / (m * (m - 1)), 1 / (n * m)
        of_linear, constant = 2 * (n * xx - m * yy - (m - n) * xy) / rows, (n * n * xx + m * m * yy - 2) / rows**2
        return Statistics(
            (xx + yy + 2 * xy) * sums.quadratic + of_linear * linear + constant * total,
            torch.finfo(dtype).eps * sums.size / rows**2 * (1 / n + 1 / m),
            sums.squares + sums.level * (2 * total + sums.level * rows * (rows - 1)),
        )

    bars.each(title, [(top, p) for p in panels for top in range(0, min(p + width, rows), height)], add_block)
    return [finished(sums) for sums in every]
