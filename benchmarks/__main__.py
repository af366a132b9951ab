"""Runs the workloads and prints Markdown tables: `python -m benchmarks [group ...] [-k text]`."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks import against, catalogue, tables
from benchmarks.markdown import print_failure
from benchmarks.worker import Failure, Worker

BUILT = "a folder that holds a built pairkit package, such as one from `pip install --no-deps --target FOLDER CHECKOUT`"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", default=catalogue.GROUPS, help=", ".join(catalogue.GROUPS))
    parser.add_argument("-k", default="", help="only workloads whose name contains this text")
    parser.add_argument("--every-peer", action="store_true", help="list each contender's time under its row")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help=f"time pairkit alone, beside the one in {BUILT}")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(catalogue.GROUPS):
        parser.error(f"no group {', '.join(sorted(unknown))}; choose from {', '.join(catalogue.GROUPS)}")
    if arguments.against and not any(arguments.against.glob("pairkit/_native/*.so")):
        parser.error(f"{arguments.against} has no pairkit/_native/*.so; --against takes {BUILT}")
    return arguments


def main() -> None:
    arguments, failed, misses = parse(), [], []
    with Worker() as here, Worker(arguments.against) as other:
        if arguments.against:
            print(f"This checkout is {here(against.location)}, and the other is {other(against.location)}.")
            print_group = partial(against.print_group, here, other)
        else:
            print_group = partial(tables.print_group, here, every_peer=arguments.every_peer, misses=misses)
        for group in arguments.groups:
            try:
                failed += print_group(group, arguments.k)
            except Failure as failure:
                print_failure(f"group {group}", failure)
                failed.append(f"group {group}")
    tables.print_misses(misses)
    if failed:
        raise SystemExit("\nFailed:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
