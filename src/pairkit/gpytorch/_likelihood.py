"""GPyTorch's exact marginal log-likelihood, on a packed Cholesky factor with the closed-form gradient."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from gpytorch import mlls, settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.operators import AddedDiagLinearOperator
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._inputs.points import as_points
from pairkit.gpytorch._formula import is_low_rank, kernel_of, widened
from pairkit.gpytorch._translation import translated
from pairkit.packed._likelihood import log_density
from pairkit.packed._routines import NotPositiveDefinite
from pairkit.packed._sources import Source, dense_source, kernel_source


class ExactMarginalLogLikelihood(mlls.ExactMarginalLogLikelihood):  # type: ignore[misc]
    """A drop-in subclass of GPyTorch's class of this name, which takes less time and memory.

    Call it with the model's output and the targets `(..., n)`. It returns `(...)`, with the same value, priors, added
    loss terms, batches, jitter, warnings and errors as GPyTorch's. It uses a packed Cholesky factor and the gradient in
    closed form at every size: `max_cholesky_size` and `fast_computations` do not switch it to a stochastic estimate.

    Formula:
        ```text
        out = (log N(target | mean, covariance + noise) + log priors + added loss terms) / n
        ```

    Args:
        likelihood: The model's Gaussian likelihood.
        model: The exact GP model.

    Raises:
        RuntimeError: If `likelihood` is not Gaussian.
        NotPSDError: In a call, if the covariance is not positive definite even with the largest jitter.
        NanError: In a call, if the covariance holds NaN.

    Warns:
        NumericalWarning: In a call, each time that jitter is added.

    Notes:
        - With diagonal noise and a kernel that pairkit supports, the dense matrix is never built. The work is that of
          [`gp_log_likelihood`][pairkit.gp_log_likelihood]. See GPyTorch in the manual for those kernels.
        - Any other kernel that builds its matrix still does so. The packed factor and the closed-form gradient follow.
        - A kernel that never builds its matrix keeps GPyTorch's algorithm for its structure, under GPyTorch's settings.
          Those are linear kernels alone, inducing points, interpolation, Kronecker products and `MatrixFreeKernel`.
        - GPyTorch's code also runs under `trace_mode`, `observation_nan_policy("mask")`, `torch.compile` and
          `torch.func`, and for a multitask output that is not interleaved.

    Examples:
        >>> import gpytorch
        >>> from pairkit.gpytorch import ExactMarginalLogLikelihood
        >>> x, y = torch.tensor([0.0, 1.0]), torch.tensor([0.5, -0.5])
        >>> likelihood = gpytorch.likelihoods.GaussianLikelihood()
        >>> mll = ExactMarginalLogLikelihood(likelihood, gpytorch.models.ExactGP(x, y, likelihood))
        >>> output = gpytorch.distributions.MultivariateNormal(torch.zeros(2), gpytorch.kernels.RBFKernel()(x))
        >>> mll(output, y).detach()
        tensor(-1.2644)
    """

    def forward(self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any) -> Tensor:
        """The marginal log-likelihood of `target` under the model's output, divided by n, as in GPyTorch."""
        if can_evaluate(function_dist, target):
            return evaluate(self, function_dist, target, *params, **kwargs)
        return super().forward(function_dist, target, *params, **kwargs)


def can_evaluate(function_dist: Any, target: Tensor) -> bool:
    return (
        isinstance(function_dist, MultivariateNormal)
        and settings.observation_nan_policy.value() == "ignore"
        and not settings.trace_mode.on()
        and modes.is_eager(target)
    )


def evaluate(
    mll: mlls.ExactMarginalLogLikelihood, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any
) -> Tensor:
    value = _log_prob(mll.likelihood(function_dist, *params, **kwargs), target)
    return mll._add_other_terms(value, params) / function_dist.event_shape.numel()


def _log_prob(distribution: MultivariateNormal, target: Tensor) -> Tensor:
    multitask = isinstance(distribution, MultitaskMultivariateNormal)
    if multitask and not distribution._interleaved:
        return distribution.log_prob(target)
    covariance = distribution.lazy_covariance_matrix
    matrix = _from_kernel(covariance) or _from_dense(covariance)
    if matrix is None:
        return distribution.log_prob(target)
    return _with_jitter(matrix, (target.flatten(-2) if multitask else target) - distribution.loc)


def _from_kernel(covariance: LinearOperator) -> Source | None:
    if type(covariance) is not AddedDiagLinearOperator:
        return None
    lazy, noise = covariance._linear_op, covariance._diag_tensor.diagonal()
    if not isinstance(lazy, LazyEvaluatedKernelTensor) or lazy.x1 is not lazy.x2 or lazy.last_dim_is_batch:
        return None
    translation = translated(lazy.kernel, lazy.x1.shape[-1])
    if translation is None or is_low_rank(translation.formula):
        return None
    try:
        x, _, dtype = as_points(widened(lazy.x1, [noise, *translation.parameters]), None)
        return kernel_source(x, kernel_of(*translation), noise, dtype)
    except ValueError:
        # An optimiser may try a parameter of 0 or NaN, and counts on GPyTorch's answer to step back.
        return None


def _from_dense(covariance: LinearOperator) -> Source | None:
    """None unless evaluating the kernel builds a whole matrix anyway."""
    if not any(tensor.shape[-2:] == covariance.shape[-2:] for tensor in covariance.representation()):
        return None
    if type(covariance) is AddedDiagLinearOperator:
        return dense_source(covariance._linear_op.to_dense(), covariance._diag_tensor.diagonal())
    matrix = covariance.to_dense()
    return dense_source(matrix, matrix.new_zeros(1))


def _with_jitter(source: Source, residual: Tensor) -> Tensor:
    """As GPyTorch does: more and more is added to the diagonal, of only those matrices that fail."""
    noise = source.noise
    tries, jitter, amount = settings.cholesky_max_tries.value(), noise.new_zeros(()), 0.0
    for attempt in range(tries + 1):
        try:
            return log_density(replace(source, noise=noise + jitter) if attempt else source, residual)
        except NotPositiveDefinite as error:
            failed = error.failed
        if attempt == 0 and source.build().isnan().any():
            raise NanError(f"the covariance matrix of order {source.n} holds NaN")
        if attempt < tries:
            amount = settings.cholesky_jitter.value(noise.dtype) * 10**attempt
            jitter = torch.where(failed.unsqueeze(-1), amount, jitter)
            warnings.warn(f"A not p.d., added jitter of {amount:.1e} to the diagonal", NumericalWarning, stacklevel=1)
    raise NotPSDError(f"Matrix not positive definite after repeatedly adding jitter up to {amount:.1e}.")
