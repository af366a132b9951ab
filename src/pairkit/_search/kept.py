"""One set of points under one metric, with all that searches have prepared from it."""

import torch
from torch import Tensor

from pairkit._backends import cpu
from pairkit._dispatch import modes
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.points import check_storage
from pairkit._metrics.catalogue import Metric
from pairkit._metrics.comparison import Compared, compared
from pairkit._pairs.operation import Points
from pairkit._search.nearest import search


_SAMPLED = 32
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Kept:
    def __init__(
        self, metric: Metric, points: ArrayLike, w: ArrayLike | None, V: ArrayLike | None, VI: ArrayLike | None
    ) -> None:
        given, device = {"points": points, "w": w, "V": V, "VI": VI}, device_of(points, w, V, VI)
        self.metric = metric
        self.tensors = {name: _held(name, value, device) for name, value in given.items() if value is not None}
        if "points" not in self.tensors or self.points.ndim < 2:
            shape = "is None" if points is None else f"has shape {tuple(self.points.shape)}"
            raise ValueError(f"points {shape}; points are rows, so it must be (..., m, d)")
        is_eager, is_estimated = (
            modes.is_eager(*self.tensors.values()),
            metric.takes in ("V", "VI") and len(self.tensors) == 1,
        )
        # Whitening and estimated variances depend on the queries too.
        self._can_keep = is_eager and not is_estimated and metric.takes != "VI"
        self._stamps = {name: _stamp(tensor) for name, tensor in self.tensors.items() if is_eager}
        # By the prepared dtype and the measure, which the queries' dtype may change.
        self._prepared: dict[tuple[torch.dtype, str], Points] = {}
        # Until the points have been checked, they stand for the queries too.
        self._names = ("points", "points")
        if not is_estimated:
            self._prepare()
        self._names = ("queries", "points")

    def _prepare(self) -> None:
        # Queries may have more batch dimensions than the points, and a parameter as many as they.
        rank = max([tensor.ndim + (name in ("w", "V")) for name, tensor in self.tensors.items()])
        with torch.no_grad():
            sides, searched = self._compared(
                self.points[(*[None] * (rank - self.points.ndim), ..., slice(1), slice(None))]
            )
            if searched is not None and searched.count:
                search(sides, 1, with_itself=False, searched=searched)

    @property
    def points(self) -> Tensor:
        return self.tensors["points"]

    def search(self, queries: ArrayLike | None, k: int, progress: bool) -> tuple[Tensor, Tensor]:
        sides, searched = self._compared(queries)
        return search(
            sides, k, with_itself=queries is None, progress=progress, searched=searched, names=("points", "points")
        )

    def _compared(self, queries: ArrayLike | None) -> tuple[Compared, Points | None]:
        """The sides of a search, and its rows as a constant with their store, if they are kept."""
        # A graph cannot hold a store, so it prepares the points as they are when it runs.
        if modes.is_observed():
            return self._sides(queries, self.points), None
        self.check_unedited()
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors.values())
        if not self._can_keep or is_tracked or queries is None or modes.in_forward_mode():
            sides = self._sides(queries, self.points)
            return sides, self._rows_for(sides, queries) if self._can_keep else None
        # One row is enough to prepare the queries.
        first, _, measure, dtype = sides = self._sides(queries, self.points[..., :1, :])
        rows = self._rows_for(sides, queries)
        return (self._sides(queries, self.points) if rows is None else (first, rows, measure, dtype)), rows

    def check_unedited(self) -> None:
        for name, stamp in self._stamps.items():
            if _stamp(self.tensors[name]) != stamp:
                raise RuntimeError(f"{name} was edited in place after the Index was made; make a new Index")

    def _sides(self, queries: ArrayLike | None, points: Tensor) -> Compared:
        x1, x2 = (points, None) if queries is None else (queries, points)
        w, V, VI = self.tensors.get("w"), self.tensors.get("V"), self.tensors.get("VI")
        return compared(
            self.metric,
            x1,
            x2,
            w,
            V,
            VI,
            searching=True,
            names=self._names if queries is not None else ("points", "points"),
        )

    def _rows_for(self, sides: Compared, queries: ArrayLike | None) -> Points | None:
        key = (sides[1] or sides[0]).data.dtype, sides[2].name
        # What is made under a transform must not outlive it.
        if key not in self._prepared and modes.is_unwatched():
            with torch.inference_mode(False), torch.no_grad():
                first, second, _, _ = self._sides(queries, self.points)
                self._prepared[key] = Points((second or first).data.detach(), cpu.new_store())
        return self._prepared.get(key)


def _stamp(tensor: Tensor) -> tuple[object, ...]:
    """Fused optimisers and NumPy write without counting an edit, so it has a few of the values too."""
    check_storage(tensor)
    values = None
    if tensor.is_cpu and (count := tensor.numel()):
        with modes.outside_transforms():
            bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
            values = bits.take(torch.arange(0, count, count // _SAMPLED | 1, device="cpu")).tolist()
    return modes.edit_count(tensor), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, values


def _held(name: str, value: ArrayLike, device: torch.device | None) -> Tensor:
    with torch.inference_mode(False):
        tensor = as_tensor(name, value, device, exact=name == "points")
        # Torch does not count the edits of an inference tensor.
        return tensor.clone() if not modes.is_observed() and tensor.is_inference() else tensor
