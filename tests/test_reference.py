"""The reference lists every public name, and each docstring has every section that applies to it."""

import inspect
import re
from pathlib import Path

import pytest
from public_names import PUBLIC

REFERENCE = Path(__file__).parent.parent / "docs" / "reference"

RESULTS = {"MMDTestResult", "Neighbors", "RadiusNeighbors"}
SWITCHES = {"accelerate", "gpytorch.accelerate"}
WITHOUT_FORMULA = {
    # These hold, convert or switch, and compute nothing.
    *RESULTS,
    *SWITCHES,
    *("backend", "show_config", "Index", "Ragged", "DistributedWeightedSampler.set_epoch"),
    *("Neighbors.edge_index", "RadiusNeighbors.edge_index", "PackedCholesky.lower", "PackedSymmetric.to_dense"),
    # These have the formula of their class.
    *(f"sklearn.KNeighborsTransformer.{key}" for key in ("fit", "transform", "kneighbors", "kneighbors_graph")),
    *(
        f"sklearn.RadiusNeighborsTransformer.{key}"
        for key in ("fit", "transform", "radius_neighbors", "radius_neighbors_graph")
    ),
}
WITHOUT_ERRORS = {
    *RESULTS,
    *SWITCHES,
    *("show_config", "Energy", "GPPosterior.leave_one_out"),
    *("PackedCholesky.logdet", "PackedCholesky.inverse", "PackedCholesky.lower"),
}
# Their constructors only raise: other calls make them.
NOT_CONSTRUCTED = {"Kernel", "GPPosterior", "PackedCholesky"}
# Torch and GPyTorch call these, and document them.
HOOKS = {
    "Learnable.extra_repr",
    "gpytorch.ExactMarginalLogLikelihood.forward",
    "gpytorch.MatrixFreeKernel.expand_batch",
    "gpytorch.MatrixFreeKernel.forward",
}


def members(cls):
    """The public methods and properties that pairkit defines, apart from those that a public base class documents."""
    found = {}
    for base in cls.__mro__:
        if not base.__module__.startswith("pairkit") or (base is not cls and base in PUBLIC.values()):
            break
        for name, member in vars(base).items():
            if name == "__call__" or not name.startswith("_"):
                found.setdefault(name, getattr(member, "__func__", member))
    return found


NAMES = {name.removeprefix("pairkit."): public for name, public in PUBLIC.items()}
MEMBERS = {
    f"{name}.{key}": member
    for name, public in NAMES.items()
    if inspect.isclass(public)
    for key, member in members(public).items()
    if f"{name}.{key}" not in HOOKS
}
CALLABLES = NAMES | {name: member for name, member in MEMBERS.items() if inspect.isfunction(member)}
PROPERTIES = {name: member for name, member in MEMBERS.items() if isinstance(member, property)}


def sections(thing):
    """The text under each heading of a Google-style docstring."""
    return dict(re.findall(r"^(\w+):\n((?:    .*\n|\n)+)", inspect.cleandoc(thing.__doc__ or "") + "\n", re.M))


def entries(section):
    return re.findall(r"^    \**(\w+)(?: \(.*?\))?: \S", section, re.M)


def test_each_public_name_is_listed_once():
    text = "\n".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    assert sorted(re.findall(r"^::: (\S+)", text, re.M)) == sorted(PUBLIC)


@pytest.mark.parametrize("name", CALLABLES)
def test_parameters_are_documented_in_order(name):
    thing = CALLABLES[name]
    if hasattr(thing, "_fields"):
        assert entries(sections(thing).get("Attributes", ""))[: len(thing._fields)] == list(thing._fields)
    elif name not in NOT_CONSTRUCTED:
        parameters = [key for key in inspect.signature(thing).parameters if key not in ("self", "cls")]
        assert entries(sections(thing).get("Args", "")) == parameters


@pytest.mark.parametrize("name", CALLABLES)
def test_sections_are_present(name):
    thing = CALLABLES[name]
    is_needed = {
        "Formula": name not in WITHOUT_FORMULA,
        "Returns": not inspect.isclass(thing) and inspect.signature(thing).return_annotation not in (None, "None"),
        "Raises": name not in WITHOUT_ERRORS,
        "Examples": name in NAMES,
    }
    assert [heading for heading, needed in is_needed.items() if needed and heading not in sections(thing)] == []


@pytest.mark.parametrize(("heading", "excused"), [("Formula", WITHOUT_FORMULA), ("Raises", WITHOUT_ERRORS)])
def test_no_name_is_excused_needlessly(heading, excused):
    assert [name for name in excused if heading in sections(CALLABLES[name])] == []


def test_properties_are_documented():
    assert PROPERTIES and [name for name, member in PROPERTIES.items() if not member.__doc__] == []
