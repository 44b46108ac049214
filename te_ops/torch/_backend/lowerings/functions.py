"""Library functions. The IR vectorises a few in float32, and the others are written from those."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from te_ops import lang
from te_ops.torch._backend.lowerings.promotion import FLOATS, pointwise
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.table import aten

#: For `libm=`: what uses the IR's vectorised functions.
IN_FLOAT64 = ("float64",)

#: 2^r for r from −½ to ½, within 1e-7.
EXP2_SERIES = (1, 0.693146978, 0.24022242, 0.0555073376, 0.009671518, 0.00132647425)
#: Adding it rounds a float32 to an integer, and leaves that in the low bits as a biased exponent.
ROUNDER = 1.5 * 2**23 + 127
_BITS_OF_ROOT_HALF = 0x3F3504F3


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Horner's rule; the constant term comes first."""
    *rest, last = coefficients
    return functools.reduce(lambda inner, c: inner.times_plus(x, c), rest[::-1], x.like(last))


def power_of_two(shifted: Scalar) -> Scalar:
    """2^n from `n + ROUNDER`. It is 0 for −127."""
    return (shifted.view("uint32") << 23).view("float32")


def _in_float32(formula: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """In float64, libm's function of the same name takes the formula's place."""

    @functools.wraps(formula)
    def function(x: Scalar, *others: Scalar) -> Scalar:
        name = formula.__name__.lstrip("_")
        return formula(x, *others) if x.dtype == "float32" else x.call(name, *others)

    return function


@_in_float32
def exp2(x: Scalar) -> Scalar:
    """Exact for integers. Two factors reach the denormals and infinity."""
    x = x.clamp(-152, 129)
    n = x.call("nearbyint")
    first = n.times_plus(0.5, ROUNDER)
    second = n - (first - ROUNDER) + ROUNDER
    return polynomial(x - n, EXP2_SERIES) * power_of_two(first) * power_of_two(second)


def expm1(x: Scalar) -> Scalar:
    return Scalar(lang.expm1(x.expr))


def _split_logarithm(x: Scalar) -> tuple[Scalar, Scalar]:
    """n and log m, where x = 2^n · m and m is between √½ and √2."""
    is_denormal = x < 2.0**-126
    bits = where(is_denormal, x * 2.0**24, x).view("int32")
    n = (bits - _BITS_OF_ROOT_HALF) >> 23
    m = where((x > 0) & (x < math.inf), (bits - (n << 23)).view("float32"), x)
    return where(is_denormal, n - 24, n).to("float32"), m.call("log")


@_in_float32
def _log2(x: Scalar) -> Scalar:
    """Exact for powers of two, of which quantisers take the floor."""
    n, log = _split_logarithm(x)
    return log.times_plus(1 / math.log(2), n)


@_in_float32
def _log10(x: Scalar) -> Scalar:
    n, log = (part.to("float64") for part in _split_logarithm(x))
    return n.times_plus(math.log10(2), log * (1 / math.log(10))).to("float32")


@_in_float32
def _tan(x: Scalar) -> Scalar:
    return x.call("sin") / x.call("cos")


def _half_exp(x: Scalar) -> Scalar:
    """exp(x)/2, which overflows later than exp(x)."""
    is_large = x > 64
    return where(is_large, x - 32, x).call("exp") * where(is_large, x.like(math.exp(32) / 2), 0.5)


@_in_float32
def _cosh(x: Scalar) -> Scalar:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@_in_float32
def _sinh(x: Scalar) -> Scalar:
    half = _half_exp(abs(x))
    series = x * polynomial(x * x, [1 / math.factorial(k) for k in range(1, 13, 2)])
    return where(abs(x) < 1, series, (half - 0.25 / half).call("copysign", x))


@_in_float32
def _atanh(x: Scalar) -> Scalar:
    size = abs(x)
    return (((size + size) / (1 - size)).call("log1p") * 0.5).call("copysign", x)


@_in_float32
def _hypot(x: Scalar, y: Scalar) -> Scalar:
    a, b = x.to("float64"), y.to("float64")
    length = a.times_plus(a, b * b).call("sqrt").to("float32")
    return where(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf, length)


def _call(name: str) -> Callable[..., Scalar]:
    return lambda x, *others: x.call(name, *others)


for _name in ("sqrt", "rsqrt", "copysign"):
    pointwise(getattr(aten, _name), _call(_name))
for _name in ("exp", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid"):
    pointwise(getattr(aten, _name), _call(_name), libm=IN_FLOAT64)
for _name in ("asin", "acos", "atan", "atan2", "asinh", "acosh"):
    pointwise(getattr(aten, _name), _call(_name), libm=FLOATS)
for _formula in (exp2, expm1, _log2, _log10, _tan, _cosh, _sinh, _atanh):
    pointwise(getattr(aten, _formula.__name__.lstrip("_")), _formula, libm=IN_FLOAT64)
pointwise(aten.hypot, _hypot, FLOATS, libm=IN_FLOAT64)
