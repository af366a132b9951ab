"""The permutation test of MMD. Each block of the kernel matrix is computed once, and serves every permutation."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._arguments import ArrayLike, as_integer
from pairkit._backends import progress as bars
from pairkit._engine.lowering import Term, add_passes, lower
from pairkit._engine.points import computing_dtype
from pairkit.kernels import Kernel
from pairkit.statistics.samples import pool, terms_or_default

# Rows in a block of the kernel matrix, and labellings in one product with it: a few MiB each.
_BLOCK, _LOT = 512, 2048
# Statistics this many times their rounding error apart count as equal.
_TIE = 32


class MMDTestResult(NamedTuple):
    statistic: Tensor
    pvalue: Tensor


def mmd_test(
    x: ArrayLike,
    y: ArrayLike,
    kernel: Kernel | None = None,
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
    with torch.no_grad(), torch.autocast(pooled.device.type, enabled=False):
        terms = terms_or_default(kernel, pooled)
        # In a random order the observed labelling's sums stay as small as the others', and round alike.
        order = _shuffled(len(pooled), generator).to(pooled.device)
        labellings = _Labellings(order < n, permutations, generator)
        statistics, rounding = _statistics(terms, pooled[order], n, labellings, "mmd_test" if progress else "")
    observed = statistics[0]
    pvalue = (statistics >= observed - _TIE * rounding).double().mean()
    pvalue = torch.where(observed.isfinite(), pvalue, torch.nan)
    return MMDTestResult(observed.to(dtype), pvalue.to(torch.promote_types(dtype, torch.float32)))


def _shuffled(size: int, generator: torch.Generator | None) -> Tensor:
    return torch.randperm(size, generator=generator, device="cpu" if generator is None else generator.device)


class _Labellings:
    """The observed split of the rows and some random ones, at one bit each."""

    def __init__(self, observed: Tensor, permutations: int, generator: torch.Generator | None) -> None:
        rows, n, device = len(observed), int(observed.sum()), observed.device
        self.count = permutations + 1
        self._share = n / rows
        self._places = 2 ** torch.arange(8, dtype=torch.uint8, device=device)
        self._bytes = torch.empty(-(-self.count // 8), rows, dtype=torch.uint8, device=device)
        step = max(2**15 // rows, 1)
        for first in range(0, len(self._bytes), step):
            packed = self._bytes[first : first + step]
            in_x = torch.stack([_shuffled(rows, generator) for _ in range(8 * len(packed))]).to(device) < n
            if first == 0:
                in_x[0] = observed
            torch.sum(in_x.view(-1, 8, rows) * self._places[:, None], 1, dtype=torch.uint8, out=packed)

    def centred(self, rows: slice, first: int, dtype: torch.dtype) -> Tensor:
        """(rows, labellings): 1 for x and 0 for y, less their mean, for a lot of labellings from `first` on."""
        byte_values = torch.arange(256, device=self._places.device)[:, None]
        table = ((byte_values & self._places != 0).double() - self._share).to(dtype)
        codes = self._bytes[first // 8 : (first + _LOT) // 8, rows].T
        return table.index_select(0, codes.flatten().int()).view(len(codes), -1)[:, : self.count - first]


def _statistics(
    terms: Sequence[Term], points: Tensor, n: int, labellings: _Labellings, title: str
) -> tuple[Tensor, Tensor]:
    """Every labelling's statistic, and the size of their rounding error."""
    rows, dtype = len(points), computing_dtype(points, None)
    blocks = [slice(first, first + _BLOCK) for first in range(0, rows, _BLOCK)]

    def kernel(a: slice, b: slice, centred: bool) -> Tensor:
        passes = lower(terms, points[a], None if a == b else points[b], {})
        values = add_passes(passes, "dense", dtype, float(centred))
        if values.ndim != 2:
            raise ValueError(f"kernel has batch shape {tuple(values.shape[:-2])}; mmd_test takes no batches")
        return values

    # A constant added to k changes no statistic, so take whichever of k and k - k(0) has more digits left.
    glimpse = slice(0, 64)
    sizes = [kernel(glimpse, glimpse, centred).triu(1).abs().sum() for centred in (False, True)]
    centred = bool(sizes[1] < sizes[0])
    corner = kernel(glimpse, glimpse, centred)
    offset = corner.triu(1).sum() / (len(corner) * (len(corner) - 1) / 2)

    # With a the centred labels and K without its diagonal: aᵀKa, the sums of K's rows, and the sum of |K|.
    quadratic = points.new_zeros(labellings.count, dtype=torch.float64)
    row_sums = points.new_zeros(rows, dtype=torch.float64)
    lots = range(0, labellings.count, _LOT)

    def add_block(pair: tuple[slice, slice]) -> Tensor:
        a, b = pair
        values = kernel(a, b, centred)
        if a == b:
            values.diagonal().copy_(offset)
        size = values.abs().sum()
        values -= offset
        row_sums[a] += values.sum(1)
        if a != b:
            row_sums[b] += values.sum(0)
        for first in lots:
            left = labellings.centred(a, first, dtype)
            product = values @ (left if a == b else labellings.centred(b, first, dtype))
            quadratic[first : first + _LOT] += product.mul_(left).sum(0) * (1 if a == b else 2)
        return size * (1 if a == b else 2)

    pairs = [(a, b) for index, a in enumerate(blocks) for b in blocks[index:]]
    mean_size = torch.stack(bars.each(title, pairs, add_block)).sum() / rows**2
    total = row_sums.sum()
    row_sums -= total / rows
    linear = torch.zeros_like(quadratic)
    for a, first in itertools.product(blocks, lots):
        linear[first : first + _LOT] += row_sums[a] @ labellings.centred(a, first, torch.float64)

    # The three sums of MMD, with x's indicator written as a + n/rows.
    m = rows - n
    xx, yy, xy = 1 / (n * (n - 1)), 1 / (m * (m - 1)), 1 / (n * m)
    constant = (n * n * xx + m * m * yy - 2) / rows**2
    statistics = (
        (xx + yy + 2 * xy) * quadratic + 2 * (n * xx - m * yy - (m - n) * xy) / rows * linear + constant * total
    )
    return statistics, torch.finfo(dtype).eps * mean_size * (1 / n + 1 / m)
