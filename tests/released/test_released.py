"""What each release wrote still opens and behaves, and what it offered is still there. `record.py` adds a release.

The layout of `PackedSymmetric.data` is held by tests/packed/stored_sample.json.
"""

import importlib
import json
import pickle
from pathlib import Path

import pytest
import released_objects
import released_programs
import torch
from released_interface import MODULES, breaks, interface, parameters
from torch.testing import assert_close

import pairkit as pk

LOADERS = {
    "pickle": lambda path: pickle.loads(path.read_bytes()),
    "pt": lambda path: torch.load(path, weights_only=False),
}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


def stored(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_as_stored(found, expected, subject):
    for name, value in expected.items():
        if not isinstance(value, dict):
            assert found[name] == value, f"{subject}: {name}"
            continue
        ((dtype, numbers),) = value.items()
        wanted = torch.tensor(numbers, dtype=torch.float64).to(getattr(torch, dtype))
        # 13 digits are stored. The gradients of a float32 result are only as good as float32.
        tolerance = 1e-5 if "float32" in (dtype, name.split(",")[0]) else 1e-3 if dtype == "float16" else 1e-11
        assert_close(found[name], wanted, rtol=tolerance, atol=tolerance, msg=f"{subject}: {name}: {{}}".format)


@pytest.mark.parametrize("form", LOADERS)
@pytest.mark.parametrize("group", ["objects", "gpytorch"])
def test_pickles(release, group, form):
    behaviour = importlib.import_module(f"released_{group}").behaviour
    objects, expected = LOADERS[form](release / f"{group}.{form}"), stored(release, "expected")[group]
    assert objects.keys() == expected.keys()
    # An object that was opened can be saved again.
    for name, copy in pickle.loads(pickle.dumps(objects)).items():
        assert_as_stored(behaviour(objects[name]), expected[name], name)
        assert_as_stored(behaviour(copy), expected[name], f"{name}, saved again")


@pytest.mark.parametrize("name", ["forward", "backward", "any_rows"])
def test_exported_programs(release, name):
    expected = stored(release, "expected")
    if torch.__version__ < expected["written with"]["torch"]:
        pytest.skip("torch does not promise to open the programs of a later torch")
    program = torch.export.load(release / f"{name}.pt2")
    assert_as_stored(released_programs.behaviour(name, program), expected[name], name)


def test_a_kernel_in_the_oldest_pickle_protocol():
    """As version 0.1 wrote `Matern(2.0, nu=1.5)`."""
    written = (
        b"ccopy_reg\n_reconstructor\n(cpairkit.kernels\nMatern\nc__builtin__\nobject\nNtR(dV_terms\n"
        b"(ccopy_reg\n_reconstructor\n(cpairkit._engine.lowering\nTerm\nc__builtin__\ntuple\n"
        b"(Vsquared\nI4\nF3.0\nF2.0\nN(V\nF0.0\ntI00\n(tttRtsV_origin\n((Vlengthscale\nF2.0\nt(Vnu\nF1.5\nttsb."
    )
    assert pickle.loads(written) == pk.Matern(2.0, nu=1.5)


IN_MODES = {
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, 2 * x])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
    "compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("mode", IN_MODES)
def test_the_first_operator_in_every_mode(mode):
    x, y, w = torch.randn(4, 3).double(), torch.randn(5, 3).double(), torch.rand(1, 3).double()

    def as_exported(x):
        return torch.ops.pairkit.pairs("dense", "minkowski", 3.0, [], 0.0, x.dtype, "", [], [0, 1, 2], [x, y, w])[0]

    expected = IN_MODES[mode](lambda x: ((x[:, None] - y).abs() ** 3 * w).sum(-1) ** (1 / 3), x)
    assert_close(IN_MODES[mode](as_exported, x), expected)


def test_classes_keep_the_names_by_which_torch_load_trusts_them(release):
    stored_names = torch.serialization.get_unsafe_globals_in_checkpoint(release / "objects.pt")
    public = {name: value for name in pk.__all__ if isinstance(value := getattr(pk, name), type)}
    named = [name for name in stored_names if name.rpartition(".")[2] in public]
    assert len(named) >= 12
    assert set(named) <= {f"{value.__module__}.{name}" for name, value in public.items()}


def test_pickles_name_no_private_class(tmp_path):
    """Each class that a file names must keep its name and its fields for good."""
    torch.save(released_objects.objects(), tmp_path / "objects.pt")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "objects.pt")
    ours = {name.rpartition(".")[2] for name in names if name.startswith("pairkit.")}
    assert "Kernel" in ours and ours <= {*pk.__all__, *pk.sklearn.__all__}


@pytest.mark.parametrize("module", MODULES)
def test_interface(release, module):
    old, new = stored(release, "interface").get(module, {}), interface(module)
    assert not old.keys() - new.keys()
    assert not {name: faults for name in old if (faults := breaks(old[name], new[name]))}


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a, b=1, e=0, *, f=0, d=3, c=2, **others: 0, True),
        (lambda a=0, b=1, c=2, *, d=3: 0, True),
        (lambda a, b=1, *, c=2: 0, False),
        (lambda z, b=1, *, c=2, d=3: 0, False),
        (lambda a, e=0, b=1, *, c=2, d=3: 0, False),
        (lambda a, *, b=1, c=2, d=3: 0, False),
        (lambda a, /, b=1, *, c=2, d=3: 0, False),
        (lambda a, b=0, *, c=2, d=3: 0, False),
        (lambda a, b, *, c=2, d=3: 0, False),
        (lambda a, b=1, *, c=2, d=3, e: 0, False),
    ],
)
def test_which_changes_break_a_caller(changed, compatible):
    assert (not breaks(parameters(lambda a, b=1, *, c=2, d=3: 0), parameters(changed))) == compatible
