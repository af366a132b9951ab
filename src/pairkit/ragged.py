"""Sets of different sizes."""

from typing import Any, NoReturn

from torch import Tensor

from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.layout import flat_layout, padded_layout


class Ragged:
    """Sets of points that differ in size. In a call, set b meets only set b. Give ``lengths`` or ``batch``.

    With ``lengths`` (...), ``points`` is padded, (..., n, d). The padding may hold anything, and gets a gradient of 0.
    With ``batch`` (N,), sorted set numbers as in PyTorch Geometric, ``points`` is flat, (N, d). A set may be empty.

    It goes wherever points go in :func:`knn`, :func:`radius`, :func:`farthest_points`, :func:`chamfer_distance`,
    :func:`sinkhorn_divergence`, :func:`mmd2`, :func:`kernel_matmul` and :func:`kernel_logsumexp`. What those take or
    give for each row has the layout of the points. Indices count within a set for ``lengths``, and over all rows for
    ``batch``. Unsorted ``batch`` and ``lengths`` out of range raise ``ValueError``.

    >>> sets = pk.Ragged(torch.tensor([[0.0], [5.0], [1.0], [2.0], [7.0]]), batch=[0, 0, 1, 1, 2])
    >>> pk.knn(sets).indices.flatten(), sets.lengths
    (tensor([ 1,  0,  3,  2, -1]), tensor([2, 2, 1]))
    """

    def __init__(self, points: ArrayLike, *, lengths: ArrayLike | None = None, batch: ArrayLike | None = None) -> None:
        if (lengths is None) == (batch is None):
            raise TypeError("give either lengths, for padded points, or batch, for flat ones")
        self._points = as_tensor("points", points, device_of(points, lengths, batch), exact=True)
        if self._points.ndim < 2:
            accepted = "(N, d)" if lengths is None else "(..., n, d)"
            raise ValueError(f"points has shape {tuple(self._points.shape)}; points are rows, so it must be {accepted}")
        self._layout = flat_layout(self._points, batch) if lengths is None else padded_layout(self._points, lengths)

    @property
    def points(self) -> Tensor:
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
