"""A fault in one of our passes costs speed and a warning, and never the result."""

import pytest
import torch

import te_ops.torch
from te_ops.torch._backend import entry
from te_ops.torch._backend.partition import saving
from te_ops.torch._backend.regions import grouping
from te_ops.torch._backend.regions.fusion import watching
from te_ops.torch._backend.rewrites import simplify
from tests.backend.harness import observe


def step(x, total):
    total.add_(1)
    return torch.nn.functional.layer_norm(x * total, (4,)).t().relu()


def fail(*_):
    raise KeyError("unforeseen")


def check_warns(passes):
    torch.compiler.reset()
    inputs = torch.randn(3, 4, requires_grad=True), torch.randn(4)
    with pytest.warns(RuntimeWarning, match=f"te-ops failed in {passes}.*KeyError: 'unforeseen'"):
        actual = observe(torch.compile(step, backend="te_ops"), inputs)
    torch.testing.assert_close(actual, observe(step, inputs))


@pytest.fixture(autouse=True)
def no_cached_graphs():
    with watching():
        yield


@pytest.mark.parametrize(
    ("module", "name", "passes"),
    [
        (simplify, "choose_layouts", "simplify"),
        (saving, "choose", "partition"),
        (grouping, "schedule", "fuse"),
    ],
)
def test_a_graph_on_which_a_pass_fails_runs_in_pytorch(monkeypatch, module, name, passes):
    monkeypatch.setattr(module, name, fail)
    check_warns(passes)


def test_so_does_a_backward_graph_alone(monkeypatch):
    schedules = iter([grouping.schedule, fail])
    monkeypatch.setattr(grouping, "schedule", lambda *args: next(schedules)(*args))
    check_warns("fuse")


def test_explain_gives_the_reason(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(grouping, "schedule", fail)
    with pytest.warns(RuntimeWarning):
        [left] = te_ops.torch.explain(torch.nn.GELU(), torch.randn(4)).left
    assert "unforeseen" in left.reason


def test_a_fault_outside_our_passes_is_raised(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(entry, "aot_autograd", lambda **_: fail)
    with pytest.raises(RuntimeError, match="unforeseen"):
        torch.compile(step, backend="te_ops")(torch.randn(3, 4), torch.randn(4))
