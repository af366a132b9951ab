"""A kernel whose matrix is only ever multiplied, for conjugate gradients in O(n) memory."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch import kernels
from linear_operator import LinearOperator
from torch import Tensor

from pairkit._pairs.shapes import broadcast
from pairkit.gpytorch import _stationary
from pairkit.kernels import Matern
from pairkit.reductions import kernel_matmul


class KernelOperator(LinearOperator):  # type: ignore[misc]
    """The three tensors have the same batch dimensions, which the inherited methods rely on."""

    def __init__(self, x1: Tensor, x2: Tensor, lengthscale: Tensor, *, nu: float) -> None:
        super().__init__(x1, x2, lengthscale, nu=nu)
        self.x1, self.x2, self.lengthscale, self.nu = x1, x2, lengthscale, nu

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "KernelOperator":
        x1 = function(self.x1)
        return KernelOperator(
            x1, x1 if self.x2 is self.x1 else function(self.x2), function(self.lengthscale), nu=self.nu
        )

    def _points(self) -> tuple[Tensor, Tensor]:
        """One tensor twice halves the work, but linear_operator detaches each of the two by itself."""
        twins = not (self.x1.requires_grad or self.x2.requires_grad) and self.x1.is_set_to(self.x2)
        return self.x1, self.x1 if twins else self.x2

    @property
    def dtype(self) -> torch.dtype:
        return torch.result_type(self.x1, self.lengthscale)

    def _size(self) -> torch.Size:
        return torch.Size((*self.x1.shape[:-1], self.x2.shape[-2]))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return kernel_matmul(*self._points(), rhs, Matern(self.lengthscale, nu=self.nu))

    def to_dense(self) -> Tensor:
        return Matern(self.lengthscale, nu=self.nu)(*self._points())

    def _transpose_nonbatch(self) -> "KernelOperator":
        return KernelOperator(self.x2, self.x1, self.lengthscale, nu=self.nu)

    def _diagonal(self) -> Tensor:
        return _stationary.row_by_row(self.x1, self.x2, self.lengthscale, self.nu)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        rows, columns = self.x1[*batch_indices, row_index], self.x2[*batch_indices, col_index]
        return _stationary.row_by_row(rows, columns, self.lengthscale[..., 0, :][batch_indices], self.nu)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> "KernelOperator":
        x1, x2, lengthscale = (tensor[batch_indices] for tensor in (self.x1, self.x2, self.lengthscale))
        return KernelOperator(x1[..., row_index, :], x2[..., col_index, :], lengthscale, nu=self.nu)

    def _expand_batch(self, batch_shape: Any) -> "KernelOperator":
        return self._mapped(lambda tensor: tensor.expand(*batch_shape, -1, -1))


class MatrixFreeKernel(kernels.Kernel):  # type: ignore[misc]
    """Wraps an ``RBFKernel`` or ``MaternKernel``, so that its (..., n, m) matrix is multiplied but never built.

    GPyTorch's conjugate-gradient training and prediction then take O(n) memory. A ``ScaleKernel`` goes outside.

    >>> import gpytorch
    >>> from pairkit.gpytorch import MatrixFreeKernel
    >>> kernel = MatrixFreeKernel(gpytorch.kernels.RBFKernel())
    >>> (kernel(torch.zeros(3, 1)) @ torch.ones(3)).detach()
    tensor([3., 3., 3.])
    """

    def __init__(self, base_kernel: kernels.Kernel) -> None:
        if not _stationary.is_stock(base_kernel):
            raise TypeError(
                f"base_kernel is a {type(base_kernel).__name__}; it must be GPyTorch's RBFKernel or MaternKernel. "
                "Scales and sums go outside, as in ScaleKernel(MatrixFreeKernel(RBFKernel()))"
            )
        super().__init__(active_dims=base_kernel.active_dims)
        self.base_kernel = base_kernel

    @property
    def is_stationary(self) -> bool:
        return True

    def expand_batch(self, *sizes: Any) -> "MatrixFreeKernel":
        # The inherited method gives the wrapper a batch shape of its own, which indexing then fails to shrink.
        return MatrixFreeKernel(self.base_kernel.expand_batch(*sizes)).train(self.training)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor | LinearOperator:
        tensors = _stationary.arguments(x1, x2, self.base_kernel.lengthscale, last_dim_is_batch)
        operator = KernelOperator(*tensors, nu=_stationary.smoothness(self.base_kernel))
        batch = broadcast([tensor.shape[:-2] for tensor in tensors])
        if batch is None:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ValueError(f"batch dimensions must broadcast, but x1, x2 and the lengthscale have shapes {shapes}")
        return operator._diagonal() if diag else operator._expand_batch(batch)
