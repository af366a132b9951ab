"""The public names with their parameters, and which changes to them break a caller."""

import importlib
import inspect

import torch

import pairkit as pk

MODULES = ["pairkit", "pairkit.distributed", "pairkit.gpytorch", "pairkit.sklearn", "pairkit.dowhy"]
_OPERATORS = {
    "__call__",
    "__add__",
    "__radd__",
    "__mul__",
    "__rmul__",
    "__matmul__",
    "__iter__",
    "__enter__",
    "__exit__",
}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def parameters(function):
    """[name, kind, the default's repr or None] of each."""
    return [
        [name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def _members(cls):
    """Of our own making. A property or field has None for its parameters."""
    for owner in cls.__mro__:
        for name in vars(owner) if owner.__module__.startswith("pairkit") else ():
            if not name.startswith("_") or name in _OPERATORS:
                member = getattr(cls, name)
                yield name, parameters(member) if callable(member) else None


def _results(module):
    """The types that calls return, which need not have a public name."""
    x = torch.eye(3)
    found = {"knn()": type(pk.knn(x)), "mmd_test()": type(pk.mmd_test(x, x))} if module is pk else {}
    # DoWhy's takes a model, and returns it.
    if module.__name__ in ("pairkit", "pairkit.gpytorch"):
        with module.accelerate() as handle:
            found["accelerate()"] = type(handle)
    return found


def interface(module_name):
    module, found = importlib.import_module(module_name), {}
    public = {name: getattr(module, name) for name in module.__all__}
    for name, thing in (public | _results(module)).items():
        if name in public:
            found[name] = parameters(thing)
        if inspect.isclass(thing):
            found |= {f"{name}.{member}": signature for member, signature in _members(thing)}
    return found


def breaks(old, new):
    """The ways in which a call that suited the old parameters may fail with the new ones, or mean something else."""
    if old is None or new is None:
        return [] if old is new else ["changed between an attribute and a method"]
    faults, by_name = [], {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in by_name:
            faults.append(f"{name} is gone")
            continue
        new_place, new_kind, new_default = by_name.pop(name)
        if new_kind != kind and (new_kind != "POSITIONAL_OR_KEYWORD" or kind in _VARIADIC):
            faults.append(f"{name} became {new_kind}")
        if kind in (*_POSITIONAL, "VAR_POSITIONAL") and new_place != place:
            faults.append(f"{name} moved")
        if default not in (None, new_default):
            faults.append(f"the default of {name} went from {default} to {new_default}")
    required = [name for name, (_, kind, default) in by_name.items() if default is None and kind not in _VARIADIC]
    return faults + [f"{name} is new and required" for name in required]
