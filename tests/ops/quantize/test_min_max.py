"""The min/max quantisers that track their range."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import te_ops
from te_ops import ops
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Case
from tests.ops.autograd import assert_matches_autograd
from tests.ops.ties import min_max_ties, random_ranges

INF, NAN = np.inf, np.nan
quantize, gradient = ops.fake_quant_with_min_max, ops.fake_quant_with_min_max_grad
per_channel = ops.fake_quant_with_min_max_per_channel


def f32(*values):
    return np.array(values, np.float32)


def grid_ends(low, high, **attributes):
    return quantize(f32(-INF, INF), low, high, 0, training=False, **attributes).y


@pytest.mark.parametrize(("num_bits", "narrow_range"), [(8, False), (4, True)])
def test_exact_on_near_ties(num_bits, narrow_range):
    low, high = random_ranges(37)
    x = min_max_ties(low, high, 2**num_bits - 1 - narrow_range)
    grid = {"num_bits": num_bits, "narrow_range": narrow_range}
    case = Case(x, low, high, 0, channel_axis=1, training=False, **grid)
    record = RECORDS[per_channel.__name__]
    expected = record.expected(case)
    assert record.mismatch(per_channel(*case.inputs, **case.attributes), expected) is None

    # The inputs are sharp enough to tell float32 from more accurate arithmetic.
    widened = record.expected(Case(x.astype(np.float64), *case.inputs[1:], **case.attributes))
    assert (abs(widened[0] - expected[0]) > (high - low) / 2**num_bits / 2).sum() > 100


def test_zero_stays_exactly_zero():
    low, high = random_ranges(1000)
    assert not per_channel(np.zeros(1000, np.float32), low, high, 0, training=False).y.any()


def test_a_range_that_excludes_zero_is_shifted():
    assert_allclose(grid_ends(1.0, 3.0), [0, 2], rtol=1e-6)
    assert_allclose(grid_ends(-3.0, -1.0), [-2, 0], rtol=1e-6)


def test_the_zero_point_rounds_away_and_not_by_adding_a_half():
    # s = 1, so the zero point is −min before rounding.
    below_half = float(np.nextafter(np.float32(0.5), np.float32(0)))
    assert_array_equal(grid_ends(-below_half, 254.5), [0, 255])
    assert_array_equal(grid_ends(-0.5, 254.5), [-1, 254])
    assert_array_equal(grid_ends(-2.5, 252.5), [-3, 252])


def test_symmetric_mirrors_the_larger_bound():
    low, high = grid_ends(-0.5, 2.0, symmetric=True, narrow_range=True)
    assert low == -high == pytest.approx(-2)


@pytest.mark.parametrize(("bound", "zero_point"), [(1.0, 127), (6.0, 128)])
def test_symmetric_without_narrow_range_lets_float32_break_the_tie(bound, zero_point):
    step = np.float32(2 * bound) / np.float32(255)
    assert_array_equal(
        grid_ends(-bound, bound, symmetric=True), f32(-zero_point, 255 - zero_point) * step
    )


def test_nan_passes_unless_the_range_is_degenerate():
    assert np.isnan(quantize(f32(NAN, 1), -1.0, 1.0, 0, training=False).y[0])
    assert_array_equal(quantize(f32(NAN, 1), 0.0, 0.0, 0, training=False).y, [0, 0])
    assert_array_equal(quantize(f32(0, 0), 0.0, 0.0, 0).y, [0, 0])


def test_the_new_range_always_contains_zero():
    y, low, high = quantize(f32(1, 3), -5.0, 5.0, 0)
    assert (low, high) == (0, 3)
    assert_allclose(y, [1, 3], rtol=1e-6)

    x = np.stack([f32(1, 3), f32(-3, -1)])
    _, low, high = per_channel(x, f32(1, -3), f32(3, -1), 0, ema=True, ema_decay=0.5)
    assert_array_equal([low, high], [[0, -3], [3, 0]])


def test_ema_decay_weights_the_history():
    _, low, high = quantize(f32(-101, 11), -1.0, 1.0, 0, ema=True)
    assert_allclose([low, high], [[-1.1], [1.01]], rtol=1e-5)


def test_the_delay_leaves_x_alone_but_updates_the_range():
    x = f32(-1, 0.3, 2)
    attributes = {"num_bits": 2, "quant_delay": 3}
    for step, y in (2, x), (3, f32(-1, 0, 2)):
        result = quantize(x, 0.0, 0.0, step, **attributes)
        assert_array_equal(np.concatenate(result), [*y, -1, 2])
    assert_array_equal(gradient(x, x * 9, -1.0, 2.0, 2, **attributes), x)
    assert_array_equal(gradient(x, x * 9, -1.0, 2.0, 3, **attributes), [0, 0, 0])


def test_the_longest_delay():
    x = f32(-1, 0.3, 2)
    y, _, _ = quantize(x, 0.0, 0.0, np.int64(2**63 - 2), num_bits=2, quant_delay=2**63 - 1)
    assert_array_equal(y, x)


def test_inference_ignores_the_delay_and_keeps_the_bounds():
    y, low, high = quantize(f32(0.3, 9), 1.0, 4.0, 0, num_bits=2, quant_delay=3, training=False)
    assert_array_equal([*y, *low, *high], [0, 3, 1, 4])


def test_the_range_updates_in_place():
    low, high = f32(-1), f32(1)
    y, _, _ = quantize(
        f32(-1, 0.3, 3), low, high, 0, num_bits=2, ema=True, ema_decay=0.5, out=(None, low, high)
    )
    assert_array_equal([*y, *low, *high], [-1, 0, 2, -1, 2])


def test_the_mask_is_the_forward_range():
    x = f32(-1.03, -1, -0.97, 1, 1.03)
    dx = gradient(np.ones_like(x), x, -1.0, 1.0, 0, num_bits=4, narrow_range=True)
    assert_array_equal(dx, [0, 1, 1, 1, 0])


def test_the_mask_selects_and_a_degenerate_range_passes_everything():
    dy, x = f32(INF, 2, 3), f32(5, NAN, 0)
    assert_array_equal(gradient(dy, x, -1.0, 1.0, 0), [0, 0, 3])
    assert_array_equal(gradient(dy, x, 0.0, 0.0, 0), dy)


def straight_through(x, low, high, step):
    """2 bits with ema_decay 0.75, a range for each row. Only x inside the new range has a slope."""
    seen = x.detach().reshape(len(low), -1)
    low = (0.25 * seen.amin(1) + 0.75 * low.detach()).clamp(max=0)
    high = (0.25 * seen.amax(1) + 0.75 * high.detach()).clamp(min=0)
    scale = ((high - low) / 3)[:, None]
    first = torch.round(low[:, None] / scale)
    clamped = x.reshape(seen.shape).clamp(first * scale, (first + 3) * scale)
    y = clamped + (torch.round(clamped / scale) * scale - clamped).detach()
    return y.reshape(x.shape), low, high


@pytest.mark.parametrize(("op", "ranges"), [(quantize, 1), (per_channel, 3)])
def test_the_registered_gradient_masks_by_the_updated_range(op, ranges):
    x = np.random.default_rng(0).normal(0, 2, (3, 40))
    state = np.full(ranges, -0.2), np.full(ranges, 0.4), np.zeros(1, np.int32)
    assert_matches_autograd(op, straight_through, x, *state, num_bits=2, ema=True, ema_decay=0.75)


def test_the_registered_gradient_shares_the_delay():
    x, dy = f32(-9, 0, 9), f32(1, 2, 3)
    backward = te_ops.vjp(quantize, wrt=[0]).bind(ema=True, quant_delay=1)
    for step, dx in (0, dy), (1, [0, 2, 0]):
        assert_array_equal(backward(x, f32(-1), f32(1), step, dy, None, None)[0], dx)
