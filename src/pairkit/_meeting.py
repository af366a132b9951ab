"""The two sides of a call of which at least one is a `Ragged`, packed for the engine."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pairkit._dispatch import onnx
from pairkit._inputs.arguments import ArrayLike, as_tensor
from pairkit._inputs.extents import check_storage
from pairkit._inputs.layout import Layout, even_layout
from pairkit._pairs.operation import PairSet
from pairkit._pairs.pairsets import ALL, Sets
from pairkit._pairs.shapes import broadcast
from pairkit.ragged import Ragged


@dataclass(eq=False, slots=True)
class Meeting:
    x1: Tensor  # (N, d)
    x2: Tensor | None  # (M, d). It is None if it was given as None, and x1 itself if it was given as x1.
    first: Layout
    second: Layout
    is_shared: bool = False  # x2 is one plain set, which all the sets of x1 meet

    def pairs(self) -> PairSet:
        if self.is_shared:
            return ALL
        offsets = torch.stack([self.first.offsets, self.second.offsets], -1)
        return Sets.of(offsets, self.first.longest, self.second.longest)

    def as_users_count(self, indices: Tensor, for_each: Callable[[Tensor], Tensor]) -> Tensor:
        """Counts indices of x2's packed rows within their sets, if x2 is padded. -1 stays.

        `for_each` turns one value for each set into one for each index.
        """
        if self.is_shared or self.second.room is None:
            return indices
        return (indices - for_each(self.second.offsets[:-1])).clamp_min_(-1)


def is_ragged(x1: ArrayLike, x2: ArrayLike | None = None) -> bool:
    return isinstance(x1, Ragged) or isinstance(x2, Ragged)


def meet(
    x1: ArrayLike, x2: ArrayLike | None, names: tuple[str, str] = ("x1", "x2"), may_share: bool = False
) -> Meeting:
    """Plain points are sets of one size, whose batch dimensions broadcast to the sets of the other side.

    If it `may_share`, one plain set as x2 is not copied, and what goes with its rows must be the same for all sets.
    """
    onnx.refuse_if_exporting("a call with a Ragged", "pass sets of one size")
    ragged = x1 if isinstance(x1, Ragged) else x2
    assert isinstance(ragged, Ragged)
    first, packed = _side(names[0], x1, ragged, names[1])
    if x2 is None or x2 is x1:
        return Meeting(packed, None if x2 is None else packed, first, first)
    if may_share and not isinstance(x2, Ragged):
        x2 = as_tensor(names[1], x2, packed.device, exact=True)
        if 2 <= x2.ndim <= len(first.shape) + 2 and x2.shape[:-2].numel() == 1:
            return Meeting(packed, x2.flatten(0, -2), first, even_layout((), x2.shape[-2], x2.device), True)
    second, other = _side(names[1], x2, ragged, names[0])
    return Meeting(packed, other, first, second)


def _side(name: str, given: ArrayLike, ragged: Ragged, other_name: str) -> tuple[Layout, Tensor]:
    shape = ragged._layout.shape
    points = given.points if isinstance(given, Ragged) else given
    points = as_tensor(name, points, ragged.points.device, exact=True)
    if points.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(points.shape)}; points are rows, so it must be (..., n, d)")
    if isinstance(given, Ragged):
        layout, own = given._layout, given._layout.shape
    else:
        layout, own = even_layout(shape, points.shape[-2], points.device), tuple(points.shape[:-2])
    if own != shape and (isinstance(given, Ragged) or broadcast([own, shape]) != shape):
        raise ValueError(
            f"{name} has {_counted(own)} sets and {other_name} has {_counted(shape)}; set b meets only set b, so the "
            "numbers of sets must be equal. A batch vector cannot end with an empty set, but lengths can"
        )
    check_storage(points)
    return layout, layout.pack(name, points, columns=True)


def _counted(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape)) or "1"
