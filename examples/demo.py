"""Times `pairkit.cdist` and `pairkit.knn` beside what torch offers, and measures each one's error."""

import timeit
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor

import pairkit as pk

CONTENDERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "pairkit.cdist": pk.cdist,
    "torch.cdist": torch.cdist,
    "torch.cdist, exact mode": partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist"),
}


def compare(title: str, x: Tensor, y: Tensor) -> None:
    sample = slice(200)
    truth = (x[sample, None].double() - y.double()).norm(dim=-1)
    print(f"\n{title}: {len(x)} × {len(y)} pairs, d = {x.shape[1]}")
    print(f"{'':26}{'time':>10}{'worst relative error':>23}{'wrong nearest neighbors':>27}")
    for name, cdist in CONTENDERS.items():
        found = cdist(x, y)[sample]
        error = ((found - truth).abs() / truth).nan_to_num().max()
        chosen = truth.gather(1, found.argmin(1, keepdim=True)).squeeze(1)
        wrong = (chosen > truth.amin(1) * (1 + 1e-6)).sum()
        seconds = min(timeit.repeat(partial(cdist, x, y), number=1, repeat=7))
        print(f"{name:26}{seconds * 1e3:7.2f} ms{error:23.1e}{wrong:20} of {len(truth)}")


def compare_searches(title: str, x: Tensor, y: Tensor, metric: str, scores: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`scores` is torch's way to a matrix whose least entries are the nearest."""
    index, k = pk.Index(y, metric=metric), 10
    searches = {
        "pairkit.knn": lambda: pk.knn(x, y, k, metric=metric).indices,
        "pairkit.Index, built": lambda: index.knn(x, k).indices,
        "torch, then topk": lambda: scores(x, y).topk(k, largest=False).indices,
    }
    truth = scores(x[:200].double(), y.double())
    kth = truth.kthvalue(k, keepdim=True).values
    print(f"\n{title}: the {k} nearest of {len(y)} rows, for {len(x)} queries")
    print(f"{'':26}{'time':>10}{'wrong neighbors':>23}")
    for name, search in searches.items():
        wrong = (truth.gather(1, search()[:200]) > kth + 1e-6 * kth.abs()).sum()
        seconds = min(timeit.repeat(search, number=1, repeat=3))
        print(f"{name:26}{seconds * 1e3:7.2f} ms{wrong:15} of {k * len(truth)}")


def main() -> None:
    torch.manual_seed(0)
    pk.show_config()
    digits = torch.as_tensor(load_digits().data / 15, dtype=torch.float32)
    compare("Handwritten digits (UCI, from scikit-learn)", digits[::2], digits[1::2])
    cloud = torch.tensor([4500.0, 1200.0, 300.0]) + 20 * torch.rand(2, 4000, 3)
    compare("A 20 m scan, 4.7 km from the origin", *cloud)
    compare_searches("The same scan", *cloud, "euclidean", torch.cdist)
    x, y = torch.randn(500, 256), torch.randn(30_000, 256)
    compare_searches("Cosine, d = 256", x, y, "cosine", lambda x, y: -x @ F.normalize(y).T)
    compare_searches("Their signs as bits", x > 0, y > 0, "hamming", lambda x, y: (1 - 2.0 * x) @ (2.0 * y - 1).T)


if __name__ == "__main__":
    main()
