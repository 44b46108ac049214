import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import te_ops
from te_ops.torch import FoldedConv2d


@pytest.fixture
def pair():
    torch.manual_seed(0)
    conv, bn = nn.Conv2d(2, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4, momentum=0.25)
    for values in bn.weight, bn.bias, bn.running_mean, bn.running_var:
        nn.init.uniform_(values, 0.5, 1.5)
    return conv, bn


def images():
    return torch.randn(2, 2, 4, 4, requires_grad=True)


def test_unquantized_it_is_conv_and_batch_norm_before_and_after_the_freeze(pair):
    conv, bn = pair
    folded = FoldedConv2d.from_float(conv, bn, freeze_bn=2, weight_quantizer=nn.Identity())
    for step in range(4):
        x, dy = images(), torch.randn(2, 4, 4, 4)
        ours, theirs = folded(x), bn.train(step < 2)(conv(x))
        assert_close(ours, theirs)
        assert_close(
            torch.autograd.grad(ours, (x, folded.weight, folded.gamma, folded.beta), dy),
            torch.autograd.grad(theirs, (x, conv.weight, bn.weight, bn.bias), dy),
            rtol=1e-4,
            atol=1e-4,
        )
        assert_close(folded.running_mean + conv.bias, bn.running_mean)
        assert_close(folded.running_var, bn.running_var)
    assert folded.step == 4


def test_by_default_it_never_freezes(pair):
    conv, bn = pair
    folded, x = FoldedConv2d.from_float(conv, bn, weight_quantizer=nn.Identity()), images()
    folded.step.fill_(2**40)
    assert_close(folded(x), bn(conv(x)), rtol=1e-4, atol=1e-4)


def test_a_compiled_module_freezes_at_the_same_step(pair):
    eager, traced = (FoldedConv2d.from_float(*pair, freeze_bn=2) for _ in range(2))
    compiled = torch.compile(traced, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        x = images()
        ours, theirs = compiled(x), eager(x)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
    assert_close(traced.state_dict(), eager.state_dict())


def test_inference_uses_the_folded_weight_on_its_grid(pair):
    conv, bn = pair
    module, x = FoldedConv2d.from_float(conv, bn, freeze_bn=0), images()
    module(x)
    state = copy.deepcopy(module.state_dict())
    weight, bias = module.folded()
    exact = conv.weight * (bn.weight / (bn.running_var + bn.eps).sqrt()).view(4, 1, 1, 1)
    spacing = (exact.amax((1, 2, 3), True).relu() + (-exact).amax((1, 2, 3), True).relu()) / 255
    assert_close(weight / spacing, (weight / spacing).round(), rtol=0, atol=1e-3)
    assert ((weight - exact).abs() <= 0.501 * spacing).all()
    assert_close(module.eval()(x), F.conv2d(x, weight, bias, padding=1, groups=2))
    assert_close(module.state_dict(), state, rtol=0, atol=0)


def test_copies_carry_on_alike(pair):
    module, x = FoldedConv2d.from_float(*pair, freeze_bn=2), images()
    module(x)
    loaded = FoldedConv2d(2, 4, 3, padding=1, groups=2, momentum=0.25, freeze_bn=2)
    loaded.load_state_dict(module.state_dict())
    copies = loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    for _ in range(2):
        assert_close([other(x) for other in copies], [module(x)] * 3, rtol=0, atol=0)


def test_a_gamma_of_zero_stays_finite_and_learns(pair):
    nn.init.zeros_(pair[1].weight)
    module = FoldedConv2d.from_float(*pair, freeze_bn=2)
    y = module(images())
    y.backward(torch.randn_like(y))
    assert_close(y, module.beta.view(4, 1, 1).expand_as(y))
    assert all(buffer.isfinite().all() for buffer in module.buffers())
    assert module.gamma.grad.isfinite().all() and module.gamma.grad.all()


def test_bfloat16_autocast_trains_with_float32_state(pair):
    module, exact = (FoldedConv2d.from_float(*pair, freeze_bn=2) for _ in range(2))
    x, dy = images(), torch.randn(2, 4, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y = module(x)
    y.backward(dy.bfloat16())
    exact(x).backward(dy)
    assert y.dtype == torch.bfloat16
    assert_close(module.state_dict(), exact.state_dict(), rtol=0.02, atol=0.02)
    assert (module.weight.grad - exact.weight.grad).norm() < 0.05 * exact.weight.grad.norm()


def test_a_nan_weight_is_named_when_it_is_folded_for_inference():
    module = FoldedConv2d(2, 4, 3)
    module.weight.data[1, 1, 1, 1] = torch.nan
    with pytest.raises(te_ops.Error, match=r"FoldedConv2d\(2, 4, .*`weight` holds NaN"):
        module.folded()


def test_skip_nonfinite_leaves_the_statistics(pair):
    module, x = FoldedConv2d.from_float(*pair, freeze_bn=2, skip_nonfinite=True), images()
    assert not module(x * torch.inf).isfinite().any()
    assert torch.equal(module.running_var, pair[1].running_var)
    assert module(x).isfinite().all() and not torch.equal(module.running_var, pair[1].running_var)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FoldedConv2d(2, 4, 3, bias=True), "bias must be False"),
        (lambda: FoldedConv2d(2, 4, 3, freeze_bn=-1), "freeze_bn"),
        (lambda: FoldedConv2d(4, 4, 1)(torch.ones(4, 4, 4)), "4-D input"),
        (lambda: FoldedConv2d.from_float(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(3)), "4 channels"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(te_ops.Error, match=message):
        make()
