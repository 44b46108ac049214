"""Runs the same Python on NumPy's arrays and as an op. Many expressions share one kernel."""

import operator

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

import te_ops
from te_ops.lang import te, topi

NAMES = {"np": np, "operator": operator, "te": te, "topi": topi}


def function_of(expressions, names):
    return eval(f"lambda {', '.join(names)}: [{', '.join(expressions)}]", dict(NAMES))


def traced(expressions, **arrays):
    return te_ops.op(function_of(expressions, arrays))(*arrays.values())


def assert_as_in_numpy(expressions, *, rtol=0, dtype=None, **arrays):
    """`dtype` is the results', where it is not NumPy's."""
    with np.errstate(all="ignore"):
        expected = function_of(expressions, arrays)(*arrays.values())
    for text, got, want in zip(expressions, traced(expressions, **arrays), expected, strict=True):
        want = np.asarray(want, dtype)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), text
        if rtol:
            np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), rtol, err_msg=text)
        else:
            np.testing.assert_array_equal(got, want, err_msg=text)
