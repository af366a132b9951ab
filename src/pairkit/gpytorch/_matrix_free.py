"""A kernel whose matrix is only ever multiplied, for conjugate gradients in O(n) memory."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch import kernels
from linear_operator import LinearOperator
from torch import Tensor

from pairkit._pairs.shapes import broadcast
from pairkit.gpytorch._formula import Formula, arguments, kernel_of, result_dtype, row_by_row
from pairkit.gpytorch._translation import translated
from pairkit.reductions import kernel_matmul


class KernelOperator(LinearOperator):  # type: ignore[misc]
    """All the tensors have the same batch dimensions, which the inherited methods rely on."""

    def __init__(self, x1: Tensor, x2: Tensor, *parameters: Tensor, formula: Formula) -> None:
        super().__init__(x1, x2, *parameters, formula=formula)
        self.x1, self.x2, self.parameters, self.formula = x1, x2, parameters, formula

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "nu" in state:
            # Version 0.1 had only the Matérn family.
            state = KernelOperator(*state["_args_memo"], formula=("matern", state["nu"], ())).__dict__
        self.__dict__.update(state)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "KernelOperator":
        x1 = function(self.x1)
        x2 = x1 if self.x2 is self.x1 else function(self.x2)
        return KernelOperator(x1, x2, *map(function, self.parameters), formula=self.formula)

    def _points(self) -> tuple[Tensor, Tensor]:
        """One tensor twice halves the work, but linear_operator detaches each of the two by itself."""
        twins = not (self.x1.requires_grad or self.x2.requires_grad) and self.x1.is_set_to(self.x2)
        return self.x1, self.x1 if twins else self.x2

    @property
    def dtype(self) -> torch.dtype:
        return result_dtype(self.x1, self.parameters)

    def _size(self) -> torch.Size:
        return torch.Size((*self.x1.shape[:-1], self.x2.shape[-2]))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return kernel_matmul(*self._points(), rhs, kernel_of(self.formula, self.parameters))

    def to_dense(self) -> Tensor:
        return kernel_of(self.formula, self.parameters)(*self._points())

    def _transpose_nonbatch(self) -> "KernelOperator":
        return KernelOperator(self.x2, self.x1, *self.parameters, formula=self.formula)

    def _diagonal(self) -> Tensor:
        return row_by_row(self.formula, self.x1, self.x2, self.parameters)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        rows, columns = self.x1[*batch_indices, row_index], self.x2[*batch_indices, col_index]
        parameters = [parameter[..., 0, :][batch_indices] for parameter in self.parameters]
        return row_by_row(self.formula, rows, columns, parameters)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> "KernelOperator":
        x1, x2, *parameters = (tensor[batch_indices] for tensor in (self.x1, self.x2, *self.parameters))
        return KernelOperator(x1[..., row_index, :], x2[..., col_index, :], *parameters, formula=self.formula)

    def _expand_batch(self, batch_shape: Any) -> "KernelOperator":
        return self._mapped(lambda tensor: tensor.expand(*batch_shape, -1, -1))


class MatrixFreeKernel(kernels.Kernel):  # type: ignore[misc]
    """Wraps a GPyTorch kernel, so that its matrix is multiplied but never built.

    GPyTorch's training and prediction by conjugate gradients then take O(n) memory.

    Formula:
        ```text
        MatrixFreeKernel(k)(x1, x2) @ v = k(x1, x2) @ v,  computed by kernel_matmul
        ```

    Args:
        base_kernel: GPyTorch's `RBFKernel`, `MaternKernel`, `PeriodicKernel`, `RQKernel`, `ConstantKernel`,
            `LinearKernel` without ARD or `PolynomialKernel` of a whole power from 1, or scales, sums and products of
            them. No part may be a subclass.

    Raises:
        TypeError: If `base_kernel` is any other kernel.
        ValueError: In a call, if a part's `ard_num_dims` is not the number of its columns, or the batch dimensions do
            not broadcast. Also if a part of a sum or product has `active_dims` of its own under `last_dim_is_batch`,
            `torch.compile` or `torch.export`.

    Notes:
        - Scales and sums may go inside or outside the wrapper. A product must go inside, or GPyTorch builds its matrix.
        - GPyTorch also builds the matrix up to `max_cholesky_size` points, and when `fast_computations` are off.
        - Without `fast_pred_var`, the variance at m new points holds n × m numbers.

    Examples:
        >>> import gpytorch
        >>> from pairkit.gpytorch import MatrixFreeKernel
        >>> kernel = MatrixFreeKernel(gpytorch.kernels.RBFKernel())
        >>> (kernel(torch.zeros(3, 1)) @ torch.ones(3)).detach()
        tensor([3., 3., 3.])
    """

    def __init__(self, base_kernel: kernels.Kernel) -> None:
        if translated(base_kernel, None) is None:
            raise TypeError(
                f"base_kernel is a {type(base_kernel).__name__} that pairkit cannot compute; it must be GPyTorch's "
                "RBFKernel, MaternKernel, PeriodicKernel, RQKernel, ConstantKernel, LinearKernel without ARD or "
                "PolynomialKernel of a whole power, or scales, sums and products of them, with no subclass among them"
            )
        super().__init__(active_dims=base_kernel.active_dims)
        self.base_kernel = base_kernel

    @property
    def is_stationary(self) -> bool:
        """Whether the wrapped kernel is stationary."""
        return self.base_kernel.is_stationary

    def expand_batch(self, *sizes: Any) -> "MatrixFreeKernel":
        """A new wrapper around the kernel expanded to these batch sizes, as in GPyTorch."""
        # The inherited method gives the wrapper a batch shape of its own, which indexing then fails to shrink.
        return MatrixFreeKernel(self.base_kernel.expand_batch(*sizes)).train(self.training)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor | LinearOperator:
        """The kernel between `x1` and `x2` as a lazy `LinearOperator`, or its diagonal as a tensor if `diag` is set."""
        translation = translated(self.base_kernel, x1.shape[-1], last_dim_is_batch)
        if translation is None:
            raise ValueError(
                f"base_kernel cannot be computed on points of shape {tuple(x1.shape)}; each part's ard_num_dims must "
                "be the number of its columns, and no part may have active_dims under last_dim_is_batch, torch.compile "
                "or torch.export"
            )
        tensors = arguments(x1, x2, translation.parameters, last_dim_is_batch)
        operator = KernelOperator(*tensors, formula=translation.formula)
        batch = broadcast([tensor.shape[:-2] for tensor in tensors])
        if batch is None:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ValueError(f"batch dimensions must broadcast, but x1, x2 and the parameters have shapes {shapes}")
        return operator._diagonal() if diag else operator._expand_batch(batch)
