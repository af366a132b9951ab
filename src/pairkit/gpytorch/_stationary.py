"""GPyTorch's RBF and Matérn kernels, computed by pairkit. RBF is the Matérn kernel with nu = inf."""

import math

import torch
from gpytorch import kernels
from torch import Tensor

from pairkit._pairs.masking import shielded
from pairkit.kernels import Matern


def smoothness(kernel: kernels.Kernel) -> float:
    return kernel.nu if isinstance(kernel, kernels.MaternKernel) else math.inf


def is_stock(kernel: kernels.Kernel) -> bool:
    """A subclass may compute anything."""
    return type(kernel) in (kernels.RBFKernel, kernels.MaternKernel)


def widened(x: Tensor, parameter: Tensor) -> Tensor:
    """In GPyTorch a parameter widens the result too. Integers are not rounded to float32 on the way."""
    dtype = torch.result_type(x, parameter)
    return x.to(dtype) if x.is_floating_point() or dtype is torch.float64 else x


def arguments(x1: Tensor, x2: Tensor, lengthscale: Tensor, last_dim_is_batch: bool) -> tuple[Tensor, Tensor, Tensor]:
    """In the form that pairkit takes. If the points were one tensor, they still are."""

    def prepared(x: Tensor) -> Tensor:
        x = widened(x, lengthscale)
        return x.mT.unsqueeze(-1) if last_dim_is_batch else x

    first = prepared(x1)
    return (
        first,
        first if x2 is x1 else prepared(x2),
        lengthscale.mT.unsqueeze(-1) if last_dim_is_batch else lengthscale,
    )


def row_by_row(x1: Tensor, x2: Tensor, lengthscale: Tensor, nu: float) -> Tensor:
    """The kernel between matching rows of (..., d) tensors. Subtracting first keeps it exact at any offset."""
    scaled = shielded(lambda differences: differences / lengthscale, x1 - x2)
    origin = scaled.new_zeros(1, scaled.shape[-1])
    return Matern(nu=nu)(origin, scaled.reshape(-1, scaled.shape[-1])).reshape(scaled.shape[:-1])
