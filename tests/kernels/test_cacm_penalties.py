"""pairkit.dowhy without DoWhy: the penalties against their definitions as loops, and `accelerate` on a stand-in."""

import copy
import itertools
import math
import pickle
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import naive
import pytest
import torch
from cacm_cases import BATCHES, GAMMA, assert_same, batch, each_mode, penalty

import pairkit as pk
from pairkit.dowhy import Regularizer, accelerate

MANUAL = (Path(__file__).parents[2] / "docs" / "dowhy.md").read_text(encoding="utf-8")
KERNEL = partial(naive.rbf, lengthscale=(2 * GAMMA) ** -0.5)


def by_definition(data, conditional, E_conditioned, E_eq_A):
    """Each environment splits its rows into cells. Cells are compared if they agree on what is conditioned on."""
    if E_eq_A and E_conditioned:
        return 0
    cells = {}
    for environment, (logits, attributes, targets) in enumerate(zip(*data, strict=True)):
        for row, attribute, target in zip(logits, attributes, targets, strict=True):
            given = environment if E_conditioned else None, target.item() if conditional else None
            group = environment, None if E_eq_A and not conditional else attribute.item()
            cells.setdefault((given, group), []).append(row)
    pairs = itertools.combinations([(given, torch.stack(rows)) for (given, _), rows in cells.items()], 2)
    return sum(naive.mmd2(x, y, KERNEL) for (first, x), (second, y) in pairs if first == second)


def regularizer(E_conditioned=True):
    return Regularizer(E_conditioned, "mmd", "gaussian", GAMMA)


@each_mode
@pytest.mark.parametrize("case", BATCHES)
def test_each_mode(case, conditional, E_conditioned, E_eq_A):
    data = BATCHES[case]()
    expected = by_definition(data, conditional, E_conditioned, E_eq_A)
    assert_same(penalty(regularizer(E_conditioned), data, conditional, E_eq_A), expected, data.logits)


@each_mode
def test_the_manuals_table(conditional, E_conditioned, E_eq_A):
    data = batch()
    columns = {"environment": torch.arange(36) // 12, "attribute": torch.cat(data.attributes)}
    columns["target"] = torch.cat(data.targets)
    kind = "causal" if conditional else "conf"
    cells = re.search(rf'^\| `"{kind}".*\| {E_conditioned} \| {E_eq_A} \|(.*)\|(.*)\|$', MANUAL, re.M).groups()
    groups, strata = (
        torch.stack([torch.zeros(36), *[column for name, column in columns.items() if name in cell]], 1)
        for cell in cells
    )
    ours = pk.grouped_mmd2(torch.cat(data.logits), groups, pk.RBF(gamma=GAMMA), strata=strata)
    torch.testing.assert_close(ours, torch.as_tensor(by_definition(data, conditional, E_conditioned, E_eq_A)).double())


def test_several_conditioning_variables():
    data, extra = batch((30, 30)), [torch.randint(2, (30,)) for _ in range(2)]
    joint = data._replace(targets=[2 * y + e for y, e in zip(data.targets, extra, strict=True)])
    ours = regularizer().conditional_reg(data.logits, data.attributes, [data.targets, extra], 2)
    assert_same(ours, by_definition(joint, True, True, False), data.logits)


def test_mmd():
    x, y, _ = batch().logits
    assert_same(regularizer().mmd(x, y), naive.mmd2(x, y, KERNEL), [x, y])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sizes": (3, 0)}, ValueError, "not empty"),
        ({"attribute": lambda _, n: torch.full((n,), math.nan)}, ValueError, "attribute_labels holds NaN"),
        ({"attribute": lambda _, n: torch.ones(n, 2)}, ValueError, "attribute_labels has several columns"),
        ({"attribute": lambda e, n: torch.ones(n + e - 1)}, ValueError, "attribute_labels has shapes"),
        ({"target": lambda e, n: torch.arange(n + e - 1)}, ValueError, "conditioning_subset has shapes"),
        ({"target": lambda _, n: torch.rand(n, 3)}, TypeError, "needs integers"),
        ({"target": lambda _, n: torch.full((n,), -100)}, ValueError, "negative label"),
    ],
)
def test_a_wrong_batch_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        penalty(regularizer(), batch(**arguments), True, False)


class StockRegularizer(SimpleNamespace):
    pass


class CACM(torch.nn.Linear):
    def __init__(self, kernel_type="gaussian"):
        super().__init__(2, 2)
        self.CACMRegularizer = StockRegularizer(
            E_conditioned=False, ci_test="mmd", kernel_type=kernel_type, gamma=GAMMA
        )


@pytest.fixture
def dowhy(monkeypatch):
    package, cacm = SimpleNamespace(__version__="0.14"), SimpleNamespace(CACM=CACM, Regularizer=StockRegularizer)
    monkeypatch.setitem(sys.modules, "dowhy", package)
    monkeypatch.setitem(sys.modules, "dowhy.causal_prediction.algorithms.cacm", cacm)
    return package


def test_the_model_stays_whole(dowhy):
    model, data = CACM(), batch()
    keys, settings = list(model.state_dict()), vars(model.CACMRegularizer)
    assert accelerate(model) is model
    ours = model.CACMRegularizer
    assert accelerate(model).CACMRegularizer is ours
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(twin.state_dict()) == keys and vars(twin.CACMRegularizer) == settings
        expected = by_definition(data, True, False, False)
        assert_same(penalty(twin.CACMRegularizer, data, True, False), expected, data.logits)


def test_another_kernel_is_left_alone(dowhy):
    assert type(accelerate(CACM(None)).CACMRegularizer) is StockRegularizer


def test_another_version_warns(dowhy):
    dowhy.__version__ = "0.15.1"
    with pytest.warns(UserWarning, match=r"your DoWhy 0\.15\.1"):
        accelerate(CACM())


@pytest.mark.parametrize("model", [None, CACM, torch.nn.Linear(2, 2), StockRegularizer()])
def test_what_is_no_cacm_model_is_refused(dowhy, model):
    with pytest.raises(TypeError, match=r"must be an instance of dowhy.*CACM"):
        accelerate(model)


def test_a_customised_regularizer_is_refused(dowhy):
    subclassed, patched = CACM(), CACM()
    subclassed.CACMRegularizer = type("Mine", (StockRegularizer,), {})(**vars(subclassed.CACMRegularizer))
    patched.CACMRegularizer.mmd = torch.dist
    for model in (subclassed, patched):
        with pytest.raises(TypeError, match="customised"):
            accelerate(model)
