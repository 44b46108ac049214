"""The fake-quantise modules on their own, against PyTorch's to the bit."""

import pytest
import torch
from torch.ao import quantization as q
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.testing import assert_close

from te_ops.torch import accelerate, report, restore
from tests.torch.qat_models import SHAPE, C, step, twins

EXACT = {"rtol": 0, "atol": 0}
PER_CHANNEL = {"observer": q.MovingAveragePerChannelMinMaxObserver, "ch_axis": 1}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: q.FakeQuantize(qscheme=torch.per_tensor_symmetric),
        lambda: q.FakeQuantize(q.MinMaxObserver, 0, 15),
        lambda: q.FakeQuantize(**PER_CHANNEL),
        q.default_fused_per_channel_wt_fake_quant,
        q.default_fixed_qparams_range_neg1to1_fake_quant,
    ],
)
def test_outputs_gradients_and_buffers_are_exact(make):
    stock, ours = twins(make())
    assert "" in report(ours).replaced
    for spread, change in [
        (1, None),
        (3, None),
        (2, q.disable_observer),
        (4, q.disable_fake_quant),
    ]:
        for module in (stock, ours) if change else ():
            change(module)
        x = torch.randn(SHAPE) * spread
        assert_close(step(ours, x), step(stock, x), **EXACT)
        assert_close(ours.state_dict(), stock.state_dict(), **EXACT)


def test_an_observer_that_is_off_from_the_start_has_still_seen_nothing():
    stock, ours = twins(q.FakeQuantize(**PER_CHANNEL).apply(q.disable_fake_quant))
    x = torch.randn(SHAPE)
    assert torch.equal(ours.apply(q.disable_observer)(x), x)
    restore(ours).apply(q.enable_observer)(x)
    stock(x)
    assert_close(ours.state_dict(), stock.state_dict(), **EXACT)


@pytest.mark.parametrize(
    "options",
    [
        {"observer": q.MovingAverageMinMaxObserver, "use_grad_scaling": True},
        {"channel_len": C, "qscheme": torch.per_channel_symmetric, "dtype": torch.qint8}
        | {"quant_min": -8, "quant_max": 7, **PER_CHANNEL},
    ],
)
def test_the_learnable_module_observes_and_then_learns(options):
    stock, ours = twins(_LearnableFakeQuantize(**options))
    assert "" in report(ours).replaced
    for spread, mode in enumerate(["static_observation", "static_estimate", "param_learning"], 1):
        for module in stock, ours:
            getattr(module, f"enable_{mode}")()
        x = torch.randn(SHAPE) * spread
        (y, gradients), (expected, wanted) = step(ours, x), step(stock, x)
        assert_close((y, ours.state_dict()), (expected, stock.state_dict()), **EXACT)
        assert_close(gradients, wanted, rtol=1e-4, atol=1e-4)
    ours.scale.data.fill_(-1)
    ours(x)
    assert (ours.scale == ours.eps).all()


def test_skip_nonfinite_skips_a_batch_with_an_inf():
    module = accelerate(q.default_fused_act_fake_quant(), skip_nonfinite=True)
    observer = module.activation_post_process
    for batch in [1, torch.inf], [1.0, 2.0], [torch.nan, 5]:
        module(torch.tensor(batch))
    assert (observer.min_val, observer.max_val, module.scale) == (1, 2, torch.tensor(2 / 255))


def test_the_first_batch_may_come_in_inference_mode():
    stock, ours = twins(q.FakeQuantize(**PER_CHANNEL))
    x = torch.randn(SHAPE)
    with torch.inference_mode():
        ours(x)
    stock(x)
    assert_close(step(ours, 2 * x), step(stock, 2 * x), **EXACT)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: q.FakeQuantize(q.HistogramObserver), "no kernel for its HistogramObserver"),
        (q.default_embedding_fake_quant, "zero points are not integers"),
        (lambda: q.FakeQuantize(dtype=torch.qint32), "more than 24 bits"),
        (lambda: q.FakeQuantize().double(), "not float32"),
    ],
)
def test_other_kinds_are_left_alone_with_a_reason(make, reason):
    assert reason in report(accelerate(make())).left_alone[""]
