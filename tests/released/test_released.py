"""What each release wrote still opens and behaves, and what it offered is still there. `record.py` adds a release.

The layout of `PackedSymmetric.data` is held by tests/packed/stored_sample.json.
"""

import importlib
import json
import pickle
from pathlib import Path

import pytest
import released_programs
import torch
from released_interface import MODULES, breaks, interface, parameters
from torch.testing import assert_close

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


@pytest.mark.parametrize("module", MODULES)
def test_interface(release, module):
    old, new = stored(release, "interface")[module], interface(module)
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
