"""The metrics, points that suit each, and SciPy's and scikit-learn's answers."""

import functools

import numpy as np
import torch
from scipy.spatial import distance
from sklearn import datasets
from sklearn.metrics.pairwise import haversine_distances

from pairkit._metrics import catalogue

# Packed bits are no floats, and have tests of their own.
METRICS = {name: metric for name, metric in catalogue.METRICS.items() if not metric.reads_bits}
BOOLEAN = ["dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]
WEIGHTED = [name for name, metric in METRICS.items() if metric.takes == "w"]
# Each metric, and whether it is given weights.
CASES = [(name, False) for name in METRICS] + [(name, True) for name in WEIGHTED]


@functools.cache
def _real(name):
    return torch.from_numpy(getattr(datasets, f"load_{name}")().data)


def real_points(name):
    if name == "haversine":
        return torch.stack([_real("wine")[:, 1] / 2 - 1.5, _real("wine")[:, 12] / 200], -1)
    if name in ("seuclidean", "mahalanobis"):
        return _real("wine")
    return (_real("digits") > 7).double() if name in BOOLEAN else _real("digits")


def random_points(name, *shape):
    if name in (*BOOLEAN, "hamming"):
        return torch.randint(2, shape).double()
    # The error of a product is relative to the result only if nothing cancels.
    if name in ("jensenshannon", "negative_dot"):
        return torch.rand(shape, dtype=torch.float64) + 0.01
    if name == "haversine":
        return (2 * torch.rand(*shape[:-1], 2, dtype=torch.float64) - 1) * torch.tensor([1.5, 3.1])
    return torch.randn(shape, dtype=torch.float64)


def options(name, weighted, d):
    """The arguments that pairkit and SciPy share."""
    found = {"metric": name} | ({"p": 3} if name == "minkowski" else {})
    if weighted:
        found["w"] = torch.rand(d).double() + 0.1
        found["w"][2::5] = 0
    return found


def reference(x, y, metric, **arguments):
    """cdist, or pdist if y is None."""
    x, y = (None if side is None else side.detach().double().numpy() for side in (x, y))
    arguments = {key: value.numpy() if torch.is_tensor(value) else value for key, value in arguments.items()}
    if metric in ("haversine", "negative_dot"):
        square = haversine_distances(x, y) if metric == "haversine" else -x @ (x if y is None else y).T
        return torch.from_numpy(square[np.triu_indices(len(x), 1)] if y is None else square)
    # With no value missing they are one, and SciPy keeps more digits than scikit-learn.
    metric = "euclidean" if metric == "nan_euclidean" else metric
    with np.errstate(all="ignore"):
        found = distance.pdist(x, metric, **arguments) if y is None else distance.cdist(x, y, metric, **arguments)
    return torch.from_numpy(found)


def assert_agrees(actual, expected, name):
    """Within the documented tolerance. In float64 the reference has an error of its own."""
    bound = 64 * torch.finfo(actual.dtype).eps
    if actual.dtype is torch.float64 and name in ("mahalanobis", "jensenshannon", "haversine"):
        bound = 1e-12
    absolute = bound if name in ("cosine", "correlation", "jensenshannon") else 0
    torch.testing.assert_close(actual.double(), expected, rtol=bound, atol=absolute, equal_nan=True)
