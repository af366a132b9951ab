"""Routes each kind of draw to a back end: directly, or through an operator where PyTorch must see the call.

The operators are pure, and take a seed that ``torch.randint`` drew. A compiler would merge two calls of an
operator that drew its own.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Generator, Tensor

from pairkit._backends import choose, sampling_cpu, sampling_torch
from pairkit._engine.rules import register_rules
from pairkit._modes import in_transform, is_compiling, is_observed, is_plain

_SEEDS = 2**62
_CPU = torch.empty(0, dtype=torch.int64, device="cpu")
_has_torch_function = torch.overrides.has_torch_function_unary


def default_place(generator: Generator | None) -> Tensor:
    """An empty tensor on the generator's device, else on the default one."""
    if generator is not None:
        return torch.empty(0, device=generator.device)
    # The default device is set by a function mode, and asking for it takes longer than a small call.
    return torch.empty(0) if is_compiling() or _has_torch_function(_CPU) else _CPU


def draw_uniform(population: int, count: int, replace: bool, like: Tensor, generator: Generator | None) -> Tensor:
    """``count`` indices below ``population``, on the device of ``like``."""
    if count == 0:
        return torch.empty(0, dtype=torch.int64, device=like.device)
    if generator is not None:
        _check_device(generator, like)
    backend = choose(like)
    if is_observed() or in_transform() or like.is_meta:
        return torch.ops.pairkit.draw_uniform(_draw_seed(like, generator), population, count, replace, backend)
    module = sampling_cpu if backend == "cpu" else sampling_torch
    return module.draw_uniform(generator, population, count, replace, like)


def draw_subsets(population: int, rows: int, count: int, generator: Generator | None) -> Tensor:
    """(rows, count) on the CPU, whatever the generator's device: independent samples without replacement."""
    like = _CPU if generator is None else default_place(generator)
    return sampling_cpu.draw_subsets(_draw_seed(like, generator), population, rows, count)


def draw_weighted(name: str, weights: Tensor, count: int, replace: bool, generator: Generator | None) -> Tensor:
    """``count`` indices from each row of the weights, which errors call ``name``."""
    if count == 0 or weights.numel() == 0:
        return torch.empty(*weights.shape[:-1], count, dtype=torch.int64, device=weights.device)
    if generator is not None:
        _check_device(generator, weights)
    backend = choose(weights)
    if _is_direct(weights):
        return _weighted(generator, name, weights, count, replace, backend)
    seed = _draw_seed(weights, generator)
    return torch.ops.pairkit.draw_weighted(seed, name, weights.detach(), count, replace, backend)


def build_alias(weights: Tensor) -> Tensor:
    """The ``(n, 2)`` table: the 62-bit coin below which a column is kept, and its alias."""
    if _is_direct(weights):
        return _alias_table(weights, choose(weights))
    return torch.ops.pairkit.build_alias(weights.detach(), choose(weights))


def draw_alias(table: Tensor, count: int, generator: Generator | None) -> Tensor:
    if count == 0:
        return table.new_empty(0)
    if generator is not None:
        _check_device(generator, table)
    backend = choose(table)
    if _is_direct(table):
        return _alias(generator, table, count, backend)
    return torch.ops.pairkit.draw_alias(_draw_seed(table, generator), table, count, backend)


def _check_device(generator: Generator, like: Tensor) -> None:
    if not like.is_meta and generator.device.type != like.device.type:
        raise ValueError(f"generator is on {generator.device}, but the tensors are on {like.device}")


def _is_direct(tensor: Tensor) -> bool:
    return not (is_observed() or in_transform()) and is_plain(tensor)


def _draw_seed(like: Tensor, generator: Generator | None) -> Tensor:
    # Naming a generator, even None, selects an overload that compilers handle less well.
    if generator is None:
        return torch.randint(_SEEDS, (), device=like.device)
    return torch.randint(_SEEDS, (), device=like.device, generator=generator)


