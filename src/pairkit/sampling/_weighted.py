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
    """Draws indices from each row of weights or logits, as `torch.multinomial` does, without its cap of 2²⁴ weights.

    Formula:
        ```text
        w              = exp(input) if from_logits else input
        P(a draw is i) = w[i] / Σ_j w[j]
        ```
        Without replacement, the sum is over the items that have not been drawn yet.

    Args:
        input: Weights or logits of any real dtype, `(..., n)`. Weights are finite and non-negative. They need not sum
            to 1, and their sum may even overflow. Logits are finite or −inf.
        num_samples: The number of draws from each row. Rows are independent.
        replacement: Whether an index can be drawn again. If not, a row of the result is in the order of successive
            draws, so every prefix of it is a sample too.
        generator: The source of randomness, if not torch's default generator for the device.
        from_logits: Whether to draw from `softmax(input, -1)`. Pass the logits themselves, without a softmax.

    Returns:
        The indices, `(..., num_samples)`, as int64.

    Raises:
        ValueError: If a weight is negative, NaN or infinite, or a row is empty or all zero. If a logit is NaN or +inf,
            or a row is all −inf. If, without replacement, a row has fewer non-zero weights or finite logits than
            `num_samples`. The message names the place. Also if `input` is 0-d, `num_samples` is negative, or the
            generator is on another device.
        TypeError: If `num_samples` is not an integer, or `generator` is not a `torch.Generator`.

    Notes:
        - A weight of zero, or a logit of −inf, is never drawn.
        - Without replacement, every finite logit can be drawn, and keeps its odds against the others that are left. So
          a mask of −1e9 or `finfo.min` only puts its items last, in random order. Mask with −inf to rule them out.
        - Integer logits beyond 2⁵³ are rounded to float64.
        - Zero draws always succeed, and do not look at the values.

    Examples:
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
    """Weights that are prepared once, so that each later draw with replacement takes constant time.

    The table stays on the weights' device, does not follow later changes to them, and can be pickled.

    Formula:
        ```text
        P(a draw is i) = weights[i] / Σ_j weights[j]
        ```

    Args:
        weights: Finite, non-negative numbers of any real dtype, `(n,)`. They need not sum to 1.

    Raises:
        ValueError: If `weights` is empty, all zero or not one-dimensional, or a weight is negative, NaN or infinite.

    Examples:
        >>> table = pk.AliasTable([0.0, 0.0, 2.5])
        >>> table.sample(3)
        tensor([2, 2, 2])
    """

    def __init__(self, weights: ArrayLike) -> None:
        self._table = build_alias(as_row(weights, 1))

    def sample(self, size: Size = None, *, generator: Generator | None = None) -> Tensor:
        """Draws indices with replacement. A zero weight is never drawn.

        Formula:
            ```text
            P(a draw is i) = weights[i] / Σ_j weights[j]
            ```

        Args:
            size: The shape of the draws. `None` makes one draw, as a 0-d tensor.
            generator: The source of randomness, if not torch's default generator for the device.

        Returns:
            The indices, as int64, in the shape `size`.

        Raises:
            ValueError: If `size` is negative, or the generator is on another device than the table.
            TypeError: If `size` is not made of integers, or `generator` is not a `torch.Generator`.

        Examples:
            >>> pk.AliasTable([1, 2, 3]).sample((4, 5)).shape
            torch.Size([4, 5])
        """
        shape, count = as_shape("size", size)
        if generator is not None:
            check_generator(generator)
        indices = draw_alias(self._table, count, generator)
        return indices if len(shape) == 1 else indices.view(shape)


class WeightedRandomSampler(torch.utils.data.WeightedRandomSampler):
    """A drop-in subclass of `torch.utils.data.WeightedRandomSampler`, which yields weighted indices to a `DataLoader`.

    The arguments become attributes of the same names. They are read afresh at the start of each pass, so the weights
    can be changed between epochs.

    Formula:
        ```text
        each pass = multinomial(weights, num_samples, replacement, generator=generator)
        ```

    Args:
        weights: Finite, non-negative numbers, `(n,)`, one for each item of the data set. They need not sum to 1.
        num_samples: The number of indices in each pass.
        replacement: Whether an index can be drawn again within a pass.
        generator: The source of randomness, if not torch's default generator for the device.

    Raises:
        ValueError: If `weights` is empty or not one-dimensional, `num_samples` is negative or not an integer,
            `replacement` is not a boolean, or there are more draws than items without replacement. The weights' values
            are checked at the start of each pass, as in [`multinomial`][pairkit.multinomial].
        TypeError: If `generator` is not a `torch.Generator`.

    Examples:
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
        """Draws the indices of one pass."""
        weights = as_row(self.weights, self.num_samples, self.replacement)
        indices = draw_weighted("weights", weights, self.num_samples, self.replacement, self.generator)
        # A list of Python integers takes five times the tensor's memory.
        for piece in indices.cpu().split(2**16):
            yield from piece.tolist()
