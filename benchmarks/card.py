"""Times the `gpu` group and the candidate tiles, and prints Markdown tables: `python -m benchmarks.card`.

Compiling takes longer than timing, so several processes first fill the compilers' caches.
"""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial

import torch
import triton

from benchmarks import rows, tables, tuning
from benchmarks.groups import gpu
from benchmarks.markdown import duration, print_header, print_row
from benchmarks.workloads import Speed

# What one process may need while it compiles.
GIB_EACH = 7


def compile_row(workload: int) -> None:
    contest = gpu.WORKLOADS[workload].prepare()
    for call in [contest.ours, *[call for name, call in contest.skilled.items() if "compiled" in name]]:
        call()


def attempt(job: Callable[[], object]) -> bool:
    try:
        job()
    except Exception:
        traceback.print_exc()
        return False
    finally:
        torch.cuda.empty_cache()
    return True


def compile_all() -> None:
    jobs = [partial(compile_row, position) for position in reversed(range(len(gpu.WORKLOADS)))]
    jobs += [partial(tuning.seconds, name, tile) for name in tuning.TRIALS for tile in tuning.candidates(name)]
    processes = max(min(os.cpu_count(), torch.cuda.mem_get_info()[0] // (GIB_EACH << 30)), 1)
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.map(attempt, jobs, chunksize=1)


def print_workload(workload: Speed, misses: list[tuple[str, str]]) -> None:
    torch.manual_seed(0)
    row = rows.speed_row(workload)
    # The last cell is the share of a limit that tensor cores pass.
    print_row(workload.name, *row.cells[:-1])
    misses += [(workload.name, miss) for miss in row.misses]


def print_trial(name: str) -> None:
    times = {tile: tuning.seconds(name, tile) for tile in tuning.candidates(name)}
    used = next(iter(times.values()))
    first, *others = (f"{tuple(tile)}: {seconds / used:.2f}" for tile, seconds in times.items())
    print_row(name, first.partition(":")[0], duration(used), "; ".join(others))


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device")
    compile_all()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print_header(rows.TABLES[Speed][1].rpartition("|")[0])
    misses = []
    done = [attempt(partial(print_workload, workload, misses)) for workload in gpu.WORKLOADS]
    print_header("Tile|In use|Time|Candidates, and their times over that")
    done += [attempt(partial(print_trial, name)) for name in tuning.TRIALS]
    tables.print_misses(misses)
    sys.exit(not all(done))


if __name__ == "__main__":
    main()
