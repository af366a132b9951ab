"""Searches with filters, sets or a radius, and farthest points, in PyTorch's modes."""

import pytest
import torch
from torch.testing import assert_close

import pairkit as pk

LENGTHS = torch.tensor([6, 0, 3])


def finite(distances):
    return distances.nan_to_num(posinf=0.0)


def of_sets(x, lengths):
    sets = pk.Ragged(x, lengths=lengths)
    found = pk.knn(sets, k=3)
    return finite(found.distances), found.indices, pk.farthest_points(sets, 4)


def filtered(x, lengths):
    labels = torch.arange(6) % 2
    found = pk.knn(x, k=3, mask=torch.arange(6) < lengths[:, None], exclude=labels)
    return finite(found.distances), found.indices, pk.farthest_points(x, 4, start=lengths // 2)


def within(x, lengths):
    return tuple(pk.radius(pk.Ragged(x, lengths=lengths), r=1.5))


def within_plain(x, lengths):
    return tuple(pk.radius(x, x[0] + 1, r=1.5, sort=True, max_neighbors=3))


FIXED, LISTED = [of_sets, filtered], [within, within_plain]


def points():
    return torch.randn(3, 6, 2, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradients(function, expected, x, lengths=LENGTHS):
    results = function(x, lengths), expected(x, lengths)
    assert_close(*results)
    assert_close(*[torch.autograd.grad(result[0].square().sum(), x) for result in results])


@pytest.mark.parametrize("call", FIXED + LISTED)
def test_compile(call):
    torch.compiler.reset()
    assert_same_with_gradients(torch.compile(call, backend="aot_eager", fullgraph=call in FIXED), call, points())


@pytest.mark.parametrize("call", FIXED + LISTED)
def test_export_serves_other_lengths(call):
    module = type("Call", (torch.nn.Module,), {"forward": lambda self, x, lengths: call(x, lengths)})()
    program = torch.export.export(module, (points().detach(), LENGTHS)).module()
    assert_same_with_gradients(program, call, points(), torch.tensor([1, 5, 6]))


def test_batches_of_any_sizes_share_a_graph():
    torch.compiler.reset()
    compiled = torch.compile(lambda sets: pk.knn(sets, k=2), backend="aot_eager", dynamic=True, fullgraph=True)
    batches = [torch.repeat_interleave(torch.tensor(sizes)) for sizes in ([9, 4, 7, 1], [3, 12, 5, 5, 2], [70, 8, 8])]
    for number, batch in enumerate(batches):
        sets = pk.Ragged(torch.randn(len(batch), 3), batch=batch)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(compiled(sets), pk.knn(sets, k=2))


def test_export_serves_other_padding():
    module = type("Call", (torch.nn.Module,), {"forward": lambda self, x, lengths: of_sets(x, lengths)})()
    sizes = {1: torch.export.Dim.AUTO}, None
    program = torch.export.export(module, (points().detach(), LENGTHS), dynamic_shapes=sizes).module()
    x, lengths = torch.randn(3, 40, 2, dtype=torch.float64), torch.tensor([40, 2, 17])
    assert_close(program(x, lengths), of_sets(x, lengths))


def test_a_graph_refuses_lengths_out_of_range():
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="lengths must lie between"):
        torch.compile(of_sets, backend="aot_eager", fullgraph=True)(points(), LENGTHS + 1)


@pytest.mark.parametrize("call", FIXED + LISTED)
def test_derivatives_of_any_order(call):
    def distances(x):
        return call(x, LENGTHS)[0]

    x = points()
    assert torch.autograd.gradcheck(distances, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(distances, x, fast_mode=True)
    assert_close(torch.func.jacrev(distances)(x), torch.func.jacfwd(distances)(x))


@pytest.mark.parametrize("call", FIXED)
def test_vmap(call):
    samples = torch.randn(4, 3, 6, 2)
    one_by_one = tuple(map(torch.stack, zip(*[call(x, LENGTHS) for x in samples], strict=True)))
    assert_close(torch.func.vmap(call, (0, None))(samples, LENGTHS), one_by_one)


def test_vmap_cannot_map_a_radius():
    with pytest.raises(ValueError, match="pass the batch to radius"):
        torch.func.vmap(lambda x: pk.radius(x, r=1.0).distances)(torch.randn(2, 5, 2))


def test_meta():
    shapes = [result.shape for result in of_sets(points().to("meta"), LENGTHS.to("meta"))]
    assert shapes == [result.shape for result in of_sets(points(), LENGTHS)]
