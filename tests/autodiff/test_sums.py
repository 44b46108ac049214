"""Derived gradients take few passes, and regrouping their sums costs no accuracy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te_ops
from examples.batch_norm import batch_norm
from te_ops import Spec, ops
from te_ops.lang import const, te, topi
from te_ops.testing import assert_close
from tests.autodiff.support import normal, passes, pullback
from tests.ops.autograd import assert_matches_autograd


@te_ops.op
def batch_norm_by_elements(x, gamma, beta):
    """The same maths in three `te.compute` stages, on a matrix."""
    rows, channels = map(int, x.shape)
    k, m = te.reduce_axis((0, rows)), te.reduce_axis((0, rows))
    mean = te.compute((channels,), lambda c: te.sum(x[k, c] / rows, axis=k))
    squares = te.compute((channels,), lambda c: te.sum(te.power(x[m, c] - mean[c], 2.0), axis=m))
    return te.compute(
        x.shape,
        lambda n, c: gamma[c] * (x[n, c] - mean[c]) * te.rsqrt(squares[c] / rows + 1e-5) + beta[c],
    )


def torch_batch_norm(x, gamma, beta):
    return F.batch_norm(x, None, None, gamma, beta, training=True)


@pytest.mark.parametrize(
    ("op", "shape"),
    [(batch_norm.bind(layout="NCHW"), (4, 3, 2, 5)), (batch_norm_by_elements, (7, 3))],
)
def test_batch_norm_agrees_with_pytorch(op, shape):
    assert_matches_autograd(op, torch_batch_norm, normal(*shape), normal(3), normal(3, seed=1))


@pytest.mark.parametrize(
    ("layout", "shape"), [("NHWC", (32, 56, 56, 256)), ("NCHW", (32, 256, 56, 56))]
)
def test_a_derived_batch_norm_gradient_takes_no_more_passes_than_the_catalogue(layout, shape):
    x, vector = Spec(shape, "float32"), Spec((256,), "float32")
    training = {"layout": layout, "is_training": True}
    forward = ops.batch_norm.bind(**training).compile(x, *[vector] * 4)
    backward = ops.batch_norm_grad.bind(**training).compile(x, x, *[vector] * 3)
    derived = te_ops.vjp(batch_norm).bind(layout=layout).compile(x, vector, vector, x)
    assert 0 < passes(derived) <= min(3, passes(forward) + passes(backward))
    assert "fallback" not in derived.explain()


def test_the_way_batch_norm_is_written_costs_no_pass():
    x, vector = Spec((100_000, 256), "float32"), Spec((256,), "float32")
    assert passes(te_ops.vjp(batch_norm_by_elements).compile(x, vector, vector, x)) <= 3


def test_a_large_mean_is_subtracted_before_any_sum():
    x, dy = (normal(4096, 1, 1, 2) + 3000).astype("float32"), normal(4096, 1, 1, 2, seed=1)
    vector = np.ones(2, "float32")
    (dgamma,) = te_ops.vjp(batch_norm, wrt=1)(x, vector, vector, dy.astype("float32"))
    terms = dy * (x - x.mean(0, dtype=float)) / x.std(0, dtype=float)
    assert_close(dgamma, terms.sum((0, 1, 2)), scale=np.abs(terms).sum((0, 1, 2)))


def test_a_factor_is_not_taken_out_of_an_empty_sum():
    x, vector = np.ones((0, 2)), np.full(2, np.inf)
    dx, dbias, dscale = pullback(lambda x, bias, scale: (x + bias) * scale, x, vector, vector, x)
    assert (dx.shape, dbias.tolist(), dscale.tolist()) == ((0, 2), [0, 0], [0, 0])


def test_many_consumers_of_one_broadcast():
    def network(x, w, tanh):
        for _ in range(5):
            x = x + tanh(x * w)
        return x

    op = te_ops.op(lambda x, w: network(x, w, topi.tanh))
    assert_matches_autograd(op, lambda x, w: network(x, w, torch.tanh), normal(4, 3), normal(3))


@pytest.mark.parametrize("relu", [ops.relu, lambda x: topi.nn.relu(x)], ids=["rule", "derived"])
def test_keeping_a_mask_through_the_sums_costs_no_pass(relu):
    """Two passes for the statistics, one for the masked sums and one for dx."""
    op = te_ops.op(lambda x, gamma, beta: relu(batch_norm_by_elements(topi.tanh(x), gamma, beta)))
    x, vector = Spec((100_000, 16), "float32"), Spec((16,), "float32")
    assert passes(te_ops.vjp(op).compile(x, vector, vector, x)) <= 4


def test_a_factor_is_not_taken_out_of_a_sum_that_a_rule_has_masked():
    x, scale = np.array([[-1.0, 1], [-2, 1]]), np.array([np.inf, 3])
    op = te_ops.op(lambda x, bias, scale: ops.relu((x + bias) * scale))
    (dbias,) = te_ops.vjp(op, wrt=1)(x, np.zeros(2), scale, np.ones((2, 2)))
    assert dbias.tolist() == [0, 6]


def test_a_bfloat16_layer_norm_of_many_rows_is_within_a_rounding_or_two_of_float64():
    @te_ops.op
    def layer_norm(x, gamma, beta):
        size = const(x.shape[1], x.dtype)
        centered = x - topi.sum(x, 1, keepdims=True) / size
        std = topi.sqrt(topi.sum(centered * centered, 1, keepdims=True) / size)
        return centered / std * gamma + beta

    shapes = (4096, 64), (64,), (64,), (4096, 64)
    *inputs, dy = (torch.tensor(normal(*s, seed=i)).bfloat16() for i, s in enumerate(shapes))
    wide = [x.double().requires_grad_() for x in inputs]
    true = torch.autograd.grad(F.layer_norm(wide[0], (64,), *wide[1:], eps=0), wide, dy.double())
    for found, expected in zip(te_ops.vjp(layer_norm)(*inputs, dy), true, strict=True):
        assert (found - expected).abs().max() < 2**-7 * expected.abs().max()
