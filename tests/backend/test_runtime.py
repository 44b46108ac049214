"""How a fused graph runs: direct calls, reused memory, views, errors and the profiler."""

import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from te_ops import _errors
from te_ops._jit import lookup, memory_cache
from te_ops.torch._backend.regions.fusion import watching

SIDE = 128  # A square of float32 is then large enough to be written over.


@pytest.fixture(autouse=True)
def no_region_runs_in_pytorch():
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a region runs in PyTorch")
        yield


def compiled(function, **options):
    return torch.compile(function, backend="te_ops", fullgraph=True, **options)


addresses = []


@torch.library.custom_op("test_runtime::noted", mutates_args=())
def noted(x: torch.Tensor, keep: bool, transpose: bool) -> torch.Tensor:
    """A copy, whose fake has the wrong strides if it is transposed."""
    y = x.t().contiguous().t() if transpose else x.clone()
    addresses.append(y if keep else y.data_ptr())
    return y


noted.register_fake(lambda x, keep, transpose: x.new_empty(x.shape))


@pytest.mark.parametrize("keep", [False, True])
def test_a_region_writes_over_an_input_only_if_nothing_else_holds_it(keep):
    function = compiled(lambda x: noted(x, keep, False).view(2, -1, SIDE) * 3)
    for x in torch.randn(3, SIDE, SIDE):
        y = function(x)
        assert torch.equal(y, x.view(2, -1, SIDE) * 3)
    assert torch.equal(addresses[-1], x) if keep else addresses[-1] == y.data_ptr()


def test_a_norm_writes_over_its_input_a_block_at_a_time():
    def function(x):
        y = noted(x, False, False).view(8, -1, 1024)
        return y / y.abs().amax(-1, keepdim=True)

    x, ours = torch.randn(512, 1024), compiled(function)
    expected = function(x)
    for _ in range(2):
        assert torch.equal(y := ours(x), expected)
    assert addresses[-1] == y.data_ptr()


def test_wrong_fake_strides_give_right_results():
    def function(x):
        y = noted(x, False, True)
        return y * 3, y[1:].t() @ x[1:]

    ours = compiled(function)
    for x in torch.randint(9, (2, SIDE, SIDE)).float():
        torch.testing.assert_close(ours(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_tensors_outlast_a_retained_backward_pass(dynamic):
    def function(x, w):
        h = x @ w.t()
        return (h * h) @ w

    x, w = (torch.randint(3, (SIDE, SIDE)).float().requires_grad_() for _ in range(2))
    dy = torch.randint(2, (SIDE, SIDE)).float()
    expected = torch.autograd.grad(function(x, w), (x, w), dy)
    ours = compiled(function, dynamic=dynamic)
    for _ in range(2):
        y = ours(x, w)
        for retain in (True, True, False):
            torch.testing.assert_close(
                torch.autograd.grad(y, (x, w), dy, retain_graph=retain), expected
            )
    y = ours(x, w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


def test_negated_and_batched_cotangents():
    x = torch.randn(4, 4, requires_grad=True)
    y, dy = compiled(lambda x: x * 5)(x), torch.randn(4, 4)
    for given in (dy, torch._neg_view(dy), dy):
        assert torch.equal(torch.autograd.grad(y, x, given, retain_graph=True)[0], given * 5)
    many = torch.randn(2, 4, 4)
    with pytest.warns(RuntimeWarning, match="runs in PyTorch"):
        assert torch.equal(torch.autograd.grad(y, x, many, is_grads_batched=True)[0], many * 5)


def test_repeated_calls_update_inputs_at_any_extents():
    def step(state, x):
        before = state.flip(0) * 1
        state.copy_(before + x[:, ::2])

    ours = compiled(step, dynamic=True)
    for rows in (3, 5, 3, 5):
        state, x = torch.randn(rows, 4), torch.randn(rows, 8)
        expected = state.flip(0) + x[:, ::2]
        ours(state, x)
        assert torch.equal(state, expected)


def test_warm_regions_are_seen_by_the_profiler_and_by_the_tuner():
    function, x = compiled(lambda x: (x * 7) @ x), torch.randn(4, 4)
    with watching() as graphs:
        function(x), function(x)
    ((region, _),) = graphs[0].regions
    with torch.profiler.profile() as profile:
        function(x)
    assert f"te_ops::{region.program.name}" in {event.name for event in profile.events()}
    with memory_cache.recording() as used:
        function(x), function(x), function(x)
    assert [*used.calls.values()] == [3]
    assert [request.definition.name for request in used.values()] == [region.program.name]
    with FlopCounterMode(display=False) as counter:
        assert torch.equal(graphs[0]([x])[0], (x * 7) @ x)
    assert counter.get_total_flops() == 2 * 2 * 4**3


def fail_to_find_kernels(monkeypatch, error):
    attempts = []

    def load(self):
        attempts.append(self)
        raise error

    monkeypatch.setattr(lookup.Lookup, "load", load)
    return attempts


def test_a_kernel_that_cannot_be_built_warns_once_and_is_not_tried_again(monkeypatch):
    attempts = fail_to_find_kernels(monkeypatch, _errors.Error("no luck"))
    function, x = compiled(lambda x: x * 11), torch.randn(4)
    with pytest.warns(RuntimeWarning, match="runs in PyTorch: no luck"):
        assert torch.equal(function(x), x * 11)
    attempts.clear()
    assert torch.equal(function(x), x * 11)
    assert not attempts


@pytest.mark.parametrize("error", [_errors.OutOfMemory, KeyboardInterrupt])
def test_running_out_of_memory_and_interrupts_pass_through(monkeypatch, error):
    function, x = compiled(lambda x: x * 13), torch.randn(4)
    function(x)
    memory_cache.forget_all()
    with monkeypatch.context() as patch:
        fail_to_find_kernels(patch, error("stop"))
        with pytest.raises(error):
            function(x)
    assert torch.equal(function(x), x * 13)


def test_a_saved_tensor_may_come_back_in_another_layout():
    def function(x, w):
        return x.permute(1, 2, 0).flatten(0, 1) @ w

    x, w = torch.randn(3, 4, 5).permute(2, 0, 1), torch.randn(5, 7)
    inputs, dy = (x.requires_grad_(), w.requires_grad_()), torch.randn(12, 7)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        results = [f(*inputs) for f in (compiled(function, dynamic=True), function)]
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, dy) for y in results))
