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
    """The result of [`knn`][pairkit.knn], a named tuple.

    Attributes:
        distances: Each query's distances, nearest first, `(..., n, k)`. A missing neighbor has inf.
        indices: The rows at those distances, int64, `(..., n, k)`. A missing neighbor has -1.

    Examples:
        >>> pk.knn(torch.tensor([[0.0]]), torch.tensor([[5.0], [2.0]]))
        Neighbors(distances=tensor([[2.]]), indices=tensor([[1]]))
    """

    distances: Tensor
    indices: Tensor

    def edge_index(self) -> Tensor:
        """The neighbors as the edges of a graph, in PyTorch Geometric's form.

        Returns:
            int64, `(2, E)`: the neighbors in row 0, and their queries in row 1. Missing neighbors are left out.

        Raises:
            ValueError: If the result has batch dimensions. Flatten such points, and pass `Ragged(points, batch=batch)`.

        Notes:
            - Make both sides flat. If flat queries searched padded sets, the neighbors still count within their sets.

        Examples:
            >>> pk.knn(torch.tensor([[0.0], [1.0], [3.0]])).edge_index()
            tensor([[1, 0, 1],
                    [0, 1, 2]])
        """
        if self.indices.ndim != 2:
            raise ValueError(_BATCHED_GRAPH)
        queries, ranks = (self.indices >= 0).nonzero(as_tuple=True)
        return torch.stack([self.indices[queries, ranks], queries])


class _RadiusFields(NamedTuple):
    distances: Tensor
    indices: Tensor
    offsets: Tensor


