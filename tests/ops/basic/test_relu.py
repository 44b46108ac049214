import numpy as np
import torch

import te_ops
from te_ops import ops
from tests.ops.autograd import assert_matches_autograd

inf, nan = np.inf, np.nan
X = np.float32([-inf, -1, -0.0, 0, nan, 1e-45, 2, inf])


def test_nan_propagates():
    np.testing.assert_array_equal(ops.relu(X), np.float32([0, 0, 0, 0, nan, 1e-45, 2, inf]))


def test_the_gradient_is_zero_at_zero_and_nan_whatever_comes_in():
    dy, expected = np.full_like(X, inf), [0] * 5 + [inf] * 3
    assert ops.relu_grad(dy, X).tolist() == expected
    assert ops.relu_grad(dy, ops.relu(X)).tolist() == expected
    assert te_ops.vjp(ops.relu)(X, dy)[0].tolist() == expected


def test_gradients_match_autograd():
    x, dy = np.random.default_rng(0).standard_normal((2, 4, 5))
    assert_matches_autograd(ops.relu, torch.relu, x)
    assert_matches_autograd(ops.relu_grad, lambda dy, y: dy.where(y > 0, 0), dy, x)
