"""Input as users have it, and calls that are wrong."""

import math

import pytest
import torch
from metric_cases import CASES, WEIGHTED, options, random_points
from torch.testing import assert_close

import pairkit as pk
from pairkit._metrics.catalogue import METRICS


@pytest.mark.filterwarnings("ignore:a latitude exceeds")
@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_input_as_users_have_it(name, weighted):
    x, y = ((4 * random_points(name, rows, 6)).round().long() for rows in (7, 30))
    arguments = options(name, weighted, 6)
    expected = pk.cdist(x.double(), y.double(), **arguments)
    plain = {key: value.tolist() if key == "w" else value for key, value in arguments.items()}
    strided = x.float().T.contiguous().T, y.float().repeat_interleave(2, 1)[:, ::2]
    for pair in [(x, y), (x.tolist(), y.numpy()), strided, (x.half(), y.half()), (x.float(), y.double())]:
        found = pk.cdist(*pair, **plain)
        assert found.dtype is pk.cdist(*pair).dtype
        assert_close(found, expected.to(found.dtype), equal_nan=True)
    assert torch.equal(strided[0], x.float())


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_empty_dimensions(name, weighted):
    for first, second in [((0, 3), (9, 3)), ((9, 3), (0, 3)), ((0, 3), (0, 3)), ((0, 5, 3), (9, 3))]:
        x, y = (random_points(name, *shape).requires_grad_() for shape in (first, second))
        found = pk.cdist(x, y, **options(name, weighted, 3))
        assert found.shape == (*first[:-1], second[0])
        assert not any(gradient.any() for gradient in torch.autograd.grad(found.sum(), (x, y)))


@pytest.mark.parametrize(
    "given", [{"w": []}, {"metric": "se", "V": []}, {"metric": "mah", "VI": torch.zeros(0, 0)}], ids=str
)
def test_no_features(given):
    assert torch.equal(pk.pdist(torch.zeros(3, 0), **given), torch.zeros(3))


@pytest.mark.parametrize("name", ["cityblock", "chebyshev", "correlation", "hamming", "seuclidean", "mahalanobis"])
def test_a_parameter_per_batch_entry(name):
    x, y, takes = random_points(name, 3, 5, 4), random_points(name, 6, 4), METRICS[name].takes
    values = torch.rand(3, 4) + 0.1
    values = values.diag_embed() if takes == "VI" else values
    expected = torch.stack([pk.cdist(x[i], y, metric=name, **{takes: values[i]}) for i in range(3)])
    assert_close(pk.cdist(x, y, metric=name, **{takes: values}), expected)
    assert_close(pk.cdist(x, y, metric=name, **{takes: values[1]})[1], expected[1])


def test_a_boolean_mask_as_weights():
    x, mask = torch.randn(5, 3), torch.tensor([True, False, True])
    assert_close(pk.cdist(x, w=mask), pk.cdist(x[:, mask]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "taxicab"}, "known metrics are bit_hamming, braycurtis"),
        *[({"metric": name}, "write 'negative_dot'") for name in ("dot", "IP", "inner_product")],
        ({"metric": "negative_dot", "w": [1, 1, 1]}, "takes none of w, V and VI"),
        ({"metric": "canberra", "p": 1}, "takes no p"),
        ({"w": [1, 1]}, r"w has shape \(2,\); for these points it must be \(3,\)"),
        ({"w": 2.0}, r"w has shape \(\)"),
        ({"w": torch.ones(5, 3)}, r"w has shape \(5, 3\)"),
        ({"w": [1, -1, 1]}, "w has the value -1.0"),
        ({"w": [1, math.nan, 1]}, "w has the value nan"),
        ({"w": torch.ones(3, device="meta")}, "w is on meta"),
        ({"V": [1, 1, 1]}, "V was given, but metric 'euclidean' takes only w"),
        ({"metric": "js", "w": [1, 1, 1]}, "takes none of w, V and VI"),
        ({"metric": "seuclidean", "V": [1, 0, 1]}, "V has the value 0.0"),
        ({"metric": "mahalanobis", "VI": torch.eye(2)}, r"must be \(3, 3\)"),
        ({"metric": "mahalanobis", "VI": -torch.eye(3)}, "positive semi-definite"),
        ({"metric": "mahalanobis", "VI": torch.tensor([1e7, -1, 1]).diag()}, "positive semi-definite"),
        (
            {"metric": "mahalanobis", "VI": torch.tensor([[1e7, 0, 0], [0, 9, 10], [0, 10, 9]])},
            "positive semi-definite",
        ),
        ({"metric": "haversine"}, "latitude and longitude"),
    ],
)
@pytest.mark.parametrize("function", [pk.cdist, pk.pdist, pk.knn])
def test_wrong_calls(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(torch.randn(5, 3), **arguments)


def test_a_covariance_that_cannot_be_inverted():
    x = torch.randn(20, 3).double()
    with pytest.raises(ValueError, match="3 features need at least 4"):
        pk.cdist(x[:3], metric="mahalanobis")
    with pytest.raises(ValueError, match="singular"):
        pk.cdist(torch.cat([x, x.sum(1, keepdim=True)], 1), metric="mahalanobis")


@pytest.mark.parametrize(
    "name", ["euclidean", "chebyshev", "hamming", "jaccard", "cosine", "seuclidean", "mahalanobis"]
)
def test_invalid_values_give_nan_where_they_cannot_be_checked(name):
    x, takes = random_points(name, 5, 3), METRICS[name].takes
    values = torch.tensor([[1.0, -1.0, 1.0]])
    values = values.diag_embed() if takes == "VI" else values
    assert torch.vmap(lambda value: pk.pdist(x, metric=name, **{takes: value}))(values).isnan().all()


def test_every_preparation_compiles_without_a_break():
    names = ["chebyshev", "seuclidean", "mahalanobis", "jensenshannon", "haversine", "jaccard"]
    cases = [(random_points(name, 9, 4), options(name, name in WEIGHTED, 4)) for name in names]

    def distances():
        return [pk.cdist(x[:3], x, **arguments) for x, arguments in cases]

    assert_close(torch.compile(distances, fullgraph=True, backend="eager")(), distances(), equal_nan=True)


@pytest.mark.parametrize(("n", "m"), [(0, 4), (4, 0), (0, 0)])
def test_the_inverse_counts_without_rows(n, m):
    x, y, inverse = torch.randn(n, 3), torch.randn(m, 3), torch.eye(3, requires_grad=True)
    pk.cdist(x, y, metric="mahalanobis", VI=inverse).sum().backward()
    assert torch.equal(inverse.grad, torch.zeros(3, 3))
    with pytest.raises(ValueError, match="positive semi-definite"):
        pk.cdist(x, y, metric="mahalanobis", VI=-inverse)


@pytest.mark.parametrize("d", [0, 1])
def test_haversine_reports_the_width(d):
    with pytest.raises(ValueError, match=f"have {d} columns"):
        pk.cdist(torch.zeros(3, d), metric="haversine")
