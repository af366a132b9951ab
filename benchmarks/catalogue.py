"""Finds the workloads. Processes name one by its group and its position there."""

import importlib
import pkgutil
from types import ModuleType

from benchmarks import groups

GROUPS = [module.name for module in pkgutil.iter_modules(groups.__path__)]


def module(group: str) -> ModuleType:
    return importlib.import_module(f"{groups.__name__}.{group}")


def chosen(group: str, text: str) -> list[tuple[int, type, str]]:
    """The position, kind and name of each workload whose name contains the text."""
    return [(position, type(w), w.name) for position, w in enumerate(module(group).WORKLOADS) if text in w.name]
