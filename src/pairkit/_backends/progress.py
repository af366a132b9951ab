"""Carries a progress bar from a public call to the back end that does the work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Listener(threading.local):
    # Takes the share of the work that is done, from 0 to 1.
    report: Callable[[float], None] | None = None


listener = _Listener()


@contextmanager
def bar(title: str, steps: int = 1) -> Iterator[Callable[[], None]]:
    """Shows a bar for `steps` equal calls to a back end. Call the yielded function after each."""
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: install pairkit's 'progress' extra") from error

    done = 0
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    # The delay keeps short calls quiet.
    with tqdm(desc=title, total=steps, bar_format=layout, delay=0.25) as shown:

        def report(share: float) -> None:
            shown.update(max(min(done + min(share, 1), steps) - shown.n, 0))

        def step() -> None:
            nonlocal done
            done += 1
            report(0)

        previous, listener.report = listener.report, report
        try:
            yield step
        finally:
            listener.report = previous
