"""A training step of DoWhy's CACM, with the network and the settings of its coloured MNIST demo.

There are no workloads without DoWhy: `make dowhy-bench` installs it and runs them.
"""

import copy
import importlib.util
from functools import cache, partial

import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.reference import EPS, scaled_error, with_gradients
from benchmarks.workloads import Contest, Speed

SIDE, WIDTH = 14, 390


def network(classes):
    featurizer = nn.Sequential(
        nn.Flatten(), nn.Linear(2 * SIDE**2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    )
    half, quarter = WIDTH // 2, WIDTH // 4
    hidden = [nn.Linear(WIDTH, half), nn.ReLU(), nn.Linear(half, quarter), nn.ReLU()]
    return nn.Sequential(featurizer, nn.Sequential(*hidden, nn.Linear(quarter, classes)))


def environment(batch, classes, agreement):
    """Digits in one colour for each class. That share of them have their own class's, and the rest have another."""
    digits = load_digits()
    rows = torch.randint(len(digits.target), (batch,))
    images = nn.functional.interpolate(torch.tensor(digits.images)[rows, None].float() / 16, SIDE, mode="bilinear")
    targets = torch.tensor(digits.target)[rows] * classes // 10
    colours = (targets + (torch.rand(batch) > agreement) * torch.randint(1, classes, (batch,))) % classes
    red = colours / (classes - 1)
    return images * torch.stack([red, 1 - red], 1)[..., None, None], targets, colours[:, None].float()


def step(model, batches):
    """The call returns the gradient of the first layer."""
    optimizer = model.configure_optimizers()
    # Without a trainer there is nothing to log to.
    model.log = model.log_dict = lambda *_, **__: None

    def call():
        optimizer.zero_grad()
        model.training_step(batches, 0).backward()
        optimizer.step()
        return next(model.parameters()).grad

    return call


def two_environments(batch, classes):
    return [environment(batch, classes, agreement) for agreement in (0.9, 0.8)]


def three_balanced_environments(batch, classes):
    """The strata and groups of the `kernels` group's `grouped_mmd2` row: five values of the attribute, at random."""
    return [(*environment(batch, classes, 1)[:2], torch.randint(5, (batch, 1)).float()) for _ in range(3)]


def cacm_step(classes, batch, environments=two_environments):
    from dowhy.causal_prediction.algorithms.cacm import CACM

    from pairkit.dowhy import accelerate

    # At a rate of 0 Adam does all its work, and each call meets the same weights.
    stock = CACM(network(classes), lr=0.0, gamma=1e-2, attr_types=["causal"], lambda_causal=100.0)
    batches = environments(batch, classes)
    expected = cache(step(copy.deepcopy(stock).double(), [(x.double(), y, a) for x, y, a in batches]))
    return Contest(
        step(accelerate(copy.deepcopy(stock)), batches),
        {"DoWhy": step(stock, batches)},
        lambda gradient: scaled_error(gradient, expected()),
        64 * EPS,
    )


def cacm_penalty(classes, batch):
    """The part of the step that `accelerate` replaces."""
    from dowhy.causal_prediction.algorithms.cacm import CACM

    from pairkit.dowhy import accelerate

    stock = CACM(network(classes), gamma=1e-2)
    images, targets, colours = zip(*two_environments(batch, classes), strict=True)
    outputs, attribute = stock.model(torch.cat(images)).detach(), [colour[:, 0] for colour in colours]

    def penalty(model, logits):
        regularize = model.CACMRegularizer.conditional_reg
        return with_gradients(
            lambda: regularize(logits.split(batch), attribute, [targets], 2), (logits.requires_grad_(),)
        )

    expected = cache(penalty(stock, outputs.double()))
    return Contest(
        penalty(accelerate(copy.deepcopy(stock)), outputs),
        {"DoWhy": penalty(stock, outputs)},
        lambda gradients: scaled_error(gradients[0], expected()[0]),
        64 * EPS,
    )


def row(name, target, prepare, classes, batch):
    name = f"CACM {name}, {classes} classes, 2 environments of {batch}"
    return Speed(name, target, partial(prepare, classes, batch), budget=3)


ROWS = [
    row("step", 22, cacm_step, 10, 256),
    row("step", 22, cacm_step, 10, 128),
    Speed(
        "CACM step, 10 classes, 3 environments of 256, 5 balanced attributes",
        22,
        partial(cacm_step, 10, 256, three_balanced_environments),
        budget=3,
    ),
    row("step", None, cacm_step, 2, 64),
    row("penalty +grad", None, cacm_penalty, 10, 256),
]
WORKLOADS = ROWS if importlib.util.find_spec("dowhy") else []
