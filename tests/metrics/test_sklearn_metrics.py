"""scikit-learn's aliases, and its distance for rows with missing values."""

import math

import numpy as np
import oracle
import pytest
import torch
from oracle import FLOATS, assert_relative, assert_row_gradient, wide
from sklearn.metrics.pairwise import haversine_distances, pairwise_distances
from torch.testing import assert_close

import pairkit as pk


def with_gaps(points):
    return points.masked_fill(torch.rand(points.shape) < 0.3, math.nan)


@pytest.mark.parametrize("name", ["l1", "manhattan", "l2", "nan_euclidean"])
def test_against_scikit_learn(engine, name):
    x, y = torch.randn(2, 30, 4, dtype=torch.float64)
    if name == "nan_euclidean":
        x, y = with_gaps(x), with_gaps(y)
        x[0] = math.nan
    expected = torch.from_numpy(pairwise_distances(x, y, name))
    assert_close(pk.cdist(x, y, metric=name), expected, equal_nan=True)
    assert_close(pk.knn(x, y, 30, metric=name).distances, expected.sort().values, equal_nan=True)
    assert_close(pk.cdist(x, metric=name), torch.from_numpy(pairwise_distances(x, None, name)), equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["plain", "shifted", "near duplicates", "huge", "tiny"])
def test_nan_euclidean_and_its_gradient(engine, kind, dtype):
    for shape in [(37, 41, 3), (3, 5, 300), (30, 20, 40)]:
        x, y = (with_gaps(side).requires_grad_() for side in oracle.sample(kind, *shape, dtype))
        differences = oracle.differences(x, y)
        present = (~np.isnan(differences)).sum(-1)
        differences, factors = np.nan_to_num(differences), np.sqrt(oracle.Wide(shape[2]) / present.clip(1))
        result, defined = pk.cdist(x, y, metric="nan_euclidean"), torch.from_numpy(present > 0)
        assert torch.equal(result.isnan(), ~defined)
        assert_relative(result[defined], (factors * oracle.norm(differences))[present > 0])
        upstream = torch.randn_like(result) * defined
        result.backward(upstream)
        terms = (wide(upstream) * factors)[..., None] * oracle.norm_gradient(differences)
        assert_row_gradient(x.grad, terms, -2)
        assert_row_gradient(y.grad, -terms, -3)


@pytest.mark.filterwarnings("error")
def test_haversine_warns_of_degrees():
    degrees = torch.tensor([[48.0, 2], [52, 13], [-90, 179]], dtype=torch.float64)
    with pytest.warns(UserWarning, match="radians.*deg2rad") as caught:
        found = pk.cdist(degrees, metric="haversine")
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(found, torch.from_numpy(haversine_distances(degrees)))
    for dtype in (*FLOATS, torch.bfloat16):
        assert pk.cdist(degrees.deg2rad().to(dtype), metric="haversine").isfinite().all()
