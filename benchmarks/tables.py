"""Prints a group's tables."""

import statistics

from benchmarks import catalogue, rows
from benchmarks.markdown import duration, print_failure, print_header, print_row
from benchmarks.worker import Failure, Worker


def mean_target(group: str) -> float | None:
    """A group whose rows are alike may set a target for their geometric mean, against the usual code."""
    return getattr(catalogue.module(group), "MEAN_TARGET", None)


def print_group(worker: Worker, group: str, text: str, every_peer: bool, misses: list[tuple[str, str]]) -> list[str]:
    """Returns the names of the rows that failed, and adds to `misses` those that fall short of a target."""
    workloads, failed, ratios = worker(catalogue.chosen, group, text), [], []
    if workloads:
        print(f"\n## {group}")
    for kind, (_, header) in rows.TABLES.items():
        names = {position: name for position, its_kind, name in workloads if its_kind is kind}
        if names:
            print_header(header)
        for position, name in names.items():
            try:
                row = worker(rows.measure, group, position)
            except Failure as failure:
                print_failure(name, failure)
                failed.append(name)
                continue
            print_row(name, *row.cells)
            misses += [(name, miss) for miss in row.misses]
            if row.ratios:
                ratios.append(row.ratios)
            if row.seconds and every_peer:
                for peer in sorted(row.seconds, key=row.seconds.__getitem__):
                    print_row(f"↳ {peer}", duration(row.seconds[peer]))
    if ratios and (target := worker(mean_target, group)):
        usual, best = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"\nThe geometric mean of {len(ratios)} rows is {usual:.1f} against the usual code,")
        print(f"and {best:.1f} against the best peers.")
        if usual < target:
            misses.append((f"the mean of {group}", f"{usual:.1f} against the usual code, for {target:g}"))
    return failed


def print_misses(misses: list[tuple[str, str]]) -> None:
    if misses:
        print("\n## Short of a target")
        print_header("Work|Measured, and the target")
    for miss in misses:
        print_row(*miss)
