"""What each `accelerate` returns."""

from collections.abc import Callable
from typing import Self


class Acceleration:
    """Switches an acceleration off. In a `with` statement, it restores what was in effect before instead."""

    def __init__(self, undo: Callable[[], object], restore: Callable[[], object]) -> None:
        self._undo, self._restore = undo, restore

    def undo(self) -> None:
        """Puts the library's own functions back, however often it was accelerated."""
        self._undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._restore()
