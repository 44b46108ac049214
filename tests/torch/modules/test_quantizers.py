"""The min/max and abs-max modules, against the formulas in NumPy."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import te_ops
from te_ops.ops._quantize import reference as formula
from te_ops.torch import (
    FakeQuantAbsMax,
    FakeQuantChannelWiseAbsMax,
    FakeQuantMovingAverageAbsMax,
    FakeQuantWithMinMax,
)

SETTINGS = {"num_bits": 4, "narrow_range": True, "ema": True, "ema_decay": 0.75, "quant_delay": 1}
MODULES = {
    "min/max": lambda **more: FakeQuantWithMinMax(**SETTINGS, **more),
    "moving average": lambda **more: FakeQuantMovingAverageAbsMax(4, **more),
    "abs-max": lambda: FakeQuantAbsMax(4),
    "channel-wise": lambda: FakeQuantChannelWiseAbsMax(5, 4, quant_axis=1),
}
ROUNDING = {"bit_length": 4, "round_type": 1}


def batch(seed):
    return 3 * np.random.default_rng(seed).standard_normal((3, 5), "float32")


def forward_and_backward(module, x, dy):
    x = torch.tensor(x, requires_grad=True)
    y = module(x)
    y.backward(torch.tensor(dy))
    return y.detach().numpy(), x.grad.numpy()


def state_of(module):
    return {name: value.tolist() for name, value in module.state_dict().items()}


@pytest.mark.parametrize("channels", [None, 5])
def test_min_max_through_the_delay_and_into_eval(channels):
    module = FakeQuantWithMinMax(**SETTINGS, channels=channels, channel_axis=1, max_init=1.0)
    low, high = np.full(channels or 1, -6.0), np.full(channels or 1, 1.0)
    shared = {**SETTINGS, "channel_axis": channels and 1}
    for step, training in enumerate([True, True, True, False]):
        x, dy = batch(step), batch(9)
        y, low, high = formula.min_max(x, low, high, step, training=training, **shared)
        dx = formula.min_max_grad(dy, x, low, high, step, training=training, **shared)
        assert (step == 0) == np.array_equal(y, x) == np.array_equal(dx, dy)
        assert_array_equal(forward_and_backward(module.train(training), x, dy), (y, dx))
        assert_array_equal((module.min, module.max), (low, high))
    assert module.step == 3


def test_a_module_used_twice_masks_each_gradient_by_its_own_range_and_step():
    module = FakeQuantWithMinMax(**SETTINGS)
    x = torch.tensor(10 * batch(0), requires_grad=True)
    delayed, _ = module(x), module(x)
    delayed.sum().backward()
    assert x.grad.eq(1).all()


def test_abs_max_per_tensor_and_per_channel():
    x, dy = batch(0), batch(1)
    for name, axis in ("abs-max", None), ("channel-wise", 1):
        module = MODULES[name]()
        y, scale = formula.abs_max(x, quant_axis=axis, **ROUNDING)
        assert_array_equal(forward_and_backward(module, x, dy), (y, dy))
        assert_array_equal(module.scale, scale)


def test_the_moving_average_and_its_eval_mode():
    module, (scale, accum, state) = MODULES["moving average"](), (1, 0, 0)
    for step, training in enumerate([True, True, False]):
        x, dy = (step + 1) * batch(step), batch(9)
        y, scale, state, accum = formula.moving_average_abs_max(
            x, scale, accum, state, moving_rate=0.9, is_test=not training, **ROUNDING
        )
        assert_array_equal(forward_and_backward(module.train(training), x, dy), (y, dy))
        assert_array_equal((module.scale, module.accum, module.state), (scale, accum, state))


@pytest.mark.parametrize("name", MODULES)
def test_copies_carry_on_alike_and_eval_changes_nothing(name):
    module, loaded = MODULES[name](), MODULES[name]()
    first, second = torch.tensor(batch(0)), torch.tensor(batch(1))
    module(first)
    loaded.load_state_dict(module.state_dict())
    copies = loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    y, state = module(second), state_of(module)
    for other in copies:
        assert torch.equal(other(second), y) and state_of(other) == state
    module.eval()(first)
    assert state_of(module) == state


@pytest.mark.parametrize("name", MODULES)
def test_all_zeros(name):
    zeros, dy = np.zeros((3, 5), "float32"), batch(0)
    module = MODULES[name]()
    for _ in range(2):
        assert_array_equal(forward_and_backward(module, zeros, dy), (zeros, dy))


def test_values_far_beyond_int32_clamp_to_the_near_end():
    x = torch.tensor([1e30, -1e30, 3e9, -3e9, 0]).repeat(3, 1)
    for name, end in ("min/max", 6), ("moving average", 1):
        y = MODULES[name]().eval()(x)
        torch.testing.assert_close(y, end * x.sign())


@pytest.mark.parametrize("name", ["min/max", "moving average"])
def test_skip_nonfinite(name):
    plain, skipping, clean = MODULES[name](), MODULES[name](skip_nonfinite=True), MODULES[name]()
    good, bad = torch.tensor(batch(0)), torch.tensor(batch(1))
    bad[1, 1] = torch.inf
    for module, inputs in (plain, [bad, good]), (skipping, [bad, good]), (clean, [good]):
        for x in inputs:
            module(x)
    assert not all(buffer.isfinite().all() for buffer in plain.buffers())
    assert state_of(skipping) | {"step": 0} == state_of(clean) | {"step": 0}


def test_ranges_stay_float32_in_a_16_bit_model():
    module = FakeQuantWithMinMax(**SETTINGS, max_init=1.001).bfloat16()
    assert module.max.item() == np.float32(1.001)
    assert module(torch.tensor(batch(0)).bfloat16()).dtype == torch.bfloat16
    assert module.min.dtype == torch.float32 and module.double().min.dtype == torch.float64


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FakeQuantWithMinMax(1), "FakeQuantWithMinMax: num_bits"),
        (lambda: FakeQuantWithMinMax(min_init=2, max_init=1), "max_init"),
        (lambda: FakeQuantWithMinMax(channels=4)(torch.ones(3, 5)), r"shape \(3,\)"),
        (lambda: FakeQuantAbsMax(round_type=2), "round_type"),
        (lambda: FakeQuantMovingAverageAbsMax(moving_rate=2), "moving_rate"),
        (lambda: FakeQuantChannelWiseAbsMax(4, 4, quant_axis=1)(torch.ones(3, 5)), "4 channels"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(te_ops.Error, match=message):
        make()
