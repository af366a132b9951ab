"""Several kernels in one test: their choice, their shared distances, and their one statistic."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pairkit._engine.request import run
from pairkit._inputs.dtypes import computing_dtype
from pairkit._kernels.passes import Pass, add_passes
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.measures import Dot
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE, Dense
from pairkit.distances import pdist
from pairkit.kernels import RBF, prepared
from pairkit.statistics._median import kernel_or_default

_BANDWIDTHS, _ROWS = 10, 256
# The bandwidths run from half the first of these quantiles of the distances to twice the second.
_LOW, _HIGH = 0.01, 0.95
# Below this width, a distance takes less time to compute than to read back.
_SHARED_WIDTH = 24


def adaptive_kernels(points: Tensor) -> list[PreparedKernel]:
    """The rows must be in a random order, so that the choice knows nothing of their labels."""
    distances = pdist(points[:_ROWS].to(computing_dtype(points, None)))
    distances = distances[(distances > 0) & (distances < math.inf)]
    if not len(distances):
        return [kernel_or_default(None, points)] * 2
    low, high = [distances.kthvalue(1 + int(share * (len(distances) - 1))).values.item() for share in (_LOW, _HIGH)]
    shares = [step / (_BANDWIDTHS - 1) for step in range(_BANDWIDTHS)]
    return [prepared(RBF((low / 2) ** (1 - share) * (2 * high) ** share)) for share in shares]


def blocks_of(
    kernels: Sequence[PreparedKernel], centred: Sequence[bool], x1: Tensor, x2: Tensor, dtype: torch.dtype
) -> Iterator[Tensor]:
    """Each kernel's matrix in turn. Those that read the same plain distance compute it once."""
    if len(kernels) == 1 or x1.shape[-1] < _SHARED_WIDTH:
        yield from (one.reduce(x1, x2, ALL, Dense(form), dtype) for one, form in zip(kernels, centred, strict=True))
        return
    measured: dict[str, Points] = {}
    for kernel, form in zip(kernels, centred, strict=True):
        passes = kernel.passes(x1, x2, {})
        if not all(part.x1.data is x1 and part.measure.weights is None for part in passes):
            yield add_passes(passes, ALL, Dense(form), dtype)
            continue
        for part in passes:
            if part.measure.name not in measured:
                distances = run(Operation(part.x1, part.x2, ALL, part.measure, None, DENSE, dtype))
                # The CPU is fastest along a batch.
                measured[part.measure.name] = Points(distances.view(-1, 1, 1) if x1.is_cpu else distances.view(-1, 1))
        # A product with 1 hands a number to the profile as it is.
        one = Points(x1.new_ones(1, 1, dtype=dtype))
        passes = [Pass(one, measured[part.measure.name], Dot(), part.profile) for part in passes]
        yield add_passes(passes, ALL, Dense(form), dtype).view(len(x1), len(x2))


def fused(statistics: Tensor, rounding: Tensor, squares: Tensor, fewer: int) -> tuple[Tensor, Tensor]:
    """MMD-FUSE of (kernels, labellings), and its rounding error. `fewer` is the smaller sample's size.

    Each kernel is normalised by its squares over the pooled rows, which no labelling changes.
    """
    pairs = fewer * (fewer - 1)
    gains = torch.where(squares <= 0, 0, (pairs / squares).sqrt())
    gains = torch.where(squares < math.inf, gains, math.nan)
    exponents = math.sqrt(pairs) * gains.unsqueeze(-1) * statistics
    # Where all are tiny, as for wide kernels, a logarithm of 1 plus their mean would lose them.
    peak = exponents.amax(0)
    return (peak + (exponents - peak).expm1().mean(0).log1p()) / math.sqrt(pairs), (gains * rounding).max()
