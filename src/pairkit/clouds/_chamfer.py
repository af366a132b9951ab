"""The Chamfer distance, as two searches."""

from torch import Tensor

from pairkit._inputs.arguments import ArrayLike
from pairkit._metrics.catalogue import find_metric
from pairkit._metrics.comparison import compared
from pairkit._search.nearest import nearest_packed
from pairkit._search.scope import Scope
from pairkit.clouds._cloud import Cloud, as_clouds
from pairkit.distances import cdist


def chamfer_distance(x: ArrayLike, y: ArrayLike, *, squared: bool = True) -> Tensor:
    """The Chamfer distance: how far the points of each cloud are, on average, from the nearest point of the other.

    It is two exact [`knn`][pairkit.knn] searches, and is differentiable in both clouds.

    Formula:
        ```text
        mean_i min_j ‖x[i] − y[j]‖² + mean_j min_i ‖x[i] − y[j]‖²
        ```

    Args:
        x: Points, `(..., n, d)`, or a [`Ragged`][pairkit.Ragged].
        y: Points, `(..., m, d)`, or a `Ragged`.
        squared: Whether to square the distances. Without squares, the gradient at coincident points is 0.

    Returns:
        One value for each pair of sets, `(...)`.

    Raises:
        ValueError: If the widths, the batch dimensions or the numbers of sets do not fit.
        TypeError: If `y` is `None`.

    Notes:
        - If several points are equally near, the one with the lowest index gets the gradient.
        - If either set of a pair is empty, the value is NaN and the gradient is 0.
        - If a set holds NaN, its value is NaN. Its gradient may be NaN too, unless the loss masks that value, as
          `nanmean` does. Other sets are not affected.

    Examples:
        >>> pk.chamfer_distance(torch.tensor([[0.0], [3.0]]), torch.tensor([[1.0]]))
        tensor(3.5000)
    """
    first, second, dtype = as_clouds(x, y)
    metric = "sqeuclidean" if squared else "euclidean"
    if first.layout is None and (first.points.shape[-2] == 0 or second.points.shape[-2] == 0):
        # There is nothing to search. This has the batch's shape, and gradients of 0.
        return (cdist(first.points, second.points).sum((-2, -1)) / 0).to(dtype)
    return (_mean_gap(first, second, metric) + _mean_gap(second, first, metric)).to(dtype)


def _mean_gap(queries: Cloud, rows: Cloud, metric: str) -> Tensor:
    """The mean distance from a query to its nearest row, for each set."""
    sides = compared(find_metric(2.0, metric), queries.points, rows.points, None, None, None, searching=True)
    distances, _ = nearest_packed(Scope(sides, with_itself=False, meeting=queries.meeting_with(rows)), 1)
    return queries.sums(distances.squeeze(-1)) / queries.sizes()
