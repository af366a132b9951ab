"""The programs that are exported, which between them hold every record and routine that a graph can."""

import torch
from released_objects import X, Y
from torch.fx.experimental.proxy_tensor import make_fx

import pairkit as pk
from pairkit._metrics.catalogue import METRICS

W = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)


def _distances(x, y, w):
    results = {f"p={p}": pk.cdist(x, y, p, w=w) for p in (0, 0.5, 3)}
    for name, metric in METRICS.items():
        # Rows with zeros suit the boolean metrics, and rows with no negative value suit Jensen-Shannon.
        points = (x[:, :2], y[:, :2]) if metric.columns else (x.relu(), y.relu())
        if metric.reads_bits:
            points = (9 * x).long(), (9 * y).long()
        results[name] = pk.cdist(*points, metric=name)
    with pk.backend("torch"):
        results["forced back end"] = pk.cdist(x, y)
    return results | {
        "float32": pk.cdist(x.float(), y.float()),
        "V": pk.cdist(x, y, metric="seuclidean", V=w),
        "squareform": pk.squareform(pk.pdist(x)),
        "condense": pk.condense(pk.cdist(x)),
        "knn with itself": pk.knn(x, k=2).indices,
        "cosine_similarity": pk.cosine_similarity(x, w[None]),
        "median_distance": pk.median_distance(x),
    }


def _kernels(x, y, w):
    return {
        "RBF": pk.RBF(gamma=w[0])(x),
        "Matern": sum(pk.Matern(nu=nu) for nu in (0.5, 1.5, 2.5, 3.5, 20.5))(x, y),
        "RationalQuadratic": pk.RationalQuadratic(alpha=w[2])(x, y),
        "Laplacian": pk.Laplacian(w)(x, y),
        "Polynomial": pk.Polynomial(coef0=w[0])(x, y),
        "Energy": pk.Energy()(x, y),
        "biased mmd2": pk.mmd2(x, y),
        "gp_log_likelihood": pk.gp_log_likelihood(x, x[:, 0], pk.RBF(), w[0]),
        "product of kernels": ((pk.RBF(w) + 1) * pk.Periodic(period=w[2]).on([0, 2]))(x, y),
        "predict": torch.stack(pk.gp_posterior(x, x[:, 0], pk.RBF(), w[0]).predict(y)),
        "kernel_solve": pk.kernel_solve(x, x[:, 0], pk.RBF(), w[0], tol=1e-13),
        "hsic": pk.hsic(x, x.square(), pk.RBF(), pk.Matern()),
    }


def _searches_and_sets(x, y):
    labels = torch.arange(4) % 2
    padded = pk.Ragged(torch.stack([x, 2 * x]), lengths=4 - labels[:2])
    return {
        "filtered knn": pk.knn(y, x, mask=x[:, 0] > -0.1, exclude=(labels[:3], labels)).distances,
        "radius": pk.radius(x, y, r=2.5).distances,
        "farthest_points": pk.farthest_points(x, 3),
        "chamfer_distance": pk.chamfer_distance(padded, y),
        "ragged mmd2": pk.mmd2(padded, y, pk.RBF()),
        "ragged kernel_logsumexp": pk.kernel_logsumexp(y, padded, pk.RBF()),
    }


def _reductions_and_routines(x, y, w):
    matrix = pk.PackedSymmetric.from_kernel(x, pk.RBF(), w[0])
    factor = matrix.cholesky()
    return {
        "cdist": pk.cdist(x, y, w=w),
        "pdist": pk.pdist(x, 1),
        "pairwise_distance": pk.pairwise_distance(x, w),
        "knn": pk.knn(x, y, 2).distances,
        "kernel_matmul": pk.kernel_matmul(x, y, y, pk.RBF(w[0])),
        "kernel_logsumexp": pk.kernel_logsumexp(x, y, pk.RBF(), bias=w),
        "mmd2": pk.mmd2(x, y, pk.RBF(), unbiased=True, y_weights=w),
        "from_dense": pk.PackedSymmetric.from_dense(y).data,
        "from_condensed": pk.PackedSymmetric.from_condensed(w, y[0]).data,
        "to_dense": matrix.to_dense(),
        "product": matrix @ x,
        "solve": factor.solve(x),
        "logdet": factor.logdet(),
        "inverse": factor.inverse().data,
        "lower": factor.lower(),
    }


def _draws(w):
    """Another release may draw other numbers from a seed, so these results do not depend on them."""
    weights, items = torch.cat([w, w[1:2] * 1.5]), torch.arange(4)

    def tenths(draws):
        return (10 * (draws[:, None] == items).double().mean(0)).round()

    return {
        "choice": pk.choice(4, 4, replace=False).sort().values,
        "multinomial": tenths(pk.multinomial(weights, 20_000, True)),
        "multinomial, no replacement": pk.multinomial(weights * (items != 1), 3).sort().values,
        "logits": tenths(pk.multinomial(weights.log(), 20_000, True, from_logits=True)),
        "AliasTable": tenths(pk.AliasTable(weights).sample(20_000)),
    }


def _loss(result):
    return (result.flatten() * torch.arange(result.numel()).cos().double().round(decimals=2)).sum()


def _gradient(results, inputs, **options):
    loss = sum(map(_loss, results))
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, inputs, materialize_grads=True, **options)])


def _backward(*inputs):
    first = _gradient([pk.cdist(*inputs[:2], w=inputs[2])], inputs, create_graph=True)
    return {
        "first": _gradient(_reductions_and_routines(*inputs).values(), inputs),
        "second": _gradient([first], inputs),
    }


class _Forward(torch.nn.Module):
    def forward(self, x, y, w):
        results = _distances(x, y, w) | _kernels(x, y, w) | _reductions_and_routines(x, y, w)
        return results | _searches_and_sets(x, y) | _draws(w)


class _AnyRows(torch.nn.Module):
    def forward(self, x, y, w):
        factor = pk.PackedSymmetric.from_kernel(x, pk.RBF(), 0.5).cholesky()
        return {"cdist": pk.cdist(x, y, w=w), "logdet": factor.logdet()}


def _inputs(requires_grad):
    return tuple(tensor.clone().requires_grad_(requires_grad) for tensor in (X, Y, W))


def programs():
    rows = ({0: torch.export.Dim.AUTO}, None, None)
    return {
        "forward": torch.export.export(_Forward(), _inputs(False)),
        # Export cannot trace autograd, but takes a graph in which that has been done.
        "backward": torch.export.export(make_fx(_backward)(*_inputs(True)), _inputs(False)),
        "any_rows": torch.export.export(_AnyRows(), (X.repeat(2, 1), Y, W), dynamic_shapes=rows),
    }


def behaviour(name, program):
    """The results, and the gradient of each. Stored values answer this, so its calls must stay as they are."""
    inputs = _inputs(name != "backward")
    results = program.module()(*inputs)
    tracked = {key: result for key, result in results.items() if result.requires_grad}
    return results | {f"{key}, gradient": _gradient([tracked[key]], inputs, retain_graph=True) for key in tracked}
