"""Replaces the four functions in which GPyTorch computes distances."""

from functools import partial
from typing import Any

from gpytorch import kernels, settings
from gpytorch.kernels import kernel as kernel_module
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._handle import Acceleration
from pairkit.distances import cdist
from pairkit.gpytorch import _stationary
from pairkit.kernels import Matern

# GPyTorch's callers divide by a distance.
_FLOOR = 1e-15


def _sq_dist(x1: Tensor, x2: Tensor, x1_eq_x2: bool = False) -> Tensor:
    # The flag says that the values are equal. Each input still needs its own gradient, so it cannot be used.
    if settings.trace_mode.on():
        return _STOCK[kernel_module, "sq_dist"](x1, x2, x1_eq_x2)
    return cdist(x1, x2, metric="sqeuclidean")


def _dist(x1: Tensor, x2: Tensor, x1_eq_x2: bool = False) -> Tensor:
    if settings.trace_mode.on():
        return _STOCK[kernel_module, "dist"](x1, x2, x1_eq_x2)
    distances = cdist(x1, x2)
    if not modes.is_eager(distances):
        return distances.clamp_min(_FLOOR)
    # The gradient at 0 is 0 already, and autograd would keep a copy of the matrix to find that out.
    distances.detach().clamp_min_(_FLOOR)
    return distances


def _forward(self: kernels.Kernel, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
    own_distance = type(self).covar_dist is not kernels.Kernel.covar_dist
    if not (own_distance or settings.trace_mode.on()):
        nu = _stationary.smoothness(self)
        a, b, lengthscale = _stationary.arguments(x1, x2, self.lengthscale, params.get("last_dim_is_batch", False))
        try:
            return _stationary.row_by_row(a, b, lengthscale, nu) if diag else Matern(lengthscale, nu=nu)(a, b)
        except ValueError:
            # An optimiser may try a lengthscale of 0 or NaN, and counts on GPyTorch's answer to step back.
            pass
    stock = kernels.MaternKernel if isinstance(self, kernels.MaternKernel) else kernels.RBFKernel
    return _STOCK[stock, "forward"](self, x1, x2, diag=diag, **params)


_Functions = dict[tuple[Any, str], Any]
_OURS: _Functions = {
    (kernel_module, "sq_dist"): _sq_dist,
    (kernel_module, "dist"): _dist,
    (kernels.RBFKernel, "forward"): _forward,
    (kernels.MaternKernel, "forward"): _forward,
}


def _installed() -> _Functions:
    return {(owner, name): getattr(owner, name) for owner, name in _OURS}


def _install(functions: _Functions) -> None:
    for (owner, name), function in functions.items():
        setattr(owner, name, function)


_STOCK = _installed()


def accelerate() -> Acceleration:
    """Makes GPyTorch's distances, ``RBFKernel`` and ``MaternKernel`` exact and fast, at once and in every thread.

    Existing models need no change. Calling it again does nothing more. The handle's ``undo()`` restores
    GPyTorch's own code; as a context manager it restores whatever was in effect before the call.

    >>> import gpytorch
    >>> from pairkit.gpytorch import accelerate
    >>> kernel = gpytorch.kernels.RBFKernel().initialize(lengthscale=1.0)
    >>> with accelerate():
    ...     kernel(torch.tensor([0.0, 20000.0, 20001.0])).to_dense()[1, 2].detach()
    tensor(0.6065)
    """
    handle = Acceleration(partial(_install, _STOCK), partial(_install, _installed()))
    _install(_OURS)
    return handle
