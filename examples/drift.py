"""Detects drift in handwritten digits with the permutation test of MMD.

The images are the UCI optical digits (Alpaydin and Kaynak), which come with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits

import pairkit as pk

LEVEL = 0.01


def main() -> None:
    torch.manual_seed(0)
    images, digits = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(images))
    reference, later, later_digits = images[order[:900]].float(), images[order[900:]].float(), digits[order[900:]]
    kernel = pk.RBF(pk.median_distance(reference))
    batches = {
        "no change": later[:400],
        "no zeros or ones": later[later_digits > 1][:400],
        "ink 15% fainter": 0.85 * later[:400],
        "one dead pixel": later[:400].index_fill(1, torch.tensor(27), 0),
    }
    for name, batch in batches.items():
        statistic, pvalue = pk.mmd_test(reference, batch, kernel)
        print(f"{name:18} MMD² = {statistic:8.5f}   p = {pvalue:.3f}   {'drift' if pvalue <= LEVEL else 'no drift'}")


if __name__ == "__main__":
    main()
