"""Exact nearest neighbors."""

from typing import Any, NamedTuple

from torch import Tensor

from pairkit._inputs.arguments import ArrayLike, as_number
from pairkit._metrics.catalogue import find_metric
from pairkit._metrics.comparison import compared
from pairkit._search.kept import Kept
from pairkit._search.nearest import search


class Neighbors(NamedTuple):
    """The result of :func:`knn`: ``distances`` and int64 ``indices``, each (..., n, k).

    >>> pk.knn(torch.tensor([[0.0]]), torch.tensor([[5.0], [2.0]]))
    Neighbors(distances=tensor([[2.]]), indices=tensor([[1]]))
    """

    distances: Tensor
    indices: Tensor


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
    progress: bool = False,
) -> Neighbors:
    """The ``k`` rows of ``x2`` (..., m, d) nearest to each row of ``x1`` (..., n, d), without the n × m matrix.

    Returns ``(distances, indices)``, each (..., n, k) and sorted by distance. Equal rows tie, ties go to the lower
    index, and NaN sorts last. Gradients flow through the chosen pairs. Without ``x2``, the rows of ``x1`` are
    searched and none is its own neighbor. ``p``, ``metric``, ``w``, ``V`` and ``VI`` are as in :func:`cdist`.
    ``progress`` shows a bar on long calls.

    >>> pk.knn(torch.tensor([[0.0], [1.0], [3.0]]), k=2).indices
    tensor([[1, 2],
            [0, 2],
            [1, 0]])
    """
    if isinstance(x2, int):
        raise TypeError(f"x2 is {x2}; it must be points or None. To search within x1, write k={x2}")
    sides = compared(find_metric(p, metric), x1, x2, w, V, VI, searching=True)
    return Neighbors(*search(sides, k, with_itself=x2 is None, progress=progress))


class Index:
    """Prepares ``points`` (..., m, d) once, for many searches. The other arguments are as in :func:`cdist`.

    It gives the answers of :func:`knn`. It holds its tensors by reference, and raises ``RuntimeError`` if torch has
    edited one since. It pickles as its arguments.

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

    def knn(self, queries: ArrayLike | None = None, k: int = 1, *, progress: bool = False) -> Neighbors:
        """``knn(queries, points, k)``. Without ``queries`` it is ``knn(points, k=k)``: no row is its own neighbor."""
        if isinstance(queries, int):
            raise TypeError(
                f"queries is {queries}; it must be points or None. To search the set itself, write k={queries}"
            )
        return Neighbors(*self._kept.search(queries, k, progress))

    def __getstate__(self) -> dict[str, Any]:
        self._kept.check_unedited()
        return dict(self._arguments)

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Index.__init__(self, **arguments)

    def __repr__(self) -> str:
        return f"Index(points of shape {tuple(self._kept.points.shape)}, metric={self._kept.metric.name!r})"
