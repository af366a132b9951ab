"""The permutation test of MMD. Each block of the kernel matrix is computed once, and serves every permutation."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._backends import progress as bars
from pairkit._dispatch.floats import float64_device
from pairkit._dispatch.precision import full_precision
from pairkit._dispatch.sizes import for_device
from pairkit._engine.products import dot_products
from pairkit._inputs.arguments import ArrayLike, as_integer
from pairkit._inputs.points import computing_dtype
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import Dense
from pairkit._pairs.sums import summed
from pairkit.kernels import KernelLike
from pairkit.sampling._draws import draw_subsets
from pairkit.statistics._samples import kernel_or_default, pool

# A block of the kernel matrix has this shape. Short blocks waste little below the diagonal.
_HEIGHT, _WIDTH = 256, 2048
# Off the CPU it is a square. A wider one would round its longer sums by more than a tie allows.
_DEVICE_SIDE = 4096
# Labellings in one product with a block: a few MiB.
_LOT = 1024
# Statistics this many times their rounding error apart count as equal.
_TIE = 32


class MMDTestResult(NamedTuple):
    """The result of :func:`mmd_test`: the unbiased ``statistic`` and its ``pvalue``, each a scalar.

    >>> pk.mmd_test(torch.zeros(2, 1), torch.zeros(2, 1), pk.RBF())
    MMDTestResult(statistic=tensor(0.), pvalue=tensor(1.))
    """

    statistic: Tensor
    pvalue: Tensor


def mmd_test(
    x: ArrayLike,
    y: ArrayLike,
    kernel: KernelLike | None = None,
    *,
    permutations: int = 999,
    generator: torch.Generator | None = None,
    progress: bool = False,
) -> MMDTestResult:
    """Test whether ``x`` (n, d) and ``y`` (m, d) come from one distribution. Returns (statistic, pvalue).

    The statistic is the unbiased :func:`mmd2`, without a gradient. The p-value is the share of the observed
    labelling and ``permutations`` random ones whose statistic is at least as large, so it is never 0. Memory is
    a few blocks, and one bit per row and permutation.

    >>> pk.mmd_test(torch.randn(50, 2), torch.randn(50, 2) + 3).pvalue
    tensor(0.0010)
    """
    permutations = as_integer("permutations", permutations)
    if permutations < 1:
        raise ValueError(f"permutations is {permutations}; it must be at least 1")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}; it must be a torch.Generator or None")
    pooled, n, dtype = pool(x, y, 2)
    if pooled.ndim != 2:
        raise ValueError(f"x and y have batch shape {tuple(pooled.shape[:-2])}; they must be (n, d) and (m, d)")
    # Products of a lower precision would split the ties between labellings.
    with torch.no_grad(), full_precision(pooled.new_empty(0, dtype=computing_dtype(pooled, None))):
        ready = kernel_or_default(kernel, pooled)
        # In a random order the observed labelling's sums stay as small as the others', and round alike.
        order = torch.randperm(len(pooled), generator=generator, device=_device_of(generator)).to(pooled.device)
        labellings = _Labellings(order < n, permutations, generator, computing_dtype(pooled, None))
        statistics, rounding = _statistics(ready, pooled[order], n, labellings, "mmd_test" if progress else "")
    observed = statistics[0]
    pvalue = (statistics >= observed - _TIE * rounding).double().mean()
    pvalue = torch.where(observed.isfinite(), pvalue, torch.nan)
    pvalue = pvalue.to(torch.promote_types(dtype, torch.float32))
    return MMDTestResult(observed.to(dtype).to(pooled.device), pvalue.to(pooled.device))


def _device_of(generator: torch.Generator | None) -> torch.device:
    return torch.device("cpu") if generator is None else generator.device


class _Labellings:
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


def _statistics(
    ready: PreparedKernel, points: Tensor, n: int, labellings: _Labellings, title: str
) -> tuple[Tensor, Tensor]:
    """Every labelling's statistic, with the observed one first, and the size of their rounding error."""
    rows, dtype = len(points), computing_dtype(points, None)
    height, width = for_device(points, _HEIGHT, _DEVICE_SIDE), for_device(points, _WIDTH, _DEVICE_SIDE)

    def kernel(x1: Tensor, x2: Tensor | None, centred: bool) -> Tensor:
        values = ready.reduce(x1, x2, ALL, Dense(centred), dtype)
        if values.ndim != 2:
            raise ValueError(f"kernel has batch shape {tuple(values.shape[:-2])}; mmd_test takes no batches")
        return values

    # A constant added to k changes no statistic, so take whichever of k and k - k(0) has more digits left. The
    # median is an offset that one outlier cannot spoil.
    i, j = torch.triu_indices(min(rows, 64), min(rows, 64), 1, device=points.device)
    offsets = [kernel(points[:64], None, centred)[i, j].median() for centred in (False, True)]
    centred = bool(offsets[1].abs() < offsets[0].abs())

    # With a the centred labels and K without its diagonal: aᵀKa, the sums of K's rows, and the sum of |K|.
    home = float64_device(points)
    quadratic = torch.zeros(labellings.count, dtype=torch.float64, device=home)
    row_sums = quadratic.new_zeros(rows)
    size = quadratic.new_zeros(())
    lots = range(0, labellings.count, _LOT)
    # With one lot, a panel's labels serve all its blocks.
    panel_labels = functools.lru_cache(maxsize=1)(labellings.centred)

    def add_block(corner: tuple[int, int]) -> Tensor:
        top, panel = corner
        a, b = slice(top, top + height), slice(max(top, panel), panel + width)
        values = kernel(points[a], points[b], centred)
        on_diagonal = values[:, : height * (top >= panel)].triu_(1)
        size.add_(2 * values.abs().sum(1).to(home).sum(dtype=torch.float64))
        values -= offsets[centred]
        on_diagonal.triu_(1)
        row_sums[a] += summed(values, 1).to(home)
        row_sums[b] += summed(values, 0).to(home)
        for first in lots:
            right = panel_labels(panel, b.stop, first)[:, b.start - panel :]
            left = right[:, :height] if top >= panel else labellings.centred(top, a.stop, first)
            quadratic[first : first + len(left)] += 2 * summed(_products(right, values).mul_(left)).to(home)
        return size

    panels = range(0, rows, width)
    bars.each(title, [(top, p) for p in panels for top in range(0, min(p + width, rows), height)], add_block)
    total = row_sums.sum()
    deviations = (row_sums - total / rows).to(dtype).to(points.device)
    linear = torch.zeros_like(quadratic)
    for panel, first in itertools.product(panels, lots):
        labels = panel_labels(panel, panel + width, first)
        linear[first : first + len(labels)] += (labels @ deviations[panel : panel + width]).to(home)

    # The three sums of MMD, with x's indicator written as a + n/rows.
    m = rows - n
    xx, yy, xy = 1 / (n * (n - 1)), 1 / (m * (m - 1)), 1 / (n * m)
    constant = (n * n * xx + m * m * yy - 2) / rows**2
    statistics = (
        (xx + yy + 2 * xy) * quadratic + 2 * (n * xx - m * yy - (m - n) * xy) / rows * linear + constant * total
    )
    return statistics, torch.finfo(dtype).eps * size / rows**2 * (1 / n + 1 / m)
