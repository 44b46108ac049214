"""matrix_diag_part."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from te_ops import ops
from tests.ops.autograd import assert_matches_autograd


def test_what_is_off_the_diagonal_plays_no_part():
    x = np.array([[1, np.inf, np.nan], [-np.inf, 2, np.nan]], np.float32)
    assert_array_equal(ops.matrix_diag_part(x), [1, 2])


def test_int32_does_not_pass_through_a_float():
    x = np.diag(np.array([16777217, -2049], np.int32))
    assert_array_equal(ops.matrix_diag_part(x), [16777217, -2049])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_bit_pattern_is_copied(dtype):
    bits = np.arange(2**16, dtype=np.uint16)
    x = np.repeat(bits, 4).reshape(-1, 2, 2).view(dtype)
    assert_array_equal(ops.matrix_diag_part(x).view(np.uint16)[:, 1], bits)


@pytest.mark.parametrize("shape", [(2, 3), (4, 4, 2)])
def test_gradients(shape):
    x = np.random.default_rng(0).normal(size=shape)
    assert_matches_autograd(ops.matrix_diag_part, lambda x: x.diagonal(0, -2, -1), x)
