"""Each row of the table of derivatives, against PyTorch to second order."""

import numpy as np
import pytest
import torch
from tvm import tirx

import te_ops
from te_ops._autodiff.derivatives import DERIVATIVES
from te_ops._lower import reader
from te_ops.lang import const, exact, te, topi
from tests.autodiff.support import elementwise, normal, pullback, uniform
from tests.ops.autograd import assert_matches_autograd

# Functions that PyTorch has under the same name, by a range inside their domain.
SAME_NAME = {
    "exponentials": (-2, 2, ["exp", "exp2", "sigmoid", "erf", "sinh", "cosh", "tanh", "asinh"]),
    "logarithms": (1.2, 3, ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acosh"]),
    "circular": (-0.9, 0.9, ["sin", "cos", "tan", "asin", "acos", "atan", "atanh"]),
    "piecewise": (-3, 3, ["abs", "floor", "ceil", "trunc", "round"]),
}


@pytest.mark.parametrize("family", SAME_NAME)
def test_functions_of_one_value(family):
    low, high, names = SAME_NAME[family]
    op = te_ops.op(lambda x: [elementwise(getattr(tirx, name), x) for name in names])
    assert_matches_autograd(
        op, lambda x: [getattr(torch, name)(x) for name in names], uniform(low, high, 9)
    )


BINARY = {
    "arithmetic": (
        lambda x, y: (x + y, x - y, x * y, x / y, -x, 3 / x, exact(x * y)),
        lambda x, y: (x + y, x - y, x * y, x / y, -x, 3 / x, x * y),
    ),
    "powers": (
        lambda x, y: (
            *(topi.power(x, float(n)) for n in (0, 1, 2, 3, -2)),
            *(topi.power(y, x), topi.power(y, 0.3), topi.power(const(2, "float64"), x)),
            elementwise(tirx.exp10, x),
            elementwise(lambda a, b: tirx.call_intrin(a.ty, "tirx.fma", a, b, a), x, y),
        ),
        lambda x, y: (*(x**n for n in (0, 1, 2, 3, -2)), y**x, y**0.3, 2**x, 10**x, x * y + x),
    ),
    "remainders": (
        lambda x, y: (topi.mod(x, y), elementwise(tirx.fmod, x, y), topi.floor_mod(x, y)),
        lambda x, y: (torch.fmod(x, y), torch.fmod(x, y), torch.remainder(x, y)),
    ),
    "geometry": (
        lambda x, y: [elementwise(f, x, y - 1) for f in (tirx.atan2, tirx.hypot, tirx.copysign)],
        lambda x, y: [f(x, y - 1) for f in (torch.atan2, torch.hypot, torch.copysign)],
    ),
    "selects": (
        lambda x, y: (
            *(topi.maximum(x, y) * x, topi.minimum(x, y) * y, topi.clip(x * y, -1.0, 1.0)),
            topi.where(topi.greater(x, y), x * x, x * y),
            elementwise(lambda a, b: te.if_then_else(a < 0, a * b, b), x, y),
        ),
        lambda x, y: (
            *(torch.maximum(x, y) * x, torch.minimum(x, y) * y, torch.clip(x * y, -1.0, 1.0)),
            torch.where(x > y, x * x, x * y),
            torch.where(x < 0, x * y, y),
        ),
    ),
}


@pytest.mark.parametrize("family", BINARY)
def test_functions_of_two_values(family):
    function, formula = BINARY[family]
    assert_matches_autograd(te_ops.op(function), formula, 2 * normal(17), uniform(0.5, 1.5, 17))


def test_a_tie_goes_to_the_first_operand_and_a_nan_to_the_second():
    x, y = np.array([1.0, 2, 3, np.nan, 1]), np.array([2.0, 2, 2, 1, np.nan])
    g, h = np.full(5, 5.0), np.full(5, 70.0)
    dx, dy = pullback(lambda x, y: (topi.maximum(x, y), topi.minimum(x, y)), x, y, g, h)
    assert dx.tolist() == [70, 75, 5, 0, 0]
    assert dy.tolist() == [5, 0, 70, 75, 75]


def test_power_at_zero_and_below():
    x, y = np.array([0.0, 0, 0, 2, -2]), np.array([0.0, 1, 2, 0, 3])
    dx, dy = pullback(lambda x, y: topi.power(x, y), x, y, np.ones(5))
    np.testing.assert_allclose(dx, [0, 1, 0, 0, 12])
    np.testing.assert_allclose(dy, [0, 0, 0, np.log(2), np.nan])


def test_abs_has_no_slope_at_zero():
    (dx,) = pullback(lambda x: topi.abs(x), np.array([-2.0, 0, 3]), np.array([5.0, np.inf, 7]))
    assert dx.tolist() == [-5, 0, 7]


def test_every_function_that_the_compiler_reads_has_a_row():
    assert DERIVATIVES.keys() >= reader._FLOAT_FUNCTIONS


def test_an_unknown_function_is_named():
    def bessel(x):
        return elementwise(lambda v: tirx.call_pure_extern("float64", "j0", v), x)

    expected = r"vjp\(bessel\).*the function `j0`.*DERIVATIVES.*@op\.bprop"
    with pytest.raises(te_ops.Error, match=expected):
        pullback(bessel, normal(3), normal(3))


def test_arithmetic_on_bits_is_refused_rather_than_called_flat():
    def truncate(x):
        return topi.reinterpret(topi.bitwise_and(topi.reinterpret(x, "int64"), -256), "float64")

    with pytest.raises(te_ops.Error, match="bits of a float"):
        pullback(truncate, normal(3), normal(3))


def test_an_angle_and_a_length_at_the_origin_and_where_squares_leave_the_range():
    y = np.array([0, 3e-30, 3e30, np.inf, np.nan], "float32")
    x = np.array([0, 4e-30, 4e30, 1, 0], "float32")
    ones = np.ones_like(x)
    dy, dx = pullback(lambda y, x: topi.atan2(y, x), y, x, ones)
    np.testing.assert_allclose(dy, [0, 0.16e30, 0.16e-30, 0, np.nan], rtol=1e-6)
    np.testing.assert_allclose(dx, [0, -0.12e30, -0.12e-30, 0, np.nan], rtol=1e-6)
    legs = pullback(lambda y, x: elementwise(tirx.hypot, y, x), y[:3], x[:3], ones[:3])
    np.testing.assert_allclose(legs, [[0, 0.6, 0.6], [0, 0.8, 0.8]], rtol=1e-6)


def test_second_derivatives_at_the_origin_are_zero():
    polar = te_ops.op(
        lambda y, x: elementwise(lambda a, b: tirx.atan2(a, b) + tirx.hypot(a, b), y, x)
    )
    zero, one = np.zeros(1), np.ones(1)
    assert not np.any(te_ops.vjp(te_ops.vjp(polar))(zero, zero, one, one, one))


def test_inverse_hyperbolic_functions_of_large_values():
    x = np.array([1e30, 1e5], "float32")
    slopes = pullback(lambda x, y: topi.asinh(x) + topi.acosh(y), -x, x, np.ones_like(x))
    np.testing.assert_allclose(slopes, [1 / x, 1 / x], rtol=1e-6)


def test_a_remainder_just_short_of_its_divisor():
    """1 / 0.1 rounds to 10, but 0.1 is a little more than a tenth, and goes in 9 times."""
    one = np.ones(1)
    assert pullback(lambda x, y: elementwise(tirx.fmod, x, y), one, one / 10, one, wrt=1) == (-9,)
