"""Sums over a kernel matrix that is never built."""

import math

import torch
from torch import Tensor

from pairkit import _modes
from pairkit._arguments import ArrayLike, as_tensor, device_of
from pairkit._engine.lowering import Pass, add_passes, lower
from pairkit._engine.points import as_points
from pairkit._formulas.job import second_points
from pairkit._formulas.terms import decays
from pairkit.kernels import Kernel, terms_of


def kernel_matmul(
    x1: ArrayLike, x2: ArrayLike | None, v: ArrayLike, kernel: Kernel, *, progress: bool = False
) -> Tensor:
    """``kernel(x1, x2) @ v`` in O(n + m) memory, forward and backward.

    ``x1`` is (..., n, d) and ``x2`` is (..., m, d), or None for ``x1`` itself. ``v`` of shape (m,) gives
    (..., n), and (..., m, c) gives (..., n, c). ``progress`` shows a bar on long calls.

    >>> pk.kernel_matmul(torch.zeros(2, 1), torch.zeros(3, 1), torch.tensor([1.0, 2.0, 3.0]), pk.RBF())
    tensor([6., 6.])
    """
    terms = terms_of(kernel)
    x1, x2, v, dtype = product_operands(x1, x2, v)
    columns = v if v.ndim > 1 else v.unsqueeze(-1)
    passes = lower(terms, x1, x2, {"v": columns})
    product = add_passes(passes, "matmul", dtype, right=columns, title="kernel_matmul" if progress else "")
    return product if v.ndim > 1 else product.squeeze(-1)


def kernel_logsumexp(x1: ArrayLike, x2: ArrayLike | None, kernel: Kernel, *, bias: ArrayLike | None = None) -> Tensor:
    """``log Σⱼ k(x1ᵢ, x2ⱼ) exp(biasⱼ)`` as (..., n), in O(n + m) memory, for a decaying kernel.

    ``x1`` is (..., n, d), ``x2`` is (..., m, d) or None for ``x1`` itself, and ``bias`` is (..., m). It is right
    far into the tails, where the kernel itself underflows.

    >>> pk.kernel_logsumexp(torch.zeros(1, 1), torch.tensor([[100.0]]), pk.RBF())
    tensor([-5000.])
    """
    terms = terms_of(kernel)
    if not all([decays(term.kind) for term in terms]):  # noqa: C419
        raise ValueError(
            f"kernel is {kernel!r}; a logarithm needs RBF, Matern, RationalQuadratic, Laplacian or a sum of them"
        )
    x1, x2, dtype = as_points(x1, x2, device=device_of(bias))
    if bias is not None:
        bias, m = _as_floats("bias", bias, x1), second_points((x1, x2)).shape[-2]
        if bias.ndim == 0 or bias.shape[-1] != m:
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be (..., {m})")
        bias = bias.unsqueeze(-1)
    passes = lower(terms, x1, x2, {"bias": bias}, logarithm=True)
    return (_log_sum(passes[0], bias) if len(passes) == 1 else _log_sum_of_passes(passes, bias)).to(dtype)


def _log_sum(part: Pass, bias: Tensor | None) -> Tensor:
    return part.run("logsumexp", torch.float64, right=bias).sum(-1)


def _log_sum_of_passes(passes: list[Pass], bias: Tensor | None) -> Tensor:
    columns = []
    for part in passes:
        scale = part.params.new_ones(1)
        if len(part.kinds) == 1:
            # It stays outside the logarithm, so that a scale of 0 has a gradient.
            scale, others = part.params[..., 0, :1], part.params[..., 1:]
            part = part._replace(params=torch.nn.functional.pad(others, (1, 0), value=1.0))
        size = torch.where(scale == 0, 1, scale.detach())
        columns += [scale / size, _log_sum(part, bias) + size.log()]
    both = torch.stack(torch.broadcast_tensors(*columns))
    factors, logs = both[::2], both[1::2]
    if _modes.is_readable(logs) and not math.isnan(logs.detach().sum()):
        return _log_mixture(factors, logs)
    # A NaN goes round the mixture, whose backward would turn a gradient of 0 into NaN.
    spoilt = logs.isnan().any(0)
    return torch.where(spoilt, logs.sum(0), _log_mixture(factors, torch.where(spoilt, 0, logs)))


def _log_mixture(factors: Tensor, logs: Tensor) -> Tensor:
    """log Σ factor exp(log). torch's logsumexp would give a row with no terms a gradient of NaN."""
    lowest = torch.finfo(torch.float64).min
    peak = torch.where(factors == 0, lowest, logs.detach()).amax(0).clamp(min=lowest)
    # A pass with a scale of 0 may lie far above the peak, and must not overflow.
    mass = (factors * torch.where(logs == torch.inf, 0, logs - peak).clamp(max=700).exp()).sum(0)
    return torch.where(mass == 0, -torch.inf, peak + torch.where(mass == 0, 1, mass).log())


def product_operands(
    x1: ArrayLike, x2: ArrayLike | None, v: ArrayLike
) -> tuple[Tensor, Tensor | None, Tensor, torch.dtype]:
    """The checked arguments of a kernel product, and its dtype."""
    x1, x2, dtype = as_points(x1, x2, device=device_of(v))
    v, m = _as_floats("v", v, x1), second_points((x1, x2)).shape[-2]
    if v.ndim == 0 or v.shape[-2 if v.ndim > 1 else 0] != m:
        raise ValueError(f"v has shape {tuple(v.shape)}; it must be ({m},) or (..., {m}, c)")
    return x1, x2, v, dtype


def _as_floats(name: str, value: ArrayLike, points: Tensor) -> Tensor:
    tensor = as_tensor(name, value, points.device)
    return tensor if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.double()
