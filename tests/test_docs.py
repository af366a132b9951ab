"""Runs the code in the docstrings, the README, the docs and the examples."""

import doctest
import importlib
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import pairkit as pk

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The distributed tests start the ones that need torchrun.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "torchrun" not in path.read_text()]
MODULES = ["pairkit", "pairkit.gpytorch", "pairkit.distributed", "pairkit.dowhy", "pairkit.sklearn"]
PUBLIC = [(module, name) for module in MODULES for name in importlib.import_module(module).__all__]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(("module", "name"), PUBLIC)
def test_docstring_examples(module, name):
    public = getattr(importlib.import_module(module), name)
    assert ">>>" in inspect.getdoc(public)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(public, name, globs={"pk": pk, "torch": torch}):
        runner.run(test)
    assert runner.tries > 0 and runner.failures == 0


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_code_in_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "page", "pk": pk, "torch": torch}
    for block in blocks_of(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [example.name])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
