"""The objects that users pickle, and what is asked of each once it is opened.

Stored values answer `behaviour`, so its calls must stay as they are. Objects may be added.
"""

import torch

import pairkit as pk
import pairkit.sklearn

X = torch.arange(12, dtype=torch.float64).sin().view(4, 3)
Y = torch.arange(9, dtype=torch.float64).square().cos().view(3, 3)


def _learned(values):
    return torch.nn.Parameter(torch.tensor(values, dtype=torch.float64))


def _kernels():
    forms = {
        "number": (0.7, 1.5),
        "list": ([0.5, 1.0, 2.0], [[[0.5]], [[1.5]]]),
        "tensor": (torch.tensor([0.5, 1.0, 2.0]), torch.tensor(1.5)),
        "parameter": (_learned([0.5, 1.0, 2.0]), _learned(1.5)),
    }
    for form, (lengthscale, scalar) in forms.items():
        yield f"RBF, {form}", pk.RBF(lengthscale)
        yield f"RBF by gamma, {form}", pk.RBF(gamma=scalar)
        yield f"Matern, {form}", pk.Matern(lengthscale, nu=1.5)
        yield f"RationalQuadratic, {form}", pk.RationalQuadratic(lengthscale, alpha=scalar)
        yield f"Laplacian, {form}", pk.Laplacian(lengthscale)
        yield f"Polynomial, {form}", pk.Polynomial(2, gamma=scalar, coef0=scalar)
        yield f"Periodic, {form}", pk.Periodic(lengthscale, period=scalar)
        yield f"product, {form}", (pk.RBF(lengthscale) + scalar) * pk.Periodic(period=scalar).on([0, 2])
        yield f"scaled, {form}", pk.Matern(lengthscale) * scalar
        yield f"sum, {form}", (pk.RBF(lengthscale) + 2 * pk.Laplacian()) * scalar + pk.Matern(lengthscale, nu=0.5)
    for kind in (pk.RBF, pk.Matern, pk.RationalQuadratic, pk.Laplacian, pk.Polynomial, pk.Energy):
        yield kind.__name__, kind()
    for nu in (20.5, torch.inf):
        yield f"Matern {nu}", pk.Matern(nu=nu)


def objects():
    odd, even = (pk.PackedSymmetric.from_kernel(x, pk.RBF(), 0.5) for x in (Y, torch.stack([X, 2 * X])))
    return {
        **dict(_kernels()),
        "PackedSymmetric, odd": odd,
        "PackedSymmetric, even and batched": even,
        "PackedCholesky, odd": odd.cholesky(),
        "PackedCholesky, even and batched": even.cholesky(),
        "PackedCholesky, half": pk.PackedSymmetric(odd.data.half()).cholesky(),
        "AliasTable": pk.AliasTable([1, 0, 2, 7]),
        "WeightedRandomSampler": pk.WeightedRandomSampler([1, 0, 2, 7], 20_000, generator=torch.Generator()),
        "WeightedRandomSampler, no replacement": pk.WeightedRandomSampler([1, 0, 2, 7], 3, False),
        "knn": pk.knn(X, Y, 2),
        "mmd_test": pk.mmd_test(X, Y, permutations=99),
        "radius": pk.radius(X, Y, r=2.5),
        "radius, batched": pk.radius(torch.stack([X, 2 * X]), Y, r=2.5),
        "Index": pk.Index(X, w=[0.5, 1.0, 2.0]),
        "Index, cosine": pk.Index(X, metric="cosine"),
        "Ragged, padded": pk.Ragged(torch.stack([X, 2 * X]), lengths=[4, 2]),
        "Ragged, flat": pk.Ragged(X, batch=[0, 0, 1, 1]),
        "Learnable": pk.Learnable(2 * pk.Matern([0.5, 1.0, 2.0]) * pk.Periodic(period=3.0) + 0.5).double(),
        "GPPosterior": pk.gp_posterior(X, X[:, 0], pk.Matern(0.7), 0.5),
        "DistributedWeightedSampler": pk.DistributedWeightedSampler([1, 0, 2, 7], 40_000, num_replicas=2, rank=1),
        "KNeighborsTransformer": pk.sklearn.KNeighborsTransformer(n_neighbors=2).fit(X.numpy()),
        "RadiusNeighborsTransformer": pk.sklearn.RadiusNeighborsTransformer(radius=2.5).fit(X.numpy()),
    }


def shares(draws):
    """Another release may draw other numbers from a seed, but not other tenths of many draws."""
    return (10 * draws.bincount(minlength=4) / len(draws)).round()


def _of_kernel(kernel):
    x = X.clone().requires_grad_()
    values = kernel(x, Y)
    return {
        "values": values,
        "gradient": torch.autograd.grad(values.sum(), x)[0],
        "parameters take part": torch.tensor(kernel(X).requires_grad),
        "in a new sum": pk.mmd2(X, Y, 3 * kernel + pk.RBF()),
        "is a dictionary key": torch.tensor({kernel: True}[kernel]),
        "repr": repr(kernel).split("(")[0],
    }


def behaviour(thing):
    """Tensors and plain values, by name, through the public interface alone."""
    if isinstance(thing, pk.Kernel):
        return _of_kernel(thing)
    if isinstance(thing, pk.PackedSymmetric):
        dense = thing.to_dense()
        return {"data": thing.data, "dense": dense, "product": thing @ dense, "logdet": thing.cholesky().logdet()}
    if isinstance(thing, pk.PackedCholesky):
        lower = thing.lower()
        return {"lower": lower, "solve": thing.solve(lower), "logdet": thing.logdet(), "inverse": thing.inverse().data}
    if isinstance(thing, pk.AliasTable):
        return {"shares": shares(thing.sample(20_000))}
    if isinstance(thing, pk.WeightedRandomSampler):
        settings = {name: getattr(thing, name) for name in ("weights", "num_samples", "replacement")}
        return {**settings, "length": len(thing), "shares": shares(torch.tensor(list(thing)))}
    if isinstance(thing, pk.DistributedWeightedSampler):
        return {"length": len(thing), "shares": shares(torch.tensor(list(thing)))}
    if isinstance(thing, pk.Learnable):
        return {"values": thing(X, Y), **thing.state_dict()}
    if isinstance(thing, pk.GPPosterior):
        return {"predict": torch.stack(thing.predict(Y)), "leave_one_out": torch.stack(thing.leave_one_out())}
    if isinstance(thing, pk.Index):
        return thing.knn(Y, 2)._asdict()
    if isinstance(thing, pk.Ragged):
        return pk.knn(thing)._asdict()
    if isinstance(thing, pk.RadiusNeighbors):
        return thing._asdict()
    if isinstance(thing, (pk.sklearn.KNeighborsTransformer, pk.sklearn.RadiusNeighborsTransformer)):
        return {"graph": torch.from_numpy(thing.transform(Y.numpy()).toarray())}
    unpacked = torch.stack([part.double() for part in thing])
    return {**thing._asdict(), "unpacked": unpacked, "null_distribution": getattr(thing, "null_distribution", None)}
