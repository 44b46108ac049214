"""The min/max quantiser with learnt ranges."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from te_ops import ops
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Case
from tests.ops.autograd import assert_matches_autograd
from tests.ops.ties import min_max_ties, random_ranges

INF, NAN = np.inf, np.nan
quantize = ops.fake_quant_with_min_max_vars_per_channel
gradient = ops.fake_quant_with_min_max_vars_per_channel_gradient

# At 2 bits the first channel has the grid −1, 0, 1, 2. The second is degenerate.
BOUNDS = np.array([[-1, 0], [2, 0]], np.float32)


def columns(*values):
    return np.array([values, values], np.float32).T.copy()


@pytest.mark.parametrize(("num_bits", "narrow_range"), [(8, False), (4, True)])
def test_exact_on_near_ties(num_bits, narrow_range):
    low, high = random_ranges(37)
    x = min_max_ties(low, high, 2**num_bits - 1 - narrow_range)
    grid = {"num_bits": num_bits, "narrow_range": narrow_range}
    record = RECORDS[quantize.__name__]
    expected = record.expected(Case(x, low, high, **grid))
    assert record.mismatch(quantize(x, low, high, **grid), expected) is None


def test_ties_go_up_and_far_values_clamp():
    y = quantize(columns(-0.5, 0.5, 1.5, -1e30, INF, NAN), *BOUNDS, num_bits=2)
    assert_array_equal(y.T, [[0, 1, 2, -1, 2, NAN], [0] * 6])


def test_both_ends_are_inside_and_nan_counts_nowhere():
    dy, x = columns(1, 2, 4, 8, 16), columns(-1.5, -1, 2, 2.5, NAN)
    dx, dmin, dmax = gradient(dy, x, *BOUNDS, num_bits=2)
    assert_array_equal(dx.T, [[0, 2, 4, 0, 0], [1, 2, 4, 8, 16]])
    assert_array_equal([dmin, dmax], [[1, 0], [8, 0]])


def test_an_infinite_gradient_reaches_only_its_own_output():
    dy, x = columns(INF, 2, 4, 8, 16), columns(-1.5, -1, 2, 2.5, NAN)
    dx, dmin, dmax = gradient(dy, x, *BOUNDS, num_bits=2)
    assert_array_equal(dx[:, 0], [0, 2, 4, 0, 0])
    assert_array_equal([dmin, dmax], [[INF, 0], [8, 0]])


def test_the_registered_gradient_is_that_of_a_clamp():
    def clamp_then_round(x, low, high):
        scale = ((high - low) / 7).detach()
        shift = (torch.round(low / scale) * scale - low).detach()
        clamped = x.clamp(low + shift, high + shift)
        return clamped + (torch.round(clamped / scale) * scale - clamped).detach()

    x = np.random.default_rng(0).normal(0, 4, (4, 9, 5))
    assert_matches_autograd(
        quantize, clamp_then_round, x, *random_ranges(5).astype(float), num_bits=3
    )
