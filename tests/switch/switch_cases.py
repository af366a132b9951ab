"""Calls of torch's functions, each with its formula, on points where torch's own float32 kernels can be told apart."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import cdist, nn


def norm(gaps, p=2):
    # The root's slope at 0 is infinite, and the distance's is taken to be 0.
    sums = (gaps.abs() ** p).sum(-1)
    return torch.where(sums > 0, sums, 1) ** (1 / p) * (sums > 0)


def distances(x, y, p=2):
    return norm(x[..., :, None, :] - y[..., None, :, :], p)


def condensed(x, p=2):
    rows, columns = torch.triu_indices(len(x), len(x), 1)
    return norm(x[rows] - x[columns], p)


def cosine(x, y):
    return (x * y).sum(-1) / (norm(x) * norm(y))


def triplet(x, y):
    return (norm(x - y + 1e-6) - norm(x - y.flip(0) + 1e-6) + 1).relu().mean()


def with_negatives(loss, x, y):
    return loss(x, y, y.flip(0))


# Torch's call, and its formula. The first takes a name that was imported before the switch.
CALLS = {
    "cdist": (lambda x, y: cdist(x, y), distances),
    "cdist of one set": (lambda x, y: torch.cdist(x, x) * y[0, 0], lambda x, y: distances(x, x) * y[0, 0]),
    "cdist, p = 3": (
        lambda x, y: torch.cdist(x[None], y, 3, "donot_use_mm_for_euclid_dist"),
        lambda x, y: distances(x[None], y, 3),
    ),
    "pdist": (lambda x, y: F.pdist(torch.cat([x, y])), lambda x, y: condensed(torch.cat([x, y]))),
    "pairwise_distance": (
        lambda x, y: F.pairwise_distance(x, y[0], 1.5, 0.25, True),
        lambda x, y: norm(x - y[0] + 0.25, 1.5)[:, None],
    ),
    "cosine_similarity": (lambda x, y: F.cosine_similarity(x, y, 0), lambda x, y: cosine(x.T, y.T)),
    "PairwiseDistance": (nn.PairwiseDistance(), lambda x, y: norm(x - y + 1e-6)),
    "CosineSimilarity": (nn.CosineSimilarity(), cosine),
    "TripletMarginLoss": (partial(with_negatives, nn.TripletMarginLoss()), triplet),
    "TripletMarginWithDistanceLoss": (partial(with_negatives, nn.TripletMarginWithDistanceLoss()), triplet),
}


def points(*batch, dtype=torch.float64, requires_grad=False):
    return [torch.randn(*batch, 6, 4, dtype=dtype, requires_grad=requires_grad) for _ in range(2)]


def all_four(x: torch.Tensor, y: torch.Tensor):
    """With a loss that is built on one, and in the subset of Python that TorchScript takes."""
    loss = F.triplet_margin_loss(y, x, x.flip(0))
    return torch.cdist(x, y), F.pdist(x), F.pairwise_distance(x, y), F.cosine_similarity(x, y), loss


def all_formulas(x, y):
    return distances(x, y), condensed(x), norm(x - y + 1e-6), cosine(x, y), triplet(y, x)


# The loss takes two distances.
FORWARDS_OF_ALL_FOUR = 6


def is_accelerated():
    """Torch expands the squares of more than 25 rows, which loses these distances."""
    times = 20000 + torch.arange(30.0)[:, None]
    return torch.equal(torch.cdist(times, times), (times - times.T).abs())
