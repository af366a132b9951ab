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
    """The distance from each row of `x1` to each row of `x2`.

    It takes every real-valued call of `torch.cdist`, and the metrics of SciPy's `cdist`.

    Formula:
        ```text
        out[i, j] = (Σ_f w[f] |x1[i, f] − x2[j, f]|^p)^(1/p)     0 < p < inf
        out[i, j] = Σ_f w[f] (1 if x1[i, f] ≠ x2[j, f] else 0)   p = 0
        out[i, j] = max |x1[i, f] − x2[j, f]| over w[f] ≠ 0      p = inf
        ```

        Metrics in the manual has the formula of each named metric.

    Args:
        x1: Points, `(..., n, d)`.
        x2: Points, `(..., m, d)`. `None`, or `x1` itself, pairs `x1` with itself, and the result is then exactly
            symmetric.
        p: The order of the norm, from 0 to inf. With any `metric` but `"minkowski"` it must stay 2.
        compute_mode: One of the three strings that `torch.cdist` takes. It changes nothing: every mode is accurate.
        metric: The name of a metric, such as `"cosine"`, in upper or lower case. The default is the p-norm.
        w: A weight for each feature, `(..., d)`, finite and not negative. The default is 1.
        V: For `"seuclidean"`, the variance of each feature, `(..., d)`, finite and positive. The default is the
            sample variance of the rows of `x1` and `x2` together.
        VI: For `"mahalanobis"`, the inverse covariance, `(..., d, d)`. Its symmetric part must be positive
            semi-definite, so a pseudo-inverse will do. The default is the inverse sample covariance of the rows of
            `x1` and `x2` together.

    Returns:
        The distances, `(..., n, m)`.

    Raises:
        ValueError: If the points are not `(..., n, d)`, differ in width, or have batches that do not broadcast.
        ValueError: If `p` is negative or NaN, `metric` or `compute_mode` is unknown, or the metric does not take the
            `p`, `w`, `V` or `VI` that was given.
        ValueError: If `w`, `V` or `VI` has a wrong shape or an invalid value, or if `VI` must be estimated from at
            most `d` rows or from a singular covariance.
        ValueError: If `"haversine"` gets points that do not have two columns.
        TypeError: If `p` is not a number, or `"bit_hamming"` gets floats or two different dtypes.

    Warns:
        UserWarning: If `"haversine"` gets a latitude of magnitude between π/2 and 360, which is probably in degrees.
            Only eager CPU calls look for this.

    Notes:
        - For one set, only one triangle is computed. The exception is the Euclidean distance with up to 24 features,
          where storing the result is what takes the time.
        - The batch dimensions of `w`, `V` and `VI` are optional. They broadcast with those of the points, and may not
          outnumber them. On a GPU, under `vmap` or while tracing, an invalid value gives NaN instead of an error.
        - A default `V` or `VI` is estimated for each batch entry, and gradients flow through the estimate. `cdist(x)`
          counts each row twice in it, as SciPy's `cdist(x, x)` does, and so differs from `squareform(pdist(x))` by a
          constant factor.
        - NaN or inf in a row spoils that row's pairs, even if it is in a feature of weight 0. It spoils no other pair,
          unless `V` or `VI` is estimated.
        - The result is NaN for `"cosine"` with a zero row, `"correlation"` with a constant row, `"nan_euclidean"` of
          rows with no feature in common, and `"braycurtis"`, `"dice"` or `"sokalsneath"` of two zero rows.
        - `"seuclidean"` without `V` gives NaN for every pair if a feature is constant.
        - `"jensenshannon"` gives inf for a zero row, and for a row with a negative value.
        - 0/0 counts as 0 in `"jaccard"`, in `"yule"` and in a term of `"canberra"`.
        - Apart from those cases, equal rows are at distance exactly 0 in every metric but `"russellrao"` and
          `"negative_dot"`.
        - Where a derivative does not exist, it is 0. That is at coincident points, and at antipodes for
          `"haversine"`; in a coordinate that the two rows share, for p ≤ 1; in a coordinate that is 0, for
          `"canberra"` and `"jensenshannon"`; and in a coordinate that either row lacks, for `"nan_euclidean"`.
        - The gradient in the points is 0 for p = 0, `"hamming"` and the boolean metrics. At p = inf, the features
          that tie for the largest difference share the gradient equally.
        - The gradient in `w` is 0 for p = inf. So is the gradient in a weight of 0, unless p is 0, 1 or 2.

    Examples:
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
    """The distance between each two rows of one set, with each pair listed once.

    It takes every real-valued call of `torch.pdist`, and also batches and the metrics of [`cdist`][pairkit.cdist].
    [`squareform`][pairkit.squareform] turns the result into a matrix.

    Formula:
        ```text
        out[n i − i (i + 1) / 2 + j − i − 1] = distance(input[i], input[j])   for i < j
        ```

        So the pairs come in the order (0, 1), (0, 2), …, (n − 2, n − 1).

    Args:
        input: Points, `(..., n, d)`.
        p: The order of the norm, from 0 to inf. With any `metric` but `"minkowski"` it must stay 2.
        metric: The name of a metric, such as `"cosine"`. The default is the p-norm.
        w: A weight for each feature, `(..., d)`, as in `cdist`.
        V: The variances of `"seuclidean"`, `(..., d)`. The default is estimated from the rows of `input`.
        VI: The inverse covariance of `"mahalanobis"`, `(..., d, d)`. The default is estimated from the rows of `input`.

    Returns:
        The distances, `(..., n(n-1)/2)`.

    Raises:
        ValueError: If `input` is not `(..., n, d)`, or if `cdist` would refuse `p`, `metric`, `w`, `V` or `VI`.
        TypeError: If `p` is not a number, or `"bit_hamming"` gets floats.

    Warns:
        UserWarning: If `"haversine"` gets points that look like degrees, as in `cdist`.

    Notes:
        - Fewer than two rows give an empty result.
        - The notes of `cdist` on degenerate rows and on gradients hold here too.

    Examples:
        >>> pk.pdist(torch.tensor([[0.0], [1.0], [3.0]]))
        tensor([1., 3., 2.])
    """
    if w is None and V is None and VI is None and (result := enter(_condensed, input, None, p, metric)) is not None:
        return result
    points, _, measure, dtype = compared(find_metric(p, metric), input, None, w, V, VI, one_set=True)
    return run(Operation(points, None, ABOVE_DIAGONAL, measure, None, CONDENSED, dtype)).squeeze(-2)
