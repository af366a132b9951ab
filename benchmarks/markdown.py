"""Prints Markdown tables, a row at a time."""

import sys

from benchmarks.worker import Failure


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{float(f'{seconds * 1e3:.3g}'):g} ms"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(header: str) -> None:
    print(f"\n| {header.replace('|', ' | ')} |\n|{'---|' * (header.count('|') + 1)}")


def print_failure(name: str, failure: Failure) -> None:
    print_row(name, f"FAILED: {failure}")
    print(failure.details, end="", file=sys.stderr, flush=True)
