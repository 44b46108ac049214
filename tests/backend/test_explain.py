import copy
import inspect

import pytest
import torch
from torch import nn

import te_ops
from te_ops.torch import explain
from tests.backend.harness import PRODUCTS


def test_it_lists_regions_and_what_is_left():
    def layers(x, w, *, gain):
        for _ in range(2):
            x = torch.relu(x @ w * gain)
        return x.sort().values

    found = explain(layers, torch.randn(8, 16), torch.randn(16, 16), gain=2)
    (region,) = found.regions
    assert (region.ops, region.calls, region.passes) == (("mul", "relu"), 2, 1)
    assert region.bytes == 2 * 8 * 16 * 4
    products, other = found.left
    assert (products.op, products.reason, products.calls) == ("aten.mm.default", PRODUCTS, 2)
    assert other.op.startswith("aten.sort") and other.reason
    assert all(text in str(found) for text in (region.name, "1,024", other.op, other.reason))


def test_it_sees_backward_and_compiled_models_and_changes_nothing():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), torch.randn(6, 4)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = explain(model, x)
    assert found.graphs == 2
    assert explain(torch.compile(model, backend="te_ops"), x) == found
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(p.grad is None for p in model.parameters())


def test_it_refuses_what_cannot_be_called():
    with pytest.raises(te_ops.Error, match="`model` must be a module or a function, got Tensor"):
        explain(torch.ones(2))


@pytest.mark.skipif(
    "isolate_recompiles" not in inspect.signature(torch.compile).parameters,
    reason="this PyTorch has one limit for all of a function's compilations",
)
def test_it_does_not_use_up_the_recompile_limit():
    def ordered(x, way):
        return x.sort(descending=way == "down").values

    with torch._dynamo.config.patch(recompile_limit=1):
        assert [explain(ordered, torch.ones(2), way).graphs for way in ("up", "down")] == [1, 1]


def test_it_says_when_nothing_was_captured():
    assert "captured no graph" in str(explain(lambda x: x, torch.ones(2)))
