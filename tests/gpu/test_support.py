"""The Triton back end takes only the operations whose every record it knows, and leaves the rest to the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import pairkit as pk
from pairkit import _backends
from pairkit._pairs import measures, terms
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import (
    ABOVE_DIAGONAL,
    ALL,
    WITH_DIAGONAL,
    All,
    Listed,
    Rowwise,
    Segments,
    Sets,
    SetTriangles,
)
from pairkit._pairs.reductions import CONDENSED, DENSE, Contrast, Contrasts, Dense, LogSumExp, Matmul, Packed
from pairkit._pairs.searches import Farthest, Nearest

pytestmark = pytest.mark.skipif(not _backends.HAS_TRITON, reason="needs Triton")


class Cauchy(terms.Exponential):
    def log(self, u, shape):
        return -u.log1p()


class Doubled(measures.Euclidean):
    def formula(self, x, y, weights):
        return 2 * super().formula(x, y, weights)


class OtherPairs(All):
    pass


class OtherReduction(Dense):
    pass


class OtherProfile(terms.Profile):
    pass


def profile(*summed, kind=terms.Profile):
    return kind(summed, torch.ones(len(summed), 3))


def factors(measure, width=1, count=1):
    return measures.Factors((measures.Factor(measures.Squared(), 1, 1), measures.Factor(measure, width, count)))


def supports(operation):
    return _backends.load("triton").supports(operation)


X = Points(torch.arange(8.0).view(4, 2))
DISTANCES = Operation(X, None, ALL, measures.Euclidean(), None, DENSE, torch.float32)
KERNEL = replace(DISTANCES, profile=profile(terms.Exponential()))
PRODUCT = replace(KERNEL, measure=factors(measures.Dot()), profile=profile(terms.Exponential(), terms.Constant()))
SEARCH = replace(DISTANCES, reduction=Nearest(2), dtype=torch.int64)
LOGS = replace(KERNEL, reduction=LogSumExp())
TRIANGLE = replace(DISTANCES, pairs=ABOVE_DIAGONAL, reduction=CONDENSED)
SIMILARITY = replace(DISTANCES, pairs=Rowwise(), measure=measures.Similarity(0.0))
BITS = replace(SEARCH, x1=Points(X.data.bool()), measure=measures.BitHamming())
SEGMENTS = Segments(True, torch.tensor([[0], [4]]))
SETS = Sets.of(torch.tensor([[0, 0], [4, 4]]), 4, 4)
CONTRASTS = replace(
    KERNEL, pairs=SetTriangles.of(SETS.cuts, 4, 4, diagonal=True), reduction=Contrasts(torch.ones(4, 3))
)
FARTHEST = replace(SEARCH, reduction=Farthest(2, torch.zeros(1, 1, dtype=torch.int64)))

# An operation that it takes, and one change after which it must not.
CHANGES = {
    "a measure's subclass": (DISTANCES, {"measure": Doubled()}),
    "a pair set's subclass": (DISTANCES, {"pairs": OtherPairs()}),
    "a reduction's subclass": (DISTANCES, {"reduction": OtherReduction()}),
    "a term's subclass": (KERNEL, {"profile": profile(terms.Exponential(), Cauchy())}),
    "a profile's subclass": (KERNEL, {"profile": profile(terms.Exponential(), kind=OtherProfile)}),
    "a factor's subclass": (PRODUCT, {"measure": factors(Doubled())}),
    "a factor with a parameter": (PRODUCT, {"measure": factors(measures.Minkowski(3.0))}),
    "factors of too many features": (PRODUCT, {"measure": factors(measures.Dot(), width=2)}),
    "factors of too many terms": (PRODUCT, {"measure": factors(measures.Dot(), count=2)}),
    "factors of no profile": (PRODUCT, {"profile": None}),
    "too high an order": (
        replace(KERNEL, profile=profile(terms.Matern(terms.HIGHEST_MATERN_ORDER))),
        {"profile": profile(terms.Matern(terms.HIGHEST_MATERN_ORDER + 1))},
    ),
    "degree 0": (replace(KERNEL, profile=profile(terms.Power(1))), {"profile": profile(terms.Power(0))}),
    "the logarithm of a term that does not decay": (LOGS, {"profile": profile(terms.Negated())}),
    "the logarithm of a distance": (LOGS, {"profile": None}),
    "a kernel of listed pairs": (
        replace(DISTANCES, pairs=Listed(torch.zeros(4, 1, dtype=torch.int64))),
        {"profile": KERNEL.profile},
    ),
    "a shifted product": (replace(DISTANCES, pairs=Rowwise(0.5)), {"measure": measures.Dot()}),
    "a similarity of all pairs": (SIMILARITY, {"pairs": ALL}),
    "a weighted similarity": (SIMILARITY, {"measure": measures.Similarity(0.0, weights=torch.ones(1, 2))}),
    "a search by a product": (replace(SEARCH, measure=measures.NegativeDot()), {"measure": measures.Dot()}),
    "a search by a similarity": (SEARCH, {"measure": measures.Similarity(0.0)}),
    "a search of unprepared rows": (replace(SEARCH, measure=measures.Cosine()), {"measure": measures.CosineOfRows()}),
    "a weighted negative product": (
        replace(DISTANCES, measure=measures.NegativeDot()),
        {"measure": measures.NegativeDot(weights=torch.ones(1, 2))},
    ),
    "weighted bits": (BITS, {"measure": measures.BitHamming(weights=torch.ones(1, 2))}),
    "truth values": (BITS, {"measure": measures.Matching()}),
    "a search by a kernel": (SEARCH, {"profile": KERNEL.profile}),
    "a triangle of two sets": (TRIANGLE, {"x2": X}),
    "condensed with a diagonal": (TRIANGLE, {"pairs": WITH_DIAGONAL}),
    "packed without one": (replace(KERNEL, pairs=WITH_DIAGONAL, reduction=Packed()), {"pairs": ABOVE_DIAGONAL}),
    "packed segments": (replace(KERNEL, pairs=SEGMENTS, reduction=Contrast(torch.ones(4, 3))), {"reduction": Packed()}),
    "a product with a triangle": (replace(KERNEL, reduction=Matmul(torch.ones(4, 1))), {"pairs": WITH_DIAGONAL}),
    "a matrix of sets": (replace(LOGS, pairs=SETS), {"reduction": DENSE}),
    "a product with the triangles of sets": (
        replace(KERNEL, pairs=SETS, reduction=Matmul(torch.ones(4, 1))),
        {"pairs": CONTRASTS.pairs},
    ),
    "a search of sets by a kernel": (replace(SEARCH, pairs=SETS), {"profile": KERNEL.profile}),
    "contrasts of two sides": (CONTRASTS, {"x2": X}),
    "one contrast of many sets": (CONTRASTS, {"reduction": Contrast(torch.ones(4, 3))}),
    "the farthest by a signed measure": (FARTHEST, {"measure": measures.NegativeDot()}),
    "the farthest of two sides": (replace(FARTHEST, pairs=SETS), {"x2": X}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_declines(name):
    operation, change = CHANGES[name]
    assert supports(operation)
    assert not supports(replace(operation, **change))


def test_an_unknown_term_runs_as_itself(monkeypatch):
    monkeypatch.setattr(_backends, "INTERPRETED", True)
    operation, result = replace(KERNEL, profile=profile(Cauchy())), torch.empty(4, 4)
    _backends.serving(operation, "triton", result).forward(operation, result)
    assert_close(result, 1 / (1 + pk.cdist(X.data)))


def test_every_term_of_the_library_has_code():
    from pairkit._backends.triton.terms import TERMS

    assert set(TERMS) == {kind for kind in terms.Term.kinds.values() if kind.__module__ == terms.__name__}


def test_no_reduction_runs_over_pairs_that_its_formula_does_not_take():
    from pairkit._backends.triton.reductions import KERNELS

    assert [(reduction, pairs) for reduction, pairs in KERNELS if pairs not in reduction.takes] == []
