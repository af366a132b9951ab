"""The native tables: they match Python's records, and nothing that they lack can run."""

import itertools
import subprocess
import sys
from dataclasses import replace

import native_cases as cases
import pytest
import torch
from native_cases import operation

from pairkit import _native
from pairkit._backends import cpu
from pairkit._pairs.measures import Dot, Euclidean, Factor, Factors, Jaccard, Measure, Similarity, Squared
from pairkit._pairs.operation import PairSet, Reduction
from pairkit._pairs.pairsets import ALL, All, Listed, Rowwise, Triangle
from pairkit._pairs.reductions import DENSE, Condensed, Dense, Matmul, Packed
from pairkit._pairs.searches import Nearest
from pairkit._pairs.terms import Exponential, Matern, Profile, Term


def test_the_tables_name_the_records_of_python(isa):
    module = _native.module
    for names, family in [(module.PAIR_SETS, PairSet), (module.MEASURES, Measure), (module.TERMS, Term)]:
        assert names and names <= family.kinds.keys()
    for name, pair_sets in module.REDUCTIONS.items():
        # One that has no formula takes none in Python.
        assert {pairs.name for pairs in Reduction.kinds[name].takes} in (pair_sets, set())


def unknown(kind):
    """A subclass that the native module has never heard of, and that stays out of Python's tables."""
    subclass = type("Unknown", (kind,), {})
    subclass.name = "unheard_of"
    return subclass()


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("pair set", {"pairs": unknown(All)}),
        ("measure", {"measure": unknown(Squared)}),
        ("term", {"profile": Profile((Exponential(), unknown(Exponential)), torch.ones(2, 3))}),
        ("reduction", {"reduction": unknown(Dense)}),
    ],
)
def test_an_unknown_record_never_runs_as_another(family, change):
    known = operation((4, 3))
    assert cpu.supports(known) and not cpu.supports(replace(known, **change))
    with pytest.raises(ValueError, match=f"no {family} named 'unheard_of'"):
        cases.forward(replace(known, **change), 1)


def test_what_is_supported_runs_and_the_rest_is_refused():
    verdicts = set()
    for pairs, reduction, kind, one_set, weighted, has_profile in itertools.product(
        [ALL, Triangle(True), Listed(torch.zeros(3, 2, dtype=torch.int64)), Rowwise()],
        [DENSE, Packed(), Matmul(torch.ones(3, 2)), Nearest(1)],
        [Euclidean(), Dot(), Similarity(0.0)],
        *[[False, True]] * 3,
    ):
        shape = (1 if isinstance(pairs, Rowwise) else 3, 5)
        call = operation(
            shape,
            None if one_set else shape,
            pairs,
            reduction,
            measure=replace(kind, weights=torch.ones(1, 5) if weighted else None),
            profile=cases.gaussian(5) if has_profile else None,
            dtype=torch.int64 if isinstance(reduction, Nearest) else None,
        )
        verdicts.add(cpu.supports(call))
        if cpu.supports(call):
            torch.testing.assert_close(
                cases.forward(call, 1), reduction.formula(call, 0, reduction.rows(shape[0])).to(call.dtype)
            )
        else:
            with pytest.raises(ValueError, match=r"^the (pair set|measure|reduction) .*take"):
                cases.forward(call, 1)
    assert verdicts == {False, True}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: operation((3, 2), profile=Profile((Matern(21),), torch.ones(1, 3))), "order of a Matérn"),
        (lambda: operation((3, 2), None, Triangle(True), Condensed()), "differ in the diagonal"),
        (lambda: operation((1, 2), (1, 2), Rowwise(0.5), measure=Dot()), "takes a shift"),
        (lambda: operation((3, 2), measure=Squared(weights=torch.ones(1, 3))), "wrong shape"),
    ],
)
def test_settings_are_checked(make, message):
    with pytest.raises(ValueError, match=message):
        cases.forward(make(), 1)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ([], "at least two factors"),
        ([(Squared(), 3, 2)], "at least two factors"),
        ([(Squared(), 2, 1), (Dot(), 2, 1)], "do not add up"),
        ([(Squared(), 1, 1), (Dot(), 1, 1)], "do not add up"),
        ([(Squared(), 2, 2), (Dot(), 1, 1)], "do not add up"),
        ([(Squared(), 3, 1), (Dot(), 0, 1)], "needs features and terms"),
        ([(Squared(), 4, 1), (Dot(), -1, 1)], "needs features and terms"),
        ([(Squared(), 2, 2), (Dot(), 1, 0)], "needs features and terms"),
        ([(Squared(), 2**62, 1), (Dot(), 3 - 2**62, 1)], "needs features and terms"),
        ([(Squared(), 2, 1), (Similarity(0.0), 1, 1)], "no factor's"),
        ([(Squared(), 2, 1), (Jaccard(), 1, 1)], "no factor's"),
        ([(Squared(), 2, 1), (Factors(), 1, 1)], "no factor's"),
        ([(Squared(), 2, 1), (unknown(Squared), 1, 1)], "no measure named 'unheard_of'"),
    ],
)
def test_factors_are_checked(factors, message):
    measure = Factors(tuple(Factor(*factor) for factor in factors))
    with pytest.raises(ValueError, match=message):
        cases.forward(operation((4, 3), measure=measure, profile=Profile((Exponential(),) * 2, torch.ones(2, 3))), 1)


def test_factors_need_a_profile():
    call = operation((4, 2), measure=Factors((Factor(Squared(), 1, 1),) * 2))
    assert not cpu.supports(call)
    with pytest.raises(ValueError, match="needs a profile"):
        cases.forward(call, 1)


def test_a_product_of_few_rows_runs_along_the_features(isa):
    measure = Factors((Factor(Squared(), 71, 1),) * 2)
    call = operation((1, 142), (50, 142), measure=measure, profile=Profile((Exponential(),) * 2, torch.ones(2, 3)))
    assert cases.plan(call, 1)["layout"] == "along"


def test_a_gradient_is_never_left_unfilled():
    with pytest.raises(ValueError, match="do not compute"):
        cases.backward(cases.matmul((3, 2), (4, 2), 2), None, torch.ones(3, 2), ["x1", "v"], 1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the module with ldd")
def test_the_module_links_neither_torch_nor_openmp(isa):
    linked = subprocess.run(["ldd", _native.module.__file__], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in linked and "libtorch" not in linked and "omp.so" not in linked


@pytest.mark.skipif(sys.platform != "linux", reason="reads the module with nm")
def test_modules_of_different_widths_share_no_variable(isa):
    listed = subprocess.run(["nm", "-DC", _native.module.__file__], capture_output=True, text=True, check=True).stdout
    assert f"PyInit_{isa}" in listed and " u pairkit::" not in listed
