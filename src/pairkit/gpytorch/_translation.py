"""Translates GPyTorch's kernels into formulas that pairkit computes."""

import math
from typing import NamedTuple

from gpytorch import kernels
from torch import Tensor

from pairkit._dispatch import modes
from pairkit.gpytorch._formula import Formula


class Translation(NamedTuple):
    formula: Formula
    parameters: list[Tensor]


def translated(
    kernel: kernels.Kernel, width: int | None, last_dim_is_batch: bool = False, family: type | None = None
) -> Translation | None:
    """The kernel's `forward` on points of this width (None if unknown), or None if pairkit does not have it.

    `forward` does not apply the kernel's own `active_dims`. A subclass may compute anything, so it is translated only
    if `family` names the class whose `forward` is meant.
    """
    family = family or type(kernel)
    if family is kernels.ScaleKernel:
        # It took over its base's active_dims, and calls the base's `forward`.
        base = translated(kernel.base_kernel, width, last_dim_is_batch)
        if base is None:
            return None
        return Translation(("scaled", None, (base.formula,)), [*base.parameters, kernel.outputscale[..., None, None]])
    if family is kernels.AdditiveKernel or family is kernels.ProductKernel:
        formulas, parameters = [], []
        for part in kernel.kernels:
            if (translation := _called(part, width, last_dim_is_batch)) is None:
                return None
            formulas.append(translation.formula)
            parameters += translation.parameters
        kind = "+" if family is kernels.AdditiveKernel else "*"
        return Translation((kind, None, tuple(formulas)), parameters) if formulas else None
    return _leaf(kernel, family)


def _leaf(kernel: kernels.Kernel, family: type) -> Translation | None:
    if family is kernels.RBFKernel:
        return Translation(("matern", math.inf, ()), [kernel.lengthscale])
    if family is kernels.MaternKernel:
        return Translation(("matern", kernel.nu, ()), [kernel.lengthscale])
    if family is kernels.PeriodicKernel:
        return Translation(("periodic", None, ()), [kernel.lengthscale, kernel.period_length])
    if family is kernels.RQKernel:
        return Translation(("rational quadratic", None, ()), [kernel.lengthscale, kernel.alpha.unsqueeze(-1)])
    if family is kernels.ConstantKernel:
        return Translation(("constant", None, ()), [kernel.constant.unsqueeze(-1)])
    if family is kernels.LinearKernel and kernel.raw_variance.shape[-1] == 1:
        return Translation(("linear", None, ()), [kernel.variance])
    if family is kernels.PolynomialKernel and kernel.power >= 1 and kernel.power % 1 == 0:
        return Translation(("polynomial", int(kernel.power), ()), [kernel.offset.unsqueeze(-1)])
    return None


def _called(part: kernels.Kernel, width: int | None, last_dim_is_batch: bool) -> Translation | None:
    """Sums and products go through a part's `__call__`, which takes its `active_dims` and checks its `ard_num_dims`."""
    columns = None
    if part.active_dims is not None:
        # With last_dim_is_batch they choose along a batch dimension, and in a graph their values are unknown.
        if last_dim_is_batch or modes.is_compiling() or not modes.is_plain(part.active_dims):
            return None
        columns = tuple(part.active_dims.flatten().tolist())
        if part.active_dims.ndim > 1 or min(columns, default=-1) < 0:
            return None
        width = len(columns)
    if width is not None and part.ard_num_dims is not None and part.ard_num_dims != width:
        return None
    whole = translated(part, width, last_dim_is_batch)
    if whole is None or columns is None:
        return whole
    return Translation(("on", columns, (whole.formula,)), whole.parameters)
