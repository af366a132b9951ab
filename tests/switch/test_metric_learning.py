"""pytorch-metric-learning, unedited, under accelerate(). The oracle is the same loss on torch's kernels in float64."""

from functools import partial

import pytest
import torch
from pytorch_metric_learning import losses, miners
from pytorch_metric_learning.distances import LpDistance
from torch.testing import assert_close

import pairkit as pk

CLASSES, WIDTH = 6, 16
LABELS = torch.arange(48) % CLASSES


def mined(miner, loss):
    return lambda x, labels: loss(x, labels, miner(x, labels))


def in_two_views(loss):
    return lambda x, labels: losses.SelfSupervisedLoss(loss)(*x.chunk(2))


LOSSES = {
    "triplet": losses.TripletMarginLoss,
    "triplet, swapped and smooth": partial(losses.TripletMarginLoss, swap=True, smooth_loss=True),
    "triplet, p = 1": lambda: losses.TripletMarginLoss(distance=LpDistance(p=1)),
    "triplet, mined": lambda: mined(miners.BatchHardMiner(), losses.TripletMarginLoss()),
    "triplet, two views": lambda: in_two_views(losses.TripletMarginLoss()),
    "angular, mined": lambda: mined(miners.AngularMiner(), losses.AngularLoss()),
    "contrastive": losses.ContrastiveLoss,
    "contrastive, with memory": lambda: losses.CrossBatchMemory(losses.ContrastiveLoss(), WIDTH, 64),
    "fast AP": losses.FastAPLoss,
    "lifted structure": losses.LiftedStructureLoss,
    "generalized lifted structure": losses.GeneralizedLiftedStructureLoss,
    "margin": losses.MarginLoss,
    "NCA": losses.NCALoss,
    "proxy NCA": partial(losses.ProxyNCALoss, CLASSES, WIDTH),
    "ranked list": partial(losses.RankedListLoss, margin=0.4, Tn=1),
    "threshold-consistent margin": losses.ThresholdConsistentMarginLoss,
}


def step(make, embeddings):
    torch.manual_seed(1)
    embeddings = embeddings.detach().requires_grad_()
    loss = make()(embeddings, LABELS)
    return loss, torch.autograd.grad(loss, embeddings)[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("make", LOSSES.values(), ids=LOSSES)
def test_loss_and_gradient(make, dtype, native_calls):
    embeddings = torch.randn(len(LABELS), WIDTH, dtype=dtype)
    expected = step(make, embeddings.double())
    assert expected[1].any() and not native_calls
    with pk.accelerate():
        assert_close(step(make, embeddings), [part.to(dtype) for part in expected])
    assert "forward" in native_calls


def test_float32_keeps_the_distances_within_tight_classes():
    embeddings = torch.randn(CLASSES, WIDTH)[LABELS] + 1e-4 * torch.randn(len(LABELS), WIDTH)

    def make():
        return losses.ContrastiveLoss(distance=LpDistance(normalize_embeddings=False))

    expected = step(make, embeddings.double())[0].item()
    assert step(make, embeddings)[0].item() != pytest.approx(expected, rel=0.1)
    with pk.accelerate():
        assert step(make, embeddings)[0].item() == pytest.approx(expected, rel=32 * torch.finfo(torch.float32).eps)
