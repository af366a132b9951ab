"""Sampling with the native kernels. Each call takes one seed from torch's generator."""

import functools
import threading

import torch
from torch import Generator, Tensor

from pairkit import _backends, _native
from pairkit._dispatch.modes import allocate_on_cpu, has_function_mode
from pairkit._inputs.arguments import ArrayLike


class _Scratch(threading.local):
    """Reused, because making a tensor takes longer than a small call's draws."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.seed = torch.empty((), dtype=torch.int64, device="cpu")
        self.draw_seed = self.seed.random_


_scratch = _Scratch()


def _seed(source: Generator | Tensor | None) -> Tensor:
    """Good until this thread's next call."""
    if source is None:
        return _scratch.draw_seed()
    return _scratch.seed.copy_(source) if isinstance(source, Tensor) else _scratch.draw_seed(generator=source)


def enter(
    population: int, count: int, replace: bool, p: ArrayLike | None, generator: Generator | None
) -> Tensor | None:
    """The native entry: indices for a plain eager call on the CPU, and None for any other."""
    # A function mode may have set another default device.
    if not _backends.admits_entry() or has_function_mode() or count == 0:
        return None
    if generator is None:
        draw_seed = _scratch.draw_seed
    elif generator.device.type == "cpu":
        draw_seed = functools.partial(_scratch.draw_seed, generator=generator)
    else:
        return None
    return _native.module.choose(draw_seed, population, count, replace, p, allocate_on_cpu, torch.get_num_threads())


def draw_uniform(source: Generator | Tensor | None, population: int, count: int, replace: bool, like: Tensor) -> Tensor:
    threads = torch.get_num_threads()
    return _native.module.draw_uniform(_seed(source), population, count, replace, allocate_on_cpu, threads)


def draw_subsets(seed: Tensor, population: int, rows: int, count: int) -> Tensor:
    """(rows, count): independent samples without replacement."""
    return _native.module.draw_subsets(_seed(seed), population, rows, count, allocate_on_cpu, torch.get_num_threads())


def draw_weighted(source: Generator | Tensor | None, weights: Tensor, count: int, replace: bool) -> Tensor | None:
    if weights.stride()[-1] != 1:
        weights = weights.contiguous()
    threads = torch.get_num_threads()
    return _native.module.draw_weighted(_seed(source), weights, count, replace, allocate_on_cpu, threads)


def draw_logits(source: Generator | Tensor | None, logits: Tensor, count: int, replace: bool) -> Tensor | None:
    if logits.stride()[-1] != 1:
        logits = logits.contiguous()
    return _native.module.draw_logits(_seed(source), logits, count, replace, allocate_on_cpu, torch.get_num_threads())


def draw_portably(key: int, weights: Tensor, count: int, replace: bool) -> Tensor | None:
    """By the instruction set that every CPU has, as wider ones round their sums differently."""
    seed, threads = torch.tensor(key, device="cpu"), torch.get_num_threads()
    return _native.load("baseline").draw_weighted(seed, weights.contiguous(), count, replace, allocate_on_cpu, threads)


def build_alias(weights: Tensor) -> Tensor | None:
    return _native.module.build_alias(weights.contiguous(), allocate_on_cpu, torch.get_num_threads())


def draw_alias(source: Generator | Tensor | None, table: Tensor, count: int) -> Tensor:
    threads = torch.get_num_threads()
    return _native.module.draw_alias(_seed(source), table.contiguous(), count, allocate_on_cpu, threads)
