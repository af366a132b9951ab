"""Sums over a kernel matrix that is never built."""

import math

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._dispatch.floats import widest
from pairkit._engine.request import run
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.points import as_factors, as_points, as_product
from pairkit._kernels.passes import Pass
from pairkit._kernels.prepared import PreparedKernel
from pairkit._meeting import Meeting, is_ragged, meet
from pairkit._pairs.operation import PairSet
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import LogSumExp, Matmul
from pairkit._pairs.sums import summed
from pairkit.kernels import KernelLike, prepared
from pairkit.ragged import Ragged


def kernel_matmul(
    x1: ArrayLike, x2: ArrayLike | None, v: ArrayLike, kernel: KernelLike, *, progress: bool = False
) -> Tensor:
    """The product `kernel(x1, x2) @ v`, without building the kernel matrix.

    Formula:
        ```text
        out[i] = Σ_j k(x1[i], x2[j]) · v[j]
        ```

    Args:
        x1: Points, `(..., n, d)`, or a `Ragged`.
        x2: Points, `(..., m, d)`, a `Ragged`, or None for `x1`.
        v: A vector `(m,)`, or a matrix `(..., m, c)`.
        kernel: Any kernel.
        progress: Whether to show a bar, once the forward pass has run for a quarter of a second. It needs `tqdm`, from
            the `progress` extra.

    Returns:
        `(..., n)` for a vector, or `(..., n, c)` for a matrix. The points, `v` and the kernel's tensors get gradients.

    Raises:
        TypeError: If `kernel` is not a pairkit kernel.
        ValueError: If the shapes do not fit each other, a kernel parameter is out of range, or a `Ragged` meets a
            kernel with batch dimensions.

    Notes:
        - With a `Ragged`, set b of one side meets only set b of the other, and a plain `(m, d)` `x2` meets every set.
          `v` has the layout of `x2`, and the result has that of `x1`.
        - Padding gives 0, and so does a row whose set has no rows on the other side.

    Examples:
        >>> pk.kernel_matmul(torch.zeros(2, 1), torch.zeros(3, 1), torch.tensor([1.0, 2.0, 3.0]), pk.RBF())
        tensor([6., 6.])
    """
    ready = prepared(kernel)
    if not is_ragged(x1, x2):
        return _matmul(ready, x1, x2, v, ALL, progress)
    v = as_tensor("v", v, device_of(*[side.points for side in (x1, x2) if isinstance(side, Ragged)]))
    meeting = _meet_sets(ready, x1, x2, v.ndim <= 2)
    # Padded sets may have one number for each of their own rows.
    is_vector = v.ndim == 1 or (isinstance(x1 if x2 is None else x2, Ragged) and v.shape == meeting.second.row_shape)
    columns = meeting.second.pack("v", v, columns=not is_vector)
    product = meeting.first.unpack(_matmul(ready, meeting.x1, meeting.x2, columns, meeting.pairs(), progress), 0)
    return product.squeeze(-1) if is_vector else product


def _meet_sets(kernel: PreparedKernel, x1: ArrayLike, x2: ArrayLike | None, may_share: bool) -> Meeting:
    kernel.check_unbatched()
    return meet(x1, x2, may_share=may_share)


def _matmul(
    kernel: PreparedKernel, x1: ArrayLike, x2: ArrayLike | None, v: ArrayLike, pairs: PairSet, progress: bool
) -> Tensor:
    x1, x2, v, dtype = as_product(x1, x2, v)
    columns = v if v.ndim > 1 else v.unsqueeze(-1)
    product = kernel.reduce(x1, x2, pairs, Matmul(columns), dtype, {"v": columns}, "kernel_matmul" if progress else "")
    return product if v.ndim > 1 else product.squeeze(-1)


