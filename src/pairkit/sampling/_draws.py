"""Routes each kind of draw to a back end: directly, or through an operator where PyTorch must see the call.

The operators are pure, and take a seed that `torch.randint` drew. A compiler would merge two calls of an
operator that drew its own.
"""

import functools

import torch
from torch import Generator, Tensor

from pairkit._backends import choose
from pairkit._dispatch.floats import widest
from pairkit._dispatch.modes import is_compiling
from pairkit._dispatch.operators import define_on_host
from pairkit._dispatch.router import route_of
from pairkit.sampling import _native_draws, _tensor_draws, _tensor_logits
from pairkit.sampling._refusals import refuse_logits, refuse_weights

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
    """`count` indices below `population`, on the device of `like`."""
    if count == 0:
        return torch.empty(0, dtype=torch.int64, device=like.device)
    if generator is not None:
        _check_device(generator, like)
    backend = choose(like)
    if route_of((), False) != "direct" or like.is_meta:
        return torch.ops.pairkit.draw_uniform(_draw_seed(like, generator), population, count, replace, backend)
    module = _native_draws if backend == "cpu" else _tensor_draws
    return module.draw_uniform(generator, population, count, replace, like)


def draw_subsets(population: int, rows: int, count: int, generator: Generator | None) -> Tensor:
    """(rows, count) on the CPU, whatever the generator's device: independent samples without replacement."""
    like = _CPU if generator is None else default_place(generator)
    return _native_draws.draw_subsets(_draw_seed(like, generator), population, rows, count)


def draw_weighted(
    name: str, weights: Tensor, count: int, replace: bool, generator: Generator | None, from_logits: bool = False
) -> Tensor:
    """`count` indices from each row of the weights, which errors call `name`."""
    if count == 0 or weights.numel() == 0:
        return torch.empty(*weights.shape[:-1], count, dtype=torch.int64, device=weights.device)
    if generator is not None:
        _check_device(generator, weights)
    backend = choose(weights)
    if _is_direct(weights):
        return _weighted(generator, name, weights, count, replace, backend, from_logits)
    operator = torch.ops.pairkit.draw_logits if from_logits else torch.ops.pairkit.draw_weighted
    return operator(_draw_seed(weights, generator), name, weights.detach(), count, replace, backend)


def draw_portably(name: str, weights: Tensor, count: int, replace: bool, key: int) -> Tensor:
    """From one float64 row on the CPU. No back end, generator or instruction set changes the draws of a 62-bit key."""
    if count == 0:
        return weights.new_empty(0, dtype=torch.int64)
    indices = _native_draws.draw_portably(key, weights.resolve_neg(), count, replace)
    if indices is None:
        refuse_weights(name, weights, count)
    return indices


def build_alias(weights: Tensor) -> Tensor:
    """The `(n, 2)` table: the 62-bit coin below which a column is kept, and its alias."""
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
    return route_of((tensor,), False) == "direct"


def _draw_seed(like: Tensor, generator: Generator | None) -> Tensor:
    # Naming a generator, even None, selects an overload that compilers handle less well.
    if generator is None:
        return torch.randint(_SEEDS, (), device=like.device)
    return torch.randint(_SEEDS, (), device=like.device, generator=generator)


def _uniform(seed: Tensor, population: int, count: int, replace: bool, backend: str) -> Tensor:
    module = _native_draws if backend == "cpu" else _tensor_draws
    return module.draw_uniform(seed, population, count, replace, seed)


def _weighted(
    source: Generator | Tensor | None,
    name: str,
    rows: Tensor,
    count: int,
    replace: bool,
    backend: str,
    from_logits: bool = False,
) -> Tensor:
    if widest(rows) is torch.float32:
        # Float32 would bias the draws, and checking the weights waits for the device anyway.
        seed = source if isinstance(source, Tensor) else _draw_seed(rows, source)
        return _weighted(seed.cpu(), name, rows.cpu(), count, replace, "cpu", from_logits).to(rows.device)
    if from_logits:
        rows = rows if rows.dtype is torch.bfloat16 or rows.dtype is torch.float16 else _widened(rows)
        indices = (_native_draws if backend == "cpu" else _tensor_logits).draw_logits(source, rows, count, replace)
    else:
        rows = _widened(rows)
        indices = (_native_draws if backend == "cpu" else _tensor_draws).draw_weighted(source, rows, count, replace)
    if indices is None:
        refuse = refuse_logits if from_logits else refuse_weights
        refuse(name, rows, count)
    return indices


def _alias_table(weights: Tensor, backend: str) -> Tensor:
    if widest(weights) is torch.float32:
        return _alias_table(weights.cpu(), "cpu").to(weights.device)
    weights = _widened(weights)
    table = (_native_draws if backend == "cpu" else _tensor_draws).build_alias(weights)
    if table is None:
        refuse_weights("weights", weights, 1)
    return table


def _alias(source: Generator | Tensor | None, table: Tensor, count: int, backend: str) -> Tensor:
    return (_native_draws if backend == "cpu" else _tensor_draws).draw_alias(source, table, count)


def _widened(weights: Tensor) -> Tensor:
    dtype = weights.dtype
    if dtype is torch.float32 or dtype is torch.float64:
        return weights
    return weights.detach().to(torch.float32 if dtype.itemsize <= 2 else torch.float64)


# Under vmap, its `randomness` has decided whether the seed is batched.
define_on_host(
    "draw_uniform(Tensor seed, SymInt population, SymInt count, bool replace, str backend) -> Tensor",
    _uniform,
    lambda seed, population, count, replace, backend: seed.new_empty(count),
)
define_on_host(
    "draw_weighted(Tensor seed, str name, Tensor weights, SymInt count, bool replace, str backend) -> Tensor",
    _weighted,
    lambda seed, name, weights, count, replace, backend: seed.new_empty(*weights.shape[:-1], count),
)
define_on_host(
    "draw_logits(Tensor seed, str name, Tensor logits, SymInt count, bool replace, str backend) -> Tensor",
    functools.partial(_weighted, from_logits=True),
    lambda seed, name, logits, count, replace, backend: seed.new_empty(*logits.shape[:-1], count),
)
define_on_host(
    "build_alias(Tensor weights, str backend) -> Tensor",
    _alias_table,
    lambda weights, backend: weights.new_empty(weights.shape[0], 2, dtype=torch.int64),
)
define_on_host(
    "draw_alias(Tensor seed, Tensor table, SymInt count, str backend) -> Tensor",
    _alias,
    lambda seed, table, count, backend: seed.new_empty(count),
)
