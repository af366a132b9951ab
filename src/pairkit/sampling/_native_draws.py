"""Sampling with the native kernels. Each call takes one seed from torch's generator."""

import threading

import torch
from torch import Generator, Tensor

from pairkit import _native


class _Scratch(threading.local):
    """Reused, because making a tensor takes longer than a small call's draws."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.seed = torch.empty((), dtype=torch.int64, device="cpu")


_scratch = _Scratch()
_new_indices = _scratch.seed.new_empty


def _seed(source: Generator | Tensor | None) -> int:
    """The address of the seed, good until this thread's next call."""
    if source is None:
        return _scratch.seed.random_().data_ptr()
    if isinstance(source, Tensor):
        return _scratch.seed.copy_(source).data_ptr()
    return _scratch.seed.random_(generator=source).data_ptr()


def draw_uniform(source: Generator | Tensor | None, population: int, count: int, replace: bool, like: Tensor) -> Tensor:
    out = _new_indices(count)
    _native.module.draw_uniform(_seed(source), population, count, replace, out.data_ptr(), torch.get_num_threads())
    return out


def draw_subsets(seed: Tensor, population: int, rows: int, count: int) -> Tensor:
    """(rows, count): independent samples without replacement."""
    out = _new_indices(rows, count)
    _native.module.draw_subsets(_seed(seed), population, rows, count, out.data_ptr(), torch.get_num_threads())
    return out


def draw_weighted(source: Generator | Tensor | None, weights: Tensor, count: int, replace: bool) -> Tensor | None:
    out = _new_indices(count) if weights.ndim == 1 else _new_indices(*weights.shape[:-1], count)
    if weights.stride()[-1] != 1:
        weights = weights.contiguous()
    threads = torch.get_num_threads()
    valid = _native.module.draw_weighted(_seed(source), weights, count, replace, out.data_ptr(), threads)
    return out if valid else None


def build_alias(weights: Tensor) -> Tensor | None:
    table = _new_indices(len(weights), 2)
    valid = _native.module.build_alias(weights.contiguous(), table.data_ptr(), torch.get_num_threads())
    return table if valid else None


def draw_alias(source: Generator | Tensor | None, table: Tensor, count: int) -> Tensor:
    out = _new_indices(count)
    _native.module.draw_alias(_seed(source), table.contiguous(), count, out.data_ptr(), torch.get_num_threads())
    return out