class RadiusNeighbors(_RadiusFields):
    """The result of [`radius`][pairkit.radius], a named tuple that holds the queries' lists one after another.

    Query i, counted across batches, owns `offsets[i]:offsets[i + 1]` of `distances` and `indices`.

    Attributes:
        distances: The distances of all E pairs that were found, `(E,)`.
        indices: The row that each pair found, int64, `(E,)`.
        offsets: Where each query's list starts, followed by E, int64. `offsets.diff()` counts the neighbors.

    Examples:
        >>> pk.radius(torch.tensor([[0.0], [1.0], [5.0]]), r=2)
        RadiusNeighbors(distances=tensor([1., 1.]), indices=tensor([1, 0]), offsets=tensor([0, 1, 2, 2]))
    """

    # The flat fields do not show whether the points had batch dimensions.
    _is_batched = False

    def edge_index(self) -> Tensor:
        """The neighbors as the edges of a graph, in PyTorch Geometric's form.

        Returns:
            int64, `(2, E)`: the neighbors in row 0, and their queries in row 1.

        Raises:
            ValueError: If the points had batch dimensions. Flatten them, and pass `Ragged(points, batch=batch)`.

        Examples:
            >>> pk.radius(torch.tensor([[0.0], [1.0], [5.0]]), r=2).edge_index()
            tensor([[1, 0],
                    [0, 1]])
        """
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
    """The `k` rows of `x2` that are nearest to each row of `x1`.

    The search is exact, and never builds the n × m matrix. The distances are differentiable.

    Formula:
        ```text
        distances, indices = cdist(x1, x2).topk(k, largest=False)
        ```

    Args:
        x1: The queries, `(..., n, d)`, or a [`Ragged`][pairkit.Ragged].
        x2: The rows to search, `(..., m, d)`, or a `Ragged`. With `None`, each row of `x1` searches the other rows
            of `x1`. With `x1` passed twice, a row can find itself.
        k: How many neighbors each query gets, from 1 to the number of candidates. With `mask`, `exclude` or a
            `Ragged` it may be more.
        p: The order of the norm, as in [`cdist`][pairkit.cdist].
        metric: A metric's name, as in `cdist`. `"negative_dot"` finds the largest inner products.
        w: The features' weights, as in `cdist`.
        V: The variances of `"seuclidean"`, as in `cdist`.
        VI: The inverse covariance of `"mahalanobis"`, as in `cdist`.
        mask: Boolean, `(..., m)`. Only the rows where it is true can be found.
        exclude: A pair of label vectors, `(..., n)` and `(..., m)`, or one vector if `x2` is `None`. A query never
            finds a row that has its own label.
        progress: Whether long calls show a bar. It needs `tqdm`.

    Returns:
        `(distances, indices)`, each `(..., n, k)`, nearest first.

    Raises:
        ValueError: If `k` is out of range, a shape does not fit, or `cdist` would refuse the metric or its parameters.
        TypeError: If `k` is not an integer, `x2` is one (write `k=`), `mask` is not boolean, or `exclude` is not a pair
            although `x2` is given. Also if only one of its two vectors holds strings.
        ImportError: If `progress` is true and `tqdm` is not installed.

    Notes:
        - Equal rows tie, and ties go to the lower index. NaN sorts last, after inf.
        - Rows are ranked in the dtype that distances are computed in: float32 for half types, and float64 for wide
          integers. Two distances that differ there keep their true order, even if they round to the same result.
        - Where `mask`, `exclude` or a `Ragged` leaves a query fewer than `k` rows, the rest of its result is index -1
          and distance inf, with no gradient.
        - The batch dimensions of `mask` and `exclude` broadcast to those of the points. A `V` or `VI` that is
          estimated from the points still counts the rows that they leave out.
        - Labels are integers, floats or strings, and `1` differs from `"1"`. NaN equals no label, and neither does
          None or NA among strings.
        - Gradients reach both sets of points and `w`, `V` or `VI`, through the chosen pairs only. Backward does not
          search again.
        - A row that is in no chosen pair, or only in pairs that the loss masks, gets a gradient of 0 and spoils no
          other gradient, even if it is degenerate or holds NaN. The exception is a `V` or `VI` that is estimated.

    Examples:
        >>> points = torch.tensor([[0.0], [1.0], [3.0]])
        >>> pk.knn(torch.tensor([[2.5]]), points, k=2)
        Neighbors(distances=tensor([[0.5000, 1.5000]]), indices=tensor([[2, 1]]))
        >>> pk.knn(points, k=2, exclude=["a", "a", "b"]).indices
        tensor([[ 2, -1],
                [ 2, -1],
                [ 1,  0]])
        >>> pk.knn([[0.0]], torch.tensor([[2.0], [torch.nan], [1.0], [2.0]]), k=4).indices
        tensor([[2, 0, 3, 1]])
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
    """The rows of `x2` that lie within a distance `r` of each row of `x1`.

    The search is exact, and never builds the n × m matrix. The distances are differentiable.

    Formula:
        ```text
        neighbors of query i = { j : distance(x1[i], x2[j]) <= r[i] }
        ```

    Args:
        x1: The queries, `(..., n, d)`, or a [`Ragged`][pairkit.Ragged].
        x2: The rows to search, `(..., m, d)`, or a `Ragged`. With `None`, each row of `x1` searches the other rows.
        r: The radius: a number, or one for each query, `(..., n)`. Only `"negative_dot"` takes a negative one.
        max_neighbors: If given, each query keeps at most so many rows, the nearest.
        sort: Whether each query's rows come nearest first, as in [`knn`][pairkit.knn]. Otherwise their indices rise.
        p: The order of the norm, as in [`cdist`][pairkit.cdist].
        metric: A metric's name, as in `cdist`.
        w: The features' weights, as in `cdist`.
        V: The variances of `"seuclidean"`, as in `cdist`.
        VI: The inverse covariance of `"mahalanobis"`, as in `cdist`.
        mask: Boolean, `(..., m)`. Only the rows where it is true can be found.
        exclude: Labels, as in `knn`. A query never finds a row that has its own label.
        progress: Whether long calls show a bar. It needs `tqdm`.

    Returns:
        Flat `(distances, indices, offsets)`. Query i, counted across batches, owns `offsets[i]:offsets[i + 1]`.

    Raises:
        ValueError: If a radius is NaN or negative, `max_neighbors` is negative, a shape does not fit, or `cdist` would
            refuse the metric or its parameters. Also under `vmap` and for meta tensors.
        TypeError: If `r` is `None`, `max_neighbors` is not an integer, or `knn` would refuse `mask` or `exclude`.
        MemoryError: If the result is too large for the device's memory. See Limits in the manual.
        ImportError: If `progress` is true and `tqdm` is not installed.

    Notes:
        - A pair is found exactly when its returned distance is `<= r`. As in torch's `<=`, Python numbers are first
          rounded to the distances' dtype. A distance that is NaN is within no radius.
        - Ties, filters and gradients follow the notes of `knn`. `r` gets no gradient.

    Examples:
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
    """One set of points, prepared once for many searches.

    It gives the answers of [`knn`][pairkit.knn] and [`radius`][pairkit.radius], bit for bit.

    Args:
        points: The rows to search, `(..., m, d)`. They are held by reference, as are `w`, `V` and `VI`.
        p: The order of the norm, as in [`cdist`][pairkit.cdist].
        metric: A metric's name, as in `cdist`.
        w: The features' weights, as in `cdist`.
        V: The variances of `"seuclidean"`, as in `cdist`.
        VI: The inverse covariance of `"mahalanobis"`, as in `cdist`.

    Raises:
        ValueError: If `points` has fewer than two dimensions, or `cdist` would refuse the metric or its parameters.
        TypeError: If `points` is a `Ragged`.

    Notes:
        - Make a new `Index` after changing its tensors. If torch has edited one in place, searching or pickling raises
          `RuntimeError`.
        - Torch does not count a write through NumPy, `.data` or a fused optimiser as an edit. So on the CPU the
          `Index` also compares about 32 of the values, which can miss such a write to a few rows.
        - A tensor that was made in inference mode is copied, as torch counts no edits of those.
        - Gradients reach the points and `w`, as in `knn`.
        - Several threads may search it at once.
        - It pickles as its arguments, and prepares again when it is loaded.
        - A few searches cannot use what was prepared. See Limits in the manual.

    Examples:
        >>> index = pk.Index(torch.tensor([[0.0], [1.0], [3.0]]))
        >>> index.knn(torch.tensor([[2.5]]), k=2).indices
        tensor([[2, 1]])
        >>> index.radius(torch.tensor([[0.5]]), r=1).indices
        tensor([0, 1])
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
        """The `k` points that are nearest to each query.

        Formula:
            ```text
            Index(points).knn(queries, k) = knn(queries, points, k)
            Index(points).knn(k=k)        = knn(points, k=k)
            ```

        Args:
            queries: `(..., n, d)`. With `None`, each of the points searches the others.
            k: How many neighbors each query gets.
            mask: Boolean, `(..., m)`. Only the points where it is true can be found.
            exclude: Labels, as in [`knn`][pairkit.knn]. A query never finds a point that has its own label.
            progress: Whether long calls show a bar. It needs `tqdm`.

        Returns:
            `(distances, indices)`, each `(..., n, k)`, nearest first.

        Raises:
            RuntimeError: If a tensor of the `Index` was edited in place.
            ValueError: As `knn` does.
            TypeError: As `knn` does, and if `queries` is a `Ragged`.
        """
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
        """The points that lie within a distance `r` of each query.

        Formula:
            ```text
            Index(points).radius(queries, r=r) = radius(queries, points, r=r)
            Index(points).radius(r=r)          = radius(points, r=r)
            ```

        Args:
            queries: `(..., n, d)`. With `None`, each of the points searches the others.
            r: The radius: a number, or one for each query, `(..., n)`.
            max_neighbors: If given, each query keeps at most so many points, the nearest.
            sort: Whether each query's points come nearest first. Otherwise their indices rise.
            mask: Boolean, `(..., m)`. Only the points where it is true can be found.
            exclude: Labels, as in [`knn`][pairkit.knn]. A query never finds a point that has its own label.
            progress: Whether long calls show a bar. It needs `tqdm`.

        Returns:
            Flat `(distances, indices, offsets)`, as from [`radius`][pairkit.radius].

        Raises:
            RuntimeError: If a tensor of the `Index` was edited in place.
            ValueError: As `radius` does.
            TypeError: As `radius` does, and if `queries` is a `Ragged`.
            MemoryError: If the result is too large for the device's memory. See Limits in the manual.
        """
        scope = self._kept.scope(queries).narrow(mask, exclude)
        return _radius(scope, self._kept.metric, r, max_neighbors, sort, progress)

    def __getstate__(self) -> dict[str, Any]:
        self._kept.check_unedited()
        return dict(self._arguments)

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Index.__init__(self, **arguments)

    def __repr__(self) -> str:
        return f"Index(points of shape {tuple(self._kept.points.shape)}, metric={self._kept.metric.name!r})"
