import numpy as np
import pytest

import te_ops
from tests.frontend.syntax.support import assert_as_in_numpy, traced

X = np.arange(60, dtype="float32").reshape(3, 4, 5) ** 2 % 17


def test_subscripts():
    keys = [
        *("1", "-1", "1:", "::-1", "::2, 1::2", "..., -1", "..., ::-2", "None", ":, None, 1"),
        *("1, ..., None", "2:1", "-100:100", "2:-9:-1", "0, -1, -2", "0, 1, 2, ...", "()", "..."),
        *("np.int64(1), : x.shape[1] // 2", "k", "k, 1:", "1][2", "1][2][3", "1:][0"),
    ]
    more = ["x[0] + x[1][:1]", "x[0, 0, 1] * x[1, 1, 1]", "sum(x)", "[*x[0, 0]][-1]", "k[None]"]
    assert_as_in_numpy([f"x[{key}]" for key in keys] + more, x=X, k=np.array(2))


def test_elements_inside_a_compute():
    reads = "x[i][j][-1]", "x[i, j, -1]", "x(i, j, -1)", "x[..., -1][i, j]", "x[i, j, 4, ...]"
    for y in traced([f"te.compute((3, 4), lambda i, j: {read})" for read in reads], x=X):
        np.testing.assert_array_equal(y, X[..., -1])
    (y,) = traced(["te.compute((3, 4), lambda i, j: sum(x[i, j]))"], x=X)
    np.testing.assert_array_equal(y, X.sum(-1))


def test_reshapes_transposes_and_casts():
    moves = [
        *("reshape(-1)", "reshape(2, -1, 3)", "reshape((-1, 4))", "reshape(*x.shape[:1], -1)"),
        *("reshape(x.shape[::-1])", "T", "transpose()", "transpose(1, -1, 0)", "T[0].T"),
        *(
            "transpose((0, 2, 1))",
            "astype(np.float16)",
            "astype(int)",
            "astype('f8')",
            "sum().T.reshape(1, 1)",
        ),
    ]
    assert_as_in_numpy([f"x.{move}" for move in moves] + ["x[:0].reshape(-1, 5)"], x=X)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32"])
def test_reductions_have_numpys_arguments_and_dtypes(dtype):
    arguments = "", "1", "axis=(0, -1), keepdims=True", "axis=()"
    calls = [f"x.{name}({a})" for name in ("sum", "mean", "var", "max", "min") for a in arguments]
    calls += ["x.var(0, ddof=1)", "x.sum(dtype=np.int16)", "x.mean(dtype='f8')", "np.mean(x, 0)"]
    assert_as_in_numpy(calls, rtol=1e-6, x=(X * 15).astype(dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_statistics_of_16_bit_values_round_once(dtype):
    """The sum, the count and the squares are all beyond float16."""
    x = np.random.default_rng(0).normal(300, 100, 70_000).astype(dtype)
    mean, variance = traced(["x.mean()", "x.var()"], x=x)
    assert mean.dtype == variance.dtype == dtype
    assert mean == x.astype("f8").mean().astype(dtype)
    assert variance == x.astype("f8").var().astype(dtype)


def test_statistics_of_too_few_values_are_nan():
    assert np.isnan(traced(["x[:0].mean()", "x[:1].var(ddof=1)"], x=X[0, 0])).all()


def test_a_cast_of_a_constant_rounds():
    (y,) = traced(["x * (1 / x.shape[0]).astype('float16').astype('float32')"], x=np.ones(3, "f4"))
    assert y[0] == np.float16(1 / 3)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x[3]", "outside axis 0"),
        ("x[0, 0, 5]", "along axis 2"),
        ("x[0, 0, -6]", "along axis 2"),
        ("x[0, 0, 0, 0]", "has 3 axes"),
        ("x[..., 0, ...]", "only one"),
        ("x[x > 0]", "topi.where"),
        ("x[[0, 1]]", "topi.take"),
        ("x[True]", "takes integers"),
        ("x[::0]", "step cannot be zero"),
        ("x[: x.sum()]", "known while tracing"),
        ("te.compute((3,), lambda i: x[i / 2, 0, 0])", "divide with `//`"),
        ("te.compute((3,), lambda i: x(i / 2, 0, 0))", "divide with `//`"),
        ("te.compute((3,), lambda i: x[i, :, 0])", "each axis needs an index"),
        ("te.compute((3,), lambda i: x[i] + 1)", "needs an index"),
        ("x.reshape(7, -1)", "cannot reshape"),
        ("x.reshape(-1, -1)", "cannot reshape"),
        ("x.reshape(-1, order='F')", "transpose first"),
        ("x.transpose(0, 1)", "all 3 axes"),
        ("x.sum(3)", "no axis 3"),
        ("x.mean((0, -3))", "twice"),
        ("x.mean(dtype=int)", "is a float"),
        ("x[:0].max()", "no elements"),
    ],
)
def test_refusals(expression, message):
    with pytest.raises(te_ops.Error, match=message):
        traced([expression], x=X)
