"""Measures `cdist` beside its peers and draws the README's chart: `python -m benchmarks.chart`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from scipy.spatial import distance
from torch import Tensor

import pairkit as pk
from benchmarks.harness import median_seconds
from benchmarks.reference import direct, relative_error, some_rows

SIDE, OFFSET, WIDTHS = 2048, 10, (3, 8, 16, 32, 64, 128, 256)
PICTURE = Path(__file__).parent.parent / "docs" / "images" / "cdist.png"
CONTENDERS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], str]] = {
    "pairkit.cdist": (pk.cdist, "#0b6bcb"),
    "torch.cdist": (torch.cdist, "#d1495b"),
    "torch.cdist, exact mode": (partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist"), "#e3a008"),
    "SciPy, rounded from float64": (lambda x, y: torch.from_numpy(distance.cdist(x, y)).float(), "#8a8f98"),
}


def main() -> None:
    torch.manual_seed(0)
    milliseconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    errors: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for d in WIDTHS:
        x, y = OFFSET + torch.randn(2, SIDE, d)
        calls = {name: partial(cdist, x, y) for name, (cdist, _) in CONTENDERS.items()}
        expected = direct(some_rows(x, 64), y)
        for name, seconds in median_seconds(calls).items():
            milliseconds[name].append(1e3 * seconds)
            errors[name].append(relative_error(some_rows(calls[name](), 64), expected))

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for panel, values, title in zip(panels, (milliseconds, errors), ("Time (ms)", "Worst relative error"), strict=True):
        for name, (_, colour) in CONTENDERS.items():
            ours = name.startswith("pairkit")
            panel.loglog(WIDTHS, values[name], "o-", color=colour, label=name, lw=2.5 if ours else 1.3, ms=4)
        panel.set(title=f"{title}, lower is better", xlabel="features")
        panel.set_xticks(WIDTHS, map(str, WIDTHS))
        panel.minorticks_off()
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].set_ylim(bottom=min(1, *milliseconds["pairkit.cdist"]) * 0.9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"{SIDE} × {SIDE} float32 distances between normal points with mean {OFFSET}", fontsize=10)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
