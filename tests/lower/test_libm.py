"""Extern calls of C's maths functions, whose types TVM takes on trust."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx

import te_ops

X = np.array([0.125, 0.75, 1.5, 2.25])
ERFC = np.vectorize(math.erfc)


def mapped(body, x):
    return te_ops.op(lambda x: te.compute(x.shape, lambda i: body(x[i])))(x)


@pytest.mark.parametrize(
    ("name", "operand", "result", "tolerance"),
    [
        ("erfc", "float32", "float32", 1e-6),
        ("erfc", "float16", "float16", 1e-3),
        ("erfc", "float32", "float64", 1e-14),
        ("erfc", "float64", "float32", 1e-6),
        ("erfc", "int32", "float64", 1e-14),
        ("erfcf", "float64", "float64", 1e-6),
        ("erfcl", "float64", "float64", 1e-14),
    ],
)
def test_a_function_is_right_in_any_dtypes(name, operand, result, tolerance):
    x = X.astype(operand)
    y = mapped(lambda v: tirx.call_pure_extern(result, name, v), x)
    assert y.dtype == result
    assert_allclose(y, ERFC(x), rtol=tolerance)


def test_integer_parameters_and_results_stay_integers():
    def body(v):
        scaled = tirx.call_pure_extern("float32", "ldexp", v, tirx.const(4, "int64"))
        return tirx.call_pure_extern("float32", "lround", scaled)

    assert_array_equal(mapped(body, X.astype("float32")), X * 16)


def test_a_float32_is_classified_as_itself():
    x = np.array([np.inf, 1, 0, 3e38], "float32")
    assert_array_equal(mapped(lambda v: tirx.call_pure_extern("bool", "isinf", v), x), np.isinf(x))


def test_an_extern_stage_may_pass_pointers():
    def sine_and_cosine(x):
        def body(ins, outs):
            results = (tirx.address_of(outs[0][i]) for i in range(2))
            return tirx.call_extern("void", "sincos", ins[0][1], *results)

        return te.extern((2,), [x], body, dtype="float32")

    y = te_ops.op(sine_and_cosine)(X.astype("float32"))
    assert_allclose(y, [math.sin(X[1]), math.cos(X[1])], rtol=1e-6)


def test_a_call_that_no_cast_can_mend_is_refused():
    with pytest.raises(te_ops.Error, match=r"fdim takes 2 argument\(s\), got 1"):
        mapped(lambda v: tirx.call_pure_extern("float64", "fdim", v), X)
    with pytest.raises(te_ops.Error, match="scalar numbers, not float64x2"):
        mapped(lambda v: tirx.call_pure_extern("float64", "erfc", tirx.Broadcast(v, 2)), X)
