"""The metrics that users name, each as a measure and a preparation of the points."""

import math
from typing import Any, NamedTuple

from pairkit._arguments import as_number
from pairkit._engine import preparations
from pairkit._engine.preparations import Preparation


class Metric(NamedTuple):
    name: str
    measure: str
    aliases: tuple[str, ...] = ()
    prepare: Preparation | None = None
    takes: str = "w"  # or "V", "VI" or ""
    p: float = 0.0
    # If only one width will do: that, and what the columns are.
    columns: tuple[int, str] | None = None
    # Every metric is symmetric and never negative. The tests hold it to these axioms too.
    zero_for_equal_rows: bool = True
    triangle_inequality: bool = True


def _boolean(name: str, aliases: tuple[str, ...] = (), **axioms: Any) -> Metric:
    return Metric(name, name, aliases, preparations.truth_values, **axioms)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("euclidean", "euclidean", ("euclid", "eu", "e", "l2")),
        Metric("sqeuclidean", "sqeuclidean", ("sqeuclid", "sqe"), triangle_inequality=False),
        Metric("cityblock", "cityblock", ("cblock", "cb", "c", "l1", "manhattan")),
        Metric("chebyshev", "chebyshev", ("chebychev", "cheby", "cheb", "ch")),
        Metric("minkowski", "minkowski", ("mi", "m", "pnorm")),
        Metric("nan_euclidean", "nan_euclidean", takes="", triangle_inequality=False),
        Metric("seuclidean", "euclidean", ("se", "s"), takes="V"),
        Metric("mahalanobis", "euclidean", ("mahal", "mah"), takes="VI"),
        Metric("cosine", "cosine", ("cos",), preparations.directions, triangle_inequality=False),
        Metric("correlation", "cosine", ("co",), preparations.centred_directions, triangle_inequality=False),
        Metric("braycurtis", "braycurtis", triangle_inequality=False),
        Metric("canberra", "canberra"),
        Metric("jensenshannon", "jensenshannon", ("js",), preparations.distributions, takes=""),
        Metric(
            "haversine",
            "arc",
            (),
            preparations.on_the_sphere,
            takes="",
            columns=(2, "latitude and longitude in radians"),
        ),
        Metric("hamming", "hamming", ("matching", "hamm", "ha", "h")),
        _boolean("jaccard", ("jacc", "ja", "j")),
        _boolean("dice", triangle_inequality=False),
        _boolean("rogerstanimoto"),
        _boolean("russellrao", zero_for_equal_rows=False),
        _boolean("sokalsneath"),
        _boolean("yule", triangle_inequality=False),
    )
}
_BY_ANY_NAME = {name: metric for metric in METRICS.values() for name in (metric.name, *metric.aliases)}


def find_metric(p: Any, name: Any = None) -> Metric:
    if name is None and type(p) is float and p == 2:
        return METRICS["euclidean"]  # small calls notice the checks
    if isinstance(p, str):
        raise TypeError(f"p is {p!r}; it must be a number. To name a metric, write metric={p!r}")
    p = as_number("p", p)
    if not p >= 0:
        raise ValueError(f"p is {p}; it must be between 0 and inf")
    if name is None:
        return _p_norm(p)
    metric = _BY_ANY_NAME.get(name.lower()) if isinstance(name, str) else None
    if metric is None:
        raise ValueError(f"metric is {name!r}; the known metrics are {', '.join(sorted(METRICS))}")
    if metric.name == "minkowski":
        return _p_norm(p)
    if p != 2:
        raise ValueError(f"p is {p}, but metric {name!r} takes no p; only 'minkowski' does")
    return metric


def find_norm(p: Any) -> Metric:
    """Takes p below 0 too, where the formula gives no metric but torch's row-wise distance still uses it."""
    p = as_number("p", p)
    if p >= 0:
        return _p_norm(p)
    if not p < 0:
        raise ValueError(f"p is {p}; it must be between -inf and inf")
    return Metric("minkowski", "least" if p == -math.inf else "inverse_minkowski", takes="", p=p)


def _p_norm(p: float) -> Metric:
    if p == 2:
        return METRICS["euclidean"]
    if p == 1:
        return METRICS["cityblock"]
    if p == math.inf:
        return METRICS["chebyshev"]
    return Metric("minkowski", "minkowski" if p else "differing", p=p, triangle_inequality=not 0 < p < 1)
