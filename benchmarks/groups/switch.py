from functools import cache, partial

import torch

import pairkit as pk
from benchmarks import data
from benchmarks.reference import EPS, direct, relative_error, scaled_error, with_gradients
from benchmarks.workloads import Contest, Speed, Within


def classes(count, size):
    """Embeddings and their labels. A class is the nearest of the remaining sentences to one of them."""
    left, members = data.embeddings(), []
    for _ in range(count):
        order = (left @ left[0]).argsort(descending=True)
        members.append(left[order[:size]])
        left = left[order[size:].sort().values]
    return torch.cat(members), torch.arange(count).repeat_interleave(size)


def triplet_step(batch, per_class=4):
    from pytorch_metric_learning.losses import TripletMarginLoss

    (x, labels), loss = classes(batch // per_class, per_class), TripletMarginLoss()

    def step(points):
        return with_gradients(lambda: loss(points, labels), (points.requires_grad_(),))

    stock, expected = step(x), cache(step(x.detach().double()))
    return Contest(
        Within(pk.accelerate, stock),
        {"pytorch-metric-learning": stock},
        lambda gradients: scaled_error(gradients[0], expected()[0]),
        64 * EPS,
    )


def small_cdist(n, d):
    x, y = torch.randn(2, n, d)
    expected = direct(x, y)

    def stock():
        return torch.cdist(x, y)

    return Contest(
        Within(pk.accelerate, stock), {"torch.cdist": stock}, lambda result: relative_error(result, expected), 32 * EPS
    )


WORKLOADS = [
    Speed("triplet-loss step under accelerate(), 256 embeddings, d = 384", 1.05, partial(triplet_step, 256)),
    Speed("torch.cdist under accelerate(), 8 × 8, d = 4", None, partial(small_cdist, 8, 4)),
]
