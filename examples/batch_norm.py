"""Batch norm in plain TOPI, with its derived gradient timed beside the catalogue's own.

Run: python examples/batch_norm.py
"""

import math
import timeit

import numpy as np

import te_ops
from te_ops.lang import topi
from te_ops.testing import assert_close


@te_ops.op
def batch_norm(x, gamma, beta, *, layout="NHWC", epsilon=1e-5):
    """(x − mean)/sqrt(variance + epsilon)·gamma + beta, with each channel's batch statistics."""
    axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
    count = math.prod(x.shape[axis] for axis in axes)
    mean = topi.sum(x, axes, keepdims=True) / count
    centered = x - mean
    variance = topi.sum(centered * centered, axes, keepdims=True) / count
    normalised = centered / topi.sqrt(variance + epsilon)
    return normalised * topi.reshape(gamma, mean.shape) + topi.reshape(beta, mean.shape)


def compare(shape, layout):
    """The best times of the derived gradient, and of the catalogue's forward and backward ops."""
    random = np.random.default_rng(0)
    x, dy = random.standard_normal((2, *shape), "float32")
    gamma, beta = random.uniform(0.5, 1.5, (2, shape[layout.index("C")])).astype("float32")
    y, dx = np.empty_like(x), np.empty_like(x)
    gradient = te_ops.vjp(batch_norm).bind(layout=layout)
    forward = te_ops.ops.batch_norm.bind(layout=layout, is_training=True)
    backward = te_ops.ops.batch_norm_grad.bind(layout=layout, is_training=True)

    def derived():
        return gradient(x, gamma, beta, dy, out=(dx, None, None))

    def catalogue():
        saved = forward(x, gamma, beta, beta, gamma, out=(y, None, None, None, None))
        return backward(dy, x, gamma, saved.batch_mean, saved.batch_variance, out=(dx, None, None))

    assert_close([array.copy() for array in derived()], catalogue(), tolerance=1e-4)
    rounds = [[timeit.timeit(run, number=1) for run in (derived, catalogue)] for _ in range(20)]
    return np.min(rounds, axis=0)


def main(shapes=(("NHWC", (32, 56, 56, 256)), ("NCHW", (32, 256, 56, 56)))):
    for layout, shape in shapes:
        derived, catalogue = compare(shape, layout)
        print(
            f"{layout} {shape}: derived gradient {derived * 1e3:.2f} ms, batch_norm and "
            f"batch_norm_grad {catalogue * 1e3:.2f} ms, ratio {derived / catalogue:.2f}"
        )


if __name__ == "__main__":
    main()
