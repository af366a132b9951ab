"""A kernel with what can be worked out before its points are known. Small calls notice that work."""

import functools
import math

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.constants import Place, place_of
from pairkit._engine.entry import Outline, Setting
from pairkit._engine.request import run
from pairkit._inputs.extents import check_storage
from pairkit._inputs.parameters import Parameter, extremes
from pairkit._kernels.lowering import check_batches, lower
from pairkit._kernels.passes import Pass, add_passes
from pairkit._kernels.summands import Product, Summand, Summands, leaves
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.operation import Operation, PairSet, Points, Reduction
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE

# The largest coordinates for which no float32 distance overflows, at an ordinary lengthscale and at 1.
_SAFE_SCALED, _SAFE_UNSCALED = 2.0**24, 2.0**62
_NUMBERS = frozenset([float, type(None)])


class PreparedKernel(Setting):
    def __init__(self, summands: Summands, is_fixed: bool = False) -> None:
        self.summands, self.leaves = summands, leaves(summands)
        # By the width, whether they are for a logarithm, and the place. None where the points must change.
        self._kept: dict[tuple[int, bool, Place], list[Pass] | None] | None = {} if is_fixed else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A subclass of a kernel may pickle all its attributes. This one opens as False."""
        return bool, ()

    @property
    def is_fixed(self) -> bool:
        return self._kept is not None

    def has_signed_mmd(self) -> bool:
        """Whether a biased MMD can be negative. Only definite terms stay so in a product."""
        factors = leaves([summand for summand in self.summands if isinstance(summand, Product)])
        return not all([summand.term.is_definite for summand in factors])  # noqa: C419

    def check_unbatched(self) -> None:
        """For the sets of a `Ragged`, which are no dimension that a parameter could follow."""
        for summand in self.leaves:
            for parameter in summand.parameters():
                if _rank(parameter) > 2:
                    raise ValueError(
                        "kernel has a parameter with batch dimensions, but all the sets of a Ragged share one kernel"
                    )

    def outline(self, width: int, pairs: PairSet, reduction: Reduction, dropped: int = 0) -> Outline | None:
        """For the native entry, if it is one pass over the points as they are."""
        kept = self._kept_passes(torch.empty(0, width, device="cpu"), False)
        if kept is None or len(kept) > 1:
            return None
        return Outline(pairs, kept[0].measure, kept[0].profile, reduction, dropped)

    def reduce(
        self,
        x1: Tensor,
        x2: Tensor | None,
        pairs: PairSet,
        reduction: Reduction,
        dtype: torch.dtype,
        others: dict[str, Tensor | None] | None = None,
        title: str = "",
    ) -> Tensor:
        """The result of a reduction that is linear in the kernel. A title shows a progress bar."""
        kept = self._kept_passes(x1, False)
        if kept is None or len(kept) > 1 or title:
            return add_passes(self.passes(x1, x2, others or {}), pairs, reduction, dtype, title)
        if others:
            check_batches(x1, x2, others)
        (only,), second = kept, None if x2 is None else Points(x2)
        return run(Operation(Points(x1), second, pairs, only.measure, only.profile, reduction, dtype))

    def diagonal(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        check_storage(x)
        return add_passes([part.diagonal() for part in self.passes(x, None, {})], ALL, DENSE, dtype)[..., 0, 0]

    def passes(
        self, x1: Tensor, x2: Tensor | None, others: dict[str, Tensor | None], logarithm: bool = False
    ) -> list[Pass]:
        """`others` are the call's other matrices, whose batch dimensions must broadcast with these."""
        kept = self._kept_passes(x1, logarithm)
        is_narrow = x1.dtype is not torch.float64 or (x2 is not None and x2.dtype is not torch.float64)
        if is_narrow and (kept is None or logarithm):
            largest = _SAFE_SCALED if logarithm else min([_largest_safe(summand) for summand in self.leaves])
            if largest < math.inf and (_exceeds(x1, largest) or (x2 is not None and _exceeds(x2, largest))):
                x1, x2 = widen(x1), None if x2 is None else widen(x2)
        if kept is None:
            return lower(self.summands, x1, x2, others, logarithm)
        if others:
            check_batches(x1, x2, others)
        first, second = Points(x1), None if x2 is None else Points(x2)
        return [Pass(first, second, part.measure, part.profile) for part in kept]

    def _kept_passes(self, like: Tensor, logarithm: bool) -> list[Pass] | None:
        """Their points are empty."""
        if self._kept is None or not (place := place_of(like)):
            return None
        key = like.shape[-1], logarithm, place
        if key not in self._kept:
            points = torch.empty(0, like.shape[-1], dtype=torch.float32, device=like.device)
            passes = lower(self.summands, points, None, {}, logarithm)
            self._kept[key] = passes if all([part.x1.data is points for part in passes]) else None  # noqa: C419
        return self._kept[key]


def prepare(summands: Summands) -> PreparedKernel:
    for summand in leaves(summands):
        if summand.term.has_heavy_tail or not _NUMBERS.issuperset(map(type, summand.parameters())):
            return PreparedKernel(summands)
    return _fixed(summands)  # type: ignore[arg-type]  # mypy takes no record for hashable


@functools.lru_cache(maxsize=256)
def _fixed(summands: Summands) -> PreparedKernel:
    """Its passes depend on the values of no tensor. Equal kernels share it, as a loop may make one for each call."""
    return PreparedKernel(summands, is_fixed=True)


def _rank(parameter: Parameter) -> int:
    if isinstance(parameter, Tensor):
        return parameter.ndim
    return 1 + _rank(parameter[0]) if isinstance(parameter, tuple) and parameter else 0


def _largest_safe(summand: Summand) -> float:
    """An overflowed distance is as good as an infinite one, except in a heavy tail or a lengthscale's gradient."""
    if summand.term.has_heavy_tail:
        return _SAFE_SCALED
    return _SAFE_UNSCALED if isinstance(summand.lengthscale, Tensor) and summand.lengthscale.requires_grad else math.inf


def _exceeds(points: Tensor, largest: float) -> bool:
    if points.dtype is torch.float64 or not (modes.is_readable(points) and points.numel()):
        return False
    check_storage(points)
    least, most = extremes(points)
    if not math.isfinite(most - least):
        least, most = extremes(points.detach().nan_to_num(0.0, 0.0, 0.0))
    return max(-least, most) > largest
