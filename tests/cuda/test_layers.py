"""Accelerated layers and the optimiser on the device, beside PyTorch's own."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import te_ops
from benchmarks.host import qat_layer
from te_ops._runtime import cache
from te_ops._runtime.cuda.foreach import CHUNK, ForeachLauncher, rows_per_launch
from te_ops.torch import Momentum, accelerate
from te_ops.torch._core.shared_launch import launcher_for
from tests.cuda.emulator import memory

pytestmark = [
    pytest.mark.usefixtures("cuda_models"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]

FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def batch(memory_format, dtype=torch.float32):
    return torch.randn(4, 8, 6, 5).to(dtype, memory_format=memory_format).cuda()


def step(layer, x, dy):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)


@pytest.mark.parametrize(
    ("memory_format", "dtype"), list(zip(FORMATS, [torch.float32, torch.float16], strict=True))
)
def test_batch_norm_trains_as_pytorchs_does(memory_format, dtype, general_calls):
    stock = nn.BatchNorm2d(8).cuda()
    ours = accelerate(copy.deepcopy(stock))
    limits = (
        {"rtol": 1e-4, "atol": 1e-4} if dtype is torch.float32 else {"rtol": 2e-3, "atol": 5e-3}
    )
    for _ in range(3):
        general_calls.clear()
        x, dy = batch(memory_format, dtype), batch(memory_format, dtype)
        assert_close(step(ours, x, dy), step(stock, x, dy), **limits)
        assert_close(ours.state_dict(), stock.state_dict(), **limits)
    assert not general_calls


@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_quantisation_aware_layer_trains_as_pytorchs_does(memory_format, general_calls):
    stock = qat_layer(8).to(memory_format=memory_format).cuda()
    ours = accelerate(copy.deepcopy(stock))
    for _ in range(3):
        general_calls.clear()
        x, dy = batch(memory_format), batch(memory_format)
        (y, *gradients), (expected, *expected_gradients) = step(ours, x, dy), step(stock, x, dy)
        # An output that lies on a tie may land on the next code.
        codes = (y - expected).abs() / stock.activation_post_process.scale
        assert codes.max() < 1.01 and (codes > 0.01).float().mean() < 0.01
        assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-3)
        assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
    assert not general_calls


@pytest.mark.parametrize("cuda_models", ["emulated"], indirect=True)
def test_a_layers_state_is_updated_with_no_copy(cuda_models, monkeypatch):
    layer, x = accelerate(qat_layer(8)), batch(torch.channels_last)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: pytest.fail("something was copied"))
    for _ in range(2):
        step(layer, x, x)
    assert {work.kind for work in memory.take_activity()} == {"launch"}


def with_gradients(tensors):
    parameters = [nn.Parameter(tensor) for tensor in tensors]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


@pytest.fixture
def batches(monkeypatch):
    """How many parameters each call of the kernel for many arrays has taken."""
    counts, launch = [], ForeachLauncher.__call__

    def counted(launcher, stream, addresses, *rest):
        counts.append(len(addresses))
        launch(launcher, stream, addresses, *rest)

    monkeypatch.setattr(ForeachLauncher, "__call__", counted)
    return counts


def assert_steps_as_the_formula(parameters, lr, nesterov=False):
    optimiser = Momentum(parameters, lr, 0.5, nesterov=nesterov, weight_decay=0.25)
    for _ in range(2):
        expected = []
        for p in parameters:
            g = p.grad.double() + 0.25 * p.double()
            velocity = 0.5 * optimiser.state[p].get("momentum_buffer", 0 * p).double() + g
            direction = g + 0.5 * velocity if nesterov else velocity
            expected.append([v.to(p.dtype) for v in (p.double() - 0.125 * direction, velocity)])
        versions = [p._version for p in parameters]
        optimiser.step()
        assert_close([[p, optimiser.state[p]["momentum_buffer"]] for p in parameters], expected)
        assert all(p._version > before for p, before in zip(parameters, versions, strict=True))


def test_momentum_takes_parameters_of_any_sizes_together(batches):
    sizes = [1, 3, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 5, *range(2, 2 + rows_per_launch(5))]
    tensors = [torch.randn(size).cuda() for size in sizes]
    tensors += [torch.randn(2 * CHUNK + 1).cuda()[1:], torch.randn(()).cuda(), batch(FORMATS[1])]
    assert_steps_as_the_formula(with_gradients(tensors), 0.125)
    assert batches == [len(tensors)] * 2


def test_a_shared_launch_is_not_listed_as_a_damaged_kernel(batches, cache_dir):
    launcher_for.cache_clear()
    assert_steps_as_the_formula(with_gradients([torch.randn(5).cuda()]), 0.125)
    assert batches == [1, 1]
    assert "damaged" not in map(cache.describe, cache.entries())


def test_momentum_with_several_dtypes_and_a_rate_on_the_device(batches):
    dtypes = [torch.bfloat16, torch.float64] * 2
    parameters = with_gradients(torch.randn(CHUNK + 9, dtype=dtype).cuda() for dtype in dtypes)
    assert_steps_as_the_formula(parameters, torch.tensor(0.125).cuda(), nesterov=True)
    assert batches == [2] * 4


def test_momentum_leaves_out_what_cannot_be_taken_as_flat(batches):
    parameters = with_gradients([*(batch(FORMATS[1]) for _ in range(2)), torch.zeros(0).cuda()])
    parameters[0].grad = parameters[0].grad.contiguous()
    assert_steps_as_the_formula(parameters, 0.125)
    assert batches == [1, 1]


def test_momentum_names_the_argument_that_is_wrong():
    optimiser = Momentum(with_gradients([torch.ones(3, dtype=torch.complex64).cuda()]), lr=0.1)
    with pytest.raises(te_ops.Error, match="momentum_step: `var` has dtype"):
        optimiser.step()
    optimiser = Momentum(with_gradients([torch.ones(3).cuda()]), lr=0.1)
    optimiser.param_groups[0]["lr"] = "0.1"
    with pytest.raises(te_ops.Error, match="momentum_step: `lr` must be"):
        optimiser.step()


def test_parameters_that_share_memory_are_updated_in_turn(batches):
    shared = torch.zeros(CHUNK).cuda()
    parameters = [nn.Parameter(shared[:]), nn.Parameter(shared[:])]
    for parameter in parameters:
        parameter.grad = torch.ones_like(shared)
    Momentum(parameters, lr=1.0).step()
    assert (shared == -2).all() and not batches


def test_a_batch_norm_takes_a_zero_tensor_and_shares_its_buffers():
    layer, x = accelerate(nn.BatchNorm2d(8).cuda()), batch(FORMATS[0]).requires_grad_()
    shared = nn.functional.batch_norm(x, layer.running_mean, layer.running_var, training=True)
    zeros = torch._efficientzerotensor((5, *x.shape[1:]), device=x.device)[1:]
    for dy in (torch.zeros_like(x), torch.zeros_like(x), zeros):
        assert not step(layer, x, dy)[1].any()
    assert not torch.autograd.grad(shared.sum() * 0, x)[0].any()


@pytest.mark.parametrize("affine", [True, False], ids=["cuDNN", "PyTorch's own"])
def test_a_batch_norm_of_a_view_has_pytorchs_strides(cuda_models, request, affine):
    """The emulator has no cuDNN, and PyTorch's own CUDA kernel allocates with `empty_like`."""
    stock = nn.BatchNorm2d(8, affine=affine).cuda()
    ours, is_emulated = accelerate(copy.deepcopy(stock)), "rehearsed" in request.fixturenames
    whole = torch.randn(4, 5, 6, 16).cuda()
    for x in (whole[..., :8].contiguous().permute(0, 3, 2, 1), whole.permute(0, 3, 2, 1)[:, 8:]):
        dy = torch.randn_like(x)
        assert_close(step(ours, x, dy), step(stock, x, dy), rtol=1e-4, atol=1e-4)
        assert ours(x).stride() == (torch.empty_like(x) if is_emulated else stock(x)).stride()
