"""Each quantisation-aware layer against PyTorch's: outputs, gradients and state."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.intrinsic.qat import freeze_bn_stats
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx
from torch.testing import assert_close

import te_ops
from te_ops.torch import accelerate, report
from te_ops.torch._quantization import product
from tests.torch.qat_models import (
    SHAPE,
    C,
    assert_same_output,
    assert_same_steps,
    conv,
    layer,
    network,
    prepare,
    step,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range|padding='same')")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


LAYERS = {
    "ConvBnReLU2d": lambda: (SHAPE, conv(padding_mode="reflect"), nn.BatchNorm2d(C), nn.ReLU()),
    "ConvBn1d": lambda: ((3, C, 40), nn.Conv1d(C, C, 2, 2), nn.BatchNorm1d(C, momentum=None)),
    "ConvBnReLU3d": lambda: (
        (2, C, 3, 3, 4),
        *(nn.Conv3d(C, C, 2, padding=1, groups=2), nn.BatchNorm3d(C), nn.ReLU()),
    ),
    "ConvReLU2d": lambda: (SHAPE, conv(bias=True, padding="same"), nn.ReLU()),
    "Conv2d": lambda: (SHAPE, nn.Conv2d(C, C, (2, 3), padding="same", dilation=(1, 2))),
    "LinearReLU": lambda: (SHAPE, nn.Linear(6, 6), nn.ReLU()),
    "Linear": lambda: (SHAPE, nn.Linear(6, 6, bias=False)),
    "LinearBn1d": lambda: ((9, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_matches_pytorchs(kind):
    shape, *parts = LAYERS[kind]()
    stock, ours = twins(layer(*parts))
    assert report(ours).replaced["0"] == kind
    with torch.profiler.profile() as profile:
        step(ours, x := torch.randn(shape))
    step(stock, x)
    called = {event.name for event in profile.events()}
    assert "_QuantizedProductBackward" in called
    assert not [name for name in called if "fake_quant" in name or "batch_norm" in name]
    assert_same_steps(stock, ours, shape)


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("backend", ["x86", "fbgemm", "qnnpack", "onednn"])
def test_the_default_qconfigs(backend, version):
    stock, ours = twins(layer(qconfig=(backend, version)))
    assert {"0", "0.weight_fake_quant", "0.activation_post_process"} <= report(ours).replaced.keys()
    assert_same_steps(stock, ours)


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("switch", ["observer", "fake_quant"])
def test_switches_work_from_the_start(switch, version):
    stock, ours = twins(layer(qconfig=("qnnpack", version)))
    for action in "disable", "enable", "disable":
        for model in stock, ours:
            model.apply(getattr(quantization, f"{action}_{switch}"))
        assert_same_steps(stock, ours)


@pytest.mark.parametrize("change", [freeze_bn_stats, nn.Module.eval])
def test_running_statistics_in_use(change):
    stock, ours = twins(layer(conv(bias=True), nn.BatchNorm2d(C), nn.ReLU()))
    for model in stock, ours:
        for module in model.modules():
            change(module)
    assert_same_steps(stock, ours)
    assert ours[0].bn.num_batches_tracked == 0


def test_channels_last_stays_so():
    stock, ours = twins(layer().to(memory_format=torch.channels_last))
    assert_same_steps(stock, ours, form=lambda x: x.to(memory_format=torch.channels_last))
    y, gradients = step(ours, torch.randn(SHAPE).to(memory_format=torch.channels_last))
    for tensor in y, gradients["x"], gradients["0.weight"]:
        assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("parts", [(), (conv(), nn.ReLU())], ids=["ConvBnReLU", "ConvReLU"])
@pytest.mark.parametrize(
    "dy", [torch.full((), 0.5).expand(SHAPE), torch.arange(360.0).reshape(3, C, 6, 5).cos().mT]
)
def test_an_expanded_or_transposed_gradient(parts, dy):
    x = torch.randn(SHAPE)
    first, second = map(accelerate, twins(layer(*parts)))
    assert_close(step(first, x, dy), step(second, x, dy.contiguous()), rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_gradient_penalty_equals_pytorchs(frozen):
    x, results = torch.randn(SHAPE, requires_grad=True), []
    for model in twins(layer(conv(bias=frozen), nn.BatchNorm2d(C), nn.ReLU())):
        if frozen:
            model.apply(freeze_bn_stats)
        inputs = [x, *model.parameters()]
        first = torch.autograd.grad(model(x).sin().sum(), inputs, create_graph=True)
        penalty = sum(gradient.square().mean() for gradient in first)
        results.append((first, torch.autograd.grad(penalty, inputs)))
    assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("hooked", ["bn", "weight_fake_quant", "activation_post_process"])
def test_a_part_with_a_hook_is_called(hooked):
    stock, ours = twins(layer())
    seen = []
    for model in stock, ours:
        getattr(model[0], hooked).register_forward_hook(lambda _, x, y: seen.append(x[0].detach()))
    assert_same_steps(stock, ours, steps=1)
    expected, found = seen
    assert_close(found, expected)


@pytest.mark.parametrize("in_front", [False, True])
def test_the_layers_own_hooks_see_what_they_saw(in_front):
    model, seen = layer(), []
    model[0].register_forward_hook(lambda _, x, y: seen.append(y.detach()), prepend=in_front)
    assert_same_steps(*twins(model), steps=1)
    assert_same_output(*seen)
    assert (len(seen[1].unique()) > 128) == in_front


class Joined(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.functional, self.join = FloatFunctional(), join
        self.other = nn.Parameter(torch.randn(SHAPE))

    def forward(self, x):
        return self.join(self.functional, x, self.other)


@pytest.mark.parametrize(
    "join",
    [
        lambda f, x, y: f.add(x, y),
        lambda f, x, y: f.add_relu(x, y),
        lambda f, x, y: f.add_relu(x, y[0]),
        lambda f, x, y: f.add(x, 1.5) + f.add(y, y),
        lambda f, x, y: f.mul(x, y),
        lambda f, x, y: f.cat([x[:1], y[1:]]),
    ],
)
def test_float_functional_is_exact(join):
    stock, ours = twins(prepare(Joined(join)))
    assert "functional" in report(ours).replaced
    for spread in 1, 3:
        x = torch.randn(SHAPE) * spread
        assert_close(step(ours, x), step(stock, x), rtol=0, atol=0)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_zero_gamma_trains_as_in_a_float_model(hooked):
    model, x = layer(conv(), nn.BatchNorm2d(C)), torch.randn(SHAPE)
    model[0].bn.weight.data[1] = 0
    plain = nn.Sequential(conv(), nn.BatchNorm2d(C))
    plain[0].weight.data.copy_(model[0].weight)
    plain[1].load_state_dict(model[0].bn.state_dict())
    stock, ours = twins(model)
    if hooked:
        ours[0].weight_fake_quant.register_forward_hook(lambda *_: None)
        ours[0].bn.register_forward_hook(lambda *_: None)

    y, gradients = step(ours, x)
    expected, wanted = step(plain, x)
    assert step(stock, x)[0].isnan().any() or stock[0].bn.running_var.isnan().any()
    assert all(value.isfinite().all() for value in (y, *gradients.values(), *ours.buffers()))
    assert_close(y[:, 1], expected[:, 1], rtol=0, atol=ours[0].activation_post_process.scale.item())
    assert_close(gradients["0.bn.weight"][1], wanted["1.weight"][1])
    assert_close(ours[0].bn.running_var[1], plain[1].running_var[1])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight", torch.nan, "weight holds NaN"),
        ("weight", torch.inf, "weight holds inf"),
        ("bn.running_var", torch.nan, "bn.running_var holds NaN"),
    ],
)
def test_a_nonfinite_weight_is_named_and_harms_no_range(name, value, message):
    model, x = accelerate(layer()), torch.randn(SHAPE)
    model(x)
    model[0].state_dict()[name].view(-1)[1] = value
    with pytest.raises(te_ops.Error, match=f"layer '0' cannot be quantised: its {message}"):
        model(x)
    assert all(buffer.isfinite().all() for buffer in model[0].weight_fake_quant.buffers())


def test_bfloat16_autocast_trains_with_float32_ranges():
    exact, ours = twins(layer())
    x = torch.randn(SHAPE)
    with torch.autocast("cpu", torch.bfloat16):
        y, gradients = step(ours, x)
    expected, wanted = step(exact, x)
    assert y.dtype == torch.bfloat16
    assert_close(y.float(), expected, rtol=0, atol=0.1)
    for name, gradient in gradients.items():
        assert gradient.dtype == torch.float32
        assert (gradient - wanted[name]).norm() < 0.2 * wanted[name].norm()
    assert_close(ours.state_dict(), exact.state_dict(), rtol=0.02, atol=0.01)


def test_skip_nonfinite_leaves_statistics_and_ranges_alone():
    stock, ours = twins(layer(), skip_nonfinite=True)
    x = torch.randn(SHAPE)
    ours(x.index_fill(0, torch.tensor(0), torch.inf))
    assert_close(ours[0].bn.state_dict(), stock[0].bn.state_dict(), rtol=0, atol=0)
    assert_same_output(ours(x), stock(x))
    assert_close(ours.state_dict(), stock.state_dict())


def test_a_batch_of_one_value_is_refused_as_pytorch_does():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        accelerate(layer())(torch.randn(1, C, 1, 1))


def test_an_input_with_no_batch_axis_gets_one_as_in_pytorch():
    """With as many positions as channels, BatchNorm1d would take the wrong axis in silence."""
    stock, ours = twins(layer(nn.Conv1d(C, C, 1), nn.BatchNorm1d(C)))
    assert_same_steps(stock, ours, (C, C), steps=1)


@pytest.mark.parametrize("keep_ratio", [0, 1000], ids=["kept", "rounded again"])
def test_large_weights_take_turns_in_scratch_memory(keep_ratio, monkeypatch):
    monkeypatch.setattr(product, "_FEW_WEIGHTS", 0)
    monkeypatch.setattr(product, "_KEEP_RATIO", keep_ratio)
    monkeypatch.setattr(product, "_scratch", scratch := product._Scratch())
    stock, ours = twins(network())
    x = torch.randn(SHAPE)
    with torch.inference_mode():
        assert_same_output(ours(x), stock(x))
    assert_same_steps(*twins(network()))
    assert scratch.memory.nbytes() == ours.body[0].weight.nbytes


def test_skip_nonfinite_skips_every_channel_of_an_observer():
    quantizer = accelerate(
        quantization.default_per_channel_weight_fake_quant(), skip_nonfinite=True
    )
    x = torch.randn(C, 6)
    quantizer(x)
    before = copy.deepcopy(quantizer.state_dict())
    quantizer((3 * x).index_fill(0, torch.tensor(1), torch.inf))
    assert_close(quantizer.state_dict(), before, rtol=0, atol=0)


def test_a_graph_from_prepare_qat_fx_trains_and_converts():
    x, mapping = torch.randn(SHAPE), quantization.get_default_qat_qconfig_mapping("x86")
    plain = nn.Sequential(conv(), nn.BatchNorm2d(C), nn.ReLU())
    stock, ours = twins(quantize_fx.prepare_qat_fx(plain, mapping, (x,)))
    assert_same_steps(stock, ours, steps=1)
    stock.load_state_dict(ours.state_dict())
    assert torch.equal(*(quantize_fx.convert_fx(model.eval())(x) for model in (stock, ours)))


def test_a_functional_batch_norm_may_share_the_buffers():
    def gradient(model):
        x, bn = inputs.clone().requires_grad_(), model[0].bn
        y = nn.functional.batch_norm(x, bn.running_mean, bn.running_var, training=True)
        return torch.autograd.grad((y.sin() + model(x) + model(x)).sum(), x)

    inputs = torch.randn(SHAPE)
    assert_close(*map(gradient, twins(layer())), rtol=1e-4, atol=2e-4)
