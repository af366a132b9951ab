"""A pytest plugin that keeps the Triton tests which the interpreter can run in about a minute.

The interpreter's time goes by the tile and the feature, so shared tests get larger tiles and narrower points.
"""

import re

import oracle
import pytest

from pairkit._backends.triton import spec

# For each file, patterns for the start of a test's name. The engine's name is cut from its parameters.
CHOSEN = {
    "test_triton_kernels.py": [""],
    "test_triton_factors.py": [""],
    "test_triton_products.py": [""],
    "test_triton_sets.py": [""],
    "test_accuracy.py": [
        r"euclidean\[(one large feature|uneven rows)",
        r"euclidean_gradient\[(near duplicates-dtype0|uneven rows-dtype1)",
        r"other_norms\[(1.01-dtype0|80-dtype1|1000000.0-dtype0)",
        r"cosine\[(near duplicates|uneven rows)-dtype0",
        r"cosine_gradient\[(huge|tiny)-dtype0",
        r"pairwise_distance_where",
        r"half_types\[2",
        r"p_below_one\[0.01",
        r"bad_rows_stay_in_their_pairs\[shape0",
    ],
    "test_gradient_properties.py": [r"an_inverse_distance\[(cdist|knn)-(1e-14|1000000000000000.0)", "cosines_under"],
    "test_masked_rows.py": [
        r"matrices\[Polynomial-shape0",
        r"results_by_row\[(cosine_similarity|kernel_logsumexp|mmd2)-shape0",
        r"the_plainest_cases",
        r"a_nan_that_counts_still_shows\[RBF",
    ],
    "test_hard_distances.py": [r".*\b4x3\b", r"self_distances.*shape0", r"cosine_similarity_never.*shape0"],
    "test_conventions.py": ["integers_lose", "batches_broadcast", "only_the_gradients", "storage_freed"],
    "test_kernel_hard_cases.py": [
        r"a_small_gap.*\[3-",
        r"the_diagonal.*\[5-3",
        r"a_higher_matern",
        r"a_nan_row.*\[5-4-2",
        r"mmd_at_an_offset.*\[6-8",
    ],
    "test_kernel_accuracy.py": [
        r"every_distance.*(Matern 20.5|0.125)-torch.float32",
        r"rational_quadratic_at_its",
        r"the_gradient_of_alpha",
        r"extreme_lengthscales_with.*1e-09-torch.float64",
        r"far_outliers.*(RBF|Matern 0.5)",
        r"polynomial\[(8|1024)-",
        r"a_sum_of_many_terms",
    ],
    "test_kernel_reductions.py": [
        r"logsumexp_far.*\[(0|10000.0)-(RBF|Matern 20.5)-torch.float32",
        r"logsumexp_far.*\[30-Matern 2.5-torch.float64",
        r"logsumexp_(where|with)",
        r"logsumexp_of_several.*scales3-True",
        r"matmul_keeps_nan.*\[5",
    ],
    "test_mmd.py": [r"kernels_from.*(RBF|Matern 20.5)-torch.float32", "a_zero_weight", "a_stratum_with_one"],
    "test_knn.py": [r"against_the_oracle\[70-300-3-uneven rows", "a_row_is_its_own", r"nan_sorts_last\[2"],
    "test_metric_values.py": [r"weighted_norms_at_any_scale\[(huge|tiny)-[23]\]", "all_weights_zero"],
    "test_metric_gradients.py": ["a_zero_weight"],
}
# Past one block of the sum. Matrix products have tests of its own.
WIDEST = spec.BLOCK + 3


def pytest_ignore_collect(collection_path):
    files = collection_path.rglob("*.py") if collection_path.is_dir() else [collection_path]
    return None if any(file.name in CHOSEN for file in files) else True


def pytest_collection_modifyitems(items):
    kept, unused = [], {(file, pattern) for file, patterns in CHOSEN.items() for pattern in patterns}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "triton" in (parameters.get("engine"), parameters.get("backend")):
            file, name = item.path.name, item.name.removeprefix("test_").replace("triton-", "")
            matches = {(file, pattern) for pattern in CHOSEN[file] if re.match(pattern, name)}
            kept += [item] * bool(matches)
            unused -= matches
    assert not unused, f"these name no test: {unused}"
    items[:] = kept


@pytest.fixture(autouse=True)
def _smaller(request, monkeypatch):
    if request.path.name.startswith("test_triton"):
        return
    for name, tile in spec.TILES.items():
        larger = tile._replace(rows=512) if "paired" in name else tile._replace(rows=128, columns=128)
        monkeypatch.setitem(spec.TILES, name, larger)
    sample = oracle.sample

    def smaller(kind, n, m, d, dtype):
        return sample(kind, min(n, 70), min(m, 70), min(d, WIDEST), dtype)

    for module in (oracle, request.module):
        monkeypatch.setattr(module, "sample", smaller, raising=False)
    # For the tests that loop over the kinds of data.
    monkeypatch.setattr(request.module, "DATA", ["uneven rows"], raising=False)
