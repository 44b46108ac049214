"""The kernels of te_ops.torch's batch norm layers, as CUDA."""

import numpy as np
from numpy.testing import assert_allclose

from te_ops.ops._norm.layer import batch_norm_training
from te_ops.ops._norm.shards import normalise_shard


def floats(*values):
    return np.array(values, "float32")


def test_the_buffers_are_updated_in_place_unless_the_batch_is_not_finite(on_gpu):
    state = floats(0, 0), floats(1, 1), np.array(0)
    layer = batch_norm_training.bind(epsilon=1e-5, skip_nonfinite=True)
    for x in (floats([1, 5], [np.inf, 6]), floats([1, 4], [2, 8])):
        y, *_ = layer(x, None, None, *state, None, out=(None, None, None, *state))
    assert_allclose(y, [[-1, -1], [1, 1]], rtol=1e-4)
    assert [buffer.tolist() for buffer in state] == [[1.5, 6], [0.5, 8], 1]


def test_an_empty_shard_takes_the_others_statistics(on_gpu):
    messages = np.array([[0, 0, 0], [1, 0, 0], [3, 4, 8]], "float64")[..., None]
    x, state = np.empty((0, 1), "float32"), (floats(0), floats(1), None)
    merge = normalise_shard.bind(epsilon=1e-5, skip_nonfinite=False)
    y, *statistics, _ = merge(x, messages, None, None, *state, np.array(0.1))
    assert y.shape == (0, 1)
    assert_allclose(np.concatenate(statistics), [3, 5, 0.3, 0.9 + 2 / 3], rtol=1e-6)
