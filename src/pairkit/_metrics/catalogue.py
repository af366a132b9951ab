"""The metrics that users name, each as a measure and a preparation of the points."""

import math
from typing import Any, NamedTuple

from pairkit._inputs.arguments import as_number
from pairkit._metrics import preparations
from pairkit._metrics.preparations import Preparation
from pairkit._pairs import measures
from pairkit._pairs.measures import Measure


class Metric(NamedTuple):
    name: str
    measure: Measure
    aliases: tuple[str, ...] = ()
    prepare: Preparation | None = None
    takes: str = "w"  # the name of its parameter: "w", "V", "VI", or "" for none
    # For a metric of one width only: that width, and what its columns mean.
    columns: tuple[int, str] | None = None
    # For prepared points that need float64, on a device without it: the measure of their two float32 parts.
    split: measures.Split | None = None
    # For a metric that counts features: the measure of two boolean sets. Unweighted, it reads bytes unconverted.
    of_booleans: Measure | None = None
    reads_bits: bool = False  # whether every bit of an integer is a feature
    # Without weights, the measure with which the native back end searches the points unprepared.
    in_search: Measure | None = None
    # Every metric is symmetric. The tests hold it to these axioms too.
    never_negative: bool = True
    zero_for_equal_rows: bool = True
    triangle_inequality: bool = True

    @property
    def takes_raw_points(self) -> bool:
        """Whether, without a parameter, it is just its measure of the points as they are."""
        counts = self.of_booleans is not None or self.reads_bits
        return self.prepare is None and self.takes in ("w", "") and not counts


def _boolean(measure: Measure, aliases: tuple[str, ...] = (), **axioms: Any) -> Metric:
    return Metric(measure.name, measure, aliases, preparations.truth_values, of_booleans=measure, **axioms)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("euclidean", measures.Euclidean(), ("euclid", "eu", "e", "l2")),
        Metric("sqeuclidean", measures.SquaredEuclidean(), ("sqeuclid", "sqe"), triangle_inequality=False),
        Metric("cityblock", measures.Cityblock(), ("cblock", "cb", "c", "l1", "manhattan")),
        Metric("chebyshev", measures.Chebyshev(), ("chebychev", "cheby", "cheb", "ch")),
        Metric("minkowski", measures.Minkowski(2.0), ("mi", "m", "pnorm")),
        Metric("nan_euclidean", measures.NanEuclidean(), takes="", triangle_inequality=False),
        Metric("seuclidean", measures.Euclidean(), ("se", "s"), takes="V"),
        Metric("mahalanobis", measures.Euclidean(), ("mahal", "mah"), takes="VI", split=measures.SplitEuclidean()),
        Metric(
            "cosine",
            measures.Cosine(),
            ("cos",),
            preparations.directions,
            in_search=measures.CosineOfRows(),
            triangle_inequality=False,
        ),
        Metric("correlation", measures.Cosine(), ("co",), preparations.centred_directions, triangle_inequality=False),
        Metric(
            "negative_dot",
            measures.NegativeDot(),
            takes="",
            never_negative=False,
            zero_for_equal_rows=False,
            triangle_inequality=False,
        ),
        Metric("braycurtis", measures.BrayCurtis(), triangle_inequality=False),
        Metric("canberra", measures.Canberra()),
        Metric("jensenshannon", measures.JensenShannon(), ("js",), preparations.distributions, takes=""),
        Metric(
            "haversine",
            measures.Arc(),
            (),
            preparations.on_the_sphere,
            takes="",
            columns=(2, "latitude and longitude in radians"),
            split=measures.SplitArc(),
        ),
        Metric("hamming", measures.Hamming(), ("matching", "hamm", "ha", "h"), of_booleans=measures.Matching()),
        Metric("bit_hamming", measures.BitHamming(), takes="", reads_bits=True),
        _boolean(measures.Jaccard(), ("jacc", "ja", "j")),
        _boolean(measures.Dice(), triangle_inequality=False),
        _boolean(measures.RogersTanimoto()),
        _boolean(measures.RussellRao(), zero_for_equal_rows=False),
        _boolean(measures.SokalSneath()),
        _boolean(measures.Yule(), triangle_inequality=False),
    )
}
_BY_ANY_NAME = {name: metric for metric in METRICS.values() for name in (metric.name, *metric.aliases)}

# Other libraries' names for a similarity, whose largest values are the nearest.
_PRODUCT_NAMES = ("dot", "ip", "inner_product")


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
        if isinstance(name, str) and name.lower() in _PRODUCT_NAMES:
            raise ValueError(f"metric is {name!r}; write 'negative_dot', whose least values are the largest products")
        raise ValueError(f"metric is {name!r}; the known metrics are {', '.join(sorted(METRICS))}")
    if metric.name == "minkowski":
        return _p_norm(p)
    if p != 2:
        raise ValueError(f"p is {p}, but metric {name!r} takes no p; only 'minkowski' does")
    return metric


def find_norm(p: float) -> Measure:
    """Takes p below 0 too, where the formula gives no metric but torch's row-wise distance still uses it."""
    if p >= 0:
        return _p_norm(p).measure
    if not p < 0:
        raise ValueError(f"p is {p}; it must be between -inf and inf")
    return measures.Least() if p == -math.inf else measures.InverseMinkowski(p)


def _p_norm(p: float) -> Metric:
    if p == 2:
        return METRICS["euclidean"]
    if p == 1:
        return METRICS["cityblock"]
    if p == math.inf:
        return METRICS["chebyshev"]
    return Metric("minkowski", measures.Minkowski(p) if p else measures.Differing(), triangle_inequality=not 0 < p < 1)
