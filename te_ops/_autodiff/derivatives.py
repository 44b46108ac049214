"""The derivative of each scalar operation.

A row of `DERIVATIVES` is keyed by the name of a TIR node, an intrinsic or an extern function. It is
a tuple with an entry for each operand: a function of the cotangent `g`, the result `out` and the
operands, or None where no gradient flows. Its arguments are at least 32 bits wide. An entry may use
only operations that have rows too, or there is no second derivative.
"""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import EQ, GE, GT, LE, LT, And, Not, Or, Select

from te_ops._autodiff.cotangent import Masked
from te_ops._autodiff.expressions import Expr, rebuild
from te_ops._frontend import markers
from te_ops._frontend.intrinsics import mark

Partial = Callable[..., Expr | Masked | None]


def _number(value: float, like: Expr) -> Expr:
    return tirx.const(value, str(like.ty))


def _where(condition: Expr, value: Expr) -> Masked:
    return Masked(value, (condition,))


def _same(g: Expr, *_: Expr) -> Expr:
    return g


def _sign(x: Expr) -> Expr:
    zero = _number(0, x)
    return Select(GT(x, zero), _number(1, x), Select(LT(x, zero), _number(-1, x), zero))


def _power_base(g: Expr, out: Expr, x: Expr, y: Expr) -> Expr | Masked | None:
    """y * x^(y - 1), and 0 for y = 0, where the formula gives 0 * inf at x = 0."""
    if not isinstance(y, tirx.FloatImm):
        return _where(Not(EQ(y, _number(0, y))), g * (y * rebuild(out, [x, y - 1])))
    if y.value == 0:
        return None
    if y.value == 1:
        return g
    return g * y * (x if y.value == 2 else rebuild(out, [x, y - 1]))


def _power_exponent(g: Expr, out: Expr, x: Expr, y: Expr) -> Masked:
    """ln(x) * x^y, and 0 for x = 0 and y >= 0, where the formula has ln(0)."""
    zero = _number(0, x)
    return _where(Not(And(EQ(x, zero), GE(y, zero))), g * (tirx.log(x) * out))


def _angle(g: Expr, along: Expr, across: Expr) -> Masked:
    """along / (along² + across²), and 0 at the origin and at infinity, where that is NaN.

    The squares are scaled, as they leave the dtype's range long before the result does.
    """
    size = mark(markers.STOP_GRADIENT, tirx.Max(tirx.abs(along), tirx.abs(across)))
    a, b = along / size, across / size
    is_flat = Or(EQ(size, _number(0, size)), EQ(size, _number(math.inf, size)))
    return _where(Not(is_flat), g * (a / (a * a + b * b) / size))


def _leg(g: Expr, hypotenuse: Expr, leg: Expr) -> Masked:
    """0 at the origin, as for `abs`."""
    return _where(Not(EQ(hypotenuse, _number(0, leg))), g * (leg / hypotenuse))


def _asinh(g: Expr, out: Expr, x: Expr) -> Expr:
    """Long before x² overflows, the 1 beside it is lost."""
    return g / Select(GT(tirx.abs(x), _number(2**32, x)), tirx.abs(x), tirx.sqrt(x * x + 1))


def _extremum(first_wins: Callable[[Expr, Expr], Expr]) -> tuple[Partial, Partial]:
    """A tie goes to the first operand, and a NaN to the second."""
    return (
        lambda g, out, x, y: _where(first_wins(x, y), g),
        lambda g, out, x, y: _where(Not(first_wins(x, y)), g),
    )


_MULTIPLY_ADD = (lambda g, out, x, y, z: g * y, lambda g, out, x, y, z: g * x, _same)

# The quotient that the remainder came of. x / y may round up to the next whole number.
_REMAINDER = _same, lambda g, out, x, y: -g * tirx.round((x - out) / y)

_SELECT = (
    None,
    lambda g, out, condition, *_: _where(condition, g),
    lambda g, out, condition, *_: _where(Not(condition), g),
)

DERIVATIVES: dict[str, tuple[Partial | None, ...]] = {
    "Add": (_same, _same),
    "Sub": (_same, lambda g, out, x, y: -g),
    "Mul": (lambda g, out, x, y: g * y, lambda g, out, x, y: g * x),
    "Div": (lambda g, out, x, y: g / y, lambda g, out, x, y: -(g * out / y)),
    "fma": _MULTIPLY_ADD,
    "fmuladd": _MULTIPLY_ADD,
    "pow": (_power_base, _power_exponent),
    "Mod": _REMAINDER,
    "fmod": _REMAINDER,
    "FloorMod": _REMAINDER,
    "Max": _extremum(GE),
    "Min": _extremum(LE),
    "Select": _SELECT,
    "if_then_else": _SELECT,
    "Cast": (_same,),
    markers.EXACT: (_same,),
    markers.WITH_SLOPE_OF: (None, _same),
    "fabs": (lambda g, out, x: _where(Not(EQ(x, _number(0, x))), g * _sign(x)),),
    "copysign": (lambda g, out, x, y: g * (_sign(x) * _sign(out)), None),
    "sqrt": (lambda g, out, x: g * 0.5 / out,),
    "rsqrt": (lambda g, out, x: g * -0.5 * out / x,),
    "hypot": (lambda g, out, x, y: _leg(g, out, x), lambda g, out, x, y: _leg(g, out, y)),
    "exp": (lambda g, out, x: g * out,),
    "exp2": (lambda g, out, x: g * out * _number(math.log(2), x),),
    "exp10": (lambda g, out, x: g * out * _number(math.log(10), x),),
    "log": (lambda g, out, x: g / x,),
    "log1p": (lambda g, out, x: g / (1 + x),),
    "log2": (lambda g, out, x: g * _number(1 / math.log(2), x) / x,),
    "log10": (lambda g, out, x: g * _number(1 / math.log(10), x) / x,),
    "sigmoid": (lambda g, out, x: g * (out * (1 - out)),),
    "erf": (lambda g, out, x: g * _number(2 / math.sqrt(math.pi), x) * tirx.exp(-(x * x)),),
    "sin": (lambda g, out, x: g * tirx.cos(x),),
    "cos": (lambda g, out, x: -g * tirx.sin(x),),
    "tan": (lambda g, out, x: g * (1 + out * out),),
    "asin": (lambda g, out, x: g / tirx.sqrt((1 - x) * (1 + x)),),
    "acos": (lambda g, out, x: -g / tirx.sqrt((1 - x) * (1 + x)),),
    "atan": (lambda g, out, x: g / (1 + x * x),),
    "atan2": (lambda g, out, y, x: _angle(g, x, y), lambda g, out, y, x: _angle(-g, y, x)),
    "sinh": (lambda g, out, x: g * tirx.cosh(x),),
    "cosh": (lambda g, out, x: g * tirx.sinh(x),),
    "tanh": (lambda g, out, x: g * (1 - out * out),),
    "asinh": (_asinh,),
    "acosh": (lambda g, out, x: g / (tirx.sqrt(x - 1) * tirx.sqrt(x + 1)),),
    "atanh": (lambda g, out, x: g / ((1 - x) * (1 + x)),),
    # Flat almost everywhere.
    "FloorDiv": (None, None),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "nearbyint"), (None,)),
    markers.STOP_GRADIENT: (None,),
}
