"""What the permutation tests share: their arguments, and the way from statistics to a p-value."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pairkit._dispatch import onnx
from pairkit._inputs.arguments import as_integer
from pairkit.sampling._checks import check_generator

# Statistics this many times their rounding error apart count as equal.
_TIE = 32


class _Pair(NamedTuple):
    statistic: Tensor
    pvalue: Tensor


class MMDTestResult(_Pair):
    """The result of `mmd_test` or `hsic_test`: a named tuple that unpacks as `(statistic, pvalue)`.

    Attributes:
        statistic: The statistic of the samples as they were given, a scalar tensor.
        pvalue: The p-value, a scalar tensor.
        null_distribution: The statistic of each random permutation, `(permutations,)`. It is not an item of the tuple.
            It is None in a result that was constructed from the two items, or saved by version 0.1.

    Examples:
        >>> result = pk.mmd_test(torch.zeros(2, 1), torch.zeros(2, 1), pk.RBF(), permutations=3)
        >>> result, result.null_distribution
        (MMDTestResult(statistic=tensor(0.), pvalue=tensor(1.)), tensor([0., 0., 0.]))
    """

    null_distribution: Tensor | None = None

    def _replace(self, /, **items: Any) -> Self:
        result = super()._replace(**items)
        result.null_distribution = self.null_distribution
        return result

    # For `copy.replace`.
    __replace__ = _replace


def checked_permutations(permutations: int, generator: torch.Generator | None) -> int:
    onnx.refuse_if_exporting("a permutation test", "it draws random numbers; export mmd2 or hsic")
    permutations = as_integer("permutations", permutations)
    if permutations < 1:
        raise ValueError(f"permutations is {permutations}; it must be at least 1")
    if generator is not None:
        check_generator(generator)
    return permutations


def random_order(points: Tensor, generator: torch.Generator | None) -> Tensor:
    """With the rows shuffled, the observed statistic's sums stay as small as the others', and round alike."""
    device = torch.device("cpu") if generator is None else generator.device
    return torch.randperm(len(points), generator=generator, device=device).to(points.device)


def verdict(
    statistics: Tensor, rounding: Tensor, dtype: torch.dtype, device: torch.device, ranked: Tensor | None = None
) -> MMDTestResult:
    """The statistics are float64, with the observed one first.

    They are compared as they are, or by `ranked`, which rises with them. `rounding` is the size of its error.
    """
    observed, ranked = statistics[0], statistics if ranked is None else ranked
    pvalue = (ranked >= ranked[0] - _TIE * rounding).double().mean()
    pvalue = torch.where(observed.isfinite(), pvalue, torch.nan).to(torch.promote_types(dtype, torch.float32))
    result = MMDTestResult(observed.to(dtype, copy=True).to(device), pvalue.to(device))
    result.null_distribution = statistics[1:].to(dtype).to(device)
    return result
