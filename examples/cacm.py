"""Trains a classifier to ignore a spurious attribute, by causally adaptive constraint minimisation (CACM).

In training, an attribute agrees with the label in most rows; in testing it mostly disagrees. The penalty asks that,
given the label and the environment, the logits have the same distribution for each value of the attribute.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import pairkit as pk


def environment(rows: int, agreement: float) -> tuple[Tensor, Tensor, Tensor]:
    """Features, labels and attributes. One feature is a noisy sign of the label, and one shows the attribute."""
    labels = torch.randint(2, (rows,))
    attributes = torch.where(torch.rand(rows) < agreement, labels, 1 - labels)
    signs = 2 * torch.stack([labels, attributes], 1) - 1
    return signs + torch.tensor([1.0, 0.1]) * torch.randn(rows, 2), labels, attributes


def train(penalty_weight: float) -> torch.nn.Module:
    model = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    optimiser, kernel = torch.optim.Adam(model.parameters(), lr=0.02), pk.RBF(gamma=0.1)
    environments = torch.arange(2).repeat_interleave(256)
    for _ in range(150):
        features, labels, attributes = map(torch.cat, zip(environment(256, 0.9), environment(256, 0.8), strict=True))
        logits = model(features)
        penalty = pk.grouped_mmd2(logits, attributes, kernel, strata=torch.stack([environments, labels], 1))
        optimiser.zero_grad()
        (F.cross_entropy(logits, labels) + penalty_weight * penalty).backward()
        optimiser.step()
    return model


def main() -> None:
    torch.manual_seed(0)
    features, labels, _ = environment(5000, 0.1)
    for name, weight in (("without the penalty", 0.0), ("with the penalty", 1.0)):
        accuracy = (train(weight)(features).argmax(1) == labels).float().mean()
        print(f"Accuracy after the attribute flips, {name}: {accuracy:.0%}")


if __name__ == "__main__":
    main()
