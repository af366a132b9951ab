"""The inner products of two centred kernel matrices, and their first derivative, as a task for the router.

Centring is a projection, and both matrices lie in its range. So the first derivative need not pass through it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pairkit._dispatch import router
from pairkit._dispatch.floats import widest
from pairkit._dispatch.operators import define_task
from pairkit._dispatch.router import Outputs
from pairkit._engine.request import in_their_places, pull_back
from pairkit._engine.several import flattened_all, unflattened_all
from pairkit._pairs.shapes import batch_of
from pairkit._pairs.sums import summed
from pairkit.statistics._centred import Centred, cut, side_of, upper_blocks


class Settings(NamedTuple):
    backend: str
    unbiased: bool
    with_norms: bool

    @property
    def products(self) -> list[tuple[int, int]]:
        return [(0, 1), (0, 0), (1, 1)] if self.with_norms else [(0, 1)]


def inner_products(first: Centred, second: Centred, settings: Settings) -> Tensor:
    """⟨K, L⟩, and then ⟨K, K⟩ and ⟨L, L⟩ if asked, along the last dimension, in the widest float."""
    return router.run(_Alignment([first, second], settings))[0].squeeze(-2)


class _Alignment(router.Task):
    """With places, it gives the gradients of the tensors in them for the incoming one."""

    def __init__(
        self, sides: list[Centred], settings: Settings, places: Sequence[int] = (), upstream: Sequence[Tensor] = ()
    ) -> None:
        self.sides, self.settings, self.places, self.upstream = sides, settings, places, upstream
        self.tensors = [*sides[0].tensors(), *sides[1].tensors(), *upstream]

    def holding(self, tensors: Sequence[Tensor]) -> Self:
        return self._outline()(tensors)

    def _outline(self) -> Callable[[Sequence[Tensor]], Any]:
        """Holds none of its tensors."""
        kind, sides, settings, places = type(self), [side.outline() for side in self.sides], self.settings, self.places

        def again(tensors: Sequence[Tensor]) -> _Alignment:
            rest = iter(tensors)
            return kind([side(rest) for side in sides], settings, places, list(rest))

        return again

    def allocate(self) -> Outputs:
        if self.places:
            return tuple([self.tensors[place].new_empty(self.tensors[place].shape) for place in self.places])
        like = self.tensors[0]
        return (like.new_empty(*batch_of(self.tensors), 1, len(self.settings.products), dtype=widest(like)),)

    def execute(self) -> Outputs:
        outputs, like = self.allocate(), self.tensors[0]
        totals = [torch.zeros_like(output, dtype=widest(like)) for output in outputs]
        backend, unbiased, _ = self.settings
        with torch.no_grad():
            for rows, columns in upper_blocks(like.shape[-2], side_of(like, math.prod(batch_of(self.tensors)))):
                blocks = [side.block(rows, columns, backend, unbiased) for side in self.sides]
                if self.places:
                    self._add_gradients(dict(zip(self.places, totals, strict=True)), blocks, rows, columns)
                else:
                    totals[0].add_(self._products(blocks), alpha=1 if rows == columns else 2)
        return tuple([output.copy_(total) for output, total in zip(outputs, totals, strict=True)])

    def _products(self, matrices: Sequence[Tensor]) -> Tensor:
        by_row = [summed(matrices[i] * matrices[j]).to(widest(matrices[i])) for i, j in self.settings.products]
        return torch.stack(torch.broadcast_tensors(*map(summed, by_row)), -1).unsqueeze(-2)

    def _add_gradients(self, totals: dict[int, Tensor], blocks: Sequence[Tensor], rows: slice, columns: slice) -> None:
        factors = (self.upstream[0] * (1 if rows == columns else 2)).to(blocks[0].dtype).split(1, -1)
        places = itertools.count()
        for index, side in enumerate(self.sides):
            next(places)
            sums = [{name: totals.get(next(places)) for name in part.tensors()} for part in side.passes]
            if all(total is None for own in sums for total in own.values()):
                continue
            pull = factors[0] * blocks[1 - index]
            if self.settings.with_norms:
                pull.addcmul_(factors[1 + index], blocks[index], value=2)
            if not self._are_finite:
                # An entry of the batch whose incoming gradient is 0 adds 0, whatever it holds.
                pull.masked_fill_((self.upstream[0] == 0).all(-1, keepdim=True), 0)
            for part, own in zip(side.passes, sums, strict=True):
                piece, of_points = cut(part, rows, columns), own["x1"]
                if of_points is not None:
                    own |= {"x1": of_points[..., rows, :], "x2": of_points[..., columns, :]}
                wanted = [own.get(name) for name in piece.tensors()]
                needed, shape = [total is not None for total in wanted], piece.shape()
                found = pull_back(piece, self.settings.backend, needed, pull.sum_to_size(shape))
                for total, gradient in zip(wanted, found, strict=True):
                    if total is not None and gradient is not None:
                        total += gradient

    @cached_property
    def _are_finite(self) -> bool:
        """A value that is not finite shows in the offsets."""
        return all(side.offsets.is_cpu and math.isfinite(side.offsets.sum()) for side in self.sides)

    def formula(self) -> Outputs:
        if not self.places:
            return (self._products([side.dense(self.settings.backend, self.settings.unbiased) for side in self.sides]),)
        plain = _Alignment(self.sides, self.settings)
        return _pulled_back(plain, self.places, self.upstream)

    def call_operator(self) -> Outputs:
        first, second = [flattened_all(side.passes) for side in self.sides]
        return tuple(torch.ops.pairkit.align(*first, *second, *self.settings, list(self.places), self.tensors))

    def mapped(self, size: int, dims: Sequence[int | None], run: Callable[[Self], Outputs]) -> Outputs:
        # Each sample has its own gradient, and a block is centred in place, so it has its offsets' batch.
        tensors, shapes = router.batch_first(self.tensors, dims, size, [True] * len(self.tensors))
        outputs = run(self.holding(tensors))
        if not self.places:
            return outputs
        return tuple([out.reshape(shapes[place]) for out, place in zip(outputs, self.places, strict=True)])

    def backward(self, outputs: Outputs | None) -> tuple[router.Backward, Sequence[Tensor]]:
        outline, wholes = self._outline(), [None if outputs is None else side.whole for side in self.sides]

        def backward(saved: Sequence[Tensor], needed: Sequence[bool], cotangents: Sequence[Tensor]) -> Any:
            task, places = outline(saved), [place for place, need in enumerate(needed) if need]
            if task.places:
                return in_their_places(_pulled_back(task, places, cotangents), needed)
            sides = [replace(side, whole=whole) for side, whole in zip(task.sides, wholes, strict=True)]
            return in_their_places(router.run(_Alignment(sides, task.settings, places, cotangents)), needed)

        return backward, self.tensors


def _pulled_back(task: _Alignment, places: Sequence[int], cotangents: Sequence[Tensor]) -> Outputs:
    """Through its formula, to the tensors in these places."""

    def formula(*variables: Tensor) -> Outputs:
        changed = dict(zip(places, variables, strict=True))
        return task.holding([changed.get(place, tensor) for place, tensor in enumerate(task.tensors)]).formula()

    return torch.func.vjp(formula, *[task.tensors[place] for place in places])[1](tuple(cotangents))


def _task_of(x_text: str, x_numbers: list[float], y_text: str, y_numbers: list[float], *rest: Any) -> _Alignment:
    *settings, places, tensors = rest
    waiting, sides = iter(tensors), []
    for text, numbers in ((x_text, x_numbers), (y_text, y_numbers)):
        offsets = next(waiting)
        sides.append(Centred(unflattened_all(text, numbers, waiting, offsets.dtype), offsets))
    return _Alignment(sides, Settings(*settings), places, list(waiting))


define_task(
    "align(str x_text, float[] x_numbers, str y_text, float[] y_numbers, str backend, bool unbiased, bool with_norms,"
    " int[] places, Tensor[] tensors) -> Tensor[]",
    _task_of,
)
