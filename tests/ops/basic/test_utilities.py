"""fused_is_finite, fused_l2loss_grad and fused_pad."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import te_ops
from te_ops import ops
from tests.ops.autograd import assert_matches_autograd


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_element_is_found_anywhere(bad):
    x = np.full(100_003, np.finfo(np.float32).max)
    assert ops.fused_is_finite(x)
    for position in (0, 17, 50_000, -1):
        spoilt = x.copy()
        spoilt[position] = bad
        assert not ops.fused_is_finite(spoilt)


def test_weight_decay_is_plain_elementwise_in_float32():
    grad = np.arange(24, dtype=np.float16).reshape(1, 2, 3, 4)
    result = ops.fused_l2loss_grad(grad, np.full(grad.shape, 100, np.float32))
    assert result.dtype == np.float32
    assert_allclose(result, grad.astype(float) + 0.004, rtol=1e-6)


def test_weight_decay_gradients():
    grad, weight = np.random.default_rng(0).normal(size=(2, 3, 5))
    assert_matches_autograd(
        ops.fused_l2loss_grad, lambda g, w: g + 0.3 * w, grad, weight, decay=0.3
    )


def test_pad_rounds_and_pads_in_the_order_of_the_axes():
    x = np.array([[2049, 1e6]], np.float32)
    y = ops.fused_pad(x, pad_before=(1, 0), pad_after=(0, 1), pad_value=7)
    assert_array_equal(y, np.array([[7, 7, 7], [2048, np.inf, 7]], np.float16), strict=True)


def test_the_gradient_of_pad_is_a_slice_and_its_gradient_a_pad():
    backward = te_ops.vjp(ops.fused_pad.bind(pad_before=(1, 0), pad_after=(0, 2), pad_value=7))
    x, dy = np.ones((2, 3), np.float32), np.arange(15, dtype=np.float16).reshape(3, 5)
    assert_array_equal(backward(x, dy)[0], dy[1:, :3].astype(np.float32), strict=True)
    ddx, ddy = te_ops.vjp(backward)(x, dy, x)
    assert not ddx.any()
    assert_array_equal(ddy, np.pad(x, [(1, 0), (0, 2)]))
