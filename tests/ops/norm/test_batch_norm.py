import numpy as np
import pytest
import torch

import te_ops
import te_ops.testing
from te_ops import ops
from tests.ops.autograd import assert_matches_autograd
from tests.ops.batches import LAYOUTS, Batch, torch_batch_norm, vector

CLOSE = {"rtol": 1e-5, "atol": 1e-6}


def train(x, layout="NCHW", *, beta=0.0, **attributes):
    """Training batch norm with gamma = 1, from fresh running statistics."""
    ones = np.ones(x.shape[1 if layout == "NCHW" else -1], "float32")
    return ops.batch_norm(
        x, ones, ones * beta, ones * 0, ones, layout=layout, is_training=True, **attributes
    )


def test_momentum_weights_the_batch_and_only_the_running_variance_is_unbiased():
    result = train(np.float32([[0], [2], [4], [6]]))
    np.testing.assert_allclose(result.batch_mean, [3], **CLOSE)
    np.testing.assert_allclose(result.batch_variance, [5], **CLOSE)
    np.testing.assert_allclose(result.new_mean, [0.3], **CLOSE)
    np.testing.assert_allclose(result.new_variance, [0.9 + 0.1 * 20 / 3], **CLOSE)


def test_a_single_element_per_channel_has_no_unbiasing_factor():
    result = train(np.float32([[5, -7]]), beta=0.25)
    assert result.y.tolist() == [[0.25, 0.25]]
    np.testing.assert_allclose(result.new_variance, [0.9, 0.9], **CLOSE)


def test_inference_is_the_default_and_returns_the_running_statistics():
    gamma, beta, mean, variance = vector(2), vector(1), vector(3), vector(4)
    y, *statistics = ops.batch_norm(np.float32([[7], [1]]), gamma, beta, mean, variance, epsilon=0)
    assert y.tolist() == [[5], [-1]]
    assert [s.tolist() for s in statistics] == [[3], [4], [3], [4]]


def test_inference_takes_an_empty_batch():
    y, *_ = ops.batch_norm(np.empty((0, 1), "float32"), *map(vector, (2, 1, 3, 4)))
    assert y.shape == (0, 1)


def test_float16_statistics_are_float32():
    result = train(np.float16([[300], [-300]]))
    assert result.y.dtype == np.float16
    assert result.y.tolist() == [[1], [-1]]
    assert result.batch_variance.tolist() == [90000]


def test_more_float16_elements_than_float16_can_count():
    x = np.resize(np.float16([1, 3]), (2, 1, 200, 200))
    result = train(x)
    np.testing.assert_allclose([result.batch_mean, result.batch_variance], [[2], [1]], **CLOSE)


def test_an_infinite_element_gives_an_infinite_mean():
    result = train(np.float32([[np.inf], [np.inf], [np.inf], [1]]))
    assert result.batch_mean.tolist() == [np.inf]
    assert np.isnan(result.batch_variance).all()


def test_running_statistics_update_in_place():
    batch = Batch("NHWC")
    forward = ops.batch_norm.bind(layout="NHWC", is_training=True)
    expected = forward(*batch.forward)
    result = forward(*batch.forward, out=(None, batch.mean, batch.variance, None, None))
    np.testing.assert_array_equal(result.y, expected.y)
    np.testing.assert_array_equal(batch.mean, expected.new_mean)
    np.testing.assert_array_equal(batch.variance, expected.new_variance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_agrees_with_pytorchs_own_batch_norm(layout):
    batch = Batch(layout, dtype="float64")
    x, gamma, beta, mean, variance = map(torch.tensor, batch.forward)
    y = torch.nn.functional.batch_norm(
        x.movedim(batch.axis, 1), mean, variance, gamma, beta, training=True
    )
    result = ops.fused_batch_norm(*batch.forward, layout=layout, mode=1)
    for got, want in zip(result[:3], (y.movedim(1, batch.axis), mean, variance), strict=True):
        np.testing.assert_allclose(got, want.numpy(), rtol=1e-10)


@pytest.mark.parametrize(
    ("layout", "is_training"), [("NCHW", True), ("NHWC", True), ("NCHW", False)]
)
def test_gradients_match_autograd(layout, is_training):
    """At second order this goes through the saved statistics, so their cotangents must count."""
    batch = Batch(layout, dtype="float64")
    assert_matches_autograd(
        ops.batch_norm,
        torch_batch_norm(batch.axis, is_training, epsilon=0.01),
        *batch.forward,
        layout=layout,
        is_training=is_training,
        epsilon=0.01,
    )


def test_the_fused_name_has_the_same_gradients():
    batch = Batch("NCHW", shape=(6, 3), dtype="float64")
    assert_matches_autograd(ops.fused_batch_norm, torch_batch_norm(1, True), *batch.forward)


@pytest.mark.parametrize(
    "op", [ops.batch_norm_grad, ops.fused_batch_norm_grad], ids=["inference", "training"]
)
def test_gradients_of_the_gradient_op_match_autograd(op):
    def formula(dy, x, gamma, mean, variance):
        r = (variance + 1e-5).rsqrt()
        x_hat = (x - mean) * r
        dgamma, dbeta = (dy * x_hat).sum(0), dy.sum(0)
        if op is ops.fused_batch_norm_grad:
            dy = dy - (dbeta + x_hat * dgamma) / len(x)
        return dy * gamma * r, dgamma, dbeta

    assert_matches_autograd(op, formula, *Batch("NCHW", shape=(6, 3), dtype="float64").backward)


def test_the_batch_statistics_alone_carry_gradient_and_the_running_ones_none():
    inputs = np.float32([[0], [2], [4], [6]]), *map(vector, (1, 0, 0, 1))
    backward = te_ops.vjp(ops.batch_norm.bind(is_training=True))
    dx, *others = backward(*inputs, None, vector(100), vector(100), vector(4), vector(2))
    assert dx.ravel().tolist() == [-2, 0, 2, 4]
    assert not np.any(others)


def test_a_float16_gradient_keeps_float32_vectors():
    batch = Batch("NHWC", dtype="float16")
    forward = ops.batch_norm.bind(layout="NHWC", is_training=True)
    saved = forward(*batch.forward)[3:]
    expected = ops.fused_batch_norm_grad(batch.dy, batch.x, batch.gamma, *saved, layout="NHWC")
    gradients = te_ops.vjp(forward, wrt=(0, 1, 2))(*batch.forward, batch.dy, *[None] * 4)
    assert [g.dtype for g in gradients] == [np.float16, np.float32, np.float32]
    te_ops.testing.assert_close(gradients, tuple(expected))
