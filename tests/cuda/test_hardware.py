"""What only a real GPU can show: graphs, launches that overlap, contexts, and huge arrays."""

import copy
import ctypes
import itertools

import pytest
import torch
from torch import nn

from te_ops import ops
from te_ops._runtime.cuda import driver
from te_ops.torch import Momentum, accelerate
from tests.cuda import gpus
from tests.runtime.small_ops import add, reverse

pytestmark = pytest.mark.skipif(
    "torch" not in gpus.real_libraries(), reason="needs PyTorch on a real GPU"
)


def test_a_graph_replays_a_whole_training_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(8), nn.Tanh(), nn.BatchNorm2d(8)).cuda()
    x = torch.randn(16, 8, 12, 12, device="cuda")
    models = [accelerate(copy.deepcopy(model)) for _ in range(2)]
    optimisers = [Momentum(model.parameters(), lr=0.1) for model in models]

    def step(which):
        optimisers[which].zero_grad()
        (models[which](x) - x.flip(0)).square().mean().backward()
        optimisers[which].step()

    with gpus.real("torch").new_stream():
        step(0), step(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(0)
    for _ in range(3):
        x.normal_()
        graph.replay()
        step(1)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("size", [1 << 10, 1 << 18, 1 << 24])
def test_a_launch_that_starts_early_waits_for_the_one_before(size):
    """Each launch starts with the elements that the last one wrote, or read, at its end."""
    x = torch.arange(size, dtype=torch.int32, device="cuda")
    y, expected = torch.empty_like(x), x + 2 * 200
    for _ in range(2):  # The second time nothing compiles, so the launches queue up.
        x.copy_(expected - 2 * 200)
        torch.cuda._sleep(20_000_000)
        for _ in range(200):
            reverse(x, out=y)
            y += 1
            add(y, 1, out=y)
            reverse(y, out=x)
        assert torch.equal(x, expected)


def test_a_call_while_another_context_is_current():
    api, x = driver.load(), torch.arange(64.0, device="cuda")
    out, other = reverse(x), ctypes.c_void_p()
    launch = reverse.compile(x)._executable.launcher(0)
    out.zero_()
    api.call("cuCtxCreate_v2", ctypes.byref(other), 0, 0)
    try:
        launch(0, 0, x.data_ptr(), out.data_ptr())
        assert api.query("cuCtxGetCurrent", ctypes.c_void_p) == other.value
    finally:
        api.call("cuCtxDestroy_v2", other)
    assert torch.equal(out, x.flip(0))


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of the GPU's memory")
    x = torch.zeros(2**25 + 3, 1, 1, 64, dtype=torch.float16, device="cuda")
    x[0], x[-1], x[-2] = 1, 2, -4
    assert ops.relu(x)[-3:, 0, 0, -1].tolist() == [0, 0, 2]
    total, squares = ops.fused_bn_reduce(x, layout="NHWC")
    assert (total.tolist(), squares.tolist()) == ([-1] * 64, [21] * 64)
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["cudnn", "native"])
@pytest.mark.parametrize("first", range(4))
def test_batch_norm_lays_its_output_out_as_pytorchs_does(dtype, first):
    stock, shape = nn.BatchNorm2d(3).cuda(), (2, 3, 4, 5)
    ours = accelerate(copy.deepcopy(stock))
    orders = [order for order in itertools.permutations(range(4)) if order[0] == first]
    views = [torch.empty_permuted(shape, order, dtype=dtype, device="cuda") for order in orders]
    for x in [view.normal_() for view in views] + [views[0][:1].expand(shape), views[1][..., ::2]]:
        y, expected = ours(x), stock(x)
        assert y.stride() == expected.stride(), x.stride()
        torch.testing.assert_close(y, expected, rtol=2e-2, atol=2e-2)
