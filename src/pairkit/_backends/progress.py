"""Carries a progress bar from a public call to the back end that does the work."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

Step = TypeVar("Step")
Result = TypeVar("Result")


class _Listener(threading.local):
    # Takes the share of the current step that is done, from 0 to 1.
    report: Callable[[float], None] | None = None


listener = _Listener()


def each(title: str, steps: Sequence[Step], work: Callable[[Step], Result]) -> list[Result]:
    """Does the work on each of some equal steps, under a bar unless the title is empty."""
    if not title or torch.compiler.is_compiling():
        return [work(step) for step in steps]
    results: list[Result] = []
    with _bar(title, len(steps), lambda: len(results)) as report:
        for step in steps:
            results.append(work(step))
            report(0)
    return results


@contextmanager
def reporting(title: str) -> Iterator[Callable[[float], None]]:
    """For work of many passes, which reports the share that is done itself. An empty title shows no bar."""
    if not title:
        yield lambda share: None
        return
    with _bar(title, 1, lambda: 0) as report:
        listener.report = None
        yield report
        report(1)


@contextmanager
def _bar(title: str, total: int, finished: Callable[[], int]) -> Iterator[Callable[[float], None]]:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: install pairkit's 'progress' extra") from error

    # The delay keeps short calls quiet.
    with tqdm(desc=title, total=total, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", delay=0.25) as shown:

        def report(share: float) -> None:
            shown.update(max(finished() + min(share, 1) - shown.n, 0))

        previous, listener.report = listener.report, report
        try:
            yield report
        finally:
            listener.report = previous
