"""`mode="reduce-overhead"`: on a GPU, and on the emulated device with a stand-in for the graphs."""

import copy
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._dynamo.source import ConstantSource
from torch._inductor import cudagraph_trees
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import te_ops.torch
from te_ops._jit import memory_cache
from te_ops._runtime.cuda import compiler
from te_ops._torch_internals import cuda_graphs
from te_ops.torch._backend import entry
from te_ops.torch._backend.cuda_graphs.plan import Planner
from te_ops.torch._backend.lowerings.checks import within

aten = torch.ops.aten
REFUSED = "a graph runs without CUDA graphs"

pytestmark = pytest.mark.filterwarnings(f"error:{REFUSED}", "error:a region runs in PyTorch")


def replayed(function, **options):
    return torch.compile(function, backend="te_ops", mode="reduce-overhead", **options)


def test_training_is_eagers_and_what_a_step_returns_outlasts_the_next(cuda_backend):
    torch.manual_seed(0)
    eager = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)).cuda()
    ours, batches, seen = copy.deepcopy(eager), torch.randn(6, 16, 8).cuda(), []
    for model, forward in ((eager, eager), (ours, replayed(ours))):
        optimiser, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step, x in enumerate(batches):
            kept.append(y := forward(x))
            y.square().mean().backward()
            cuda_backend.begin_step()
            if step not in (2, 3):  # These gradients accumulate.
                optimiser.step()
                optimiser.zero_grad()
        seen.append((kept, model.state_dict()))
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-4)
    assert cuda_backend.replays >= 8


def test_an_observer_follows_its_inputs_in_each_replay(cuda_backend):
    def observed(x, state):
        return torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, 0.1, 0, 255, 0)

    on, starts = torch.ones(1, dtype=torch.int64).cuda(), (torch.inf, -torch.inf, 1.0)
    theirs = [*(torch.tensor([x]).cuda() for x in starts), torch.zeros(1, dtype=torch.int32).cuda()]
    ours, forward = [x.clone() for x in theirs], replayed(observed, fullgraph=True)
    for buffer in ours:
        torch._dynamo.mark_static_address(buffer)
    for step in range(1, 5):
        x = (torch.linspace(-1, 2, 16) * step).cuda()
        torch.testing.assert_close((forward(x, ours), ours), (observed(x, theirs), theirs))
    assert cuda_backend.replays


def test_results_are_copied_out_in_batches_of_one_dtype(cuda_backend, monkeypatch):
    def function(x):
        return x + 1, x.double(), x * 2, x.double() + 1, x > 1, x < 1

    batches, copy_each = [], cuda_graphs.copy_each

    def noted(targets, sources):
        batches.append([x.dtype for x in sources])
        copy_each(targets, sources)

    monkeypatch.setattr(cuda_graphs, "copy_each", noted)
    results = replayed(function)(x := torch.arange(4.0).cuda())
    cuda_backend.begin_step()
    torch.testing.assert_close(results, function(x))
    assert batches == [[torch.float32] * 2, [torch.float64] * 2]


def test_each_replay_drops_other_elements_and_backward_drops_the_same(cuda_backend):
    x = torch.ones(256).cuda().requires_grad_()
    function, masks = replayed(lambda x: nn.functional.dropout(x, 0.5)), []
    for seed in (0, None, None, None, 0, None):
        if seed is not None:
            torch.manual_seed(seed)
        masks.append(y := function(x))
        assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y))[0], y)
    assert len({tuple(mask.tolist()) for mask in masks}) == 4
    assert torch.equal(masks[0], masks[4]) and cuda_backend.replays >= 8


