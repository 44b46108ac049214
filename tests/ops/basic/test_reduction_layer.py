"""reduction_layer."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops import ops
from tests.ops.autograd import assert_matches_autograd

FORMULAS = {
    "SUM": lambda rows: rows.sum(-1),
    "ASUM": lambda rows: rows.abs().sum(-1),
    "SUMSQ": lambda rows: rows.square().sum(-1),
    "MEAN": lambda rows: rows.mean(-1),
}


def test_a_negative_axis_counts_from_the_end():
    y = ops.reduction_layer(np.ones((2, 3, 4), np.float32), axis=-1, op="SUM", coeff=1)
    assert_array_equal(y, np.full((2, 3), 4))


def test_float16_is_scaled_before_it_is_rounded():
    x = np.full(100_000, 300, np.float16)
    assert ops.reduction_layer(x, axis=0, op="MEAN", coeff=1) == 300


@pytest.mark.parametrize(
    ("dtype", "rows", "op", "coeff", "expected"),
    [
        ("int8", [[100, 100], [-100, -100], [100, -99]], "SUM", 1, [127, -128, 1]),
        ("int8", [[1, 2], [-1, -2], [127, 127]], "MEAN", 1, [1, -1, 127]),
        ("int8", [[-128, 0], [1, 1], [-1, 0]], "ASUM", 0.5, [64, 1, 0]),
        ("uint8", [[200, 200], [1, 1], [0, 0]], "SUMSQ", -1, [0, 0, 0]),
    ],
)
def test_integers_are_added_then_scaled_truncated_and_saturated(dtype, rows, op, coeff, expected):
    y = ops.reduction_layer(np.array(rows, dtype), axis=1, op=op, coeff=coeff)
    assert_array_equal(y, np.array(expected, dtype), strict=True)


def test_a_mean_over_nothing_is_an_error():
    with pytest.raises(te_ops.Error, match="reduction_layer: x must not be empty"):
        ops.reduction_layer(np.ones((2, 0), np.float32), axis=1, op="MEAN", coeff=1)


@pytest.mark.parametrize("op", FORMULAS)
def test_gradients(op):
    def formula(x):
        return -1.5 * FORMULAS[op](x.flatten(1))

    x = np.random.default_rng(0).normal(size=(2, 3, 5))
    x[0, 0, 0] = 0
    assert_matches_autograd(ops.reduction_layer.bind(op=op), formula, x, axis=-2, coeff=-1.5)
