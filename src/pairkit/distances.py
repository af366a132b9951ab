"""Distances between every pair of rows."""

from torch import Tensor

from pairkit._arguments import ArrayLike
from pairkit._engine.metrics import find_metric
from pairkit._engine.points import as_points
from pairkit._engine.routing import run
from pairkit._formulas.job import Job

_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


def cdist(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    p: float = 2.0,
    compute_mode: str | None = None,
    *,
    metric: str | None = None,
) -> Tensor:
    """The distance from each row of ``x1`` (..., n, d) to each row of ``x2`` (..., m, d), as (..., n, m).

    Without ``x2``, or with the same tensor twice, the result is exactly symmetric and takes half the work.
    ``p`` in [0, inf] chooses a p-norm, and ``metric`` any other distance by its SciPy name. ``compute_mode``
    takes torch's three strings and changes nothing: every mode is accurate.

    >>> pk.cdist(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
    tensor([[0., 5.],
            [5., 0.]])
    """
    if compute_mode is not None and compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"compute_mode is {compute_mode!r}; it must be one of {', '.join(_COMPUTE_MODES)}")
    found = find_metric(p, metric)
    x1, x2, dtype = as_points(x1, x2)
    return run(Job("dense", found.measure, found.p, (), 0.0, dtype), *found.prepared(x1, x2))


def pdist(input: ArrayLike, p: float = 2.0, *, metric: str | None = None) -> Tensor:
    """The distances between the rows of ``input`` (..., n, d), as (..., n(n-1)/2).

    The order is (0, 1), (0, 2), ..., (n-2, n-1). ``p`` and ``metric`` are as in :func:`cdist`.

    >>> pk.pdist(torch.tensor([[0.0], [1.0], [3.0]]))
    tensor([1., 3., 2.])
    """
    found = find_metric(p, metric)
    points, _, dtype = as_points(input, None, ("input", ""))
    return run(Job("condensed", found.measure, found.p, (), 0.0, dtype), *found.prepared(points, None)).squeeze(-2)
