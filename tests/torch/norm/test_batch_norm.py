"""Accelerated BatchNorm layers, against PyTorch's own in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import te_ops
from te_ops.torch import accelerate
from te_ops.torch._norm import batch_norm

C = 4
SHAPE = (3, C, 5, 2)
LAYERS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["kernels", "native"])
def path(request, monkeypatch):
    """Our kernels, and then the PyTorch ops that stand in for them under tracers."""
    if request.param == "native":
        monkeypatch.setattr(batch_norm, "can_run_kernels", lambda x: False)
    return request.param


def pair(rank=4, dtype=torch.float32, bias=True, **options):
    """Our layer, and PyTorch's in float64, with the same unusual state."""
    layer = LAYERS[rank](C, dtype=dtype, **options)
    if not bias:  # Older releases of PyTorch have no such argument.
        layer.bias = None
    for tensor in [*layer.parameters(), *layer.buffers()]:
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    reference = copy.deepcopy(layer).double()
    return accelerate(layer), reference


def draw(shape=SHAPE, dtype=torch.float32, memory_format=torch.contiguous_format):
    x = torch.randn(shape) * 2 + 1
    return x.to(dtype).contiguous(memory_format=memory_format)


def step(layer, x, dy):
    """The output, the gradients and the buffers."""
    y = layer(x)
    sources = [t for t in (x, *layer.parameters()) if t.requires_grad]
    return [y, *torch.autograd.grad(y, sources, dy), *layer.buffers()]


def assert_close(found, expected, dtype=torch.float32):
    for ours, theirs in zip(found, expected, strict=True):
        limit = TOLERANCE[dtype]
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=limit, atol=limit)


def check_step(layer, reference, x, dy=None, x_needs_grad=True):
    dy = torch.randn_like(x) if dy is None else dy
    found = step(layer, x.detach().requires_grad_(x_needs_grad), dy)
    wide = x.detach().double().requires_grad_(x_needs_grad)
    assert_close(found, step(reference, wide, dy.double()), x.dtype)
    assert found[0].dtype == x.dtype
    return found


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((6, C), torch.contiguous_format),
        ((3, C, 7), torch.contiguous_format),
        (SHAPE, torch.contiguous_format),
        (SHAPE, torch.channels_last),
        ((2, C, 3, 2, 3), torch.channels_last_3d),
    ],
)
def test_training_runs_our_kernels_in_the_format_given(shape, memory_format):
    x = draw(shape, memory_format=memory_format)
    y, dx, *_ = check_step(*pair(len(shape)), x)
    assert y.grad_fn.name() == "_NormaliseBackward"
    assert y.stride() == dx.stride() == x.stride()


@pytest.mark.parametrize(
    "options",
    [
        {"affine": False},
        {"bias": False},
        {"track_running_stats": False},
        {"momentum": None},
        {"momentum": 0.7, "eps": 0.5},
    ],
    ids=str,
)
def test_options_in_training_and_in_eval(options, path):
    layer, reference = pair(**options)
    for training in (True, True, False):
        check_step(layer.train(training), reference.train(training), draw())


@pytest.mark.parametrize(
    ("dtype", "layer_dtype"),
    [
        (torch.float64, torch.float64),
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.float32),
    ],
)
def test_dtypes(dtype, layer_dtype, path):
    _, _, dweight, _, mean, *_ = check_step(*pair(dtype=layer_dtype), draw(dtype=dtype))
    assert dweight.dtype == mean.dtype == layer_dtype


@pytest.mark.parametrize("training", [True, False])
def test_frozen_parameters_and_a_constant_input(training):
    layer, reference = (module.train(training) for module in pair())
    check_step(layer, reference, draw(), x_needs_grad=False)
    check_step(layer.requires_grad_(False), reference.requires_grad_(False), draw())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    layer, reference = pair()
    for training in (True, False):
        with mode():
            x = draw()
            found = [layer.train(training)(x), *layer.buffers()]
            assert_close(found, [reference.train(training)(x.double()), *reference.buffers()])


