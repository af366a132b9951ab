"""Defines the operators by which compilers, tracers and exported programs see pairkit's work."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch.router import Outputs, Task, run_inside_operator

_library = torch.library.Library("pairkit", "DEF")


def _define(
    schema: str, tags: list[torch.Tag], kernel: Callable[..., Any], fake: Callable[..., Any], vmap: Callable[..., Any]
) -> str:
    name = _library.define(schema, tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    # Torch searches all loaded modules for each new file that registers a fake, which slows `import pairkit`.
    torch.library.register_fake(f"pairkit::{name}", fake, lib=_library)
    torch.library.register_vmap(f"pairkit::{name}", vmap, lib=_library)
    return name


def define_task(
    schema: str,
    task_of: Callable[..., Task],
    check: Callable[[Any], None] = lambda task: None,
    reads_values: bool = False,
) -> None:
    """The schema's last argument is the task's tensors. `check` is for what a graph can only check as it runs.

    A CUDA graph cannot record a task that `reads_values` on the host.
    """

    def returned(outputs: Outputs) -> Any:
        return list(outputs) if schema.endswith("[]") else outputs[0]

    def kernel(*arguments: Any) -> Any:
        task = task_of(*arguments[:-1], [tensor.resolve_neg() for tensor in arguments[-1]])
        check(task)
        return returned(task.execute())

    def vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Any, int]:
        return returned(task_of(*arguments).mapped(info.batch_size, dims[-1], methodcaller("call_operator"))), 0

    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * reads_values]
    name = _define(schema, tags, kernel, lambda *args: returned(task_of(*args).allocate()), vmap)
    _library.impl(name, lambda *arguments: returned(run_inside_operator(task_of(*arguments))), "Autograd")


def define_on_host(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], vmap: Callable[..., Any] | None = None
) -> None:
    """For work that has no derivative, and reads values on the host, which a CUDA graph cannot record."""

    def each_in_turn(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        pairs = list(zip(arguments, dims, strict=True))
        if info.batch_size == 0:
            one = fake(*[value if dim is None else value.sum(dim) for value, dim in pairs])
            return one.new_empty(0, *one.shape), 0
        calls = [[v if dim is None else v.select(dim, i) for v, dim in pairs] for i in range(info.batch_size)]
        return torch.stack([getattr(torch.ops.pairkit, name)(*call) for call in calls]), 0

    name = _define(schema, [torch.Tag.cudagraph_unsafe], kernel, fake, vmap or each_in_turn)


def define_alias(schema: str, translation: Callable[..., Any]) -> None:
    """An operator that only calls others, whose rules then serve it in every mode."""
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(name, translation, key)
