"""Ops from `wrap`, and models that `accelerate` has seen, under the back end."""

import copy

import pytest
import torch
from torch import nn

import te_ops
from te_ops.lang import topi
from te_ops.torch import accelerate, wrap
from te_ops.torch._backend.regions.fusion import watching
from tests.backend.harness import check

SETTINGS = {"gain": 2.0}


@te_ops.op
def soft_rows(x, *, power=1.0):
    e = topi.exp(x * power * SETTINGS["gain"])
    return e / e.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_wrapped_ops_fuse_with_their_neighbours(dynamic):
    rows, relu = wrap(soft_rows), wrap(te_ops.ops.relu)
    x = torch.randn(6, 20, generator=torch.Generator().manual_seed(0), requires_grad=True)
    graphs = check(lambda x: rows(relu(x - 0.5).t() * 3, power=0.5) + 1, x, dynamic=dynamic)
    assert [len(graph.regions) for graph in graphs] == [1, 1]
    assert "soft_rows" in graphs[0].regions[0][0].program.name


def test_a_graph_notices_that_its_op_has_changed(monkeypatch):
    rows = wrap(soft_rows)
    compiled = torch.compile(lambda x: rows(x + 1), backend="te_ops", fullgraph=True)
    x = torch.arange(4.0)
    torch.testing.assert_close(compiled(x), (2 * x).softmax(0))
    monkeypatch.setitem(SETTINGS, "gain", 3.0)
    with pytest.raises(te_ops.Error, match="has changed since the graph was compiled"):
        compiled(x)


def test_an_accelerated_model_is_fused_as_its_stock_twin_is():
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    ours, x = accelerate(copy.deepcopy(stock)), torch.randn(2, 3, 6, 6)
    with watching() as graphs:
        for model in (stock, torch.compile(ours, backend="te_ops", fullgraph=True)):
            model(x).square().sum().backward()
    assert not [op for graph in graphs for op, _ in graph.left if "convolution" not in op]
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    gradients = ([p.grad for p in model.parameters()] for model in (ours, stock))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