def test_settings_may_change_between_steps(builds):
    layer, reference = pair()
    check_step(layer, reference, draw())
    builds.clear()
    for momentum in (0.3, 1.0, 0.0):
        layer.momentum = reference.momentum = momentum
        check_step(layer, reference, draw())
    assert not builds
    layer.track_running_stats = reference.track_running_stats = False
    check_step(layer, reference, draw())


def test_a_pruned_weight():
    layer, reference = pair()
    for module in (layer, reference):
        prune.l1_unstructured(module, "weight", 2)
    check_step(layer, reference, draw())


@pytest.mark.parametrize(
    "x",
    [
        torch.empty(3, 2 * C, 5, 2)[:, C:],
        torch.empty(3, 5, 2, 2 * C).permute(0, 3, 1, 2)[:, C:],
        torch.empty(3, C, 2, 5).transpose(2, 3),
        torch.empty(3, 7, C).transpose(1, 2),
    ],
    ids=["sliced", "sliced channels_last", "transposed", "transposed sequence"],
)
def test_a_view_gives_the_format_that_pytorch_gives(x):
    y, *_ = check_step(*pair(x.dim()), x.normal_())
    assert y.stride() == LAYERS[x.dim()](C)(x).stride()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_an_expanded_or_transposed_gradient(memory_format):
    layer, reference = pair()
    x = draw(memory_format=memory_format)
    for dy in (torch.randn(3, C, 1, 1).expand(SHAPE), torch.randn(2, 5, C, 3).permute(3, 2, 1, 0)):
        found = check_step(layer, reference, x, dy)[1:4]
        assert all(map(torch.equal, found, check_step(layer, reference, x, dy.contiguous())[1:4]))


def test_channels_last_survives_a_width_of_one():
    layer = pair()[0].eval()
    with torch.no_grad():
        y = layer(layer(draw((3, C, 5, 1), memory_format=torch.channels_last)))
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_an_empty_batch():
    layer, reference = pair()
    before = layer.running_var.clone()
    check_step(layer, reference, draw((0, C, 5, 2)))
    assert torch.equal(layer.running_var, before)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(1, C, 1, 1), ValueError, "Expected more than 1 value per channel"),
        (torch.ones(3, C, 5), ValueError, "expected 4D input"),
        (torch.ones(3, 5, 5, 2), te_ops.Error, r"weight must have shape \(5,\).*got \(4,\)"),
        (torch.ones(SHAPE, dtype=torch.int32), te_ops.Error, "x must be.*got int32"),
    ],
)
def test_bad_input_changes_nothing(x, error, message):
    layer, reference = pair()
    for _ in range(2):
        with pytest.raises(error, match=message):
            layer(x)
    assert_close(layer.buffers(), reference.buffers())


def test_one_value_per_channel_is_fine_in_eval():
    check_step(*(module.eval() for module in pair()), draw((1, C, 1, 1)))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_large_mean_leaves_the_variance_right(memory_format, path):
    x = (torch.randn(8, 8, 8, 4) + 1e4).contiguous(memory_format=memory_format)
    layer = accelerate(nn.BatchNorm2d(8, momentum=1.0))
    y = layer(x)
    expected = x.double().var((0, 2, 3))
    torch.testing.assert_close(layer.running_var.double(), expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(y.var((0, 2, 3), correction=0), torch.ones(8), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16}, {"affine": False, "track_running_stats": False}]
)
def test_float16_statistics_do_not_overflow(options, path):
    layer = accelerate(nn.BatchNorm1d(1, **options))
    assert layer(torch.tensor([[300.0], [-300.0]]).half()).tolist() == [[1], [-1]]
    if layer.track_running_stats:
        assert layer.running_var.item() == pytest.approx(0.9 + 0.1 * 180_000, rel=1e-3)


@pytest.mark.parametrize(("momentum", "mean", "variance"), [(0.1, 0.15, 0.95), (None, 1.5, 0.5)])
def test_skip_nonfinite_skips_the_whole_batch(momentum, mean, variance, path):
    layer = accelerate(nn.BatchNorm1d(2, momentum=momentum), skip_nonfinite=True)
    for bad in (torch.inf, torch.nan):
        y = layer(torch.tensor([[1, 5], [bad, 6]]))
        assert y[:, 0].isnan().all(), "a loss scaler must still see the overflow"
    assert [buffer.tolist() for buffer in layer.buffers()] == [[0, 0], [1, 1], 0]
    layer(torch.tensor([[1.0, 1], [2, 2]]))
    assert_close(layer.buffers(), map(torch.tensor, ([mean] * 2, [variance] * 2, 1)))


