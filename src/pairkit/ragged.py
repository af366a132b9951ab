"""Sets of different sizes."""

from typing import Any, NoReturn

from torch import Tensor

from pairkit._dispatch import onnx
from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.layout import flat_layout, padded_layout


class Ragged:
    """A batch of point sets that differ in size. In a call, set b of one side meets only set b of the other.

    It goes in place of points in `knn`, `radius`, `farthest_points`, `chamfer_distance`, `sinkhorn_divergence`,
    `mmd2`, `kernel_matmul` and `kernel_logsumexp`. Other functions, and `Index`, raise `TypeError`.

    Args:
        points: Padded, `(..., n, d)`, with `lengths`; or flat, `(N, d)`, with `batch`. They are held by reference.
        lengths: The number of rows in each padded set, `(...)`. The rows after those are padding, which may hold
            anything and gets a gradient of 0. Indices in results count within a set.
        batch: The set of each flat row, `(N,)`, sorted, as in PyTorch Geometric. Indices in results count over all
            rows.

    Raises:
        TypeError: Unless exactly one of `lengths` and `batch` is given, and it holds integers.
        ValueError: If a shape does not fit, a length is outside 0 to n, or `batch` is unsorted or negative.

    Notes:
        - Whatever a call takes or gives for each row, such as `mask`, `exclude`, `r`, `v`, `bias` and weights, has the
          layout of that side's points. A `v` of exactly the padded shape `(..., m)` is one number for each row.
        - The two sides of a call may have different layouts. Unequal numbers of sets raise `ValueError`.
        - The other side may be plain points. They are sets of one size, whose batch dimensions broadcast to the sets.
        - A padding row, and a row whose other set is empty, gets index -1 and distance inf from `knn`, an empty list
          from `radius`, 0 from `kernel_matmul` and -inf from `kernel_logsumexp`.
        - An empty set gets -1 from `farthest_points`. From `chamfer_distance`, `sinkhorn_divergence` and `mmd2` it gets
          NaN, with a gradient of 0.
        - A set that is empty or holds NaN spoils no other set's result or gradient.
        - `batch` describes `batch[-1] + 1` sets, so it cannot end with an empty one. `lengths` can.
        - The sizes are read once, when the `Ragged` is made. It pickles as its arguments.

    Examples:
        >>> sets = pk.Ragged(torch.tensor([[0.0], [5.0], [1.0], [2.0], [7.0]]), batch=[0, 0, 1, 1, 2])
        >>> pk.knn(sets).indices.flatten(), sets.lengths
        (tensor([ 1,  0,  3,  2, -1]), tensor([2, 2, 1]))
    """

    def __init__(self, points: ArrayLike, *, lengths: ArrayLike | None = None, batch: ArrayLike | None = None) -> None:
        onnx.refuse_if_exporting("a Ragged", "pass sets of one size")
        if (lengths is None) == (batch is None):
            raise TypeError("give either lengths, for padded points, or batch, for flat ones")
        self._points = as_tensor("points", points, device_of(points, lengths, batch), exact=True)
        if self._points.ndim < 2:
            accepted = "(N, d)" if lengths is None else "(..., n, d)"
            raise ValueError(f"points has shape {tuple(self._points.shape)}; points are rows, so it must be {accepted}")
        self._layout = flat_layout(self._points, batch) if lengths is None else padded_layout(self._points, lengths)

    @property
    def points(self) -> Tensor:
        """The points in the layout that they were given in, with any padding."""
        return self._points

    @property
    def lengths(self) -> Tensor:
        """The size of each set, in either layout."""
        return self._layout.lengths().reshape(self._layout.shape)

    @property
    def batch(self) -> Tensor | None:
        """Each row's set, or None if the points are padded."""
        return self._layout.owners() if self._layout.room is None else None

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "only knn, radius, farthest_points, chamfer_distance, sinkhorn_divergence, mmd2, kernel_matmul and "
            "kernel_logsumexp take a Ragged, and only as points"
        )

    def __getstate__(self) -> dict[str, Any]:
        sizes = {"batch": self.batch} if self._layout.room is None else {"lengths": self.lengths}
        return {"points": self._points, **sizes}

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Ragged.__init__(self, **arguments)

    def __repr__(self) -> str:
        return f"Ragged(points of shape {tuple(self._points.shape)}, {self._layout.sets} sets)"
