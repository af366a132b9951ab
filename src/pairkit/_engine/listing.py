"""Runs a search whose result has a size that depends on the data: natively, or else by searches for the nearest."""

import ctypes
import os
import sys
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._backends import cpu
from pairkit._dispatch import modes
from pairkit._dispatch.operators import define_on_host
from pairkit._dispatch.router import route_of
from pairkit._engine.flattening import flattened, unflattened
from pairkit._engine.widening import by_nearest
from pairkit._pairs.operation import Operation
from pairkit._pairs.searches import Within


def list_pairs(operation: Operation) -> tuple[Tensor, Tensor, Tensor]:
    """For `Within`: each query's count (..., n, 1), and the flat indices and values. They are constants."""
    named, backend = operation.tensors(), _backends.forced()
    if operation.x1.data.is_meta:
        raise ValueError("the size of radius's result depends on the data, which meta tensors do not have")
    if route_of(list(named.values()), differentiable=False) == "direct":
        return _execute(operation, backend)
    settings = " ".join(list(named)), operation.dtype, backend
    return tuple(torch.ops.pairkit.list_pairs(*flattened(operation), *settings, list(named.values())))


@modes.hidden_from_dynamo
def _execute(operation: Operation, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    counts, pair_bytes = _new_counts(operation).zero_(), 8 + operation.dtype.itemsize
    # Building the result takes about as much again.
    most = _memory(counts.device) // (2 * pair_bytes)
    within = cast(Within, operation.reduction)
    partners = min(operation.pairs.partners(operation), operation.second.count)
    if (each := min(within.most, partners - (operation.x2 is None))) <= 0 or not counts.numel():
        return counts, counts.new_empty(0), counts.new_empty(0, dtype=operation.dtype)
    operation = replace(operation, reduction=replace(within, most=each))
    if _backends.serving(operation, backend, counts) is cpu:
        found = cpu.list_pairs(operation, counts, most)
    else:
        found = by_nearest(operation, backend, counts, most)
    if found is None:
        raise MemoryError(
            f"more than {most:,} pairs lie within r, and would take over half of the memory of {counts.device}; lower "
            "r, set max_neighbors, or pass the queries in parts"
        )
    return counts, *found


def _new_counts(operation: Operation) -> Tensor:
    return operation.x1.data.new_empty(*operation.batch(), operation.x1.count, 1, dtype=torch.int64)


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if sys.platform == "win32":
        # MEMORYSTATUSEX starts with its own size, and its second 64-bit word is the physical memory.
        status = (ctypes.c_uint64 * 8)(64)
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@modes.hidden_from_dynamo
def _kernel(records: str, settings: list[float], names: str, dtype: torch.dtype, backend: str, tensors: Any) -> Any:
    named = {name: tensor.resolve_neg() for name, tensor in zip(names.split(), tensors, strict=True)}
    return list(_execute(unflattened(records, settings, named, dtype), backend))


def _fake(records: str, settings: list[float], names: str, dtype: torch.dtype, backend: str, tensors: Any) -> Any:
    counts = _new_counts(unflattened(records, settings, dict(zip(names.split(), tensors, strict=True)), dtype))
    total = torch.library.get_ctx().new_dynamic_size()
    return [counts, counts.new_empty(total), counts.new_empty(total, dtype=dtype)]


def _refuse_vmap(*arguments: Any) -> Any:
    raise ValueError("the size of radius's result depends on the data, so vmap cannot map it; pass the batch to radius")


define_on_host(
    "list_pairs(str records, float[] settings, str names, ScalarType dtype, str backend, Tensor[] tensors) -> Tensor[]",
    _kernel,
    _fake,
    _refuse_vmap,
)
