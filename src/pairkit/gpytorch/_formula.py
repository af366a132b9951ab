"""A kernel as a formula and a flat list of tensors, which is the form in which linear_operator handles one."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit._pairs.arithmetic import widen
from pairkit._pairs.masking import shielded
from pairkit.kernels import Kernel, Matern, Periodic, Polynomial, RationalQuadratic, made

# (kind, setting, parts). Pickles hold these plain values. Each kind takes its parameters after its parts have taken
# theirs. A parameter is (..., 1, d or 1), and means what it does in GPyTorch.
Formula: TypeAlias = tuple[str, Any, tuple["Formula", ...]]


def kernel_of(formula: Formula, parameters: Sequence[Tensor]) -> Kernel:
    """Raises ValueError if a parameter is out of range."""
    return _built(formula, iter(parameters))


def _built(formula: Formula, parameters: Iterator[Tensor]) -> Kernel:
    kind, setting, inner = formula
    parts = [_built(part, parameters) for part in inner] if inner else []
    match kind:
        case "matern":
            return Matern(next(parameters), nu=setting)
        case "periodic":
            # GPyTorch divides by the lengthscale, and pairkit by its square.
            return Periodic(widen(next(parameters)).sqrt(), period=next(parameters))
        case "rational quadratic":
            return RationalQuadratic(next(parameters), alpha=next(parameters))
        case "constant":
            return made("constant", {"constant": next(parameters)}, ())
        case "linear":
            return Polynomial(1, gamma=1.0, coef0=0.0) * next(parameters)
        case "polynomial":
            return Polynomial(setting, gamma=1.0, coef0=next(parameters))
        case "scaled":
            return parts[0] * next(parameters)
        case "on":
            return parts[0].on(setting)
    return functools.reduce({"+": operator.add, "*": operator.mul}[kind], parts)


def is_low_rank(formula: Formula) -> bool:
    """Whether it is made of linear kernels alone, which GPyTorch keeps as factors of n × d."""
    kind, _, parts = formula
    return all([is_low_rank(part) for part in parts]) if parts else kind == "linear"  # noqa: C419


def result_dtype(x: Tensor, parameters: Sequence[Tensor]) -> torch.dtype:
    """In GPyTorch a parameter widens the result too."""
    dtype = x.dtype
    for parameter in parameters:
        dtype = torch.promote_types(dtype, parameter.dtype)
    return dtype


def widened(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Integers are not rounded to float32 on the way."""
    if x.dtype is torch.float64 or (dtype := result_dtype(x, parameters)) is x.dtype:
        return x
    return x.to(dtype) if x.is_floating_point() or dtype is torch.float64 else x


def arguments(x1: Tensor, x2: Tensor, parameters: Sequence[Tensor], last_dim_is_batch: bool) -> list[Tensor]:
    """The points and then the parameters, as pairkit takes them. If the points were one tensor, they still are."""
    first = widened(x1, parameters)
    second = first if x2 is x1 else widened(x2, parameters)
    if not last_dim_is_batch:
        return [first, second, *parameters]
    first, second, *others = [tensor.mT.unsqueeze(-1) for tensor in (first, second, *parameters)]
    return [first, first if x2 is x1 else second, *others]


def row_by_row(formula: Formula, x1: Tensor, x2: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """The kernel between matching rows of (..., d) tensors."""
    kind, nu, _ = formula
    if kind == "matern":
        # One row of a matrix is quicker than the batch below. Subtracting first keeps it exact at any offset.
        scaled = shielded(lambda differences: differences / parameters[0], x1 - x2)
        origin = scaled.new_zeros(1, scaled.shape[-1])
        return Matern(nu=nu)(origin, scaled.reshape(-1, scaled.shape[-1])).reshape(scaled.shape[:-1])
    # Each row is a set of one point.
    kernel = kernel_of(formula, [parameter.unsqueeze(-2) for parameter in parameters])
    return kernel(x1.unsqueeze(-2), None if x2 is x1 else x2.unsqueeze(-2))[..., 0, 0]
