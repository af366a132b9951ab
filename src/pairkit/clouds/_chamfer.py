"""The Chamfer distance, as two searches."""

from torch import Tensor

from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.layout import Layout
from pairkit._meeting import Meeting
from pairkit._metrics.catalogue import find_metric
from pairkit._search.nearest import nearest
from pairkit._search.scope import scope_of
from pairkit.clouds._cloud import Cloud, as_clouds
from pairkit.distances import cdist


def chamfer_distance(x: ArrayLike, y: ArrayLike, *, squared: bool = True) -> Tensor:
    """``meanᵢ minⱼ ‖xᵢ - yⱼ‖² + meanⱼ minᵢ ‖xᵢ - yⱼ‖²`` for ``x`` (..., n, d) and ``y`` (..., m, d), as (...).

    ``squared=False`` takes the distances themselves. Either side may be a :class:`Ragged`, which gives one value a set.
    An empty set gives NaN. It takes O(n + m) memory for each pair of sets, forward and backward: plain points
    that meet a :class:`Ragged` are copied for each of its sets.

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
    scope = scope_of(find_metric(2.0, metric), queries.points, rows.points, None, None, None)
    if queries.layout is not None and rows.layout is not None:
        scope.meeting = Meeting(queries.points, rows.points, _packed(queries.layout), _packed(rows.layout))
    return queries.sums(nearest(scope, 1)[0].squeeze(-1)) / queries.sizes()


def _packed(layout: Layout) -> Layout:
    """The same sets, for results that stay packed."""
    return Layout(layout.shape, None, layout.count, layout.longest, layout.offsets)
