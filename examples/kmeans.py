"""Lloyd's k-means on `pairkit.knn`, seeded by `pairkit.farthest_points`, beside scikit-learn's from the same seeds.

It reduces a photograph to 16 colours. The photograph, by Flickr user danielbuechele (CC BY 2.0), comes with
scikit-learn.
"""

import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_sample_image
from torch import Tensor

import pairkit as pk

CLUSTERS, MOST_STEPS = 16, 300


def kmeans(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centres, each point's label, and the inertia: the sum of the squared distances to the centres."""
    squares, labels = pk.knn(points, centres, metric="sqeuclidean")
    for _ in range(MOST_STEPS):
        # A centre that no point chose stays where it is.
        centres = centres.scatter_reduce(0, labels.expand_as(points), points, "mean", include_self=False)
        previous = labels
        squares, labels = pk.knn(points, centres, metric="sqeuclidean")
        if torch.equal(labels, previous):
            break
    return centres, labels.squeeze(1), squares.sum()


def main() -> None:
    torch.manual_seed(0)
    image = torch.tensor(load_sample_image("china.jpg")[::2, ::2], dtype=torch.float64)
    # The noise removes ties between whole-number colours, which the two libraries might break differently.
    pixels = (image + torch.rand_like(image)).flatten(0, 1) / 256
    seeds = pixels[pk.farthest_points(pixels, CLUSTERS)]

    _, labels, inertia = kmeans(pixels, seeds)
    theirs = KMeans(CLUSTERS, init=seeds.numpy(), max_iter=MOST_STEPS, tol=0).fit(pixels.numpy())
    print(f"{len(pixels)} pixels in {CLUSTERS} colours")
    print(f"Inertia: {inertia:.6f} with pairkit, {theirs.inertia_:.6f} with scikit-learn")
    print(f"Pixels with another label in scikit-learn: {(labels.numpy() != theirs.labels_).sum()}")


if __name__ == "__main__":
    main()
