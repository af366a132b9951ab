"""Gaussian process regression without storing the kernel matrix. Its progress bar needs tqdm.

Give it the number of rows: python examples/large_solve.py 100000
"""

import sys
import time

import torch

import pairkit as pk


def truth(points):
    return (points.sum(-1) / 3).sin()


n = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
torch.manual_seed(0)
x, new = torch.randn(n, 9), torch.randn(1000, 9)
y, kernel, noise = truth(x) + 0.3 * torch.randn(n), pk.RBF(3.0), 0.1

start = time.perf_counter()
weights = pk.kernel_solve(x, y, kernel, noise, progress=True)
print(f"Solved for {n:,} rows in {time.perf_counter() - start:.1f} s; the matrix would take {4 * n**2 / 1e9:.1f} GB")

residual = pk.kernel_matmul(x.double(), None, weights.double(), kernel) + noise * weights.double() - y
print(f"Relative residual, in float64: {residual.norm() / y.norm():.1e}")
mean = pk.kernel_matmul(new, x, weights, kernel)
print(f"Error of the mean at new points: {(mean - truth(new)).square().mean().sqrt():.3f}, with noise of 0.3")