def _uniform(seed: Tensor, population: int, count: int, replace: bool, backend: str) -> Tensor:
    module = sampling_cpu if backend == "cpu" else sampling_torch
    return module.draw_uniform(seed, population, count, replace, seed)


def _weighted(
    source: Generator | Tensor | None, name: str, weights: Tensor, count: int, replace: bool, backend: str
) -> Tensor:
    weights = _widened(weights)
    module = sampling_cpu if backend == "cpu" else sampling_torch
    indices = module.draw_weighted(source, weights, count, replace)
    if indices is None:
        _refuse(name, weights, count)
    return indices


def _alias_table(weights: Tensor, backend: str) -> Tensor:
    weights = _widened(weights)
    table = (sampling_cpu if backend == "cpu" else sampling_torch).build_alias(weights)
    if table is None:
        _refuse("weights", weights, 1)
    return table


def _alias(source: Generator | Tensor | None, table: Tensor, count: int, backend: str) -> Tensor:
    return (sampling_cpu if backend == "cpu" else sampling_torch).draw_alias(source, table, count)


def _widened(weights: Tensor) -> Tensor:
    dtype = weights.dtype
    if dtype is torch.float32 or dtype is torch.float64:
        return weights
    return weights.detach().to(torch.float32 if dtype.itemsize <= 2 else torch.float64)


def _refuse(name: str, weights: Tensor, count: int) -> NoReturn:
    """Finds out why a back end could not draw."""

    def first(mask: Tensor) -> tuple[tuple[int, ...], str]:
        index = tuple(mask.nonzero()[0].tolist())
        return index, f"{name}{list(index)}" if index else name

    for cause, mask in [("NaN", weights.isnan()), ("negative", weights < 0), ("infinite", weights.isinf())]:
        if mask.any():
            raise ValueError(f"{first(mask)[1]} is {cause}; weights must be finite and non-negative")
    positive = (weights > 0).sum(-1)
    if not positive.all():
        raise ValueError(f"{first(positive == 0)[1]} is all zero; at least one weight must be positive")
    index, row = first(positive < count)
    raise ValueError(
        f"cannot make {count} draws without replacement: the number of non-zero weights in {row} is "
        f"{int(positive[index])}"
    )


_library = torch.library.Library("pairkit", "FRAGMENT")


def _define(schema: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    # The kernels read their seed or check their weights on the host, which a CUDA graph cannot record.
    name = _library.define(f"{schema} -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
    operator = getattr(torch.ops.pairkit, name).default

    def each_in_turn(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        """Follows vmap's ``randomness``, which has decided whether the seed is batched."""
        pairs = list(zip(arguments, dims, strict=True))
        if info.batch_size == 0:
            one = fake(*[value if dim is None else value.sum(dim) for value, dim in pairs])
            return one.new_empty(0, *one.shape), 0
        calls = [
            [value if dim is None else value.select(dim, i) for value, dim in pairs] for i in range(info.batch_size)
        ]
        return torch.stack([operator(*call) for call in calls]), 0

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    register_rules(_library, name, fake, each_in_turn)


_define(
    "draw_uniform(Tensor seed, SymInt population, SymInt count, bool replace, str backend)",
    _uniform,
    lambda seed, population, count, replace, backend: seed.new_empty(count),
)
_define(
    "draw_weighted(Tensor seed, str name, Tensor weights, SymInt count, bool replace, str backend)",
    _weighted,
    lambda seed, name, weights, count, replace, backend: seed.new_empty(*weights.shape[:-1], count),
)
_define(
    "build_alias(Tensor weights, str backend)",
    _alias_table,
    lambda weights, backend: weights.new_empty(weights.shape[0], 2, dtype=torch.int64),
)
_define(
    "draw_alias(Tensor seed, Tensor table, SymInt count, str backend)",
    _alias,
    lambda seed, table, count, backend: seed.new_empty(count),
)
