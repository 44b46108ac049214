"""The one-pass variance of batch_norm and batch_norm_fold survives a mean far from zero."""

import numpy as np
import pytest

from te_ops import ops
from tests.ops.batches import LAYOUTS, step

# (N, H, W): a short channel, and one long enough that an outlying pivot would ruin the variance.
SIZES = [(8, 8, 8), (16, 112, 112)]

# Where a channel of N(1e4, 1) holds zeros instead.
OUTLIERS = [
    np.s_[0, 0, 0],
    np.s_[-1, -1, -1],
    np.s_[0, 0, :],
    np.s_[:, 0, 0],
    np.s_[:, -1, -1],
    np.s_[0],
]


def hard_channels(size):
    """An NHWC batch with one difficulty per channel."""
    random = np.random.default_rng(0)
    scales = [(0, 1), (10, 1), (1e4, 1), (-1e4, 1), (1000, 0.1), (1e-2, 1e-6), (1e12, 1e8)]
    channels = [random.normal(mean, deviation, size) for mean, deviation in scales]
    middle = tuple(n // 2 for n in size)
    for where in [*OUTLIERS, middle]:
        channels.append(random.normal(1e4, 1, size))
        channels[-1][where] = 0
    channels.append(np.linspace(1e4, 1e4 + 4, np.prod(size)).reshape(size))
    return np.stack(channels, -1).astype("float32")


def arranged(x, layout):
    return x if layout == "NHWC" else np.ascontiguousarray(np.moveaxis(x, -1, 1))


def train(x, layout, beta):
    ones = np.ones_like(beta)
    return ops.batch_norm(
        arranged(x, layout), ones, beta, ones, ones, layout=layout, is_training=True
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", SIZES)
def test_batch_norm_keeps_the_variance(layout, size):
    x = hard_channels(size)
    result = train(x, layout, np.zeros(x.shape[-1], "float32"))
    np.testing.assert_allclose(result.batch_variance, x.var((0, 1, 2), "float64"), rtol=1e-3)
    np.testing.assert_allclose(result.batch_mean[1:], x.mean((0, 1, 2), "float64")[1:], rtol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", SIZES)
def test_batch_norm_fold_keeps_the_variance(layout, size):
    x = hard_channels(size)
    ones = np.ones(x.shape[-1], "float32")
    fold = ops.batch_norm_fold.bind(layout=layout, epsilon=0, freeze_bn=1)
    std = fold(arranged(x, layout), ones, ones, step(0)).batch_std
    np.testing.assert_allclose(std**2, x.var((0, 1, 2), "float64"), rtol=1e-3)


def test_no_single_outlier_becomes_the_pivot():
    """Channel i has its outlier at element i, so every position is tried."""
    size = (13, 13, 13)
    count = np.prod(size)
    x = np.full((count, count), 1e4, "float32")
    np.fill_diagonal(x, 0.1)
    result = train(x.reshape(*size, count), "NHWC", np.zeros(count, "float32"))
    # With an ordinary pivot one term is not zero, so nothing but the last steps rounds.
    np.testing.assert_allclose(result.batch_variance, x.var(0, "float64"), rtol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_constant_channel_normalises_to_exactly_beta(layout):
    constants = np.resize(np.float32([0.1, -1e4 / 3, 3e38, 1e-30, 0]), 15)
    beta = np.linspace(-1, 1.1, 15, dtype="float32")
    shape = (*SIZES[0], 15)
    result = train(np.tile(constants, (*SIZES[0], 1)), layout, beta)
    np.testing.assert_array_equal(result.y, arranged(np.broadcast_to(beta, shape), layout))
    np.testing.assert_array_equal(result.batch_mean, constants)
    assert not result.batch_variance.any()
