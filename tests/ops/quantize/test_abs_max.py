"""The abs-max quantisers."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import te_ops
from te_ops import ops
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Case
from tests.ops.autograd import assert_matches_autograd
from tests.ops.ties import abs_max_ties, random_ranges

per_tensor = ops.fake_quantize_dequantize_abs_max
per_channel = ops.fake_channel_wise_quantize_dequantize_abs_max
averaged = ops.fake_quantize_dequantize_moving_average_abs_max


@pytest.mark.parametrize("round_type", [0, 1])
def test_exact_on_near_ties(round_type):
    x = abs_max_ties(random_ranges(37)[1], 127)
    attributes = {"quant_axis": 1, "round_type": round_type}
    record = RECORDS[per_channel.__name__]
    assert (
        record.mismatch(per_channel(x, **attributes), record.expected(Case(x, **attributes)))
        is None
    )


@pytest.mark.parametrize(
    ("round_type", "expected"), [(0, [0, 0, 2, 2, -2, 3, -4]), (1, [0, 1, 2, 3, -3, 3, -3])]
)
def test_the_round_types_differ_at_ties_and_below_the_range(round_type, expected):
    x = np.array([0.49999997, 0.5, 1.5, 2.5, -2.5, 1e30, -1e30], np.float32)
    result = averaged(x, 3.0, is_test=True, bit_length=3, round_type=round_type)
    assert_array_equal(result.y, expected)
    assert result[1:] == (3, None, None)


@pytest.mark.parametrize("round_type", [0, 1])
def test_all_zeros_give_zeros(round_type):
    y, scale = per_tensor(np.zeros(5, np.float32), round_type=round_type)
    assert_array_equal([*y, *scale], [0] * 6)


def test_all_zeros_have_a_finite_gradient():
    dy = np.arange(5, dtype=np.float32)
    assert_array_equal(te_ops.vjp(per_tensor)(np.zeros_like(dy), dy, None)[0], dy)


def test_the_average_is_unbiased_from_zero_and_ignores_in_scale():
    scale, state, accum = np.nan, np.zeros(1, np.float32), np.zeros(1, np.float32)
    for largest, expected in (2, [2, 1, 2]), (4, [5.8 / 1.9, 1.9, 5.8]):
        x = np.array([1, -largest], np.float32)
        _, *updated = averaged(x, scale, accum, state)
        assert_allclose(np.concatenate(updated), expected, rtol=1e-6)
        _, state, accum = updated


def passing(x, scale):
    """Round to 4 bits, with the slope of the identity even where x is clipped."""
    return x + (torch.round(x.clamp(-scale, scale) / scale * 7) * scale / 7 - x).detach()


def whole(x):
    scale = x.detach().abs().max().reshape(1)
    return passing(x, scale), scale


def by_row(x):
    scale = x.detach().abs().amax(1)
    return passing(x, scale[:, None]), scale


def moving(x, _, accum, state):
    state, accum = 0.9 * state.detach() + 1, 0.9 * accum.detach() + x.detach().abs().max()
    return passing(x, accum / state), accum / state, state, accum


@pytest.mark.parametrize(
    ("op", "formula", "state"),
    [(per_tensor, whole, []), (per_channel, by_row, []), (averaged, moving, [[1.0], [0.5], [9.0]])],
)
def test_the_registered_gradient_is_dy_with_no_mask(op, formula, state):
    x = np.random.default_rng(0).normal(size=(3, 20))
    assert_matches_autograd(op, formula, x, *map(np.array, state), bit_length=4)
