"""Rewrites of the whole graph save work, and keep eager's values, strides and aliasing."""

import itertools

import torch
from torch.nn import functional

from te_ops.torch._backend import decompositions
from tests.backend.harness import check

aten = torch.ops.aten


def count(graphs, name):
    """How often the graphs call an op, in regions or outside."""
    fused = [i.name for g in graphs for region, _ in g.regions for i in region.program.instructions]
    return [*fused, *(op for graph in graphs for op, _ in graph.left)].count(name)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="te_ops", fullgraph=True)


def test_equal_values_are_computed_once_through_views_and_no_ops():
    def function(x, w):
        y = x + 1
        same = y.t().t(), y.view(-1).view(4, 6)[:, :], functional.pad(y.clone(), (0, 0)).detach()
        zeros = [1 / (y * zero) for zero in (0.0, -0.0)]
        return sum(z.sum(0, keepdim=True) @ w for z in same), zeros[0] - zeros[1]

    graphs = check(function, torch.rand(4, 6), torch.rand(6, 6))
    assert count(graphs, "aten.sum.dim_IntList") == count(graphs, "aten.mm.default") == 1


def test_work_after_equal_outputs_is_shared_and_the_caller_may_write_to_them():
    def function(x, w):
        scales = [x.amax(1).view(4, 1) for _ in range(2)]
        return *scales, x * 2, sum((x / s) @ w for s in scales), (x * 2).sin()

    x, w = torch.rand(4, 6), torch.rand(6, 6)
    assert count(check(function, x, w), "aten.mm.default") == 1
    first, second, doubled, _, sine = compiled(function)(x.requires_grad_(), w)
    assert first.data_ptr() != second.data_ptr()
    doubled.zero_()
    torch.testing.assert_close(torch.autograd.grad(sine.sum(), x)[0], 2 * (x * 2).cos())


def test_random_ops_and_values_from_before_a_write_stay_apart():
    def function(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return torch.rand_like(a) - torch.rand_like(a)

    a, b = torch.zeros(64), torch.ones(64)
    assert compiled(function)(a, b).any()
    assert a.all() and not b.any()


def test_outputs_are_fresh_and_have_eagers_strides(monkeypatch):
    careless = {
        aten.neg.default: lambda x: (0 - x).t().contiguous().t(),
        aten.ceil.default: lambda x: x,
        aten.abs.default: lambda x: (x.view(-1) + 0).view(x.shape),
    }
    table = decompositions.table() | careless
    monkeypatch.setattr(decompositions, "table", lambda: table)

    def function(x):
        y = x * 2
        return y, x * 2, y.clone(), x.clone(), x.ceil(), y.ceil(), -x, x.abs()

    for x in (torch.arange(6.0).view(2, 3), torch.arange(6.0).view(2, 3).requires_grad_()):
        actual = compiled(function)(x)
        torch.testing.assert_close(actual, function(x), check_stride=True)
        for a, b in itertools.combinations([x, *actual], 2):
            assert a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr()
        for y in actual:
            y.add_(1)
