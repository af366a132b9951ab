"""One set of points under one metric, with all that searches have prepared from it."""

import torch
from torch import Tensor

from pairkit._backends import cpu
from pairkit._dispatch import modes
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.extents import check_storage
from pairkit._metrics.catalogue import Metric
from pairkit._metrics.comparison import Compared, compared
from pairkit._pairs.operation import Points
from pairkit._search.nearest import nearest
from pairkit._search.scope import Scope

_OWN_NAMES = ("points", "points")
_SAMPLED = 32
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Kept:
    """The state of an `Index`."""

    def __init__(
        self, metric: Metric, points: ArrayLike, w: ArrayLike | None, V: ArrayLike | None, VI: ArrayLike | None
    ) -> None:
        given, device = {"points": points, "w": w, "V": V, "VI": VI}, device_of(points, w, V, VI)
        self.metric = metric
        self.tensors = {name: _held(name, value, device) for name, value in given.items() if value is not None}
        if "points" not in self.tensors or self.points.ndim < 2:
            shape = "is None" if points is None else f"has shape {tuple(self.points.shape)}"
            raise ValueError(f"points {shape}; points are rows, so it must be (..., m, d)")
        is_eager = modes.is_eager(*self.tensors.values())
        is_estimated = metric.takes in ("V", "VI") and len(self.tensors) == 1
        # Whitening and estimated variances depend on the queries too.
        self._can_keep = is_eager and not is_estimated and metric.takes != "VI"
        self._stamps = {name: _stamp(tensor) for name, tensor in self.tensors.items() if is_eager}
        # By the prepared dtype and the measure, which the queries' dtype may change.
        self._prepared: dict[tuple[torch.dtype, str], Points] = {}
        if not is_estimated:
            self._prepare()

    @property
    def points(self) -> Tensor:
        return self.tensors["points"]

    def scope(self, queries: ArrayLike | None) -> Scope:
        sides, searched = self._compared(queries, ("points", "") if queries is None else ("queries", "points"))
        return Scope(sides, queries is None, searched, names=_OWN_NAMES)

    def check_unedited(self) -> None:
        for name, stamp in self._stamps.items():
            if _stamp(self.tensors[name]) != stamp:
                raise RuntimeError(f"{name} was edited in place after the Index was made; make a new Index")

    def _prepare(self) -> None:
        """Checks the arguments too, as one of the points stands for the queries."""
        # Queries may have more batch dimensions than the points, and a parameter as many as they.
        rank = max([tensor.ndim + (name in ("w", "V")) for name, tensor in self.tensors.items()])
        with torch.no_grad():
            query = self.points[..., :1, :][(None,) * (rank - self.points.ndim)]
            sides, searched = self._compared(query, _OWN_NAMES)
            if searched is not None and searched.count:
                nearest(Scope(sides, False, searched), 1)

    def _compared(self, queries: ArrayLike | None, names: tuple[str, str]) -> tuple[Compared, Points | None]:
        """The sides of a search, and its rows as a constant with their store, if they are kept."""
        w, V, VI = self.tensors.get("w"), self.tensors.get("V"), self.tensors.get("VI")

        def sides_with(points: Tensor) -> Compared:
            x1, x2 = (points, None) if queries is None else (queries, points)
            return compared(self.metric, x1, x2, w, V, VI, searching=True, names=names)

        # A graph cannot hold a store, so it prepares the points as they are when it runs.
        if modes.is_observed():
            return sides_with(self.points), None
        self.check_unedited()
        if not self._can_keep:
            return sides_with(self.points), None
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors.values())
        needs_all = is_tracked or queries is None or modes.in_forward_mode()
        # Otherwise one row is enough to prepare the queries.
        first, second, measure, dtype = sides = sides_with(self.points if needs_all else self.points[..., :1, :])
        key = (second or first).data.dtype, measure.name
        if key not in self._prepared:
            # What is made under a transform must not outlive it.
            if not modes.is_unwatched():
                return sides_with(self.points), None
            with torch.inference_mode(False), torch.no_grad():
                alone, rows, _, _ = sides_with(self.points)
                self._prepared[key] = Points((rows or alone).data.detach(), cpu.new_store())
        return sides if needs_all else (first, self._prepared[key], measure, dtype), self._prepared[key]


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
