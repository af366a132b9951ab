"""The metrics that users name, each as a measure and a preparation of the points."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from pairkit._arguments import as_number
from pairkit._engine.points import check_storage, computing_dtype
from pairkit._formulas.measures import unit_vectors


class Metric(NamedTuple):
    measure: str
    p: float = 0.0
    # Applied to each set of points, in the type that is computed in.
    prepare: Callable[[Tensor], Tensor] | None = None

    def prepared(self, x1: Tensor, x2: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.prepare is None:
            return x1, x2
        check_storage(x1, x2)
        dtype = computing_dtype(x1, x2)
        return self.prepare(x1.to(dtype)), None if x2 is None else self.prepare(x2.to(dtype))


METRICS = {
    "euclidean": Metric("euclidean"),
    "sqeuclidean": Metric("sqeuclidean"),
    "cityblock": Metric("cityblock"),
    "chebyshev": Metric("chebyshev"),
    "minkowski": Metric("minkowski"),
    "cosine": Metric("cosine", prepare=unit_vectors),
}


def find_metric(p: Any, name: Any = None) -> Metric:
    if isinstance(p, str):
        raise TypeError(f"p is {p!r}; it must be a number. To name a metric, write metric={p!r}")
    p = as_number("p", p)
    if not p >= 0:
        raise ValueError(f"p is {p}; it must be between 0 and inf")
    if name is None or name == "minkowski":
        return _p_norm(p)
    if not isinstance(name, str) or name not in METRICS:
        raise ValueError(f"metric is {name!r}; the known metrics are {', '.join(sorted(METRICS))}")
    if p != 2:
        raise ValueError(f"p is {p}, but metric {name!r} takes no p; only 'minkowski' does")
    return METRICS[name]


def _p_norm(p: float) -> Metric:
    if p == 2:
        return METRICS["euclidean"]
    if p == 1:
        return METRICS["cityblock"]
    if p == math.inf:
        return METRICS["chebyshev"]
    return Metric("differing") if p == 0 else Metric("minkowski", p)
