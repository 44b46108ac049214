"""Synchronised batch norm in two and three processes, against PyTorch on the whole batch."""

import copy
import inspect
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import te_ops
from te_ops.torch import SyncBatchNorm, accelerate, sync_batch_norm, sync_batch_norm_grad
from tests.torch.ranks import Ranks, groups

C = 4
CLOSE = {"rtol": 2e-5, "atol": 2e-5, "check_dtype": False}


@pytest.fixture(scope="module")
def _started():
    started = []
    yield started
    for each in started:
        each.close()


@pytest.fixture
def ranks(_started, tmp_path):
    """The same processes for every test, until one of them ends."""
    if not (_started and _started[-1].are_alive()):
        _started.append(Ranks(tmp_path / "store"))
    torch.manual_seed(0)
    return _started[-1]


def draw(sizes):
    """Shards with different means, so that the spread between them counts."""
    return [torch.randn(size, C, 3, 2) + 2 * rank for rank, size in enumerate(sizes)]


def unusual(layer):
    for tensor in [*layer.parameters(), *list(layer.buffers())[:2]]:
        tensor.data.uniform_(0.5, 1.5)
    return layer


def step(layer, x, dy):
    x = x.detach().requires_grad_()
    y = layer(x)
    dx, *gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy)
    return y.detach(), dx, gradients, list(layer.buffers())


def shard_step(rank, layer, xs, dys):
    """Rank 0 runs PyTorch's ops, which must agree with the others' kernels."""
    layer.process_group = groups[len(xs)]
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with (
        mock.patch("te_ops.torch._norm.sync_batch_norm.can_run_kernels", lambda x: rank > 0),
        mock.patch.object(dist, gather, wraps=getattr(dist, gather)) as forward,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as backward,
    ):
        found = step(layer, xs[rank], dys[rank])
    assert forward.call_count == backward.call_count == layer.training
    return found


def run_step(ranks, layer, xs, dys=None):
    """Each of `step`'s results, by rank."""
    dys = dys or [torch.ones_like(x) for x in xs]
    return zip(*ranks.run(shard_step, layer, xs, dys, count=len(xs)), strict=True)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 2), {}),
        ((1, 2, 0), {}),
        ((0, 2, 2), {"momentum": None}),
        ((2, 2), {"affine": False, "track_running_stats": False}),
    ],
    ids=str,
)
def test_shards_give_what_the_whole_batch_gives(ranks, sizes, options):
    layer, whole = unusual(SyncBatchNorm(C, **options)), nn.BatchNorm2d(C, **options).double()
    whole.load_state_dict(layer.state_dict())
    xs, dys = draw(sizes), draw(sizes)
    ys, dxs, gradients, buffers = run_step(ranks, layer, xs, dys)
    y, dx, summed, state = step(whole, torch.cat(xs).double(), torch.cat(dys).double())
    assert_close([torch.cat(ys), torch.cat(dxs)], [y, dx], **CLOSE)
    assert_close([sum(parts) for parts in zip(*gradients, strict=True)], summed, **CLOSE)
    assert_close(buffers, [state] * len(sizes), **CLOSE)
    if layer.affine:  # PyTorch's convention: each rank has its own shard's part.
        assert_close([own[1] for own in gradients], [dy.sum((0, 2, 3)) for dy in dys])


def column(*values):
    return torch.tensor(values, dtype=torch.float32).reshape(-1, 1)


def test_an_empty_shard(ranks):
    ys, *_ = run_step(ranks, SyncBatchNorm(1), [column(), column(0, 2)])
    assert_close(ys, (column(), column(-1, 1)))


def test_all_shards_empty(ranks):
    layer = unusual(SyncBatchNorm(1))
    _, _, gradients, buffers = run_step(ranks, layer, [column()] * 3)
    assert_close(gradients, [[torch.zeros(1)] * 2] * 3)
    for mean, variance, _ in buffers:
        assert (mean, variance) == (layer.running_mean, layer.running_var)


