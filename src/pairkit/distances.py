"""Distances between every pair of rows."""

from torch import Tensor

from pairkit._engine.entry import Outline, enter, recipe
from pairkit._engine.request import run
from pairkit._inputs.arguments import ArrayLike
from pairkit._metrics.catalogue import find_metric
from pairkit._metrics.comparison import compared
from pairkit._pairs.operation import Operation
from pairkit._pairs.pairsets import ABOVE_DIAGONAL, ALL
from pairkit._pairs.reductions import CONDENSED, DENSE

_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


@recipe
def _all_pairs(p: float, name: str | None) -> Outline | None:
    metric = find_metric(p, name)
    return Outline(ALL, metric.measure, None, DENSE) if metric.takes_raw_points else None


@recipe
def _condensed(p: float, name: str | None) -> Outline | None:
    metric = find_metric(p, name)
    return Outline(ABOVE_DIAGONAL, metric.measure, None, CONDENSED, dropped=1) if metric.takes_raw_points else None


def cdist(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    p: float = 2.0,
    compute_mode: str | None = None,
    *,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
) -> Tensor:
    """The distance from each row of ``x1`` (..., n, d) to each row of ``x2`` (..., m, d), as (..., n, m).

    Without ``x2``, or with the same tensor twice, the result is exactly symmetric and takes half the work.
    ``p`` in [0, inf] chooses a p-norm, and ``metric`` any other distance by its name in SciPy or
    scikit-learn. As in SciPy, ``w`` (..., d) weighs the features, ``V`` (..., d) holds the variances of
    ``"seuclidean"``, and ``VI`` (..., d, d) the inverse covariance of ``"mahalanobis"``; the last two default to
    those of the pooled rows. ``compute_mode`` takes torch's three strings and changes nothing: every mode is
    accurate.

    >>> pk.cdist(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
    tensor([[0., 5.],
            [5., 0.]])
    >>> pk.cdist(torch.tensor([[1, 1, 0]]), torch.tensor([[1, 0, 1]]), metric="jaccard", w=[2, 1, 1])
    tensor([[0.5000]])
    """
    if compute_mode is not None and compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"compute_mode is {compute_mode!r}; it must be one of {', '.join(_COMPUTE_MODES)}")
    if w is None and V is None and VI is None and (result := enter(_all_pairs, x1, x2, p, metric)) is not None:
        return result
    first, second, measure, dtype = compared(find_metric(p, metric), x1, x2, w, V, VI)
    return run(Operation(first, second, ALL, measure, None, DENSE, dtype))


def pdist(
    input: ArrayLike,
    p: float = 2.0,
    *,
    metric: str | None = None,
    w: ArrayLike | None = None,
    V: ArrayLike | None = None,
    VI: ArrayLike | None = None,
) -> Tensor:
    """The distances between the rows of ``input`` (..., n, d), as (..., n(n-1)/2).

    The order is (0, 1), (0, 2), ..., (n-2, n-1). The other arguments are as in :func:`cdist`.

    >>> pk.pdist(torch.tensor([[0.0], [1.0], [3.0]]))
    tensor([1., 3., 2.])
    """
    if w is None and V is None and VI is None and (result := enter(_condensed, input, None, p, metric)) is not None:
        return result
    points, _, measure, dtype = compared(find_metric(p, metric), input, None, w, V, VI, one_set=True)
    return run(Operation(points, None, ABOVE_DIAGONAL, measure, None, CONDENSED, dtype)).squeeze(-2)
