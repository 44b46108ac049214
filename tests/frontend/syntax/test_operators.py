import itertools

import numpy as np
import pytest

import te_ops
from te_ops.testing import check_gradients
from tests.frontend.syntax.support import assert_as_in_numpy, traced

RELATIONS = ("<", "<=", ">", ">=", "==", "!=")
FLOATS = [0, 1, -2, 0.1, 2.5, -7.25, np.nan, np.inf]


def integers(dtype):
    info = np.iinfo(dtype)
    return np.array([0, 1, 2, 3, 100, info.max - 1, info.max, info.min, info.min // 3], dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_compare_with_numbers_elements_and_tensors(dtype):
    x = np.array(FLOATS, dtype)
    others = "0.1", "1", "y[3]", "y", "x", "y[:, None]", "np.nan"
    pairs = [*(("x", other) for other in others), ("0.1", "x"), ("y[1]", "x"), ("x[3]", "0.1")]
    expressions = [f"{a} {r} {b}" for a, b in pairs for r in RELATIONS]
    more = ["operator.eq(x, 1)", "operator.ne(x, y)", "np.float32(1) < x", "x == np.array(1)"]
    assert_as_in_numpy(expressions + more, x=x, y=x[::-1].copy())


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_integers_compare_exactly_with_any_number(dtype):
    bounds = "2.5", "-0.5", "2.0", "-1", "300", "2**31 - 1.5", "2**40", "np.inf", "np.nan"
    assert_as_in_numpy([f"x {r} {b}" for b in bounds for r in RELATIONS], x=integers(dtype))


@pytest.mark.parametrize("dtypes", ["uint8 int8", "uint32 int32", "uint64 int64", "int32 float32"])
def test_tensors_of_two_dtypes_compare_by_value(dtypes):
    first, second = dtypes.split()
    x = integers(first)
    expressions = [f"{a} {r} {b}" for a, b in ("xy", "yx") for r in RELATIONS]
    assert_as_in_numpy(expressions, x=x[:, None], y=x.astype(second))


def test_a_bound_beyond_float16_is_not_taken_for_infinity():
    (above,) = traced(["x > 1e6"], x=np.array([65504, np.inf], "float16"))
    assert above.tolist() == [False, True]


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_integer_operators(dtype):
    x = integers(dtype)
    binary = [
        f"{a} {o} {b}"
        for o in ["//", "%", "&", "|", "^", "<<", ">>"]
        for a, b in ("x3", "7x", "xy")
    ]
    powers = ["x ** 0", "x ** 2", "x ** 21", "3 ** (y % 100)", "x ** (y % 127)"]
    assert_as_in_numpy([*binary, *powers, "-x", "+x", "abs(x)", "~x"], x=x, y=x[::-1, None].copy())


def test_mixed_integers_and_booleans_promote_as_in_numpy():
    x, b = integers("uint8"), np.arange(9) % 2 == 0
    expressions = ["x // y", "x % y", "x & y", "b & x", "b | (x > 2)", "b ^ True", "~b", "b // 2"]
    assert_as_in_numpy([*expressions, "b ** b", "abs(b)", "~b[0]"], x=x, y=x.astype("int8"), b=b)


def test_a_negative_exponent_at_run_time_truncates():
    (y,) = traced(["x ** n"], x=np.array([1, -1, -1, 2]), n=np.array([-3, -3, -2, -1]))
    assert y.tolist() == [1, -1, 1, 0]


@pytest.mark.parametrize(("dtype", "rtol"), [("f2", 1e-3), ("f4", 3e-7), ("f8", 1e-15)])
def test_float_operators(dtype, rtol):
    x = np.array(FLOATS, dtype)
    powers = [f"x ** {n}" for n in (0, 2, 3, 0.5, -1, -1.5, "y")] + ["2 ** x", "x[4] ** 2"]
    rest = ["x // 2", "x % 2", "x % -0.75", "5 % x", "5 // x", "x // y", "x % y", "x[5] % 2"]
    assert_as_in_numpy([*powers, *rest, "abs(x)", "abs(x[2])"], rtol=rtol, x=x, y=x[::-1].copy())


def test_floor_division_is_of_the_exact_quotient():
    x, y = np.array([[1, 0.9, -1, 6], [0.1, 0.1, np.inf, 0.2]], "float32")
    assert_as_in_numpy(["x // y", "x % y"], x=x, y=y)


def test_bfloat16_takes_the_operators_too():
    x = np.array([0.1, -3, 2.5], "bfloat16")
    square, size, rest, found = traced(["x ** 2", "abs(x)", "x % 2", "x == 0.1"], x=x)
    assert (square.dtype, size.dtype, rest.dtype) == (x.dtype,) * 3
    np.testing.assert_array_equal([square, size, rest], [x * x, abs(x), [x[0], 1, 0.5]])
    assert found.tolist() == [True, False, False]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
def test_a_slash_on_integers_gives_float32(dtype):
    x = np.array([0, 1, 51, 127]).astype(dtype)
    expressions = ["x / 255", "1 / x", "x / x[::-1]", "x[2] / 2", "x / x.shape[0]", "x / 0"]
    fractions = ["x * 0.5", "x // 2.5", "x % 2.5", "x ** 0.5"]
    assert_as_in_numpy(expressions + fractions, rtol=1e-7, dtype="float32", x=x)


def test_topis_divide_stays_topis():
    (y,) = traced(["topi.divide(x, 2)"], x=np.array([7, -7], "int32"))
    assert y.tolist() == [3, -3]


def test_a_literal_zero_is_not_folded():
    expressions = ["x * 0", "0.0 * x", "0 / x", "x / 0", "x[6] * 0"]
    assert_as_in_numpy(expressions, x=np.array(FLOATS, "float32"))


def test_extents_compute_as_python_numbers_do():
    n = "x.shape[0]"
    expressions = [f"x * (1 / {n})", f"x * (1.0 / {n})", f"x * {n} ** -0.5", f"x + {n} ** 2"]
    more = [f"x + sum(range({n}))", f"x * float({n})", "x * 1e300", f"x[: {n} // 2]"]
    assert_as_in_numpy(expressions + more, x=np.arange(3.0))


@pytest.mark.parametrize(
    ("dtype", "results"),
    [
        ("uint8", "int32 float32 uint8 int32 int32 uint8"),
        ("int64", "int64 float32 int64 int64 int64 int64"),
        ("float16", "float16 float32 float16 float16"),
    ],
)
def test_operators_that_te_has_keep_its_dtypes(dtype, results):
    expressions = ["x + 1", "x * 0.5", "x - x", "x * 0", "x[0] // 2", "x[0] & 1"]
    outputs = traced(expressions[: len(results.split())], x=np.ones(2, dtype))
    assert [y.dtype.name for y in outputs] == results.split()


def test_gradients_pass_through_the_operators():
    def loss(x):
        return ((x[::-2, None] ** 3).T.reshape(-1) * (x[1] > 0) + abs(x[0]) + 2 ** x[-1] % 3).sum()

    check_gradients(te_ops.op(loss), np.array([-1.5, 0.7, 1.1, 2.2]))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x > 0 & x < 1", "brackets"),
        ("~x", "booleans and integers"),
        ("-(x > 0)", "write `~`"),
        ("n ** -1", "exponent as a float"),
        ("n % 300", "out of uint8's range"),
        ("n.astype('uint64') // n.astype('int8')", "cast one"),
        ("x > x[:3]", "do not broadcast"),
        ("x == x[:3]", "do not broadcast"),
        ("x * (x != x[:3])", "do not broadcast"),
        ("(x == x[:3]).sum()", "do not broadcast"),
        *itertools.product(
            ["x * np.ones(4)", "np.ones(4) * x", "x == np.ones(4)", "x == [1, 2, 3, 4]"],
            ["make it an input"],
        ),
        ("np.flip(x)", "use topi"),
        ("np.dot(x, x)", "use topi"),
        ("x[0].astype('float8_e4m3fnuz').astype('float32')", "under 16 bits"),
        ("x.astype('float8_e5m2fnuz').astype('float32')", "unsupported dtype"),
        ("topi.cast(topi.cast(x, 'float4_e2m1fn'), 'float32')", "unsupported dtype"),
    ],
)
def test_what_has_no_meaning_says_what_to_write(expression, message):
    with pytest.raises(te_ops.Error, match=message):
        traced([expression], x=np.ones(4, "float32"), n=np.ones(4, "uint8"))
