"""Exact searches: the nearest neighbors, and those within a radius."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairkit._inputs.arguments import ArrayLike, as_number
from pairkit._metrics.catalogue import Metric, find_metric
from pairkit._search.kept import Kept
from pairkit._search.nearest import nearest
from pairkit._search.radii import radii_of
from pairkit._search.scope import Scope, scope_of
from pairkit._search.within import within

_BATCHED_GRAPH = (
    "edge_index() is for 2-D points, but these had batch dimensions; flatten them, and pass Ragged(points, batch=batch)"
)


class Neighbors(NamedTuple):
    """The result of :func:`knn`: ``distances`` and int64 ``indices``, each (..., n, k).

    >>> pk.knn(torch.tensor([[0.0]]), torch.tensor([[5.0], [2.0]]))
    Neighbors(distances=tensor([[2.]]), indices=tensor([[1]]))
    """

    distances: Tensor
    indices: Tensor

    def edge_index(self) -> Tensor:
        """(2, E), as PyTorch Geometric takes it: the neighbors, and below them their queries. It has no -1."""
        if self.indices.ndim != 2:
            raise ValueError(_BATCHED_GRAPH)
        queries, ranks = (self.indices >= 0).nonzero(as_tuple=True)
        return torch.stack([self.indices[queries, ranks], queries])


class _RadiusFields(NamedTuple):
    distances: Tensor
    indices: Tensor
    offsets: Tensor


class RadiusNeighbors(_RadiusFields):
    """The result of :func:`radius`: flat ``distances`` and int64 ``indices``, and the int64 ``offsets`` of the queries.

    Query i, counted across batches, owns ``offsets[i]:offsets[i + 1]``.

    >>> found = pk.radius(torch.tensor([[0.0], [1.0], [5.0]]), r=2)
    >>> found
    RadiusNeighbors(distances=tensor([1., 1.]), indices=tensor([1, 0]), offsets=tensor([0, 1, 2, 2]))
    >>> found.edge_index()
    tensor([[1, 0],
            [0, 1]])
    """

    # Its flat fields do not show that.
    _is_batched = False

    def edge_index(self) -> Tensor:
        """(2, E), as PyTorch Geometric takes it: the neighbors, and below them their queries."""
        if self._is_batched:
            raise ValueError(_BATCHED_GRAPH)
        queries = torch.repeat_interleave(self.offsets.diff(), output_size=self.indices.shape[0])
        return torch.stack([self.indices, queries])


class _BatchedRadiusNeighbors(RadiusNeighbors):
    """Copies of a named tuple keep its class, but not its attributes. Pickles may name only public classes."""

    _is_batched = True

    def __repr__(self) -> str:
        return repr(RadiusNeighbors(*self))

    def __reduce__(self) -> tuple[Any, ...]:
        return RadiusNeighbors, tuple(self), {"_is_batched": True}


def knn(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    k: int = 1,
    *,
    p: float = 2.0,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    progress: bool = False,
) -> Neighbors:
    """The ``k`` rows of ``x2`` (..., m, d) nearest to each row of ``x1`` (..., n, d), without the n × m matrix.

    Returns ``(distances, indices)``, each (..., n, k) and sorted by distance. Equal rows tie, ties go to the lower
    index, and NaN sorts last. Gradients flow through the chosen pairs. Without ``x2``, the rows of ``x1`` are
    searched and none is its own neighbor. ``p``, ``metric``, ``w``, ``V`` and ``VI`` are as in :func:`cdist`.
    ``progress`` shows a bar on long calls.

    Only the true rows of a boolean ``mask`` (..., m) can be found. ``exclude`` is a pair of label vectors, (..., n) and
    (..., m), or one vector without ``x2``; a pair with equal labels is left out. Where these or a :class:`Ragged` set
    leave fewer than ``k`` rows, the rest is index -1 and distance inf. Without them, too large a ``k`` raises.

    >>> pk.knn(torch.tensor([[0.0], [1.0], [3.0]]), k=2).indices
    tensor([[1, 2],
            [0, 2],
            [1, 0]])
    """
    if isinstance(x2, int):
        raise TypeError(f"x2 is {x2}; it must be points or None. To search within x1, write k={x2}")
    return Neighbors(*nearest(scope_of(find_metric(p, metric), x1, x2, w, V, VI, mask, exclude), k, progress))


def radius(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    r: ArrayLike,
    max_neighbors: int | None = None,
    sort: bool = False,
    p: float = 2.0,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    progress: bool = False,
) -> RadiusNeighbors:
    """The rows of ``x2`` (..., m, d) whose distance from a row of ``x1`` (..., n, d) is <= ``r``, a number or (..., n).

    Returns flat ``(distances, indices, offsets)``: query i, counted across batches, owns ``offsets[i]:offsets[i + 1]``.
    Its rows are in the order of their indices, or with ``sort`` in that of :func:`knn`. ``max_neighbors`` keeps the
    nearest. The distances are differentiable. The other arguments are as in :func:`knn`. A negative radius raises
    ``ValueError``, except for ``"negative_dot"``, and a result of over half the device's memory raises ``MemoryError``.

    >>> pk.radius(torch.tensor([[0.0]]), torch.tensor([[2.0], [5.0], [1.0]]), r=2, sort=True)
    RadiusNeighbors(distances=tensor([1., 2.]), indices=tensor([2, 0]), offsets=tensor([0, 2]))
    """
    found = find_metric(p, metric)
    return _radius(scope_of(found, x1, x2, w, V, VI, mask, exclude), found, r, max_neighbors, sort, progress)


def _radius(
    scope: Scope, metric: Metric, r: ArrayLike, max_neighbors: int | None, sort: bool, progress: bool
) -> RadiusNeighbors:
    radii = radii_of(r, scope, may_be_negative=not metric.never_negative)
    kind = _BatchedRadiusNeighbors if scope.is_batched else RadiusNeighbors
    return kind(*within(scope, radii, max_neighbors, sort, progress))


class Index:
    """Prepares ``points`` (..., m, d) once, for many searches. The other arguments are as in :func:`cdist`.

    It gives the answers of :func:`knn` and :func:`radius`. It holds its tensors by reference, and raises
    ``RuntimeError`` if torch has edited one since. It pickles as its arguments.

    >>> index = pk.Index(torch.tensor([[0.0], [1.0], [3.0]]))
    >>> index.knn(torch.tensor([[2.5]]), k=2).indices
    tensor([[2, 1]])
    """

    def __init__(
        self,
        points: ArrayLike,
        *,
        p: float = 2.0,
        metric: str | None = None,
        w: ArrayLike | None = None,
        V: ArrayLike | None = None,
        VI: ArrayLike | None = None,
    ) -> None:
        self._kept = Kept(find_metric(p, metric), points, w, V, VI)
        self._arguments = {"p": as_number("p", p), "metric": metric, **self._kept.tensors}

    def knn(
        self,
        queries: ArrayLike | None = None,
        k: int = 1,
        *,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
        progress: bool = False,
    ) -> Neighbors:
        """``knn(queries, points, k)``. Without ``queries`` it is ``knn(points, k=k)``: no row is its own neighbor."""
        if isinstance(queries, int):
            raise TypeError(
                f"queries is {queries}; it must be points or None. To search the set itself, write k={queries}"
            )
        return Neighbors(*nearest(self._kept.scope(queries).narrow(mask, exclude), k, progress))

    def radius(
        self,
        queries: ArrayLike | None = None,
        *,
        r: ArrayLike,
        max_neighbors: int | None = None,
        sort: bool = False,
        mask: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
        progress: bool = False,
    ) -> RadiusNeighbors:
        """``radius(queries, points, r=r)``. Without ``queries``, no row is its own neighbor."""
        scope = self._kept.scope(queries).narrow(mask, exclude)
        return _radius(scope, self._kept.metric, r, max_neighbors, sort, progress)

    def __getstate__(self) -> dict[str, Any]:
        self._kept.check_unedited()
        return dict(self._arguments)

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Index.__init__(self, **arguments)

    def __repr__(self) -> str:
        return f"Index(points of shape {tuple(self._kept.points.shape)}, metric={self._kept.metric.name!r})"
