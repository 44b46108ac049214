"""Blocks whose slices span several axes, and tiles that span several rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from tvm import topi

import te_ops
from examples.group_norm import group_norm
from te_ops._bench.op_cases import count_passes
from tests.targets import TARGETS, target_name


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def test_group_norm_and_its_gradient_each_make_one_pass():
    inputs, dy = (normal(5, 96, 23, 19), normal(96), normal(1, 96)[0]), normal(5, 96, 437)
    dy = dy.reshape(inputs[0].shape)
    forward, backward = group_norm.compile(*inputs), te_ops.vjp(group_norm).compile(*inputs, dy)
    assert count_passes(forward) == count_passes(backward) == 1

    x, gamma, beta = leaves = [
        torch.tensor(a, dtype=torch.float64).requires_grad_() for a in inputs
    ]
    y = F.group_norm(x, 32, gamma, beta)
    expected = y, *torch.autograd.grad(y, leaves, torch.tensor(dy).double())
    for found, due in zip((forward(*inputs), *backward(*inputs, dy)), expected, strict=True):
        assert_allclose(found, due.detach(), atol=1e-5 * due.abs().max().item())


def test_a_softmax_under_a_mask_that_the_heads_share_makes_one_pass():
    def attend(scores, mask):
        weights = topi.exp(scores + mask)
        return weights / weights.sum(-1, keepdims=True)

    scores, mask = normal(5, 7, 47, 101), normal(5, 1, 47, 101)
    kernel = te_ops.op(attend).compile(scores, mask)
    assert count_passes(kernel) == 1
    weights = np.exp((scores + mask).astype("float64"))
    assert_allclose(kernel(scores, mask), weights / weights.sum(-1, keepdims=True), rtol=3e-6)


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
@pytest.mark.parametrize("length", [16, 32])
def test_short_rows_share_a_tile(length, target):
    def function(x, library=topi):
        return x - x.max(1, keepdims=True), (x * x).sum(1), library.argmin(x, 1)

    x = np.random.default_rng(0).integers(-50, 50, (1031, length)).astype("float32")
    results = te_ops.op(lambda x: function(x)).compile(x, target=target)(x)
    for found, expected in zip(results, function(x, np), strict=True):
        assert_array_equal(found, expected)
