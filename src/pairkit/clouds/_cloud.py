"""One side of a loss, whose sets are either the entries of a batch or runs of packed rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.extents import check_storage
from pairkit._inputs.layout import Layout
from pairkit._inputs.points import as_points
from pairkit._meeting import Meeting, is_ragged, meet
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.operation import PairSet
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.sums import summed


class Cloud(NamedTuple):
    points: Tensor  # (..., n, d), or with a layout (rows, d)
    layout: Layout | None

    def sums(self, by_row: Tensor) -> Tensor:
        """In the widest float."""
        return summed(widen(by_row)) if self.layout is None else self.layout.sums(by_row).reshape(self.layout.shape)

    def spread(self, by_set: Tensor) -> Tensor:
        """Each row's own entry, or what broadcasts to that."""
        return by_set.unsqueeze(-1) if self.layout is None else self.layout.spread(by_set.flatten())

    def sizes(self) -> Tensor | int:
        return self.points.shape[-2] if self.layout is None else self.layout.lengths().reshape(self.layout.shape)

    def meeting_with(self, other: "Cloud") -> Meeting | None:
        """None unless the rows are packed."""
        if self.layout is None or other.layout is None:
            return None
        return Meeting(self.points, other.points, self.layout, other.layout)

    def pairs_with(self, other: "Cloud") -> PairSet:
        return ALL if (meeting := self.meeting_with(other)) is None else meeting.pairs()


def as_clouds(x: ArrayLike, y: ArrayLike, device: torch.device | None = None) -> tuple[Cloud, Cloud, torch.dtype]:
    """Both in the dtype that they are computed in, so that a half is rounded once; and the result's dtype."""
    if y is None:
        raise TypeError("y is None; it must be points of shape (..., m, d), or a Ragged")
    of_x = of_y = None
    if is_ragged(x, y):
        meeting = meet(x, y, ("x", "y"))
        x, y, of_x, of_y = meeting.x1, meeting.x2, meeting.first, meeting.second
    first, second, dtype = as_points(x, y, ("x", "y"), device)
    check_storage(first, second)
    computed = computing_dtype(first, second)
    first = first.to(computed)
    return Cloud(first, of_x), Cloud(first if second is None else second.to(computed), of_y), dtype
