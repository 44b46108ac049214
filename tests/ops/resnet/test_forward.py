"""The fused ResNet-50 kernels: their conventions, and that together they train a residual block."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from te_ops import ops

EPS = 1e-5


def pixels(*values, dtype=np.float16):
    """One channel in NHWC."""
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def vector(value):
    return np.full(1, value, np.float32)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_the_kernels_add_up_to_a_residual_block(layout):
    random = np.random.default_rng(0)
    xa, xb, dy1, dy2 = random.normal(1, 2, (4, 3, 5, 5, 5))
    gamma_a, beta_a, gamma_b, beta_b = random.normal(size=(4, 5))
    count = 75

    def statistics(x):
        sum_x, sum_sq = ops.fused_bn_reduce(x, layout=layout)
        attributes = {
            "inv_count": 1 / count,
            "eps": EPS,
            "unbias": count / (count - 1),
            "rate": 0.1,
        }
        rstd, *deltas = ops.fused_bn_update(sum_x, sum_sq, np.ones(5), np.zeros(5), **attributes)
        return sum_x, rstd, 1 - deltas[0], -deltas[1]

    (sum_xa, rstd_a, *running_a), (sum_xb, rstd_b, *running_b) = statistics(xa), statistics(xb)
    y = ops.fused_bn_double_follow_relu(
        beta_a, gamma_a, rstd_a, sum_xa, xa, beta_b, gamma_b, rstd_b, sum_xb, xb, layout=layout
    )
    sum_dy, dot_a, dot_b = ops.fused_relu_grad_bn_double_update_grad(
        sum_xa, xa, sum_xb, xb, dy1, dy2, y, layout=layout
    )
    _, dgamma_a, _, var_eps_a = ops.fused_mul_div_rsqrt_mul_isfinite_red(dot_a, rstd_a)
    _, dgamma_b, _, var_eps_b = ops.fused_mul_div_rsqrt_mul_isfinite_red(dot_b, rstd_b)
    a, b = (
        (var_eps_a, dot_a, gamma_a, rstd_a, sum_xa, xa),
        (var_eps_b, sum_xb, xb, dot_b, gamma_b, rstd_b),
    )
    dxa, dxb = ops.fused_relu_grad_bn_double_reduce_grad(*a, sum_dy, *b, dy1, dy2, y, layout=layout)

    leaves = [
        torch.tensor(v, requires_grad=True) for v in (xa, gamma_a, beta_a, xb, gamma_b, beta_b)
    ]
    running = [torch.tensor(np.full(5, start)) for start in (1.0, 0.0, 1.0, 0.0)]
    axis = layout.index("C")

    def batch_norm(x, gamma, beta, variance, mean):
        normalised = torch.batch_norm(
            x.movedim(axis, 1), gamma, beta, mean, variance, True, 0.1, EPS, False
        )
        return normalised.movedim(1, axis)

    block = (batch_norm(*leaves[:3], *running[:2]) + batch_norm(*leaves[3:], *running[2:])).relu()
    expected = (
        block.detach(),
        *torch.autograd.grad(block, leaves, torch.tensor(dy1 + dy2)),
        *running,
    )
    actual = y, dxa, dgamma_a, sum_dy, dxb, dgamma_b, sum_dy, *running_a, *running_b
    for got, want in zip(actual, expected, strict=True):
        assert_allclose(got, want.numpy(), rtol=1e-9, atol=1e-11)


def test_sums_of_float16_are_float32():
    x = np.full((2, 200, 200, 1), 300, np.float16)
    assert_allclose(ops.fused_bn_reduce(x), [[2.4e7], [7.2e9]], rtol=5e-6)
    assert_allclose(ops.bn_beta_grad(x), [2.4e7], rtol=5e-6)
    # M = 80,000 is beyond float16 too. This sum_x stands for a mean of 100.
    assert_allclose(ops.bn_gamma_grad(x, x, vector(8e6)), [4.8e9], rtol=5e-6)


def test_a_variance_that_cancels_below_zero_is_clamped():
    sums = vector(1000), vector(999_999.8)
    rstd, delta_var, _ = ops.fused_bn_update(
        *sums, vector(1), vector(0), inv_count=1, eps=0.25, unbias=1, rate=0.5
    )
    assert (rstd, delta_var) == (2, 0.5)


def test_relu_passes_nan():
    y = ops.fused_bn_follow_relu(vector(0), vector(1), vector(1), vector(0), pixels(np.nan, -1, 2))
    assert_array_equal(y, pixels(np.nan, 0, 2))


def test_each_branch_is_rounded_before_the_two_are_added():
    # 2048 + 1 rounds back to 2048 in float16, so the 1 is lost.
    rest = vector(1), vector(1), vector(0)
    a, b = (vector(1), *rest, pixels(2048)), (vector(0), *rest, pixels(-2040))
    assert ops.fused_bn_double_follow_relu(*a, *b, out_dtype="float32") == 8
    assert ops.fused_bn_follow_relu_avgpool(pixels(-2040), *a, out_dtype="float32") == 8


def test_out_dtype_replaces_the_last_rounding():
    branch = vector(1), vector(1), vector(1), vector(0), pixels(2048)
    assert ops.fused_bn_follow_relu(*branch, out_dtype=np.float32) == 2049


def test_two_gradients_are_added_in_their_own_dtype():
    zero, one = vector(0), pixels(1)
    sums = ops.fused_relu_grad_bn_double_update_grad(zero, one, zero, one, pixels(2048), one, one)
    assert_array_equal(sums, [[2048]] * 3)


def test_every_mask_drops_y_equal_to_zero_even_for_an_infinite_gradient():
    dy, y, x = pixels(np.inf, 5, 3), pixels(0, np.nan, 1), pixels(1, 1, 2)
    zero, one, nothing = vector(0), vector(1), pixels(0, 0, 0)
    assert_array_equal(ops.fused_relu_grad(dy, nothing, y), pixels(0, 0, 3))
    assert ops.fused_relu_grad_bn_update_grad(zero, x, dy, y) == (6, 3)
    assert ops.fused_relu_grad_bn_double_update_grad(zero, x, zero, -x, dy, nothing, y) == (
        3,
        6,
        -6,
    )

    dx = ops.fused_relu_grad_bn_reduce_grad(one, zero, zero, one, one, zero, x, dy, y)
    a, b = (one, zero, one, one, zero, x), (one, zero, x, zero, one, one)
    both = ops.fused_relu_grad_bn_double_reduce_grad(*a, zero, *b, dy, nothing, y)
    assert_array_equal([dx, *both], [pixels(0, 0, 3)] * 3)


def test_the_finite_flag_covers_an_overflow_of_dgamma():
    assert ops.fused_mul_div_rsqrt_mul_isfinite_red(vector(3), vector(-2)) == (True, 6, 2, 0.25)
    assert not ops.fused_mul_div_rsqrt_mul_isfinite_red(vector(3e38), vector(2)).finite
