"""The packed symmetric matrix and its Cholesky factor."""

from typing import Any

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.conversion import is_read_only
from pairkit._inputs.dtypes import as_floats, computing_dtype
from pairkit._inputs.points import as_points
from pairkit._pairs.shapes import broadcast
from pairkit.kernels import KernelLike
from pairkit.packed import _layout, _operations
from pairkit.packed._batches import by_columns
from pairkit.packed._sources import kernel_source, warn_of_noise, warn_of_rows


class PackedSymmetric:
    """A symmetric matrix `(..., n, n)` that stores only one triangle, in n(n+1)/2 numbers.

    Make one with `from_kernel`, `from_dense` or `from_condensed`. The constructor reopens the `data` of an existing
    matrix. Every method is batched and differentiable.

    `matrix @ b` multiplies without unpacking. A `b` of shape `(n,)` gives `(..., n)`, and `(..., n, c)` gives
    `(..., n, c)`. `b` is cast to the matrix's dtype, and another shape raises `ValueError`.

    Formula:
        ```text
        (matrix @ b)[i] = Σ_j A[i, j] b[j],  where A[i, j] = A[j, i] is stored once
        ```

    Args:
        data: The stored entries, `(..., n(n+1)/2)`, in the layout that Packed matrices in the manual gives. They are
            held by reference, except that a read-only array is copied.

    Raises:
        ValueError: If the last dimension of `data` is not n(n+1)/2 for any n.

    Notes:
        - Products and factorisations compute half types in float32. For integer data they give torch's default dtype.

    Examples:
        >>> matrix = pk.PackedSymmetric.from_dense(torch.tensor([[1.0, 2.0], [2.0, 3.0]]))
        >>> matrix @ torch.ones(2)
        tensor([3., 5.])
        >>> pk.PackedSymmetric(matrix.data).to_dense()
        tensor([[1., 2.],
                [2., 3.]])
    """

    _data: Tensor | None
    _n: int

    def __init__(self, data: ArrayLike) -> None:
        given, data = data, as_tensor("data", data)
        data = data.clone() if is_read_only(given) else data
        self._data, self._n = data, _order(data)
        if data.ndim == 0 or _layout.length(self._n) != data.shape[-1]:
            raise ValueError(f"data has shape {tuple(data.shape)}; it must be (..., n(n+1)/2) for some n")

    @classmethod
    def _of(cls, data: Tensor, n: int) -> "PackedSymmetric":
        matrix = object.__new__(cls)
        matrix._data, matrix._n = data, n
        return matrix

    @classmethod
    def from_dense(cls, a: ArrayLike) -> "PackedSymmetric":
        """Packs the lower triangle of a dense matrix.

        Formula:
            ```text
            A[i, j] = A[j, i] = a[i, j]  for i ≥ j
            ```

        Args:
            a: A matrix, `(..., n, n)`. Only its lower triangle is read, and only that gets a gradient.

        Returns:
            The packed matrix A.

        Raises:
            ValueError: If `a` is not square.

        Examples:
            >>> pk.PackedSymmetric.from_dense(torch.tensor([[1.0, 0.0], [2.0, 3.0]])).data
            tensor([3., 1., 2.])
        """
        a = as_tensor("a", a)
        if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
            raise ValueError(f"a has shape {tuple(a.shape)}; it must be (..., n, n)")
        return cls._of(_operations.run("pack", a.shape[-1], a), a.shape[-1])

    @classmethod
    def from_condensed(cls, condensed: ArrayLike, diagonal: ArrayLike) -> "PackedSymmetric":
        """Packs a vector of pairs, such as `pdist` returns, together with a diagonal.

        Formula:
            ```text
            A = squareform(condensed) + diag(diagonal)
            ```

        Args:
            condensed: The entries off the diagonal, `(..., n(n-1)/2)`, in the order of [`pdist`][pairkit.pdist].
            diagonal: The entries on the diagonal: a scalar, `(..., 1)` or `(..., n)`.

        Returns:
            The packed matrix A.

        Raises:
            ValueError: If the last dimension of `condensed` is not n(n-1)/2 for any n, or `diagonal` does not fit it.

        Warns:
            UserWarning: If `diagonal` is `(n, 1)` or `(n, n)` and `condensed` has no batch. Those shapes mean a batch
                of n matrices. If the batch is meant, pass `diagonal[None]`.

        Examples:
            >>> pk.PackedSymmetric.from_condensed(torch.tensor([2.0]), torch.tensor([1.0, 3.0])).to_dense()
            tensor([[1., 2.],
                    [2., 3.]])
        """
        condensed = as_tensor("condensed", condensed, device_of(condensed, diagonal))
        diagonal = torch.atleast_1d(as_tensor("diagonal", diagonal, condensed.device))
        n = _order(condensed) + 1
        if condensed.ndim == 0 or _layout.length(n - 1) != condensed.shape[-1]:
            raise ValueError(f"condensed has shape {tuple(condensed.shape)}; it must be (..., n(n-1)/2) for some n")
        if n == 1 and diagonal.shape[-1] == 0:
            n = 0
        batch = broadcast([condensed.shape[:-1], diagonal.shape[:-1]])
        if batch is None or (diagonal.shape[-1] != 1 and diagonal.shape[-1] != n):
            raise ValueError(
                f"diagonal has shape {tuple(diagonal.shape)}; it must be a scalar, (..., 1) or (..., {n}), with batch "
                f"dimensions that broadcast with condensed's {tuple(condensed.shape[:-1])}"
            )
        if condensed.ndim == 1:
            warn_of_rows("diagonal", batch, n)
        if not condensed.is_floating_point():
            condensed = condensed.to(torch.promote_types(condensed.dtype, diagonal.dtype))
        parts = condensed.expand(*batch, condensed.shape[-1]), diagonal.to(condensed.dtype).expand(*batch, n)
        return cls._of(_operations.run("from_condensed", n, *parts), n)

    @classmethod
    def from_kernel(cls, x: ArrayLike, kernel: KernelLike, noise: ArrayLike = 0.0) -> "PackedSymmetric":
        """Writes a kernel matrix straight into packed storage, without building the dense one.

        Formula:
            ```text
            A = kernel(x) + noise·I
            ```

        Args:
            x: Points, `(..., n, d)`.
            kernel: The kernel to evaluate on each pair of points.
            noise: The variance on the diagonal: a scalar, `(..., 1)`, or `(..., n)` for one variance a row.

        Returns:
            The packed matrix A.

        Raises:
            ValueError: If the shapes do not fit together, or `noise` is negative or not finite.
            TypeError: If `kernel` is not a pairkit kernel.

        Warns:
            UserWarning: If `noise` is `(n, 1)` or `(n, n)`, as in [`gp_log_likelihood`][pairkit.gp_log_likelihood].

        Examples:
            >>> pk.PackedSymmetric.from_kernel(torch.zeros(2, 1), pk.RBF(), noise=0.5).to_dense()
            tensor([[1.5000, 1.0000],
                    [1.0000, 1.5000]])
        """
        x, _, dtype = as_points(x, None, ("x", ""), device_of(noise))
        source = kernel_source(x, kernel, noise, dtype)
        warn_of_noise(x, source)
        return cls._of(source.build().to(dtype), source.n)

    @property
    def data(self) -> Tensor:
        """The stored entries, `(..., n(n+1)/2)`. Reading them after `cholesky(overwrite=True)` raises `ValueError`."""
        if self._data is None:
            raise ValueError(
                "this matrix was given up to cholesky(overwrite=True); use the factor, or do not overwrite"
            )
        return self._data

    def to_dense(self) -> Tensor:
        """Unpacks the matrix.

        Returns:
            The dense matrix, `(..., n, n)`, with both triangles filled.

        Raises:
            ValueError: If the matrix was overwritten by `cholesky`.

        Examples:
            >>> pk.PackedSymmetric(torch.tensor([5.0])).to_dense()
            tensor([[5.]])
        """
        return _operations.run("to_dense", self._n, self.data)

    def __matmul__(self, b: ArrayLike) -> Tensor:
        """The product with `b`: `(n,)` gives `(..., n)`, and `(..., n, c)` gives `(..., n, c)`."""
        data, dtype = self._floats()
        return _apply("product", self._n, data, b).to(dtype)

    def cholesky(self, overwrite: bool = False) -> "PackedCholesky":
        """Factorises a positive definite matrix A, for solves, determinants and the inverse.

        Formula:
            ```text
            A = L Lᵀ,  with L lower triangular
            ```

        Args:
            overwrite: Whether the factor takes over the memory of `data`, so that no second matrix is needed. Every
                other reference to that tensor then sees it change. This matrix can no longer be used, even if the
                factorisation fails.

        Returns:
            The factor L, a [`PackedCholesky`][pairkit.PackedCholesky].

        Raises:
            torch.linalg.LinAlgError: If A is not positive definite. The message gives the batch index, and the order of
                the first leading minor that fails. No jitter is added.
            ValueError: If the matrix was overwritten before, or if `overwrite` would change a leaf that requires grad.

        Notes:
            - Data that is not contiguous, or not float32 or float64, is copied first, even with `overwrite=True`.

        Examples:
            >>> pk.PackedSymmetric(torch.tensor([10.0, 4.0, 2.0])).cholesky().lower()
            tensor([[2., 0.],
                    [1., 3.]])
        """
        data, dtype = self._floats()
        in_place = (overwrite or data is not self._data) and modes.is_eager(data) and data.is_contiguous()
        if in_place and modes.is_tracked_leaf(data):
            raise ValueError("overwrite is True, but data is a leaf that requires grad, which would lose its values")
        if overwrite:
            self._data = None
        return PackedCholesky._of(_operations.factorised(self._n, data, in_place), self._n, dtype)

    def _floats(self) -> tuple[Tensor, torch.dtype]:
        """The data in the type that is computed in, and the results' dtype."""
        data, _, dtype = as_floats(self.data, None, ("data", ""))
        return data.to(computing_dtype(data, None)), dtype

    def __repr__(self) -> str:
        return "PackedSymmetric(overwritten)" if self._data is None else f"PackedSymmetric({self._data!r})"


