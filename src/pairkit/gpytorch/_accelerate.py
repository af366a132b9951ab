"""Replaces the functions in which GPyTorch computes distances, kernels and the marginal likelihood."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpytorch import kernels, mlls, settings
from gpytorch.kernels import kernel as kernel_module
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._handle import Acceleration
from pairkit.distances import cdist
from pairkit.gpytorch import _likelihood
from pairkit.gpytorch._formula import arguments, is_low_rank, kernel_of, row_by_row
from pairkit.gpytorch._translation import translated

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


def _fused(
    kernel: kernels.Kernel, family: type, x1: Tensor, x2: Tensor, diag: bool, last_dim_is_batch: bool
) -> Tensor | None:
    """None where GPyTorch's own `forward` must run."""
    if type(kernel).covar_dist is not kernels.Kernel.covar_dist or settings.trace_mode.on():
        return None
    translation = translated(kernel, x1.shape[-1], last_dim_is_batch, family)
    if translation is None or (family is kernels.ProductKernel and is_low_rank(translation.formula)):
        return None
    formula = translation.formula
    x1, x2, *parameters = arguments(x1, x2, translation.parameters, last_dim_is_batch)
    try:
        return row_by_row(formula, x1, x2, parameters) if diag else kernel_of(formula, parameters)(x1, x2)
    except ValueError:
        # An optimiser may try a parameter of 0 or NaN, and counts on GPyTorch's answer to step back.
        return None


def _kernel_forward(family: type) -> Callable[..., Any]:
    def forward(
        self: kernels.Kernel, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if (matrix := _fused(self, family, x1, x2, diag, last_dim_is_batch)) is not None:
            return matrix
        return _STOCK[family, "forward"](self, x1, x2, diag=diag, last_dim_is_batch=last_dim_is_batch, **params)

    return forward


def _likelihood_forward(
    self: mlls.ExactMarginalLogLikelihood, function_dist: Any, target: Tensor, *params: Any, **kwargs: Any
) -> Tensor:
    stock = _STOCK[mlls.ExactMarginalLogLikelihood, "forward"]
    forward = _likelihood.evaluate if _likelihood.can_evaluate(function_dist, target) else stock
    return forward(self, function_dist, target, *params, **kwargs)


_FAMILIES = kernels.RBFKernel, kernels.MaternKernel, kernels.PeriodicKernel, kernels.RQKernel, kernels.ProductKernel
_Functions = dict[tuple[Any, str], Any]
_KERNELS: _Functions = {
    (kernel_module, "sq_dist"): _sq_dist,
    (kernel_module, "dist"): _dist,
    **{(family, "forward"): _kernel_forward(family) for family in _FAMILIES},
}
_OURS: _Functions = {**_KERNELS, (mlls.ExactMarginalLogLikelihood, "forward"): _likelihood_forward}


def _installed() -> _Functions:
    return {(owner, name): getattr(owner, name) for owner, name in _OURS}


def _install(functions: _Functions) -> None:
    for (owner, name), function in functions.items():
        setattr(owner, name, function)


_STOCK = _installed()


def accelerate(likelihood: bool = False) -> Acceleration:
    """Makes GPyTorch's distances and its common kernels exact and fast, with no change to existing models.

    It takes effect at once, for the whole process. It replaces:

    - `forward` of `RBFKernel`, `MaternKernel`, `PeriodicKernel` and `RQKernel`, by one fused pass over the pairs.
    - `forward` of a `ProductKernel` whose factors pairkit supports, by the same, with no matrix for each factor. A
      factor that is a sum may take a pass for each of its terms.
    - `sq_dist` and `dist` in `gpytorch.kernels.kernel`, which gives exact distances to every kernel that calls
      `covar_dist`.

    Args:
        likelihood: Whether to also replace `forward` of GPyTorch's own `ExactMarginalLogLikelihood` with
            [pairkit's][pairkit.gpytorch.ExactMarginalLogLikelihood]. That reaches code that makes GPyTorch's class
            itself, as `SumMarginalLogLikelihood` does for `IndependentModelList` and BoTorch's `ModelListGP`.

    Returns:
        A handle. Its `undo()` restores all of GPyTorch's own code. As a context manager, it restores whatever was in
        effect before this call.

    Notes:
        - GPyTorch evaluates kernels lazily, so use a model's output inside the `with` block.
        - Kernels keep their classes and gain no attribute, so `state_dict`, pickles and BoTorch's dispatch are
          unchanged.
        - A later call takes nothing away: a plain `accelerate()` keeps an earlier `likelihood=True`.
        - GPyTorch's own `forward` of a kernel still runs under `trace_mode`, for a subclass that overrides
          `covar_dist`, and for a product of linear kernels alone.
        - It also runs for a parameter out of range, such as a lengthscale or period that is 0, negative or not finite.
          Optimisers count on the NaN that it returns in order to step back.
        - With `likelihood=True`, every exact model in the process trains by Cholesky, even above `max_cholesky_size`,
          unless its kernel never builds its matrix. A subclass with its own `forward`, such as
          `LeaveOneOutPseudoLikelihood`, keeps that.

    Examples:
        >>> import gpytorch
        >>> from pairkit.gpytorch import accelerate
        >>> kernel = gpytorch.kernels.RBFKernel().initialize(lengthscale=1.0)
        >>> with accelerate():
        ...     kernel(torch.tensor([0.0, 20000.0, 20001.0])).to_dense()[1, 2].detach()
        tensor(0.6065)
    """
    handle = Acceleration(partial(_install, _STOCK), partial(_install, _installed()))
    _install(_OURS if likelihood else _KERNELS)
    return handle
