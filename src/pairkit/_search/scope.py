"""Which pairs a search may find: all, or those that its sets, its mask and its labels leave."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pairkit._inputs.arguments import ArrayLike, as_tensor
from pairkit._inputs.extents import check_storage
from pairkit._inputs.labels import is_label, label_codes
from pairkit._meeting import Meeting, is_ragged, meet
from pairkit._metrics.catalogue import Metric
from pairkit._metrics.comparison import Compared, compared
from pairkit._pairs.operation import Operation, PairSet, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.searches import Search
from pairkit._pairs.shapes import batch_of, broadcast


@dataclass(eq=False, slots=True)
class Scope:
    sides: Compared
    with_itself: bool
    searched: Points | None = None  # a constant that equals the rows
    meeting: Meeting | None = None
    names: tuple[str, str] = ("x1", "x2")
    filters: dict[str, Tensor] = field(default_factory=dict)  # the fields of `Search`

    @property
    def rows(self) -> Points:
        return self.sides[1] or self.sides[0]

    @property
    def is_batched(self) -> bool:
        """Whether queries or indices count within entries of a batch."""
        if (meeting := self.meeting) is None:
            return max(self.sides[0].data.ndim, self.rows.data.ndim) > 2
        return any([len(layout.row_shape) > 1 for layout in (meeting.first, meeting.second)])  # noqa: C419

    @property
    def most_found(self) -> int:
        """The most rows that one query could find."""
        rows = self.rows.count if self.meeting is None else self.meeting.second.longest
        return max(rows - int(self.with_itself), 0)

    def finding(self, search: Search, dtype: torch.dtype) -> Operation:
        """The operation that finds the rows. Its tensors are detached, as indices have no derivative."""
        first, _, measure, _ = self.sides
        pairs: PairSet = ALL if self.meeting is None else self.meeting.pairs()
        searched = self.searched or Points(self.rows.data.detach())
        queries, rows = (searched, None) if self.with_itself else (Points(first.data.detach()), searched)
        fixed = measure if measure.weights is None else measure.holding({"weights": measure.weights.detach()})
        return Operation(queries, rows, pairs, fixed, None, search.holding(self.filters), dtype)

    def narrow(self, mask: ArrayLike | None, exclude: ArrayLike | None) -> "Scope":
        """Adds the user's filters, in place."""
        device = self.rows.data.device
        if mask is not None:
            mask = as_tensor("mask", mask, device)
            if mask.dtype is not torch.bool and mask.numel():
                raise TypeError(f"mask has dtype {mask.dtype}; it must be boolean, and true for the rows to search")
            self.filters["mask"] = self.column("mask", mask.bool(), of_queries=False)
        if exclude is not None:
            first, second = label_codes("exclude", *self._label_pair(exclude), device)
            self.filters["query_labels"] = self.column("exclude", first, of_queries=True)
            self.filters["row_labels"] = self.column("exclude", second, of_queries=False)
        return self

    def column(self, name: str, values: Tensor, of_queries: bool) -> Tensor:
        """(..., count, 1), from one value for each query or each row."""
        check_storage(values)
        if self.meeting is not None:
            layout = self.meeting.first if of_queries else self.meeting.second
            return layout.pack(name, values)
        first = self.sides[0]
        count, batch = (first if of_queries else self.rows).count, batch_of([first.data, self.rows.data])
        own = tuple(values.shape[:-1])
        # Further dimensions are more likely a value for each pair than a batch of searches.
        if values.shape[-1:] != (count,) or len(own) > len(batch) or broadcast([own, batch]) != batch:
            accepted = f"({count},)" + (f", after dimensions that broadcast to the batch {batch}" if batch else "")
            side = "query" if of_queries else "row that is searched"
            raise ValueError(f"{name} has shape {tuple(values.shape)}; it must be {accepted}, one for each {side}")
        return values.unsqueeze(-1)

    def _label_pair(self, exclude: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        # Within one set of a batch, a list may be the labels of two entries.
        kinds = tuple if self.with_itself and self.is_batched else (tuple, list)
        if isinstance(exclude, kinds) and len(exclude) == 2 and not is_label(exclude[0]):
            return exclude[0], exclude[1]
        if not self.with_itself:
            raise TypeError("exclude must be a pair of label vectors: one for the queries, and one for the rows")
        return exclude, exclude


def scope_of(
    metric: Metric,
    x1: ArrayLike,
    x2: ArrayLike | None,
    w: ArrayLike | None,
    V: ArrayLike | None,
    VI: ArrayLike | None,
    mask: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
) -> Scope:
    if not is_ragged(x1, x2):
        return Scope(compared(metric, x1, x2, w, V, VI, searching=True), x2 is None).narrow(mask, exclude)
    if metric.takes in ("V", "VI") and V is None and VI is None:
        raise ValueError(f"metric {metric.name!r} would estimate {metric.takes} across the sets of a Ragged; pass it")
    by_row = mask, exclude[-1] if isinstance(exclude, (tuple, list)) and exclude else None
    meeting = meet(x1, x2, may_share=all([getattr(values, "ndim", 1) == 1 for values in by_row]))  # noqa: C419
    sides = compared(metric, meeting.x1, meeting.x2, w, V, VI, searching=True)
    return Scope(sides, x2 is None, meeting=meeting).narrow(mask, exclude)
