"""Maxima and minima that are found among the bits of floats."""

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops import Spec
from tests.targets import TARGETS, target_name


def rows_of_every_kind(dtype):
    x = np.random.default_rng(0).standard_normal((12, 6007)).astype(dtype)
    x[1], x[2], x[3], x[4] = abs(x[1]) + 1, -abs(x[2]) - 1, 0, -np.inf
    x[5, 9], x[6, -1] = np.inf, -np.inf
    x[7, 100], x[8, 100] = np.nan, np.copysign(np.nan, -1)
    x[9], x[10] = x[1], x[2]
    x[9, 0], x[10, 0] = x[8, 100], x[7, 100]
    return x


@pytest.mark.parametrize("target", TARGETS[:2], ids=target_name)
@pytest.mark.parametrize(
    ("dtype", "axis", "length"), [("float16", 1, 6007), ("bfloat16", 0, "n"), ("float32", 1, 6007)]
)
def test_they_are_numpys_with_nan_and_infinity_of_either_sign(dtype, axis, length, target):
    def extremes(x):
        return x.max(axis), x.min(axis), abs(x).max(axis), abs(x).min(axis), (x * x).max(axis)

    x = rows_of_every_kind(dtype)
    x, shape = (x, (12, length)) if axis else (x.T.copy(), (length, 12))
    kernel = te_ops.op(extremes).compile(Spec(shape, dtype), target=target)
    with np.errstate(invalid="ignore"):
        for found, expected in zip(kernel(x), extremes(x), strict=True):
            assert_array_equal(found.astype("float32"), expected.astype("float32"))
    assert ".smax." in kernel.source()


def test_a_float32_that_is_rounded_first_is_compared_as_rounded():
    x = np.full((2, 1 << 16), 70_000, "float32")
    assert_array_equal(te_ops.op(lambda x: abs(x.astype("float16")).max(1))(x), np.inf)
