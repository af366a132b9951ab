"""The operations as their definitions read, in plain torch: the reference for derivatives in every mode."""

import math

import torch


def differences(x, y):
    return x.unsqueeze(-2) - y.unsqueeze(-3)


def norm(vectors, p=2):
    """With no derivative at 0."""
    if p == math.inf:
        return vectors.abs().amax(-1)
    zero = (vectors == 0).all(-1)
    safe = torch.where(zero.unsqueeze(-1), 1, vectors)
    return torch.where(zero, 0, (safe.abs() ** p).sum(-1) ** (1 / p))


def cdist(x, y, p=2):
    return norm(differences(x, y), p)


def upper(square):
    i, j = torch.triu_indices(square.shape[-1], square.shape[-1], 1)
    return square[..., i, j]


def cosine(x, y):
    return (x * y).sum(-1) / norm(x) / norm(y)


def rbf(x, y, lengthscale=1.0):
    return torch.exp(-(differences(x, y) / lengthscale).square().sum(-1) / 2)


def matern52(x, y, lengthscale=1.0):
    a = math.sqrt(5) * norm(differences(x, y) / lengthscale)
    return (1 + a + a * a / 3) * torch.exp(-a)


def rational_quadratic(x, y, alpha):
    return (1 + differences(x, y).square().sum(-1) / (2 * alpha)) ** -alpha


def laplacian(x, y, lengthscale=1.0):
    return torch.exp(-(differences(x, y) / lengthscale).abs().sum(-1))


def periodic(x, y, lengthscale=1.0, period=1.0):
    return torch.exp(-2 * ((math.pi * differences(x, y) / period).sin() / lengthscale).square().sum(-1))


def mmd2(x, y, kernel, unbiased=False, x_weights=None, y_weights=None):
    a, b = (torch.ones_like(z[..., 0]) if w is None else w for z, w in ((x, x_weights), (y, y_weights)))
    a, b = a / a.sum(-1, keepdim=True), b / b.sum(-1, keepdim=True)

    def mean(u, v, left, right, without_diagonal):
        weights = left.unsqueeze(-1) * right.unsqueeze(-2)
        if without_diagonal:
            weights = weights.triu(1) + weights.tril(-1)
        return (weights * kernel(u, v)).sum((-2, -1)) / weights.sum((-2, -1))

    return mean(x, x, a, a, unbiased) + mean(y, y, b, b, unbiased) - 2 * mean(x, y, a, b, False)


def grouped_mmd2(z, groups, kernel, strata):
    """Labels are Python lists."""
    total = z.sum() * 0
    for stratum in set(strata):
        labels = sorted({group for group, s in zip(groups, strata, strict=True) if s == stratum})
        rows = [[i for i in range(len(groups)) if (groups[i], strata[i]) == (label, stratum)] for label in labels]
        for index, first in enumerate(rows):
            for second in rows[index + 1 :]:
                total = total + mmd2(z[first], z[second], kernel)
    return total


def hsic(first, second, unbiased=False, normalize=False):
    """Of two kernel matrices. The unbiased estimate is that of Song, Smola, Gretton, Bedo and Borgwardt."""
    if normalize:
        return hsic(first, second, unbiased) / (hsic(first, first, unbiased) * hsic(second, second, unbiased)).sqrt()
    n = first.shape[-1]
    identity = torch.eye(n, dtype=first.dtype, device=first.device)
    if not unbiased:
        return ((first @ (identity - 1 / n)) * ((identity - 1 / n) @ second)).sum((-2, -1)) / n**2
    a, b = first * (1 - identity), second * (1 - identity)
    totals, rows = a.sum((-2, -1)) * b.sum((-2, -1)), (a.sum(-1) * b.sum(-1)).sum(-1)
    return ((a * b).sum((-2, -1)) + totals / ((n - 1) * (n - 2)) - 2 * rows / (n - 2)) / (n * (n - 3))


def correlation(x, y, w):
    x, y = ((z - (z * w).sum(-1, keepdim=True) / w.sum()) * w.sqrt() for z in (x, y))
    return 1 - cosine(x[:, None], y)


def inverse(matrix):
    return torch.linalg.inv(matrix)


def logdet(matrix):
    return 2 * torch.linalg.cholesky(matrix).diagonal(0, -2, -1).log().sum(-1)


def log_normal(y, covariance):
    quadratic = (y.unsqueeze(-2) @ inverse(covariance) @ y.unsqueeze(-1))[..., 0, 0]
    return -(quadratic + logdet(covariance) + y.shape[-1] * math.log(2 * math.pi)) / 2