class PackedCholesky:
    """The packed Cholesky factor L of a positive definite matrix A. `PackedSymmetric.cholesky` makes one.

    Every method is batched and differentiable, and leaves the factor usable. A right-hand side `b` is cast to the
    matrix's dtype. If several `b` in a batch share one matrix, they share its factor too.

    Formula:
        ```text
        A = L Lᵀ,  with L lower triangular
        ```

    Raises:
        TypeError: If the class is called directly. It is public for type annotations and for `torch.load`.

    Examples:
        >>> pk.PackedSymmetric.from_dense(torch.eye(3)).cholesky()
        PackedCholesky(shape=(3, 3), dtype=torch.float32)
    """

    _factor: Tensor
    _n: int
    _dtype: torch.dtype

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("PackedCholesky is for annotations; PackedSymmetric.cholesky makes one")

    @classmethod
    def _of(cls, factor: Tensor, n: int, dtype: torch.dtype) -> "PackedCholesky":
        result = object.__new__(cls)
        result._factor, result._n, result._dtype = factor, n, dtype
        return result

    def solve(self, b: ArrayLike) -> Tensor:
        """Solves a linear system with the matrix.

        Formula:
            ```text
            out = A⁻¹ b
            ```

        Args:
            b: One vector `(n,)`, or columns `(..., n, c)`.

        Returns:
            The solution: `(..., n)` for a vector, and otherwise `(..., n, c)`.

        Raises:
            ValueError: If `b` does not have n rows, or its batch does not broadcast with the matrix's.

        Examples:
            >>> pk.PackedSymmetric.from_dense(4 * torch.eye(2)).cholesky().solve(torch.ones(2))
            tensor([0.2500, 0.2500])
        """
        return _apply("solve", self._n, self._factor, b).to(self._dtype)

    def solve_lower(self, b: ArrayLike) -> Tensor:
        """Solves a linear system with the factor alone, which whitens `b`, without unpacking the factor.

        Formula:
            ```text
            out = L⁻¹ b
            ```

        Args:
            b: One vector `(n,)`, or columns `(..., n, c)`.

        Returns:
            The solution: `(..., n)` for a vector, and otherwise `(..., n, c)`.

        Raises:
            ValueError: If `b` does not have n rows, or its batch does not broadcast with the matrix's.

        Examples:
            >>> pk.PackedSymmetric.from_dense(4 * torch.eye(2)).cholesky().solve_lower(torch.ones(2))
            tensor([0.5000, 0.5000])
        """
        return _apply("solve_lower", self._n, self._factor, b).to(self._dtype)

    def logdet(self) -> Tensor:
        """The logarithm of the matrix's determinant.

        Formula:
            ```text
            out = log det A = 2 Σ_i log L[i, i]
            ```

        Returns:
            One value for each matrix, `(...)`.

        Examples:
            >>> pk.PackedSymmetric.from_dense(4 * torch.eye(2)).cholesky().logdet()
            tensor(2.7726)
        """
        return _operations.run("logdet", self._n, self._factor).to(self._dtype)

    def inverse(self) -> PackedSymmetric:
        """The inverse of the matrix.

        Formula:
            ```text
            out = A⁻¹ = L⁻ᵀ L⁻¹
            ```

        Returns:
            The inverse, as a new `PackedSymmetric`.

        Examples:
            >>> pk.PackedSymmetric.from_dense(4 * torch.eye(1)).cholesky().inverse()
            PackedSymmetric(tensor([0.2500]))
        """
        return PackedSymmetric._of(_operations.run("inverse", self._n, self._factor).to(self._dtype), self._n)

    def lower(self) -> Tensor:
        """Unpacks the factor.

        Returns:
            L as a dense matrix, `(..., n, n)`, with zeros above the diagonal.

        Examples:
            >>> pk.PackedSymmetric.from_dense(4 * torch.eye(1)).cholesky().lower()
            tensor([[2.]])
        """
        return _operations.run("lower", self._n, self._factor).to(self._dtype)

    def __repr__(self) -> str:
        return f"PackedCholesky(shape={(*self._factor.shape[:-1], self._n, self._n)}, dtype={self._dtype})"


def _order(flat: Tensor) -> int:
    """The n for which the last dimension is n(n+1)/2, if there is one."""
    return torch.sym_int(torch.sym_sqrt(2 * flat.shape[-1])) if flat.ndim else 0


def _apply(operation: str, n: int, data: Tensor, b: ArrayLike) -> Tensor:
    b = as_tensor("b", b, data.device).to(data.dtype)
    if b.ndim == 0 or b.shape[-2 if b.ndim > 1 else 0] != n:
        raise ValueError(f"b has shape {tuple(b.shape)}; it must be ({n},) or (..., {n}, c)")
    columns = b if b.ndim > 1 else b.unsqueeze(-1)
    result = by_columns(lambda part: _operations.run(operation, n, data, part), data.shape[:-1], "b", columns)
    return result if b.ndim > 1 else result.squeeze(-1)
