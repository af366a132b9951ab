"""scikit-learn's neighbor transformers, on pairkit's exact searches. It needs pairkit's ``sklearn`` extra."""

import math
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from pairkit._inputs.arguments import as_integer, as_number, as_tensor
from pairkit._metrics.catalogue import METRICS, Metric, find_metric
from pairkit.neighbors import Index, RadiusNeighbors

__all__ = ["KNeighborsTransformer", "RadiusNeighborsTransformer"]

_Array: TypeAlias = NDArray[Any]
_Graph: TypeAlias = csr_matrix | csr_array

# "p" and "infinity" are the names in scikit-learn's trees, whose "sokalmichener" has the formula of "rogerstanimoto".
_RENAMED = {
    "infinity": "chebyshev",
    "sokalmichener": "rogerstanimoto",
    **dict.fromkeys(("p", *METRICS["minkowski"].aliases), "minkowski"),
}
_NORM_NAMES = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
# For any other metric, scikit-learn gives float64 whatever the points' dtype.
_GIVE_FLOAT32 = ("cosine", "nan_euclidean")


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    mode: str
    metric: str
    p: float | None
    metric_params: dict[str, Any] | None

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Prepares a copy of ``X`` (m, d) for searches. A read-only memory map is not copied."""
        before = dict(self.__dict__)
        try:
            self._fit(X)
        except BaseException:
            # Even validate_data sets attributes, which must not be left beside the last fit's index.
            self.__dict__.clear()
            self.__dict__.update(before)
            raise
        return self

    def _fit(self, X: ArrayLike) -> None:
        _is_distance(self.mode)
        self._check_reach()
        name, parameters = _name_of(self.metric), dict(self.metric_params or {})
        p = parameters.pop("p", self.p)
        if name != "minkowski":
            p = 2.0  # scikit-learn ignores it there
        self._metric = find_metric(p, name)
        missing = parameters.pop("missing_values", math.nan) if name == "nan_euclidean" else math.nan
        self._missing = as_number("missing_values", missing)
        arrays = _arrays(self._metric, parameters)
        # Any other read-only array may be the view of one that is written to, as a data frame's is.
        is_fixed = isinstance(X, np.memmap) and X.mode == "r"
        points = self._points(X, reset=True, copy=not is_fixed)
        if self._metric.name == "cosine" and arrays:
            # Checked without the added column, so that an error names the caller's shapes.
            Index(points[:1, :-1], metric=name, w=_on_cpu("w", arrays["w"]))
            arrays["w"] = np.append(arrays["w"], 1)
        self._index = Index(points, p=p, metric=name, **{key: _on_cpu(key, array) for key, array in arrays.items()})
        self.n_samples_fit_ = self._n_features_out = len(points)
        self.effective_metric_, self.effective_metric_params_ = self.metric, dict(self.metric_params or {})
        if self.metric == "minkowski":
            if p in _NORM_NAMES and not arrays:
                self.effective_metric_, self.effective_metric_params_ = _NORM_NAMES[p], {}
            else:
                self.effective_metric_params_ = {"p": p, "w": parameters.get("w")}

    def _check_reach(self) -> None:
        """Checks ``n_neighbors`` or ``radius``."""
        raise NotImplementedError

    def _points(self, X: ArrayLike, reset: bool, copy: bool = False) -> Tensor:
        # A ratio of counts often equals the radius, and must then round as that does.
        floats = [np.float64] if self._metric.of_booleans else [np.float64, np.float32]
        is_cosine = self._metric.name == "cosine"
        points = validate_data(
            self,
            X,
            reset=reset,
            dtype="numeric" if self._metric.reads_bits else floats,
            order="C",
            copy=copy and not is_cosine,
            ensure_all_finite="allow-nan" if self._metric.name == "nan_euclidean" else True,
        )
        if not math.isnan(self._missing):
            points = np.where(points == self._missing, np.nan, points)
        # In scikit-learn a zero row is at a right angle to the others, so it gets a direction of its own.
        return _on_cpu("X", np.column_stack([points, ~points.any(axis=1)]) if is_cosine else points)

    def _queries(self, X: ArrayLike | None) -> Tensor | None:
        check_is_fitted(self)
        return None if X is None else self._points(X, reset=False)

    def _values(self, distances: Tensor) -> _Array:
        return (distances if self._metric.name in _GIVE_FLOAT32 else distances.double()).numpy(force=True)

    def _graph(self, distances: _Array | None, indices: _Array, offsets: _Array) -> _Graph:
        values = np.ones(indices.size) if distances is None else distances.ravel()
        graph = csr_array((values, indices.ravel(), offsets), shape=(len(offsets) - 1, self.n_samples_fit_))
        return graph if get_config().get("sparse_interface") == "sparray" else csr_matrix(graph)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_index")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags


class KNeighborsTransformer(_Transformer):
    """Turns rows into the sparse graph of their nearest fitted rows, as scikit-learn's class of this name does.

    In ``mode="distance"`` a row has ``n_neighbors + 1`` distances, nearest first, since a fitted row finds itself. In
    ``"connectivity"`` it has ``n_neighbors`` ones. ``metric`` and ``p`` are as in :func:`pairkit.cdist`, and
    ``metric_params`` holds ``w``, ``V``, ``VI`` or ``missing_values``. ``algorithm``, ``leaf_size`` and ``n_jobs``
    change nothing.

    >>> from pairkit.sklearn import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0.0], [1.0], [3.0]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.mode, self.n_neighbors = mode, n_neighbors
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs

    def transform(self, X: ArrayLike) -> _Graph:
        """The (n, m) CSR graph from the rows of ``X`` to the fitted ones."""
        return self.kneighbors_graph(X, self.n_neighbors + _is_distance(self.mode), self.mode)

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[_Array, _Array] | _Array:
        """Distances and indices, each (n, n_neighbors). Without ``X``, each fitted row searches the others."""
        queries, k = self._queries(X), self._count(n_neighbors)
        if k > (most := self.n_samples_fit_ - (X is None)):
            raise ValueError(
                f"n_neighbors asks for {k} rows, but n_samples_fit = {self.n_samples_fit_} leaves {most} to find; "
                "in mode 'distance', transform asks for n_neighbors + 1"
            )
        found = self._index.knn(queries, k)
        indices = found.indices.numpy(force=True)
        return (self._values(found.distances), indices) if return_distance else indices

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> _Graph:
        """:meth:`kneighbors` as an (n, m) CSR graph, of ones or of distances."""
        is_distance = _is_distance(mode)
        distances, indices = self.kneighbors(X, n_neighbors)
        return self._graph(distances if is_distance else None, indices, np.arange(len(indices) + 1) * indices.shape[1])

    def _check_reach(self) -> None:
        self._count(None)

    def _count(self, n_neighbors: int | None) -> int:
        if (k := as_integer("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)) < 1:
            raise ValueError(f"n_neighbors is {k}; it must be at least 1")
        return k


class RadiusNeighborsTransformer(_Transformer):
    """Turns rows into the sparse graph of the fitted rows within ``radius``, as scikit-learn's class of this name does.

    A row at exactly ``radius`` is included, and a fitted row finds itself. In ``mode="distance"`` a row holds
    distances, nearest first, and in ``"connectivity"`` ones. The rest is as in :class:`KNeighborsTransformer`.

    >>> from pairkit.sklearn import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=1, mode="connectivity").fit_transform([[0.0], [1.0], [3.0]]).toarray()
    array([[1., 1., 0.],
           [1., 1., 0.],
           [0., 0., 1.]])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.mode, self.radius = mode, radius
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs

    def transform(self, X: ArrayLike) -> _Graph:
        """The (n, m) CSR graph from the rows of ``X`` to the fitted ones."""
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)

    def radius_neighbors(
        self,
        X: ArrayLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[_Array, _Array] | _Array:
        """Distances and indices, each an object array of n arrays. Without ``X``, each fitted row searches the others.

        ``radius`` is a number, or one for each query.
        """
        found = self._within(X, radius, sort_results)
        offsets = found.offsets.tolist()
        indices = _split(found.indices.numpy(force=True), offsets)
        return (_split(self._values(found.distances), offsets), indices) if return_distance else indices

    def radius_neighbors_graph(
        self,
        X: ArrayLike | None = None,
        radius: ArrayLike | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> _Graph:
        """:meth:`radius_neighbors` as an (n, m) CSR graph, of ones or of distances. Only distances are sorted."""
        is_distance = _is_distance(mode)
        found = self._within(X, radius, sort_results and is_distance)
        distances = self._values(found.distances) if is_distance else None
        return self._graph(distances, found.indices.numpy(force=True), found.offsets.numpy(force=True))

    def _check_reach(self) -> None:
        if not as_number("radius", self.radius) >= 0 and self.metric != "negative_dot":
            raise ValueError(f"radius is {self.radius}; it must not be negative or NaN")

    def _within(self, X: ArrayLike | None, radius: ArrayLike | None, sort: bool) -> RadiusNeighbors:
        queries = self._queries(X)
        radii = np.asarray(self.radius if radius is None else radius, dtype=np.float64)
        if radii.ndim == 0:
            # A number would be rounded to float32 points' dtype, and then admit distances above it.
            radii = np.full(self.n_samples_fit_ if queries is None else len(queries), radii)
        return self._index.radius(queries, r=_on_cpu("radius", radii), sort=sort)


def _on_cpu(name: str, array: _Array) -> Tensor:
    """An array would go to torch's default device."""
    return as_tensor(name, array, torch.device("cpu"))


def _is_distance(mode: str) -> bool:
    if mode not in ("distance", "connectivity"):
        raise ValueError(f"mode is {mode!r}; it must be 'distance' or 'connectivity'")
    return mode == "distance"


def _name_of(metric: object) -> str:
    if not isinstance(metric, str) or metric == "precomputed":
        raise ValueError(
            f"metric is {metric!r}, but pairkit computes distances from points by a metric's name; "
            "pass a name, or use the class in sklearn.neighbors"
        )
    return _RENAMED.get(metric.lower(), metric.lower())


def _arrays(metric: Metric, parameters: dict[str, Any]) -> dict[str, _Array]:
    """Copies of ``w``, ``V`` or ``VI``."""
    arrays = {name: np.array(value) for name, value in parameters.items() if value is not None}
    if metric.takes == "VI" and arrays.keys() == {"V"}:
        # scikit-learn takes the covariance too.
        arrays = {"VI": np.linalg.inv(arrays["V"])}
    if unknown := sorted(arrays.keys() - {metric.takes}):
        accepted = f"only {metric.takes}" if metric.takes else "no parameter"
        raise ValueError(f"metric_params has {', '.join(unknown)}, but metric {metric.name!r} takes {accepted}")
    if metric.takes in ("V", "VI") and not arrays:
        # An estimate would pool the queries in, so a row's neighbors would depend on the rows beside it.
        usual = "X.var(axis=0, ddof=1)" if metric.takes == "V" else "np.linalg.pinv(np.cov(X.T))"
        raise ValueError(f"metric {metric.name!r} needs metric_params, such as {{{metric.takes!r}: {usual}}}")
    return arrays


def _split(flat: _Array, offsets: list[int]) -> _Array:
    # np.array would make a matrix of rows that are equally long.
    return np.fromiter((flat[start:stop] for start, stop in pairwise(offsets)), object, len(offsets) - 1)
