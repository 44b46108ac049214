"""`lang`'s functions against their formulas in float64, from the tails to 0."""

import functools
import math

import numpy as np
import pytest

import te_ops
from te_ops import lang
from te_ops.lang import te
from te_ops.testing import check_gradients

erfc = np.vectorize(math.erfc)
ROOT = math.sqrt(2 / math.pi)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def cubic(x):
    return 2 * ROOT * (x + 0.044715 * x**3)


# Each function, its value and its slope.
FUNCTIONS = {
    "log1p": (lang.log1p, np.log1p, lambda x: 1 / (1 + x)),
    "expm1": (lang.expm1, np.expm1, np.exp),
    "softplus": (lang.softplus, lambda x: np.logaddexp(0, x), sigmoid),
    "silu": (lang.silu, lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    "gelu": (
        lang.gelu,
        lambda x: x * (erfc(-x / math.sqrt(2)) / 2),
        lambda x: erfc(-x / math.sqrt(2)) / 2 + x * np.exp(-x * x / 2) * ROOT / 2,
    ),
    "gelu by tanh": (
        functools.partial(lang.gelu, approximate="tanh"),
        lambda x: x * sigmoid(cubic(x)),
        lambda x: (
            sigmoid(cubic(x)) * (1 + x * sigmoid(-cubic(x)) * 2 * ROOT * (1 + 0.134145 * x * x))
        ),
    ),
}
SIZES = np.concatenate([np.logspace(-30, 30, 61), np.linspace(0, 12, 241), [29, 31, 41, 80, 751]])


def op_of(function):
    return te_ops.op(lambda x: function(x))


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 3e-5), ("float64", 2e-13)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_slopes(name, dtype, rtol):
    function, value, slope = FUNCTIONS[name]
    x = np.concatenate([SIZES, -SIZES]).astype(dtype)
    x = x[x > -1] if name == "log1p" else x
    op, tiny = op_of(function), 100 * np.finfo(dtype).tiny
    with np.errstate(all="ignore"):
        y, dx = (formula(x.astype("float64")).astype(dtype) for formula in (value, slope))
    np.testing.assert_allclose(op(x), y, rtol if "gelu" in name else rtol / 30, tiny)
    # The slopes of silu and gelu cross 0 between -1.3 and -0.7.
    near_root = (x > -1.5) & (x < -0.5)
    (got,) = te_ops.vjp(op)(x, np.ones_like(x))
    np.testing.assert_allclose(got[~near_root], dx[~near_root], rtol, tiny)
    np.testing.assert_allclose(got[near_root], dx[near_root], rtol, rtol / 30)


def test_limits_at_infinity():
    x = np.array([np.inf, -np.inf, np.nan], "float32")
    names = ["log1p", "expm1", "softplus", "silu", "gelu", "gelu by tanh"]
    functions = [FUNCTIONS[name][0] for name in names]
    op = te_ops.op(lambda *xs: [functions[i](xs[i]) for i in range(6)])
    low = [np.nan, -1, 0, 0, 0, 0]
    np.testing.assert_array_equal(op(*[x] * 6), [[np.inf, y, np.nan] for y in low])
    slopes = np.array(te_ops.vjp(op)(*[x] * 6, *[np.ones_like(x)] * 6))
    np.testing.assert_array_equal(slopes[:, :2], [[0, 0], [np.inf, 0], *[[1, 0]] * 4])


@pytest.mark.parametrize("name", ["log1p", "expm1", "softplus", "gelu"])
def test_second_derivatives_where_pieces_meet(name):
    check_gradients(op_of(FUNCTIONS[name][0]), np.array([0, 0.5, -0.5]))


def test_dtypes_and_scalars():
    @te_ops.op
    def several(half, whole):
        elements = te.compute(half.shape, lambda i: lang.softplus(half[i]))
        return lang.softplus(half), elements, lang.expm1(whole)

    half, whole = np.array([-10, 0.3, 20, 60000], "float16"), np.arange(3)
    tensor, elements, grown = several(half, whole)
    expected = np.logaddexp(0, half.astype("float64")).astype("float16")
    np.testing.assert_array_equal(tensor, expected, strict=True)
    np.testing.assert_array_equal(elements, expected, strict=True)
    np.testing.assert_allclose(grown, np.expm1(whole).astype("float32"), 1e-6, strict=True)


def test_logsumexp():
    inf = np.inf
    x = np.array([[1000, 1000], [-1000, -1001], [0, 0], [-inf, 3], [-inf, -inf], [inf, 1]], "f4")
    rows = te_ops.op(lambda x: lang.logsumexp(x, -1))
    np.testing.assert_allclose(rows(x), np.logaddexp(*x.T), 1e-6)
    (dx,) = te_ops.vjp(rows)(x, np.ones(6, "float32"))
    first = np.array([0.5, sigmoid(1), 0.5, 0])
    np.testing.assert_allclose(dx[:5], [*zip(first, 1 - first, strict=True), (0, 0)], 1e-6)
    assert rows(x[:, :0]).tolist() == [-inf] * 6
    check_gradients(rows, np.array([[0.0, 0.0], [1, -2]]))

    whole = te_ops.op(lambda x: lang.logsumexp(x, keepdims=True))(np.zeros((300, 400), "float16"))
    np.testing.assert_array_equal(whole, np.log([[120_000]]).astype("float16"), strict=True)


@pytest.mark.parametrize(
    "function",
    [lambda x: lang.gelu(x, "erf"), lambda x: lang.silu("x"), lambda x: lang.logsumexp(x[0])],
)
def test_bad_arguments(function):
    with pytest.raises(te_ops.Error, match="must be"):
        te_ops.op(function)(np.ones(2))
