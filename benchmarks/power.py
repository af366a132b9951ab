"""The level and power of `mmd_test` by simulation: `python -m benchmarks.power`."""

import torch

import pairkit as pk

TRIALS, LEVEL = 400, 0.05


def blobs(deviation):
    return 100 * torch.randint(2, (150, 2)) + deviation * torch.randn(150, 2)


CASES = {
    "four blobs 100 apart, equal": lambda: (blobs(1), blobs(1)),
    "the same, with deviations of 1 and 2": lambda: (blobs(1), blobs(2)),
    "normal, d = 16, with deviations of 1 and 1.1": lambda: (torch.randn(150, 16), 1.1 * torch.randn(150, 16)),
    "normal, d = 2, shifted by 0.25": lambda: (torch.randn(150, 2), torch.randn(150, 2) + 0.25),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for name, draw in CASES.items():
        samples = [draw() for _ in range(TRIALS)]
        pvalues = [
            [pk.mmd_test(*pair, kernel, permutations=199).pvalue for pair in samples] for kernel in (None, "adaptive")
        ]
        default, adaptive = (torch.tensor(pvalues) <= LEVEL).float().mean(1)
        print(f"| {name} | {default:.2f} | {adaptive:.2f} |")
