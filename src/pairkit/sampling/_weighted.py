"""Indices drawn by weight: from a batch of rows, from a prepared table, and for a DataLoader."""

from collections.abc import Iterator

import torch
import torch.utils.data
from torch import Generator, Tensor

from pairkit._dispatch.floats import widest
from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.conversion import is_read_only
from pairkit.sampling._checks import (
    Size,
    as_flag,
    as_num_samples,
    as_row,
    as_shape,
    as_weights,
    check_generator,
    check_population,
)
from pairkit.sampling._draws import build_alias, draw_alias, draw_weighted


def multinomial(
    input: ArrayLike,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
    from_logits: bool = False,
) -> Tensor:
    """Draw indices from each row of weights, as ``torch.multinomial`` does, without its cap of 2²⁴ weights.

    ``input`` is ``(..., n)``: finite, non-negative weights of any real dtype, which need not sum to 1. The
    result is ``(..., num_samples)``, int64. Rows are independent, and a zero weight is never drawn. Without
    replacement, a row is in the order of successive draws.

    With ``from_logits``, the weights are ``softmax(input, -1)``, which is never built. A logit of -inf is never
    drawn, and NaN and +inf raise. Without replacement, every finite logit can be drawn, however low it is.

    >>> pk.multinomial(torch.tensor([[0, 5, 0], [0, 0, 2]]), 2, replacement=True)
    tensor([[1, 1],
            [2, 2]])
    >>> pk.multinomial([-2000, 0, -torch.inf, -1000], 3, from_logits=True)
    tensor([1, 3, 0])
    """
    if generator is not None:
        check_generator(generator)
    weights = as_weights("input", input, None if generator is None or isinstance(input, Tensor) else generator.device)
    if weights.ndim == 0:
        raise ValueError("input is a 0-d tensor; it must be weights of shape (..., n)")
    count = as_num_samples(num_samples)
    if type(replacement) is not bool:
        replacement = as_flag("replacement", replacement)
    if type(from_logits) is not bool:
        from_logits = as_flag("from_logits", from_logits)
    check_population("a row of input", weights.shape[-1], count, replacement)
    return draw_weighted("input", weights, count, replacement, generator, from_logits)


class AliasTable:
    """Weights prepared once, in O(n), for any number of draws with replacement at O(1) each.

    ``weights`` is ``(n,)``: finite, non-negative and not all zero. The table takes 16 bytes an item on the
    weights' device, does not follow later changes to them, and can be pickled.

    >>> table = pk.AliasTable([0.0, 0.0, 2.5])
    >>> table.sample(3)
    tensor([2, 2, 2])
    """

    def __init__(self, weights: ArrayLike) -> None:
        self._table = build_alias(as_row(weights, 1))

    def sample(self, size: Size = None, *, generator: Generator | None = None) -> Tensor:
        """Draw int64 indices of shape ``size``. ``None`` is one draw, as a 0-d tensor.

        >>> pk.AliasTable([1, 2, 3]).sample((4, 5)).shape
        torch.Size([4, 5])
        """
        shape, count = as_shape("size", size)
        if generator is not None:
            check_generator(generator)
        indices = draw_alias(self._table, count, generator)
        return indices if len(shape) == 1 else indices.view(shape)


class WeightedRandomSampler(torch.utils.data.WeightedRandomSampler):
    """A drop-in for ``torch.utils.data.WeightedRandomSampler`` that draws with ``multinomial``.

    Each pass yields ``num_samples`` indices into the ``(n,)`` weights. The arguments are attributes of the
    same names, read afresh at the start of each pass, where the weights' values are also checked.

    >>> sampler = pk.WeightedRandomSampler([0, 1, 0], num_samples=4)
    >>> list(torch.utils.data.DataLoader(["a", "b", "c"], batch_size=2, sampler=sampler))
    [['b', 'b'], ['b', 'b']]
    """

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        try:
            self.num_samples = as_num_samples(num_samples)
            self.replacement = as_flag("replacement", replacement)
        except TypeError as error:
            raise ValueError(*error.args) from None  # as torch's does
        row = as_row(weights, self.num_samples, self.replacement)
        # Users edit this attribute in place.
        self.weights = row.to(widest(row), copy=is_read_only(weights))
        if generator is not None:
            check_generator(generator)
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        weights = as_row(self.weights, self.num_samples, self.replacement)
        indices = draw_weighted("weights", weights, self.num_samples, self.replacement, self.generator)
        # A list of Python integers takes five times the tensor's memory.
        for piece in indices.cpu().split(2**16):
            yield from piece.tolist()
