"""pairkit.dowhy against DoWhy itself. `make dowhy` installs it and runs these."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cacm_cases import BATCHES, GAMMA, assert_same, batch, each_mode, penalty
from torch.utils.data import DataLoader, TensorDataset

from pairkit.dowhy import Regularizer, accelerate

CACM = pytest.importorskip("dowhy.causal_prediction.algorithms.cacm").CACM
ERM = pytest.importorskip("dowhy.causal_prediction.algorithms.erm").ERM
lightning = pytest.importorskip("pytorch_lightning")

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")
KINDS = ["causal", "conf", "ind", "sel"]


def network():
    return torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh()), torch.nn.Linear(8, 3))


def models(**settings):
    """Ours, and its stock twin."""
    stock = CACM(network().double(), **{"attr_types": KINDS, "gamma": GAMMA, **settings})
    return accelerate(copy.deepcopy(stock)), stock


def regularizers(**settings):
    return [model.CACMRegularizer for model in models(**settings)]


def environments(*sizes):
    return [(torch.randn(n, 4).double(), torch.randint(3, (n,)), torch.randint(3, (n, 4)) / 2) for n in sizes]


@each_mode
@pytest.mark.parametrize("case", BATCHES)
def test_each_mode(case, conditional, E_conditioned, E_eq_A):
    data, both = BATCHES[case](), regularizers(E_conditioned=E_conditioned)
    assert type(both[0]) is Regularizer
    assert_same(*[penalty(regularizer, data, conditional, E_eq_A) for regularizer in both], data.logits)


@pytest.mark.parametrize("E_conditioned", [0, None, 1])
@pytest.mark.parametrize("E_eq_A", [False, True])
@pytest.mark.parametrize("conditional", [False, True])
def test_a_flag_that_is_no_boolean(conditional, E_conditioned, E_eq_A):
    data = batch()
    assert_same(
        *[penalty(r, data, conditional, E_eq_A) for r in regularizers(E_conditioned=E_conditioned)], data.logits
    )


@pytest.mark.parametrize("E_conditioned", [False, True])
@pytest.mark.parametrize("E_eq_A", [False, True])
@pytest.mark.parametrize("count", [2, 3])
def test_several_conditioning_variables_whose_ranges_differ(E_conditioned, E_eq_A, count):
    data = batch((40, 40, 40), target=lambda e, n: torch.randint(2 + e, (n,)))
    given = [data.targets, [torch.randint(2, (40, 2)) for _ in range(3)]]
    both = regularizers(E_conditioned=E_conditioned)
    assert_same(*[r.conditional_reg(data.logits, data.attributes, given, count, E_eq_A) for r in both], data.logits)


@pytest.mark.parametrize(
    "arguments",
    [
        {"target": lambda _, n: torch.ones(n)},
        {"target": lambda _, n: torch.full((n,), -100)},
        {"attribute": lambda _, n: torch.randint(2, (n, 2))},
        {"sizes": (3, 0)},
    ],
)
def test_dowhy_fails_on_what_is_refused(arguments):
    data, (ours, stock) = batch(**arguments), regularizers()
    with pytest.raises((TypeError, ValueError), match=r"conditioning_subset|attribute_labels|classifs"):
        penalty(ours, data, True, False)
    with pytest.raises((TypeError, AssertionError, RuntimeError)):
        penalty(stock, data, True, False)


@pytest.mark.parametrize("name", ["gamma", "kernel_type", "E_conditioned"])
@pytest.mark.parametrize("conditional", [False, True])
def test_a_setting_changed_later_takes_effect(name, conditional):
    data, both = batch((90, 90), attribute=lambda _, n: torch.arange(n) % 2), regularizers()
    for regularizer in both:
        setattr(regularizer, name, {"gamma": 2, "kernel_type": None, "E_conditioned": False}[name])
    assert_same(*[penalty(regularizer, data, conditional, False) for regularizer in both], data.logits)
    assert_same(*[regularizer.mmd(*data.logits) for regularizer in both], data.logits)


def test_mmd_averages_over_a_batch():
    inputs = [torch.randn(2, rows, 3).double().requires_grad_() for rows in (5, 7)]
    assert_same(*[regularizer.mmd(*inputs) for regularizer in regularizers()], inputs)


def test_another_kernel_is_left_alone():
    model = CACM(network(), kernel_type=None)
    stock = model.CACMRegularizer
    assert accelerate(model).CACMRegularizer is stock


def test_another_algorithm_is_refused():
    with pytest.raises(TypeError, match="model is a ERM"):
        accelerate(ERM(network()))


@pytest.mark.parametrize("E_conditioned", [False, True])
@pytest.mark.parametrize("E_eq_A", [[], [0, 1], [0, 1, 2, 3]])
@pytest.mark.parametrize("sizes", [(20,), (25, 9, 14), (1,)])
def test_a_step_with_attributes_of_several_columns(E_conditioned, E_eq_A, sizes):
    ours, stock = models(E_conditioned=E_conditioned, E_eq_A=E_eq_A, lambda_conf=2.0, lambda_ind=3.0, lambda_sel=5.0)
    ours.model, data = stock.model, environments(*sizes)
    assert_same(ours.training_step(data, 0), stock.training_step(data, 0), list(stock.parameters()))


def test_the_penalty_under_autocast_has_dowhys_type():
    data = batch()
    data = data._replace(logits=[logits.bfloat16() for logits in data.logits])
    with torch.autocast("cpu"):
        torch.testing.assert_close(*[penalty(regularizer, data, True, False) for regularizer in regularizers()])


def test_copies_stay_accelerated():
    (ours, stock), data = models(), environments(20, 20)
    expected = stock.training_step(data, 0)
    for twin in (accelerate(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin.CACMRegularizer) is Regularizer
        torch.testing.assert_close(twin.training_step(data, 0), expected, rtol=1e-12, atol=0)
        assert list(twin.state_dict()) == list(stock.state_dict())


def test_training_under_lightning_gives_the_same_weights_and_logs(tmp_path):
    # Batches this small sometimes have no pair, which must stay out of the logged means.
    loaders = [DataLoader(TensorDataset(*environment), batch_size=2) for environment in environments(24, 24)]
    results = []
    for model in models(optimizer="SGD", lr=0.05):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False, default_root_dir=tmp_path
        )
        trainer.fit(model, loaders)
        saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        results.append((saved, trainer.callback_metrics))
    assert "penalty_causal" in results[0][1]
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(results[0][1], results[1][1])


def test_importing_pairkit_does_not_import_dowhy():
    code = "import sys, pairkit.dowhy; print([name for name in ('dowhy', 'pytorch_lightning') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual, namespace = (Path(__file__).parents[2] / "docs" / "dowhy.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"^```py\n(.*?)^```", manual, re.S | re.M)[1], namespace)
    assert type(namespace["model"].CACMRegularizer) is Regularizer and namespace["model"].global_step > 0
