"""Every differentiable operation beside its naive formula. An operation joins tests/modes with a line here.

Each takes x (5 or more, 3), y (4 or more, 3) and positive w (3,), and uses whichever of them it needs.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import naive
import torch
from oracle import INF

import pairkit as pk


class Operation(NamedTuple):
    ours: Callable
    naive: Callable
    # False where the interface allows a graph break.
    traceable: bool = True


def inputs(dtype=torch.float64, requires_grad=False, n=5, m=4):
    tensors = torch.randn(n, 3, dtype=dtype), torch.randn(m, 3, dtype=dtype), torch.rand(3, dtype=dtype) + 0.7
    return tuple(tensor.requires_grad_(requires_grad) for tensor in tensors)


def _p_norm(p):
    return Operation(lambda x, y, w: pk.cdist(x, y, p), lambda x, y, w: naive.cdist(x, y, p))


def _covariance(x, w):
    return naive.matern52(x, x, w) + w[0] * torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)


def _factorised(ours, dense):
    def factor(x, w):
        return pk.PackedSymmetric.from_kernel(x, pk.Matern(w), w[0]).cholesky(overwrite=True)

    return Operation(lambda x, y, w: ours(factor(x, w), x), lambda x, y, w: dense(_covariance(x, w), x))


def _product(w):
    return (w[0] + pk.Laplacian(w[1:]).on([2, 0])) * pk.RBF(w[1])


def _naive_product(x, y, w):
    return (w[0] + naive.laplacian(x[..., [2, 0]], y[..., [2, 0]], w[1:])) * naive.rbf(x, y, w[1])


def _moments(x, y, w):
    posterior = pk.gp_posterior(x, x[..., 0], pk.Matern(w), w[0])
    return torch.cat([*posterior.predict(y), *posterior.leave_one_out()], -1)


def _naive_moments(x, y, w):
    inverse, cross = naive.inverse(_covariance(x, w)), naive.matern52(y, x, w)
    weights, left_out = inverse @ x[..., 0], 1 / inverse.diagonal(0, -2, -1)
    return torch.cat(
        [cross @ weights, 1 - (cross @ inverse * cross).sum(-1), x[..., 0] - weights * left_out, left_out], -1
    )


GROUPS, STRATA = [0, 1, 1, 2, 0], [0, 0, 0, 0, 1]

OPERATIONS = {
    **{f"cdist p={p}": _p_norm(p) for p in (0.5, 1, 2, 3, INF)},
    "cdist p=0": Operation(lambda x, y, w: pk.cdist(x, y, 0), lambda x, y, w: 0 * naive.cdist(x, y) + 3),
    "cdist with itself": Operation(lambda x, y, w: pk.cdist(x, x), lambda x, y, w: naive.cdist(x, x)),
    "cdist broadcast": Operation(lambda x, y, w: pk.cdist(x[:, None], y), lambda x, y, w: naive.cdist(x[:, None], y)),
    "sqeuclidean": Operation(
        lambda x, y, w: pk.cdist(x, y, metric="sqeuclidean"), lambda x, y, w: naive.cdist(x, y) ** 2
    ),
    "cosine": Operation(
        lambda x, y, w: pk.cdist(x, y, metric="cosine"), lambda x, y, w: 1 - naive.cosine(x[:, None], y)
    ),
    "weighted correlation": Operation(lambda x, y, w: pk.cdist(x, y, metric="correlation", w=w), naive.correlation),
    "mahalanobis": Operation(
        lambda x, y, w: pk.cdist(x, y, metric="mahalanobis", VI=w.diag()),
        lambda x, y, w: naive.norm(naive.differences(x, y) * w.sqrt()),
    ),
    "pdist": Operation(lambda x, y, w: pk.pdist(x), lambda x, y, w: naive.upper(naive.cdist(x, x))),
    "knn": Operation(
        lambda x, y, w: pk.knn(x, y, 2).distances, lambda x, y, w: naive.cdist(x, y).sort(-1).values[..., :2]
    ),
    "knn with itself": Operation(
        lambda x, y, w: pk.knn(x, k=2).distances, lambda x, y, w: naive.cdist(x, x).sort(-1).values[..., 1:3]
    ),
    "cosine knn": Operation(
        lambda x, y, w: pk.knn(x, y, 2, metric="cosine").distances,
        lambda x, y, w: (1 - naive.cosine(x[:, None], y)).sort(-1).values[..., :2],
    ),
    "negative_dot": Operation(lambda x, y, w: pk.cdist(x, y, metric="negative_dot"), lambda x, y, w: -x @ y.mT),
    "negative_dot knn": Operation(
        lambda x, y, w: pk.knn(x, y, 2, metric="negative_dot").distances,
        lambda x, y, w: (-x @ y.mT).sort(-1).values[..., :2],
    ),
    "chamfer_distance": Operation(
        lambda x, y, w: pk.chamfer_distance(x, y),
        lambda x, y, w: sum(naive.cdist(x, y).square().amin(dim).mean(-1) for dim in (-1, -2)),
    ),
    "squareform": Operation(lambda x, y, w: pk.squareform(pk.pdist(x)), lambda x, y, w: naive.cdist(x, x)),
    "condense": Operation(lambda x, y, w: pk.condense(x @ x.T), lambda x, y, w: naive.upper(x @ x.T)),
    "pairwise_distance": Operation(
        lambda x, y, w: pk.pairwise_distance(x, w), lambda x, y, w: naive.norm(x - w + 1e-6)
    ),
    "cosine_similarity": Operation(
        lambda x, y, w: pk.cosine_similarity(x[:, None], y, -1), lambda x, y, w: naive.cosine(x[:, None], y)
    ),
    "RBF": Operation(lambda x, y, w: pk.RBF(w)(x), lambda x, y, w: naive.rbf(x, x, w)),
    "Matern": Operation(lambda x, y, w: pk.Matern(w)(x, y), naive.matern52),
    "Polynomial": Operation(
        lambda x, y, w: pk.Polynomial(gamma=w[0], coef0=w[1])(x), lambda x, y, w: (w[0] * x @ x.T + w[1]) ** 3
    ),
    "sum of kernels": Operation(
        lambda x, y, w: (w[0] * pk.RationalQuadratic(alpha=w[1]) + pk.RBF(2.0) + pk.Laplacian(w) + pk.Energy())(x, y),
        lambda x, y, w: (
            w[0] * naive.rational_quadratic(x, y, w[1])
            + naive.rbf(x, y, 2)
            + naive.laplacian(x, y, w)
            - naive.cdist(x, y)
        ),
    ),
    "locally periodic": Operation(
        lambda x, y, w: pk.kernel_logsumexp(x, y, pk.Periodic(period=w) * pk.RBF(w[0])),
        lambda x, y, w: (naive.periodic(x, y, 1, w) * naive.rbf(x, y, w[0])).sum(-1).log(),
    ),
    "mmd2 of a product": Operation(
        lambda x, y, w: pk.mmd2(x, y, _product(w)), lambda x, y, w: naive.mmd2(x, y, partial(_naive_product, w=w))
    ),
    "diag of a product": Operation(
        lambda x, y, w: (pk.Polynomial(2, gamma=w[0]).on(slice(2)) * (pk.RBF() + 1)).diag(x),
        lambda x, y, w: 2 * (w[0] * x[..., :2].square().sum(-1) + 1) ** 2,
    ),
    "kernel_matmul": Operation(
        lambda x, y, w: pk.kernel_matmul(x, y, y[:, :2], pk.Matern(w)),
        lambda x, y, w: naive.matern52(x, y, w) @ y[:, :2],
    ),
    "kernel_matmul with itself": Operation(
        lambda x, y, w: pk.kernel_matmul(x, None, x[:, 0], pk.RBF(w[0])),
        lambda x, y, w: naive.rbf(x, x, w[0]) @ x[:, 0],
    ),
    "kernel_logsumexp": Operation(
        lambda x, y, w: pk.kernel_logsumexp(x, y, w[0] * pk.Matern(w[1]) + pk.RBF(), bias=y[:, 0]),
        lambda x, y, w: ((w[0] * naive.matern52(x, y, w[1]) + naive.rbf(x, y)) @ y[:, 0].exp()).log(),
    ),
    "mmd2": Operation(
        lambda x, y, w: pk.mmd2(x, y, pk.Matern(w)),
        lambda x, y, w: naive.mmd2(x, y, partial(naive.matern52, lengthscale=w)),
    ),
    "mmd2 weighted": Operation(
        lambda x, y, w: pk.mmd2(x, y[:3], w[0] * pk.RBF(), unbiased=True, y_weights=w),
        lambda x, y, w: w[0] * naive.mmd2(x, y[:3], naive.rbf, True, None, w),
    ),
    "hsic": Operation(
        lambda x, y, w: pk.hsic(x, x[:, 0], pk.Matern(w) + pk.Laplacian(), pk.RBF(w[0])),
        lambda x, y, w: naive.hsic(naive.matern52(x, x, w) + naive.laplacian(x, x), naive.rbf(*[x[:, :1]] * 2, w[0])),
    ),
    "unbiased CKA": Operation(
        lambda x, y, w: pk.hsic(x[:, :1], x, pk.RBF(), pk.Energy(), unbiased=True, normalize=True),
        lambda x, y, w: naive.hsic(naive.rbf(x[:, :1], x[:, :1]), -naive.cdist(x, x), True, True),
    ),
    "from_kernel": Operation(
        lambda x, y, w: pk.PackedSymmetric.from_kernel(x, pk.Matern(w) + pk.Laplacian(), w[0]).to_dense(),
        lambda x, y, w: _covariance(x, w) + naive.laplacian(x, x),
    ),
    # torch.compile breaks its graph at `@` between a Python object and a tensor.
    "from_dense": Operation(
        lambda x, y, w: pk.PackedSymmetric.from_dense(x[:4, :1] + 0 * y[:4, 0]).__matmul__(y[:4]),
        lambda x, y, w: (x[:4, :1].expand(4, 4).tril() + x[:4, :1].expand(4, 4).tril(-1).mT) @ y[:4],
    ),
    "from_condensed": Operation(
        lambda x, y, w: pk.PackedSymmetric.from_condensed(pk.pdist(x), x[:, 0]).__matmul__(x),
        lambda x, y, w: naive.cdist(x, x) @ x + x[:, :1] * x,
    ),
    "packed solve": _factorised(lambda factor, x: factor.solve(x), lambda a, x: naive.inverse(a) @ x),
    "packed logdet": _factorised(lambda factor, x: factor.logdet(), lambda a, x: naive.logdet(a)),
    "packed inverse": _factorised(lambda factor, x: factor.inverse().to_dense(), lambda a, x: naive.inverse(a)),
    "packed lower": _factorised(lambda factor, x: factor.lower(), lambda a, x: torch.linalg.cholesky(a)),
    "packed solve_lower": _factorised(
        lambda factor, x: factor.solve_lower(x), lambda a, x: naive.inverse(torch.linalg.cholesky(a)) @ x
    ),
    "gp_posterior": Operation(_moments, _naive_moments),
    "kernel_solve": Operation(
        lambda x, y, w: pk.kernel_solve(x, x, pk.Matern(w), w[0], tol=64 * torch.finfo(x.dtype).eps),
        lambda x, y, w: naive.inverse(_covariance(x, w)) @ x,
    ),
    "gp_log_likelihood": Operation(
        lambda x, y, w: pk.gp_log_likelihood(x, x.mT, pk.Matern(w), w[0]),
        lambda x, y, w: naive.log_normal(x.mT, _covariance(x, w)),
    ),
    "median_distance": Operation(
        lambda x, y, w: pk.median_distance(x), lambda x, y, w: naive.upper(naive.cdist(x, x)).median(-1).values
    ),
    "grouped_mmd2": Operation(
        lambda x, y, w: pk.grouped_mmd2(x[:5], GROUPS, pk.RBF(w), strata=STRATA),
        lambda x, y, w: naive.grouped_mmd2(x, GROUPS, partial(naive.rbf, lengthscale=w), STRATA),
        traceable=False,
    ),
}
