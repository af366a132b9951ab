"""The reductions that choose rows. Their results are int64 indices, and have no derivative."""

from dataclasses import field

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.sizes import for_device
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.operation import Operation, Partners, Reduction
from pairkit._pairs.pairsets import All, Sets
from pairkit._pairs.values import pair_values

# Elements of x2 that the search for neighbors takes at a time.
_BLOCK, _DEVICE_BLOCK = 2**20, 2**23


class Search(Reduction):
    """Looks up each row of x1 among the rows of x2 that are admitted. Without x2, a row does not find itself."""

    mask: Tensor | None = field(default=None, kw_only=True)  # (..., m, 1) bool: only its true rows are admitted
    # (..., n, 1) and (..., m, 1) int64, both or neither: a pair with equal labels is not admitted.
    query_labels: Tensor | None = field(default=None, kw_only=True)
    row_labels: Tensor | None = field(default=None, kw_only=True)

    takes = (All, Sets)
    searches = True

    def admitted(self, begin: int, end: int, own: Partners | None = None) -> Tensor | None:
        """For some queries and their partners, in a shape that broadcasts. None if all are."""

        def of_partners(column: Tensor) -> Tensor:
            return column.mT if own is None else own.take(column, 0).squeeze(-1)

        tests = [] if own is None else [own.counts]
        if self.mask is not None:
            tests.append(of_partners(self.mask))
        if self.query_labels is not None and self.row_labels is not None:
            tests.append(self.query_labels[..., begin:end, :] != of_partners(self.row_labels))
        for test in tests[1:]:
            tests[0] = tests[0] & test
        return tests[0] if tests else None


class Nearest(Search, name="nearest"):
    """The k nearest rows, nearest first, and then -1 if too few are admitted.

    Ties go to the lower index, and NaN is last. k is at most the most partners that a row has, less the row itself.
    """

    k: int
    # (..., n, 1). A back end may give other rows, in any order, in place of those that are farther than this.
    limits: Tensor | None = None

    by_query = ("limits", "query_labels")

    def shape(self, operation: Operation) -> tuple[int, int]:
        return operation.x1.count, self.k

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        x, y, k = operation.x1.data[..., begin:end, :], operation.second.data, self.k
        dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
        if (own := operation.pairs.own_partners(begin, end)) is None:
            # Even one row's differences from a large database would be several times its size.
            step = max(for_device(y, _BLOCK, _DEVICE_BLOCK) // y.shape[-1], 1)
            blocks = [y] if modes.is_exporting_onnx() else y.split(step, -2)
            distances = torch.cat([pair_values(operation, x, block).to(dtype) for block in blocks], -1)
        else:
            distances = operation.pairs.values(operation, begin, end).to(dtype)
        order = distances.argsort(dim=-1, stable=True)
        if (admitted := self.admitted(begin, end, own)) is not None:
            order, admitted = torch.broadcast_tensors(order, admitted)
            is_out, first = (~admitted).gather(-1, order).to(torch.uint8).sort(dim=-1, stable=True)
            order = order.gather(-1, first[..., : k + 1])
            rows = order if own is None else own.indices.expand_as(admitted).gather(-1, order)
            order = torch.where(is_out[..., : k + 1] == 0, rows, -1)
        if operation.x2 is not None:
            return order[..., :k]
        itself = order[..., :k] == torch.arange(begin, end, device=x.device).unsqueeze(-1)
        return torch.where(itself.cumsum(-1) > 0, order[..., 1 : k + 1], order[..., :k])


class Within(Search, name="within"):
    """The rows whose values are at most a query's radius. Their number depends on the data, so it has no formula."""

    radii: Tensor  # (..., n, 1), in the type that is computed in
    most: int  # only so many of the nearest are kept
    sort: bool  # whether they are in the order of `Nearest`, or else of their indices

    by_query = ("radii", "query_labels")


class Farthest(Reduction, name="farthest"):
    """For each set of x1, k rows of which each is the farthest from those before it, and -1 past the set's last.

    The measure is Euclidean, with no weights. Ties go to the lower index, and the rows that hold NaN are last.
    """

    k: int  # at most the rows of the longest set
    starts: Tensor  # (..., sets, 1) int64: each set's first choice, counted within it

    takes = (All, Sets)
    axis = -1

    def shape(self, operation: Operation) -> tuple[int, int]:
        return self.starts.shape[-2], self.k

    def rows(self, n: int) -> int:
        return 1

    def start(self, n: int, row: int) -> int:
        return row * self.k

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        x, pairs = operation.x1.data, operation.pairs
        first: Tensor | int = 0
        if isinstance(pairs, Sets):
            cuts = pairs.cuts.flatten(0, -2)
            first, places = cuts[:-1, :1], torch.arange(pairs.longest_first, device=x.device)
            is_left = first + places < cuts[1:, :1]
            sets = Partners((first + places) * is_left, is_left).take(x, 0)
        else:
            sets, places = x.unsqueeze(-3), torch.arange(x.shape[-2], device=x.device)
            is_left = places >= 0
        dtype, sets = torch.promote_types(x.dtype, torch.float32), widen(sets)
        # Rows that hold NaN wait at -1, and those that are taken or missing at -2.
        nearest = torch.where(is_left, torch.where(sets.isnan().any(-1), -1.0, torch.inf), -2).to(dtype)
        nearest, choice = torch.broadcast_tensors(nearest, self.starts.clamp(0, places.shape[0] - 1))
        sets, choice, choices = sets.expand(*nearest.shape, -1), choice[..., :1], []
        for _ in range(self.k):
            choices.append(torch.where(nearest.gather(-1, choice) > -2, first + choice, -1))
            # `take_along_dim` would fix a graph's sizes.
            chosen = sets.gather(-2, choice.unsqueeze(-1).expand(*choice.shape, sets.shape[-1]))
            distances = pair_values(operation, chosen, sets).squeeze(-2)
            nearest = torch.where(places == choice, -2, torch.fmin(nearest, distances.to(dtype)))
            choice = nearest.argmax(-1, keepdim=True)
        return torch.cat(choices, -1)