def test_by_default_an_inf_reaches_the_statistics():
    layer = accelerate(nn.BatchNorm1d(2))
    layer(torch.tensor([[1, 5], [torch.inf, 6]]))
    assert layer.running_var.isfinite().tolist() == [False, True]


def penalty_gradients(layer, x):
    x = x.requires_grad_()
    sources = [t for t in (x, *layer.parameters()) if t.requires_grad]
    first = torch.autograd.grad(layer(x).sin().sum(), sources, create_graph=True)
    return [*first, *torch.autograd.grad(sum(g.square().sum() for g in first), sources)]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("learns", [True, False])
def test_a_gradient_penalty_equals_pytorchs(training, learns):
    layer, reference = (m.train(training).requires_grad_(learns) for m in pair(dtype=torch.float64))
    x = draw(dtype=torch.float64)
    assert_close(penalty_gradients(layer, x), penalty_gradients(reference, x), torch.float64)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_batched_forward_mode_and_functional_derivatives():
    x = draw(dtype=torch.float64)

    def derivatives(layer):
        return [
            torch.autograd.functional.jacobian(layer, x, vectorize=True),
            torch.func.grad(lambda x: layer(x).sin().sum())(x),
            torch.func.jvp(layer, (x,), (x.cos(),))[1],
        ]

    assert_close(*(derivatives(m.eval()) for m in pair(dtype=torch.float64)), torch.float64)


def saved_bytes(layer, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
        layer(x)
    return sum(sizes)


@pytest.mark.parametrize("training", [True, False])
def test_saves_no_more_than_pytorch(training):
    x, stock = draw().requires_grad_(), nn.BatchNorm2d(C).train(training)
    assert x.nbytes <= saved_bytes(accelerate(copy.deepcopy(stock)), x) <= saved_bytes(stock, x)


def test_a_frozen_layer_does_not_save_its_input():
    x = draw().requires_grad_()
    assert saved_bytes(pair()[0].eval().requires_grad_(False), x) == 3 * C * 4


def test_a_functional_batch_norm_may_share_the_buffers(path):
    def results(layer, x):
        x = x.detach().requires_grad_()
        y = nn.functional.batch_norm(x, layer.running_mean, layer.running_var, training=True)
        for _ in range(2):  # The second call is checked in native code.
            y = layer(y.sin())
        return [*torch.autograd.grad(y.sin().sum(), x), *layer.buffers()]

    layer, reference = pair()
    x = draw()
    assert_close(results(layer, x), results(reference, x.double()))


def test_backward_uses_the_statistics_that_forward_used(path):
    layer, reference = pair()
    x, dy = draw().requires_grad_(), draw()
    expected = step(reference.eval(), x.double(), dy.double())[1:4]
    y = layer.eval()(x)
    layer.train()(draw())
    assert_close(torch.autograd.grad(y, [x, *layer.parameters()], dy), expected)


def test_statistics_that_want_a_gradient_are_refused_as_in_pytorch():
    for layer in pair():
        layer.eval().running_mean.requires_grad_()
        with pytest.raises(RuntimeError, match="not differentiable with respect to"):
            layer(draw(dtype=layer.weight.dtype))


def test_one_kernel_each_way_serves_every_batch_and_image_size(builds):
    layer, reference = pair()
    check_step(layer, reference, draw())
    builds.clear()
    for size in range(1, 13):
        check_step(layer, reference, draw((size, C, 14 - size, 1 + size % 3)))
    assert not builds


def test_activation_checkpointing_at_several_shapes():
    def gradient(module, inputs):
        outputs = [checkpoint(module, x, use_reentrant=False) for x in inputs]
        return torch.autograd.grad(sum(y.sin().sum() for y in outputs), module.weight)

    layer, reference = pair()
    inputs = [draw((2, C, 3, 3)).requires_grad_(), draw().requires_grad_()]
    assert_close(gradient(layer, inputs), gradient(reference, [x.double() for x in inputs]))
