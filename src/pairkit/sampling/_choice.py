"""`choice`: NumPy's sampling for tensors."""

import numbers
from typing import Any

import torch
from torch import Generator, Tensor

from pairkit._inputs.arguments import ArrayLike, as_integer, as_tensor
from pairkit.sampling._checks import (
    LARGEST,
    Size,
    as_flag,
    as_shape,
    as_weights,
    check_generator,
    check_population,
)
from pairkit.sampling._draws import default_place, draw_uniform, draw_weighted
from pairkit.sampling._native_draws import enter


class _Default(int):
    """Tells `axis=0` from no `axis`."""


_FIRST_AXIS = _Default(0)
# torch cannot index these dtypes, but it can move their bits.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def choice(
    input: ArrayLike,
    size: Size = None,
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = _FIRST_AXIS,
    shuffle: bool = True,
    *,
    dim: int | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Draws random slices of a tensor, or random integers, as `numpy.random.Generator.choice` does.

    Formula:
        ```text
        P(a draw is i) = p[i] / Σ_j p[j]
        ```
        Without replacement, the sum is over the items that have not been drawn yet.

    Args:
        input: The population: a tensor, array, frame or list with n slices along `axis`, of any numeric dtype, complex
            included. An integer n stands for `arange(n)`, which is never built.
        size: The shape of the draws. `None` makes one draw, with no dimension of its own.
        replace: Whether an item can be drawn again. If not, the result is in the order of successive draws, so every
            prefix of it is a sample too.
        p: Weights, `(n,)`: finite, non-negative numbers of any real dtype. They need not sum to 1, and their sum may
            even overflow. A zero weight is never drawn. `None` weights all items equally.
        axis: The dimension to draw along. The default is 0.
        shuffle: `False` leaves the order of draws without replacement unspecified.
        dim: Torch's word for `axis`. Give at most one of the two.
        generator: The source of randomness, if not torch's default generator for the device.

    Returns:
        The chosen slices, in the shape of `input` with `size` in the place of `axis`. For an integer `input` they are
        int64, on the device of `p`, else of the generator, else the default one.

    Raises:
        ValueError: If a weight is negative, NaN or infinite, all weights are zero, or `p` does not have length n. If
            the population is empty. If, without replacement, there are more draws than items, or than non-zero weights.
            Also if `size` is negative, `axis` is out of range, both `axis` and `dim` are given, weights are passed in
            the place of `replace`, or the generator is on another device than the tensors.
        TypeError: If `input` holds strings, `size` is not made of integers, or `generator` is not a `torch.Generator`.

    Notes:
        - Gradients flow to the chosen slices. The weights get none.
        - Zero draws succeed on any population, and do not look at the weights' values.
        - A 0-d tensor as `input` raises `ValueError`: pass `int(input)`.
        - For strings and other objects, draw indices: `[names[i] for i in pk.choice(len(names), 5)]`.

    Examples:
        >>> pk.choice(torch.zeros(100, 3), (4, 5)).shape
        torch.Size([4, 5, 3])
        >>> pk.choice(10**18, 2, replace=False).shape
        torch.Size([2])
        >>> pk.choice(torch.tensor([10, 20, 30]), 4, p=[0, 7, 0])
        tensor([20, 20, 20, 20])
        >>> pk.choice(3, 2, replace=False, p=[5, 0, 0])
        Traceback (most recent call last):
        ValueError: cannot make 2 draws without replacement: the number of non-zero weights in p is 1
    """
    # The usual arguments are told apart inline: a small call is over in a few microseconds.
    shape, count = ((size,), size) if type(size) is int and 0 <= size < 2**40 else as_shape("size", size)
    if type(replace) is not bool or shuffle is not True:
        replace, shuffle = as_flag("replace", replace), as_flag("shuffle", shuffle)
    if dim is not None and axis is not _FIRST_AXIS:
        raise ValueError(f"axis is {axis!r} and dim is {dim!r}; they mean the same, so give only one")
    if generator is not None:
        check_generator(generator)

    items: Tensor | None = None
    if type(input) is int and 0 < input <= LARGEST:
        population = input
    elif isinstance(input, Tensor) or not _is_scalar(input):
        device = None if isinstance(input, Tensor) else _device_of(p, generator)
        items = as_tensor("input", input, device, opaque=True, exact=True)
        axis = _as_axis(items, axis, dim)
        population = items.shape[axis]
    else:
        population = _as_population(input, count)
    if population == 0 or (not replace and population < count):
        check_population("input", population, count, replace)

    indices = enter(population, count, replace, p, generator) if items is None or items.is_cpu else None
    if indices is None:
        indices = _draw(items, population, count, replace, p, generator)
    if items is None:
        return indices if len(shape) == 1 else indices.view(shape)
    chosen = _take(items, axis, indices)
    return chosen if len(shape) == 1 else chosen.view(items.shape[:axis] + shape + items.shape[axis + 1 :])


def _draw(
    items: Tensor | None, population: int, count: int, replace: bool, p: ArrayLike | None, generator: Generator | None
) -> Tensor:
    if p is None:
        return draw_uniform(population, count, replace, default_place(generator) if items is None else items, generator)
    weights = as_weights("p", p, _device_of(p, generator) if items is None else items.device)
    if weights.shape != (population,):
        raise ValueError(f"p has shape {tuple(weights.shape)}; its length must be the population's, {population}")
    return draw_weighted("p", weights, count, replace, generator)


def _is_scalar(input: Any) -> bool:
    return isinstance(input, (numbers.Number, torch.SymInt)) or getattr(input, "ndim", None) == 0


def _as_population(input: Any, count: int) -> int:
    try:
        population = as_integer("input", input) + 0
    except TypeError:
        raise ValueError(f"input is {input!r}; it must be an integer or have at least one dimension") from None
    if isinstance(population, torch.SymInt):
        return population
    if population > LARGEST or (population < 0 and count > 0):
        raise ValueError(f"input is {population}; an integer population must be from 1 to 2**63 - 1")
    return max(population, 0)


def _as_axis(items: Tensor, axis: int, dim: int | None) -> int:
    dims = items.ndim
    if dims == 0:
        raise ValueError("input is a 0-d tensor; pass int(input) to draw from arange(input)")
    if dim is None and axis is _FIRST_AXIS:
        return 0
    name = "axis" if dim is None else "dim"
    axis = as_integer(name, axis if dim is None else dim)
    if not -dims <= axis < dims:
        raise ValueError(f"{name} is {axis}; for a {dims}-D input it must be from {-dims} to {dims - 1}")
    return axis % dims


def _device_of(p: ArrayLike, generator: Generator | None) -> torch.device | None:
    """Where lists and NumPy arrays go when `input` is not a tensor."""
    return p.device if isinstance(p, Tensor) else None if generator is None else generator.device


def _take(items: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`index_select`, but for the cases that it serves badly."""
    if items.dtype in _SIGNED:
        return _take(items.view(_SIGNED[items.dtype]), axis, indices).view(items.dtype)
    if not items.is_cpu and items.requires_grad:
        # On a GPU only this backward adds repeated draws in a fixed order; on a CPU only index_select's does.
        return items[(slice(None),) * axis + (indices,)]
    if axis == 1 and not items.is_contiguous():
        return items[None].index_select(2, indices).squeeze(0)  # along dimension 1 it would copy all the items
    return items.index_select(axis, indices)
