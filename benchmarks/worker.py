"""Runs functions in another process, so that a crash costs one row and two checkouts can be loaded at once."""

import contextlib
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parent.parent


class Failure(Exception):
    """The function raised, or its process died. The cause is in the message and the traceback in `details`."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class Worker:
    """Call it with a function and its arguments. It imports pairkit from `source`, if that is given."""

    def __init__(self, source: Path | None = None) -> None:
        self.source = source
        self.process: subprocess.Popen[bytes] | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        # An editable install would override the path. Without `site`, its import hook is never loaded.
        flags, first = (["-S"], [self.source.resolve()]) if self.source else ([], [])
        return subprocess.Popen(
            [sys.executable, *flags, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*first, ROOT, *sys.path]))},
        )

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.process = self.process or self._start()
        try:
            pickle.dump(pickle.dumps((function, arguments)), self.process.stdin)
            self.process.stdin.flush()
            result, failure = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise Failure(f"the process died with status {self.close()}") from None
        if failure:
            raise Failure(*failure)
        return result

    def close(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        process.stdout.close()
        return process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve() -> None:
    # What libraries print must not reach the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        try:
            function, arguments = pickle.loads(request)
            reply = function(*arguments), None
        except Exception as error:
            reply = None, (f"{type(error).__name__}: {error}".splitlines()[0], traceback.format_exc())
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
