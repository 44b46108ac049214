"""A whole model from `prepare_qat` through its life: training, checkpoints, copies, conversion."""

import copy
import io
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import te_ops
from te_ops.torch import accelerate, report, restore
from te_ops.torch._quantization import fake_quantize
from tests import torchscript
from tests.torch.qat_models import (
    SHAPE,
    C,
    assert_same_output,
    assert_same_steps,
    conv,
    layer,
    network,
    step,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_training_follows_pytorchs():
    stock = network()
    ours = copy.deepcopy(stock)
    optimisers = [torch.optim.SGD(model.parameters(), 0.05, 0.9) for model in (stock, ours)]
    accelerate(ours)
    x, target, losses = torch.randn(SHAPE), torch.rand(SHAPE), []
    for _ in range(12):
        for model, optimiser in zip((stock, ours), optimisers, strict=True):
            optimiser.zero_grad()
            loss = (model(x) - target).square().mean()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[1]
    assert losses[1::2] == pytest.approx(losses[::2], rel=0.01)
    assert_close(list(ours.parameters()), list(stock.parameters()), rtol=0, atol=5e-3)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("to_stock", [False, True])
def test_checkpoints_load_in_both_directions(to_stock, trained):
    stock, ours = network(), accelerate(network())
    source, target = (ours, stock) if to_stock else (stock, ours)
    if trained:
        source(torch.randn(SHAPE))
    else:
        target(torch.randn(SHAPE))
    torch.save(source.state_dict(), file := io.BytesIO())
    file.seek(0)
    target.load_state_dict(torch.load(file))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_same_steps(stock, ours, steps=1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_has_its_own_state(duplicate):
    stock, ours = twins(network())
    for module in ours.modules():
        vars(module).pop("qconfig", None)  # PyTorch's own holds a function that does not pickle.
    before, copied = copy.deepcopy(ours.state_dict()), duplicate(ours)
    assert report(copied).replaced == report(ours).replaced
    assert_same_steps(stock, copied, steps=1)
    assert_close(ours.state_dict(), before, **EXACT)


def test_a_data_parallel_replica_runs_on_its_own_parameters():
    original = accelerate(layer(conv(), nn.ReLU()))[0]
    replica = original._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(original.weight), None
    assert not replica(torch.randn(SHAPE)).any()


def test_restore_leaves_no_trace():
    stock, ours = twins(network())
    restore(accelerate(ours))
    for found, expected in zip(ours.modules(), stock.modules(), strict=True):
        assert (type(found), vars(found).keys()) == (type(expected), vars(expected).keys())
        assert list(found._forward_hooks.values()) == list(expected._forward_hooks.values())
    x = torch.randn(SHAPE)
    assert_close(step(ours, x), step(stock, x), **EXACT)


@pytest.mark.parametrize("first", [restore, lambda model: model])
def test_converts_to_the_same_int8_model(first):
    stock, ours = network(), accelerate(network())
    x = torch.randn(SHAPE)
    ours(x)
    stock.load_state_dict(ours.state_dict())
    expected, found = (quantization.convert(model.eval()) for model in (stock, first(ours)))
    assert found.body[0].weight().dtype == torch.qint8
    assert torch.equal(found(x), expected(x))


def test_conversion_names_a_layer_with_a_nan():
    model = accelerate(network())
    model(torch.randn(SHAPE))
    model.body[3].weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(te_ops.Error, match=r"'body\.3' cannot be quantised: its weight holds NaN"):
        quantization.convert(model.eval())


def saved_bytes(model, x):
    storages = {}

    def count(tensor):
        if not isinstance(tensor, nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(x)
    return sum(storages.values())


def test_little_more_is_saved_than_in_float_training():
    x = torch.randn(SHAPE, requires_grad=True)
    plain = nn.Sequential(conv(), nn.BatchNorm2d(C))
    assert saved_bytes(accelerate(layer()), x) <= 1.15 * saved_bytes(plain, x)


def test_only_the_cpus_check_of_each_weight_reads_a_value():
    """A GPU leaves that check out, and so never waits."""
    model, x = accelerate(network(qconfig=("x86", 1))), torch.randn(SHAPE)
    with torch.profiler.profile() as profile:
        step(model, x)
    assert [event.name for event in profile.events()].count("aten::_local_scalar_dense") == 2


def test_a_layer_may_run_twice_before_its_backward_pass():
    batches, results = [torch.randn(SHAPE), torch.randn(SHAPE) ** 3], []
    for model in twins(layer()):
        sum(model(x).sin().sum() for x in batches).backward()
        results.append([p.grad for p in model.parameters()])
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_activation_checkpointing():
    x, results = torch.randn(SHAPE), []
    for model in twins(layer()):
        model.apply(quantization.disable_fake_quant)
        checkpoint(model, x, use_reentrant=False).sin().sum().backward()
        results.append([p.grad for p in model.parameters()])
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_tracer_sees_pytorchs_own_operators():
    stock, ours = twins(network().eval())
    x = torch.randn(SHAPE)
    for model in stock, ours:
        model(x)
        model.apply(quantization.disable_observer)
    assert_same_output(torchscript.trace(ours, x, check_trace=False)(-x), stock(-x))


def test_later_batch_and_image_sizes_compile_nothing(builds):
    stock, ours = twins(network())
    assert_same_steps(stock, ours, steps=1)
    builds.clear()
    for size in range(1, 11):
        assert_same_steps(*twins(network()), (size, C, 14 - size, 7), steps=1)
    assert not builds


def test_pytorchs_ops_keep_the_guarantees_where_kernels_cannot_run(monkeypatch, builds):
    stock, ours = twins(layer(), skip_nonfinite=True)
    assert_same_steps(stock, ours, steps=1)
    monkeypatch.setattr(fake_quantize, "can_run_kernels", lambda x: False)
    assert_same_steps(stock, ours, (2, C, 7, 7), steps=1)

    builds.clear()
    quantizer = ours[0].activation_post_process
    before = copy.deepcopy(quantizer.state_dict())
    y = quantizer(torch.tensor([0, torch.nan], dtype=torch.bfloat16))
    assert_close(y, torch.tensor([0, torch.nan]).bfloat16(), equal_nan=True)
    assert_close(quantizer.state_dict(), before, **EXACT)
    assert not builds


def test_a_batch_of_gradients():
    x, dys = torch.randn(SHAPE, requires_grad=True), torch.randn(2, *SHAPE)
    found = [torch.autograd.grad(m(x), x, dys, is_grads_batched=True) for m in twins(network())]
    assert_close(*found, rtol=1e-3, atol=1e-3)


def test_distributed_data_parallel(tmp_path, monkeypatch):
    """One rank is enough for DDP's hooks, its buckets and its broadcast of empty buffers."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        assert_same_steps(*map(nn.parallel.DistributedDataParallel, twins(network())))
    finally:
        dist.destroy_process_group()


def test_bfloat16_autocast_trains_where_pytorch_raises():
    stock, ours = twins(layer(conv(), nn.ReLU()))
    x = torch.randn(SHAPE)
    with torch.autocast("cpu", torch.bfloat16):
        y, gradients = step(ours, x)
        with pytest.raises(RuntimeError):
            stock(x)
    assert y.dtype == torch.bfloat16
    assert ours[0].activation_post_process.activation_post_process.max_val.dtype == torch.float32
    assert gradients["0.weight"].isfinite().all() and gradients["0.weight"].any()
