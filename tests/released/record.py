"""Stores what the installed pairkit writes, in a new folder named after its version. Run it at each release:

    python tests/released/record.py

A folder is never written again: every later release must open it as it stands.
"""

import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import released_gpytorch
import released_interface
import released_objects
import released_programs
import torch

import pairkit as pk

HERE = Path(__file__).resolve().parent


def plain(values):
    """For JSON, which needs no library to stay readable."""

    def rounded(value):
        return list(map(rounded, value)) if isinstance(value, list) else float(f"{value:.13g}")

    return {
        name: {str(value.dtype).removeprefix("torch."): rounded(value.tolist())} if torch.is_tensor(value) else value
        for name, value in values.items()
    }


def as_json(sections):
    """With a line for each entry of each section."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())

    return (
        "{\n" + ",\n".join(f' "{name}": {{\n{lines(part)}\n }}' for name, part in sections.items()) + "\n}\n"
    ).encode()


def checked(data):
    for path in (
        HERE.parent.parent,
        Path(pk.__file__).parent,
        Path(torch.__file__).parent,
        Path(sys.base_prefix, "lib"),
    ):
        assert bytes(path) not in data, f"a file names {path}"
    return data


def archive(save, thing):
    """What `save` writes, compressed. Torch reads both forms."""
    stored, compressed = io.BytesIO(), io.BytesIO()
    save(thing, stored)
    with zipfile.ZipFile(stored) as source, zipfile.ZipFile(compressed, "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name), checked(source.read(name)), zipfile.ZIP_DEFLATED, 9)
    return compressed.getvalue()


def without_traces(program):
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}
    return program


def files():
    expected = {}
    for name, cases in [("objects", released_objects), ("gpytorch", released_gpytorch)]:
        objects = cases.objects()
        yield f"{name}.pickle", checked(pickle.dumps(objects))
        yield f"{name}.pt", archive(torch.save, objects)
        expected[name] = {key: plain(cases.behaviour(thing)) for key, thing in objects.items()}
    for name, program in released_programs.programs().items():
        expected[name] = plain(released_programs.behaviour(name, program))
        yield f"{name}.pt2", archive(torch.export.save, without_traces(program))
    yield "expected.json", as_json({"written with": {"torch": torch.__version__.split("+")[0]}, **expected})
    yield "interface.json", as_json({name: released_interface.interface(name) for name in released_interface.MODULES})


if __name__ == "__main__":
    torch.manual_seed(0)
    contents, folder = dict(files()), HERE / pk.__version__
    folder.mkdir()
    for name, data in contents.items():
        (folder / name).write_bytes(data)