def test_a_shard_of_one_value(ranks):
    ys, _, _, buffers = run_step(ranks, SyncBatchNorm(1), [column(0), column(2, 4, 6)])
    assert_close(torch.cat(ys), (column(0, 2, 4, 6) - 3) / 5**0.5)
    for mean, variance, _ in buffers:
        assert (mean.item(), variance.item()) == pytest.approx((0.3, 1.5667), abs=1e-4)


def test_a_large_mean(ranks):
    xs = [x + 1e4 for x in draw((1, 2, 0))]
    *_, buffers = run_step(ranks, SyncBatchNorm(C, momentum=1.0), xs)
    for _, variance, _ in buffers:
        assert_close(variance.double(), torch.cat(xs).double().var((0, 2, 3)), rtol=1e-3, atol=0)


def test_float16_in_channels_last(ranks):
    x = torch.full((1, C, 3, 2), 300.0).half().contiguous(memory_format=torch.channels_last)
    ys, dxs, _, buffers = run_step(ranks, SyncBatchNorm(C), [x, -x])
    assert_close(ys, (x / 300, x / -300), rtol=0, atol=0)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in (*ys, *dxs))
    for _, variance, _ in buffers:
        assert_close(variance, torch.full((C,), 0.9 + 0.1 * 90_000 * 12 / 11))


def test_every_rank_skips_a_batch_that_is_not_finite_in_one(ranks):
    layer = accelerate(nn.SyncBatchNorm(1), skip_nonfinite=True)
    *_, buffers = run_step(ranks, layer, [column(0, 2), column(1, torch.inf)])
    assert_close(buffers, [list(layer.buffers())] * 2)


def test_eval_exchanges_nothing(ranks):
    layer, xs = unusual(SyncBatchNorm(C)).eval(), draw((2, 2))
    ys, *_ = run_step(ranks, layer, xs)
    expected = nn.functional.batch_norm(torch.cat(xs), *[*layer.buffers()][:2], *layer.parameters())
    assert_close(torch.cat(ys), expected)


def penalty_gradients(layer, x):
    x = x.requires_grad_()
    (dx,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *layer.parameters()])


def shard_penalty(rank, layer, xs):
    return penalty_gradients(layer, xs[rank])


def test_a_gradient_penalty(ranks):
    layer, whole, xs = unusual(SyncBatchNorm(C)), nn.BatchNorm2d(C).double(), draw((1, 2, 0))
    whole.load_state_dict(layer.state_dict())
    dxs, dweights, dbiases = zip(*ranks.run(shard_penalty, layer, xs), strict=True)
    expected = penalty_gradients(whole, torch.cat(xs).double())
    assert_close((torch.cat(dxs), sum(dweights), sum(dbiases)), expected, **CLOSE)


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        model(x).sin().mean().backward()
        optimiser.step()


def train_in_parallel(rank, model, xs):
    model = accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(model, groups[2]))
    parallel = nn.parallel.DistributedDataParallel(model, process_group=groups[2])
    train(torch.compile(parallel, backend="eager") if rank else parallel, xs[rank])
    return model.state_dict()


def test_distributed_data_parallel_on_the_cpu(ranks):
    model, xs = nn.Sequential(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C)), draw((2, 2))
    states = ranks.run(train_in_parallel, model, xs, count=2)
    train(model, torch.cat(xs))
    assert_close(states, [model.state_dict()] * 2)


def shard_functions(rank, xs, dys, vectors):
    before = copy.deepcopy(vectors)
    shared = {"group": groups[len(xs)], "layout": "NHWC"}
    out = sync_batch_norm(xs[rank], *vectors, momentum=0.3, **shared)
    saved = out.batch_mean, out.batch_variance
    gradients = sync_batch_norm_grad(dys[rank], xs[rank], vectors[0], *saved, **shared)
    assert_close(vectors, before, rtol=0, atol=0)
    return out, gradients


