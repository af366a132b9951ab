"""The launch of a kernel that sums or searches over each point's partners."""

from typing import Any

from torch import Tensor

from pairkit._backends.triton.launch import Batch, Spec, blocks, count_splits, launch, new_totals, specify, tile_inputs
from pairkit._pairs.operation import Operation

# Such a kernel starts with `first`, `inputs` and these sizes, and is not compiled anew for their values.
SIZES = ["first", "n", "m", "d", "splits"]


class Walk:
    """A launch in which each program owns a panel of points, and visits its share of their partners."""

    def __init__(
        self, operation: Operation, spec: Spec, batch: Batch, own: Tensor, partners: Tensor, scratch: int
    ) -> None:
        """Each split needs `scratch` elements for each own point."""
        self.spec, self.batch, self.own = spec, batch, own
        self._inputs = tile_inputs(operation, spec, batch, own, partners)
        (n, d), m = own.shape[-2:], partners.shape[-2]
        panels, steps = batch.outputs * blocks(n, spec.columns), batch.summed * blocks(m, spec.rows)
        self.splits = count_splits(panels * spec.warps, steps, batch.outputs * n * scratch)
        self._programs, self._sizes = panels * self.splits, (n, m, d, self.splits)

    def totals(self, width: int) -> Tensor:
        """For `width` sums at each own point."""
        return new_totals(self.own, self.spec, *self.batch.kept, self.splits, width, self.own.shape[-2])

    def run(self, kernel: Any, *arguments: Any) -> None:
        launch(kernel, self._programs, self.spec, self._inputs, *self._sizes, *arguments)


def forward_walk(operation: Operation, result: Tensor, tile: str, scratch: int, may_expand: bool = True) -> Walk:
    """With x1 as the own points."""
    spec, batch = specify(operation, tile, may_expand), Batch(result.shape[:-2])
    return Walk(operation, spec, batch, operation.x1.data, operation.second.data, scratch)
