"""Removes near-duplicates from a set of embeddings with `pairkit.radius`, and keeps them out of a test set.

The embeddings are the leading principal components of the UCI optical digits (Alpaydin and Kaynak), which come with
scikit-learn. The duplicates are fainter and noisier scans of some of the images.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor

import pairkit as pk

# A cosine similarity of at least 0.995.
RADIUS = 0.005


def rescanned(images: Tensor) -> Tensor:
    return 0.98 * images + 0.2 * torch.randn_like(images)


def first_copies(embeddings: Tensor) -> Tensor:
    """True for each row that has no near-duplicate before it."""
    neighbors, rows = pk.radius(embeddings, r=RADIUS, metric="cosine").edge_index()
    return torch.ones(len(embeddings), dtype=torch.bool).index_fill(0, rows[neighbors < rows], False)


def main() -> None:
    torch.manual_seed(0)
    images = torch.as_tensor(load_digits().data, dtype=torch.float32)
    mean, components = images.mean(0), torch.pca_lowrank(images, q=32)[2]
    originals, unseen = images[:1500], images[1500:]

    train = (torch.cat([originals, rescanned(pk.choice(originals, 500))]) - mean) @ components
    keep = first_copies(train)
    copies, mistakes = (~keep[len(originals) :]).sum(), (~keep[: len(originals)]).sum()
    print(f"Kept {keep.sum()} of {len(train)} rows: removed {copies} of the 500 copies, and {mistakes} originals")

    index = pk.Index(train[keep], metric="cosine")
    test = (torch.cat([unseen, rescanned(originals[:40])]) - mean) @ components
    is_leaked = index.radius(test, r=RADIUS, max_neighbors=1).offsets.diff() > 0
    leaks, mistakes = is_leaked[len(unseen) :].sum(), is_leaked[: len(unseen)].sum()
    print(f"Of {len(test)} test rows, flagged {leaks} of the 40 that leaked from training, and {mistakes} others")


if __name__ == "__main__":
    main()