def test_results_share_memory_as_in_eager_at_sizes_that_vary(cuda_backend):
    def function(x):
        y = x @ x.T
        return y, y[1:, ::2], x.shape[0]

    ours, inputs = replayed(function, dynamic=True), [torch.ones(n, 2).cuda() for n in (3, 5) * 3]
    results = [ours(x * i) for i, x in enumerate(inputs)]
    cuda_backend.begin_step()
    torch.testing.assert_close(results, [function(x * i) for i, x in enumerate(inputs)])
    assert all(part.data_ptr() == y[1].data_ptr() for y, part, _ in results)
    assert cuda_backend.replays


@torch.library.custom_op("test_cuda_graphs::copied", mutates_args=())
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


copied.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.copy_(x @ x) @ x, "writes to an input"),
        (lambda x: (x @ x, x[1]), "returns an input"),
        (lambda x: x.as_strided((2, 2), (2, 1), 1) @ x, "memory around an input"),
        (lambda x: copied(x), "calls test_cuda_graphs.copied"),
        (lambda x: torch.linalg.inv(x), "linalg.*values on the host"),
    ],
)
def test_a_graph_that_cannot_be_replayed_says_why_once(cuda_backend, function, reason):
    ours = replayed(function)
    with pytest.warns(RuntimeWarning, match=f"{REFUSED}.*{reason}") as heard:
        for step in range(3):
            x, y = ((torch.arange(8.0).view(2, 2, 2) + step).cuda()[1] for _ in range(2))
            torch.testing.assert_close((ours(x), x), (function(y), y))
    assert sum(REFUSED in str(one.message) for one in heard) == 1 and not cuda_backend.replays


def _attention(dropout):
    op = aten._scaled_dot_product_efficient_attention
    return lambda x: op(x, x, x, None, True, dropout)[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_attention(0.0), None),
        (_attention(0.1), "seed on the host"),
        (lambda x: x * torch.ones((), device="cpu"), "on cpu and cuda:0"),
        (lambda x: aten._to_copy(x, device=torch.device("cuda", 1)), "on cuda:0 and cuda:1"),
        (lambda x: aten._conj(aten.complex(x, x)), "conjugate view"),
        (lambda x: within(aten.complex(x, x), 0, 1, ""), "calls te_ops.within"),
        (lambda x: within(x, 0, 1, ""), None),
        (lambda x: aten.nonzero(x), "nonzero.*values on the host"),
    ],
)
def test_decisions_on_cudas_own_fake_tensors(function, reason):
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.empty(1, 2, 8, 16, device="cuda:0")
        module = make_fx(function, tracing_mode="fake")(x)
    refusal = Planner().plan(module, "inference").verdict.refusal
    assert re.search(reason, refusal) if reason else refusal is None


def test_a_size_that_would_not_get_a_recording_of_its_own():
    with FakeTensorMode(shape_env=(shapes := ShapeEnv())):
        x = torch.empty(
            shapes.create_symintnode(shapes.create_symbol(5, ConstantSource("n")), hint=5),
            device="cuda:0",
        )
        alone = make_fx(lambda x: x * 2, tracing_mode="symbolic")(x)
        measured = make_fx(lambda n, x: x * 2, tracing_mode="symbolic")(x.shape[0], x)
    assert "size varies" in Planner().plan(alone, "inference").verdict.refusal
    assert not Planner().plan(measured, "inference").verdict.refusal


def test_a_write_to_a_misaligned_buffer_is_not_lost(cuda_backend):
    total = torch.zeros(3, 3).cuda()[1:]
    torch._dynamo.mark_static_address(total)
    function, x = replayed(lambda x: total.add_(x) @ x.T), torch.ones(2, 3).cuda()
    with pytest.warns(RuntimeWarning, match="not aligned"):
        for _ in range(3):
            function(x)
    assert torch.equal(total, 3 * x)


def test_a_region_that_runs_in_pytorch_is_not_recorded(cuda_backend, monkeypatch):
    def refuse(*arguments):
        raise te_ops.Error("it is refused")

    monkeypatch.setattr(compiler, "compile_cubin", refuse)
    function, x = replayed(lambda x: x * 41 + 3), torch.arange(5.0).cuda()
    with pytest.warns(RuntimeWarning, match="runs in PyTorch") as heard:
        assert all(torch.equal(function(x), x * 41 + 3) for _ in range(3))
    assert REFUSED in str(heard[-1].message) and not cuda_backend.replays


