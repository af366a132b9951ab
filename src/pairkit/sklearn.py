"""scikit-learn's neighbor transformers, on pairkit's exact searches. It needs pairkit's `sklearn` extra."""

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
        """Checks the parameters, and prepares the rows of `X` for searches.

        Args:
            X: The rows to search, dense, `(m, d)`.
            y: Ignored.

        Returns:
            The transformer itself.

        Raises:
            ValueError: If a parameter is out of range, `metric` is unknown, a function or `"precomputed"`, or
                `metric_params` does not suit it. Also if `X` holds inf, or NaN under any metric but `"nan_euclidean"`.
            TypeError: If `X` is sparse (call `.toarray()`), or a numeric parameter has the wrong type.

        Notes:
            - `X` is copied, so editing it afterwards changes nothing.
            - A read-only memory map of C-ordered floats is used in place, unless the metric is `"cosine"`, needs
              another dtype or has `missing_values`.
            - A `fit` that raises leaves the transformer as it was.
        """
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
        self._check_neighborhood()
        name, parameters = _name_of(self.metric), dict(self.metric_params or {})
        p = parameters.pop("p", self.p)
        if name != "minkowski":
            p = 2.0  # scikit-learn ignores it there
        self._metric_arguments = p, name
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

    @property
    def _metric(self) -> Metric:
        # Not kept, so that a pickle names no private class.
        return find_metric(*self._metric_arguments)

    def _check_neighborhood(self) -> None:
        """Checks `n_neighbors` or `radius`."""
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

    Formula:
        ```text
        "distance":      graph[i, j] = distance(X[i], fitted[j])  for the n_neighbors + 1 nearest j
        "connectivity":  graph[i, j] = 1                          for the n_neighbors nearest j
        ```

    Args:
        mode: `"distance"` or `"connectivity"`: what `transform` stores.
        n_neighbors: How many neighbors a row gets. `"distance"` stores one more, since a fitted row finds itself.
        algorithm: Ignored.
        leaf_size: Ignored.
        metric: The name of any metric of [`cdist`][pairkit.cdist], or `"sokalmichener"`, which is `"rogerstanimoto"`.
            `"infinity"` is `"chebyshev"`, and `"p"` is `"minkowski"`.
        p: The order of `"minkowski"`. Other metrics ignore it.
        metric_params: A dict with `w`, `V`, `VI`, `p`, or for `"nan_euclidean"`, `missing_values`. As in scikit-learn,
            `"seuclidean"` needs `V`, and `"mahalanobis"` needs `VI` or the covariance `V`.
        n_jobs: Ignored. Threads follow `torch.get_num_threads()`.

    Attributes:
        n_samples_fit_: The number of fitted rows, m.
        n_features_in_: Their width, d.
        effective_metric_: The metric's name. For `"minkowski"` without weights, p = 1, 2 and inf have their own names.
        effective_metric_params_: The parameters that go with that name.

    Raises:
        ValueError: From `fit`, which is where the parameters are checked.

    Notes:
        - Distances are stored nearest first, and a distance of 0 is stored too. Ties go to the lower index.
        - A graph is a `csr_matrix` or a `csr_array`, as scikit-learn's `sparse_interface` setting says. It is float64,
          except that `"cosine"` and `"nan_euclidean"` keep the distances of float32 points in float32.
        - float32 points are measured in float32, except by `"hamming"` and the boolean metrics. Any other points are
          converted to float64, except for `"bit_hamming"`.
        - Searches run on the CPU, whatever torch's default device is.
        - `metric="p"` uses the argument `p`. For that name, scikit-learn reads `p` only from `metric_params`, and
          otherwise uses 2.
        - Under `"cosine"`, a zero row, or a boolean row that is all false, is at 1 from other rows, as in scikit-learn.
          But it is at 0 from zero rows, where scikit-learn gives 1.
        - Other metrics may give NaN for a degenerate row, such as a zero row under `"braycurtis"` or `"correlation"`.
          NaN is last among the nearest and within no radius, so such a fitted row may not find itself.

    Examples:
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
        """The graph from the rows of `X` to their nearest fitted rows.

        Args:
            X: The queries, `(n, d)`.

        Returns:
            A CSR graph, `(n, m)`, of distances or of ones, as `mode` says.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `fit` would refuse the values of `X`, or its width is not the fitted one. Also if fewer rows
                were fitted than a query needs.
            TypeError: If `X` is sparse.
        """
        return self.kneighbors_graph(X, self.n_neighbors + _is_distance(self.mode), self.mode)

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[_Array, _Array] | _Array:
        """The nearest fitted rows of each row of `X`, nearest first.

        Args:
            X: The queries, `(n, d)`. With `None`, each fitted row searches the others.
            n_neighbors: How many to find, if not the transformer's own number.
            return_distance: Whether to return the distances too.

        Returns:
            `(distances, indices)`, each `(n, n_neighbors)`, or the indices alone.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `n_neighbors` is below 1 or above the number of candidates, or `transform` would refuse `X`.
        """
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
        """The result of `kneighbors` as a sparse graph.

        Args:
            X: The queries, `(n, d)`. With `None`, each fitted row searches the others.
            n_neighbors: How many to find, if not the transformer's own number. It is the same in both modes.
            mode: `"connectivity"` stores ones, and `"distance"` the distances.

        Returns:
            A CSR graph, `(n, m)`.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `mode` is unknown, or as `kneighbors` does.
        """
        is_distance = _is_distance(mode)
        distances, indices = self.kneighbors(X, n_neighbors)
        return self._graph(distances if is_distance else None, indices, np.arange(len(indices) + 1) * indices.shape[1])

    def _check_neighborhood(self) -> None:
        self._count(None)

    def _count(self, n_neighbors: int | None) -> int:
        if (k := as_integer("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)) < 1:
            raise ValueError(f"n_neighbors is {k}; it must be at least 1")
        return k


class RadiusNeighborsTransformer(_Transformer):
    """Turns rows into the sparse graph of the fitted rows within `radius`, as scikit-learn's class of this name does.

    Formula:
        ```text
        "distance":      graph[i, j] = distance(X[i], fitted[j])  wherever that is <= radius
        "connectivity":  graph[i, j] = 1                          for the same pairs
        ```

    Args:
        mode: `"distance"` or `"connectivity"`: what `transform` stores.
        radius: The largest distance of a neighbor. Only `"negative_dot"` takes a negative one.
        algorithm: Ignored.
        leaf_size: Ignored.
        metric: A metric's name, as in [`KNeighborsTransformer`][pairkit.sklearn.KNeighborsTransformer].
        p: The order of `"minkowski"`. Other metrics ignore it.
        metric_params: The metric's parameters, as in `KNeighborsTransformer`.
        n_jobs: Ignored. Threads follow `torch.get_num_threads()`.

    Raises:
        ValueError: From `fit`, which is where the parameters are checked.

    Notes:
        - A row at exactly `radius` is included, and a fitted row finds itself.
        - The attributes and notes of `KNeighborsTransformer` hold here too.

    Examples:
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
        """The graph from the rows of `X` to the fitted rows within `radius`.

        Args:
            X: The queries, `(n, d)`.

        Returns:
            A CSR graph, `(n, m)`, of distances or of ones, as `mode` says.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `fit` would refuse the values of `X`, or its width is not the fitted one.
            TypeError: If `X` is sparse.
            MemoryError: If the pairs are too many for the machine's memory, as in `pairkit.radius`.
        """
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)

    def radius_neighbors(
        self,
        X: ArrayLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[_Array, _Array] | _Array:
        """The fitted rows within a radius of each row of `X`.

        Args:
            X: The queries, `(n, d)`. With `None`, each fitted row searches the others.
            radius: A number, or one for each query, if not the transformer's own radius.
            return_distance: Whether to return the distances too.
            sort_results: Whether each query's rows come nearest first. Otherwise their indices rise.

        Returns:
            `(distances, indices)`, each an object array of n arrays, or the indices alone.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `radius` is negative, NaN or of the wrong shape, or `transform` would refuse `X`.
            MemoryError: If the pairs are too many for the machine's memory, as in `pairkit.radius`.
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
        """The result of `radius_neighbors` as a sparse graph.

        Args:
            X: The queries, `(n, d)`. With `None`, each fitted row searches the others.
            radius: A number, or one for each query, if not the transformer's own radius.
            mode: `"connectivity"` stores ones, and `"distance"` the distances.
            sort_results: Whether distances are stored nearest first. It changes nothing for `"connectivity"`.

        Returns:
            A CSR graph, `(n, m)`.

        Raises:
            NotFittedError: Before `fit`.
            ValueError: If `mode` is unknown, or as `radius_neighbors` does.
            MemoryError: If the pairs are too many for the machine's memory, as in `pairkit.radius`.
        """
        is_distance = _is_distance(mode)
        found = self._within(X, radius, sort_results and is_distance)
        distances = self._values(found.distances) if is_distance else None
        return self._graph(distances, found.indices.numpy(force=True), found.offsets.numpy(force=True))

    def _check_neighborhood(self) -> None:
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
    """Copies of `w`, `V` or `VI`."""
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