def test_the_functions_average_the_parameters_gradients(ranks):
    xs, dys = ([x.permute(0, 2, 3, 1) for x in draw((0, 2))] for _ in range(2))
    whole = unusual(nn.BatchNorm2d(C, momentum=0.3))
    vectors = [tensor.detach() for tensor in [*whole.parameters(), *whole.buffers()][:4]]
    found = ranks.run(shard_functions, xs, dys, vectors, count=2)
    x, dy = (torch.cat(parts).permute(0, 3, 1, 2).double() for parts in (xs, dys))
    y, dx, (dgamma, dbeta), (new_mean, new_variance, _) = step(whole.double(), x, dy)
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
    slices = (t.permute(0, 2, 3, 1).split([0, 2]) for t in (y, dx))
    for (out, gradients), own_y, own_dx in zip(found, *slices, strict=True):
        assert_close(tuple(out), (own_y, new_mean, new_variance, mean, variance), **CLOSE)
        assert_close(tuple(gradients), (own_dx, dgamma / 2, dbeta / 2), **CLOSE)


def call_from_outside(rank):
    if rank == 2:
        with pytest.raises(te_ops.Error, match="must include this process, rank 2"):
            SyncBatchNorm(1, process_group=groups[2])(column(0, 2))
    return rank


def test_a_rank_outside_the_group_is_refused(ranks):
    assert ranks.run(call_from_outside) == [0, 1, 2]


def lose_a_rank(rank):
    layer = SyncBatchNorm(1)
    y = layer(column(0, 2))
    before = copy.deepcopy(layer.state_dict())
    dist.barrier()
    if rank == 2:
        os._exit(1)
    with pytest.raises(RuntimeError):
        y.sum().backward()
    with pytest.raises(RuntimeError):
        layer(column(0, 2))
    assert_close(layer.state_dict(), before)
    return "failed cleanly"


def test_a_rank_that_dies_gives_the_others_an_error(ranks):
    assert ranks.run(lose_a_rank) == ["failed cleanly", "failed cleanly", None]


def test_the_constructor_is_pytorchs():
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(kind).parameters.values()]
        for kind in (SyncBatchNorm, nn.SyncBatchNorm)
    )
    # Older releases of PyTorch lack the last argument, `bias`.
    assert theirs in (ours, ours[:-1])
    keys = [key for key in nn.SyncBatchNorm(C).state_dict() if key != "bias"]
    unbiased = SyncBatchNorm(C, bias=False)
    unbiased.reset_parameters()
    assert [*unbiased.state_dict()] == keys


def test_a_call_on_fake_tensors_leaves_nothing_behind():
    def inputs():
        return torch.tensor([[0.0], [2.0]]), None, None, torch.zeros(1), torch.ones(1)

    with FakeTensorMode(), pytest.raises(te_ops.Error, match="got a FakeTensor"):
        sync_batch_norm(*inputs(), momentum=0.375)
    assert sync_batch_norm(*inputs(), momentum=0.375).new_mean == 0.375


def test_one_process_needs_no_group():
    x = torch.randn(2, C, 3, 1, 2, 1)
    assert_close(SyncBatchNorm(C)(x), nn.SyncBatchNorm(C)(x))
    out = sync_batch_norm(column(0, 2), None, None, torch.zeros(1), torch.ones(1))
    assert_close(out.y, column(-1, 1))
    out = sync_batch_norm(column(), None, None, torch.zeros(1), torch.ones(1))
    assert (out.new_mean, out.new_variance) == (0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "x must be a floating-point torch.Tensor, got list"),
        ({"x": torch.ones(3)}, r"x must have rank 2 to 5, got \(3,\)"),
        ({"gamma": torch.ones(2)}, r"gamma must have shape \(1,\), got \(2,\)"),
        ({"mean": None}, "mean must be a floating-point torch.Tensor, got NoneType"),
        ({"layout": "CHW"}, "layout must be 'NCHW' or 'NHWC', got 'CHW'"),
        ({"momentum": 2}, "momentum must be from 0 to 1, got 2"),
    ],
)
def test_bad_arguments(change, message):
    vectors = dict.fromkeys(("gamma", "beta", "mean", "variance"), torch.ones(1))
    with pytest.raises(te_ops.Error, match=f"sync_batch_norm: {message}"):
        sync_batch_norm(**{"x": column(0, 2)} | vectors | change)