def kernel_logsumexp(
    x1: ArrayLike, x2: ArrayLike | None, kernel: KernelLike, *, bias: ArrayLike | None = None
) -> Tensor:
    """The logarithm of each row's sum of kernel values, without building the kernel matrix.

    It stays accurate far into the tails, where the kernel itself underflows to 0.

    Formula:
        ```text
        out[i] = log Σ_j k(x1[i], x2[j]) · exp(bias[j])
        ```

    Args:
        x1: Points, `(..., n, d)`, or a `Ragged`.
        x2: Points, `(..., m, d)`, a `Ragged`, or None for `x1`.
        kernel: A decaying kernel, which is any with no `Polynomial` or `Energy` in it.
        bias: The logarithm of a weight for each row of `x2`, `(..., m)`. None means 0.

    Returns:
        The logarithms, `(..., n)`. The points, `bias` and the kernel's tensors get gradients.

    Raises:
        TypeError: If `kernel` is not a pairkit kernel.
        ValueError: If the kernel does not decay, the shapes do not fit each other, a kernel parameter is out of range,
            or a `Ragged` meets a kernel with batch dimensions.

    Notes:
        - A bias of −inf leaves out its row of `x2`, even if that row holds NaN or inf.
        - A sum with no terms gives −inf, with a gradient of 0.
        - A scale of 0 in the kernel gets its gradient, as long as another term of the kernel remains.
        - With a `Ragged`, set b of one side meets only set b of the other, and a plain `(m, d)` `x2` meets every set.
          `bias` has the layout of `x2`, and the result has that of `x1`.
        - Padding gives −inf, and so does a row whose set has no rows on the other side.

    Examples:
        >>> pk.kernel_logsumexp(torch.zeros(1, 1), torch.tensor([[100.0]]), pk.RBF())
        tensor([-5000.])
    """
    ready = prepared(kernel)
    if not all([summand.term.decays for summand in ready.leaves]):  # noqa: C419
        raise ValueError(
            f"kernel is {kernel!r}; a logarithm needs RBF, Matern, RationalQuadratic, Laplacian, Periodic, or sums "
            "and products of them"
        )
    if not is_ragged(x1, x2):
        return _log_sum_over(ALL, x1, x2, ready, bias)
    meeting = _meet_sets(ready, x1, x2, getattr(bias, "ndim", 1) == 1)
    if bias is not None:
        bias = meeting.second.pack("bias", as_tensor("bias", bias, meeting.x1.device)).squeeze(-1)
    logs = _log_sum_over(meeting.pairs(), meeting.x1, meeting.x2, ready, bias)
    return meeting.first.unpack(logs.unsqueeze(-1), -math.inf).squeeze(-1)


def _log_sum_over(
    pairs: PairSet, x1: ArrayLike, x2: ArrayLike | None, kernel: PreparedKernel, bias: ArrayLike | None
) -> Tensor:
    x1, x2, dtype = as_points(x1, x2, device=device_of(bias))
    if bias is not None:
        bias, m = as_factors("bias", bias, x1), (x1 if x2 is None else x2).shape[-2]
        if bias.ndim == 0 or bias.shape[-1] != m:
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be (..., {m})")
        bias = bias.unsqueeze(-1)
    passes = kernel.passes(x1, x2, {"bias": bias}, logarithm=True)
    return (_log_sum(passes[0], pairs, bias) if len(passes) == 1 else _log_sum_of_passes(passes, pairs, bias)).to(dtype)


def _log_sum(part: Pass, pairs: PairSet, bias: Tensor | None) -> Tensor:
    return run(part.operation(pairs, LogSumExp(bias), widest(part.x1.data))).sum(-1)


@onnx.translated
def _log_sum_of_passes(passes: list[Pass], pairs: PairSet, bias: Tensor | None) -> Tensor:
    columns = []
    for part in passes:
        # It stays outside the logarithm, so that a scale of 0 has a gradient.
        scale, part = part.unscaled()
        size = torch.where(scale == 0, 1, scale.detach())
        columns += [scale / size, _log_sum(part, pairs, bias) + size.log()]
    both = torch.stack(torch.broadcast_tensors(*columns))
    factors, logs = both[::2], both[1::2]
    if modes.is_readable(logs) and not math.isnan(logs.detach().sum()):
        return _log_mixture(factors, logs)
    # A NaN goes round the mixture, whose backward would turn a gradient of 0 into NaN.
    spoilt = logs.isnan().any(0)
    return torch.where(spoilt, logs.sum(0), _log_mixture(factors, torch.where(spoilt, 0, logs)))


def _log_mixture(factors: Tensor, logs: Tensor) -> Tensor:
    """log Σ factor exp(log). torch's logsumexp would give a row with no terms a gradient of NaN."""
    lowest, highest = torch.finfo(logs.dtype).min, 700 if logs.dtype is torch.float64 else 80
    peak = torch.where(factors == 0, lowest, logs.detach()).amax(0).clamp(min=lowest)
    # A pass with a scale of 0 may lie far above the peak, and must not overflow.
    mass = summed(factors * torch.where(logs == torch.inf, 0, logs - peak).clamp(max=highest).exp(), 0)
    return torch.where(mass == 0, -torch.inf, peak + torch.where(mass == 0, 1, mass).log())
