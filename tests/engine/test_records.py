"""The records of an operation: their flat form, and what happens to one that a back end does not know."""

import pytest
import torch
from torch.testing import assert_close

from pairkit import _backends
from pairkit._backends import cpu
from pairkit._engine.flattening import flattened, unflattened
from pairkit._engine.request import run
from pairkit._pairs import measures, pairsets, reductions, terms
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Operation, PairSet, Points, Reduction
from pairkit._pairs.terms import Profile, Term

X, Y = torch.arange(12.0).view(4, 3).sin(), torch.arange(15.0).view(5, 3).cos()
PARAMS = torch.tensor([[2.0, 0.5, 0.0]], dtype=torch.float64)
PARTS = {PairSet: "pairs", Measure: "measure", Reduction: "reduction", Term: "profile"}
KINDS = [(family, kind) for family in PARTS for kind in family.kinds.values()]
# Only a device without float64 splits its points.
ON_THE_CPU = [(family, kind) for family, kind in KINDS if not issubclass(kind, measures.Split)]
# The fields that are neither numbers nor tensors.
NESTED = {
    measures.Factors: {"factors": (measures.Factor(measures.Squared(), 2, 1), measures.Factor(measures.Dot(), 1, 3))}
}
COMPANIONS = [
    (pairsets.ALL, reductions.DENSE),
    (pairsets.Rowwise(), reductions.DENSE),
    (pairsets.WITH_DIAGONAL, reductions.Contrast(None)),
    (pairsets.ABOVE_DIAGONAL, reductions.CONDENSED),
    (pairsets.ALL, reductions.LogSumExp()),
    (pairsets.SetTriangles(None, None, None, diagonal=True), reductions.Contrasts(None)),
]


def operation(**parts):
    usual = {"pairs": pairsets.ALL, "measure": measures.Squared(), "profile": None, "reduction": reductions.DENSE}
    return Operation(Points(X), dtype=torch.float32, **{"x2": Points(Y)} | usual | parts)


@pytest.fixture
def new_kinds(monkeypatch):
    """Forgets the records that the test defines."""
    for family in PARTS:
        monkeypatch.setattr(family, "kinds", dict(family.kinds))
    monkeypatch.setattr(reductions.Dense, "takes", reductions.Dense.takes)


@pytest.mark.parametrize(("family", "kind"), KINDS, ids=[kind.name for _, kind in KINDS])
def test_every_field_survives_the_operator(family, kind):
    settings = {field: number(place + 2.25) for place, (field, number) in enumerate(kind.settings.items())}
    tensors = {field: torch.ones(1, 1) for field in kind.tensor_fields}
    nested = NESTED.get(kind, {})
    record = kind(**settings, **tensors, **nested)
    before = operation(**{PARTS[family]: Profile((record,), PARAMS) if family is Term else record})
    after = unflattened(*flattened(before), before.tensors(), before.dtype)
    (found,) = after.profile.terms if family is Term else [getattr(after, PARTS[family])]
    assert type(found) is kind
    assert set(kind.fields) == settings.keys() | tensors.keys() | nested.keys()
    assert {field: getattr(found, field) for field in nested} == nested
    assert {field: repr(getattr(found, field)) for field in settings} == {f: repr(v) for f, v in settings.items()}
    assert all(getattr(found, field) is tensor for field, tensor in tensors.items())


def test_a_tensor_has_one_name_in_an_operation():
    families = [{field for kind in family.kinds.values() for field in kind.tensor_fields} for family in PARTS]
    names = [name for family in [{"x1", "x2"}, Profile.tensor_fields, *families] for name in family]
    assert len(names) == len(set(names))


def test_a_stored_program_may_lack_a_later_field():
    stored = unflattened("all; squared; dense", [], {"x1": X}, torch.float32)
    assert stored.reduction == reductions.Dense(centred=False)


@pytest.mark.parametrize("text", ["all; squared; dense; later", "all; later; dense", "later; squared; dense"])
def test_a_program_of_a_later_version_is_refused(text):
    with pytest.raises(ValueError, match=r"no \w+ named 'later'; upgrade"):
        torch.ops.pairkit.operation(text, [], "x1 params", torch.float32, "", [], [X, PARAMS])


def test_a_name_is_taken_once(new_kinds):
    with pytest.raises(TypeError, match="and so is Euclidean"):

        class Twin(Measure, name="euclidean"):
            pass


@pytest.mark.parametrize(("family", "kind"), ON_THE_CPU, ids=[kind.name for _, kind in ON_THE_CPU])
def test_the_cpu_has_a_kernel_for_every_record(family, kind):
    """Without one, a call would still be right, and many times slower."""
    record = kind(**dict.fromkeys(kind.settings, 1), **dict.fromkeys(kind.tensor_fields), **NESTED.get(kind, {}))
    part = {PARTS[family]: Profile((record,), PARAMS) if family is Term else record}
    if kind is measures.Factors:
        part["profile"] = Profile((terms.Exponential(),) * 4, PARAMS.expand(4, 3))
    settings = [{"pairs": pairs, "reduction": reduction} for pairs, reduction in COMPANIONS]
    settings += [setting | {"x2": None} for setting in settings]
    assert any(cpu.supports(operation(**setting | part)) for setting in settings)


def _new_term():
    class Cauchy(terms.Exponential, name="cauchy"):
        def log(self, u, shape):
            return -u.log1p()

    return operation(profile=Profile((Cauchy(),), PARAMS)), lambda squares: 2 / (1 + squares / 2)


def _new_measure():
    class Doubled(measures.Squared, name="doubled"):
        def formula(self, x, y, weights):
            return 2 * super().formula(x, y, weights)

    return operation(measure=Doubled()), lambda squares: 2 * squares


def _new_reduction():
    class Negative(reductions.Dense, name="negative"):
        def formula(self, operation, begin, end):
            return -super().formula(operation, begin, end)

    return operation(reduction=Negative()), torch.neg


def _new_pair_set():
    class Reversed(pairsets.All, name="reversed"):
        def values(self, operation, begin, end):
            return super().values(operation, begin, end).flip(-1)

    reductions.Dense.takes += (Reversed,)
    return operation(pairs=Reversed()), lambda squares: squares.flip(-1)


@pytest.mark.parametrize("make", [_new_term, _new_measure, _new_reduction, _new_pair_set])
def test_an_unknown_record_runs_as_its_own_formula(backend, new_kinds, make):
    """Each derives from a record that has kernels, and must not pass for it."""
    new, of_squares = make()
    x = X.clone().requires_grad_()
    name = _backends.choose(x)
    assert _backends.load(name).supports(new) == (name == "torch")
    ours, expected = run(new.holding({"x1": x})), of_squares((x[:, None] - Y).square().sum(-1))
    assert_close(ours, expected)
    assert_close(*[torch.autograd.grad(result[:, 1].sum(), x) for result in (ours, expected)])


def test_a_reduction_refuses_pairs_that_it_does_not_take(backend):
    with pytest.raises(NotImplementedError, match="Condensed has no formula over 'all'"):
        run(operation(reduction=reductions.CONDENSED))