def test_a_replay_does_not_hide_a_change_to_what_an_op_reads(cuda_backend):
    state = SimpleNamespace(factor=2.0)
    scaled = te_ops.torch.wrap(te_ops.op(lambda x: x * state.factor))
    function, x = replayed(lambda x: scaled(x)), torch.ones(4).cuda()
    assert all(torch.equal(function(x), 2 * x) for _ in range(3))
    memory_cache.forget_all()  # As a tuning run does.
    state.factor = 3.0
    with pytest.warns(RuntimeWarning, match="has changed"), pytest.raises(te_ops.Error):
        function(x)


def test_what_an_earlier_step_saved_is_not_overwritten(cuda_backend, monkeypatch):
    function, inputs = replayed(lambda x: x @ x @ x), torch.randn(7, 4, 4).cuda()
    *warming, late, prompt, last = (x.clone().requires_grad_() for x in inputs)
    for x in warming:
        function(x).sum().backward()
    pending = function(late)
    function(prompt).sum().backward()
    if not torch.cuda.is_available():  # The stand-in does not guess where steps begin.
        monkeypatch.setattr(cuda_graphs, "would_overwrite_live_tensors", lambda gpu: True)
    with pytest.warns(RuntimeWarning, match="an earlier step has saved"):
        function(last).sum().backward()
    expected = torch.autograd.grad((late @ late @ late).sum(), late)
    torch.testing.assert_close(torch.autograd.grad(pending.sum(), late), expected)


def test_the_trees_own_manager_is_asked_whether_a_step_has_begun(monkeypatch):
    manager, x = object.__new__(cudagraph_trees.CUDAGraphTreeManager), torch.ones(1)
    node = object.__new__(cudagraph_trees.CUDAWarmupNode)
    node.parent, node.outputs_weakrefs = None, [cudagraph_trees.StorageWeakRefWrapper(x)]
    manager.current_node, manager.running_forwards_with_pending_backwards = node, False
    containers = {0: SimpleNamespace(tree_manager=manager)}
    monkeypatch.setattr(cudagraph_trees.local, "tree_manager_containers", containers)
    monkeypatch.setattr(cudagraph_trees.MarkStepBox, "mark_step_counter", 0)
    manager.update_generation()
    assert not cuda_graphs.would_overwrite_live_tensors(0)
    torch.compiler.cudagraph_mark_step_begin()
    assert cuda_graphs.would_overwrite_live_tensors(0)
    del x
    assert not cuda_graphs.would_overwrite_live_tensors(0)


def test_a_warm_start_keeps_each_mode_and_each_refusal(cuda_backend, monkeypatch, cache_dir):
    if not hasattr(torch._functorch.config, "force_autograd_cache"):
        pytest.skip("this PyTorch caches only Inductor's graphs")
    fused, fuse = [], entry.fuse
    monkeypatch.setattr(entry, "fuse", lambda module: fused.append(module) or fuse(module))
    x = torch.eye(3).cuda().requires_grad_()
    for mode in ("reduce-overhead", None) * 2:
        torch.compiler.reset()
        before = cuda_backend.replays
        function = torch.compile(lambda x: x @ x, backend="te_ops", mode=mode)
        for _ in range(3):
            assert torch.equal(torch.autograd.grad(function(x), x, x.detach())[0], 2 * x)
        assert (cuda_backend.replays > before) == bool(mode)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            y, _ = torch.compile(lambda x: (x @ x, x[1]), backend="te_ops", mode=mode)(x)
            y.sum().backward()
        assert sum(REFUSED in str(one.message) for one in heard) == bool(mode)
    assert len(fused) == 8
