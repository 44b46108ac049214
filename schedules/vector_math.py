"""Vectorisable float32 exp, log, log1p, sigmoid, tanh and erf, where TVM would call libm."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from te_ops._ir.expr import Node, apply, bitcast, cast, const, select

# log 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LOG2_HIGH = round(math.log(2) * 2**12) / 2**12
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_BIAS = 127


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Horner's rule; the constant term comes first."""
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = apply("fmuladd", result, x, coefficient)
    return result


@cache
def _fit(function: Callable[[float], float], degree: int, reach: float) -> list[float]:
    """The coefficients of a polynomial close to the function from -reach to reach."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [-reach, reach])
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def _exp_tail(r: float) -> float:
    """(exp(r) − 1 − r)/r², without the cancellation."""
    return sum(r**k / math.factorial(k + 2) for k in range(12))


def _log_erfc(t: float) -> float:
    return math.log(math.erfc(2.5 + t))


def _from_exponent(biased: Node) -> Node:
    """The power of two whose exponent field is the low bits of an integer."""
    return bitcast(biased << 23, "float32")


def _reduced_exp(x: Node, bias: int = _BIAS) -> tuple[Node, Node]:
    """Range reduction, `exp(x) = 2^n · (1 + q)`: an integer with low bits n + bias, and q."""
    # Adding 1.5·2^23 rounds to an integer, and leaves that integer in the low bits.
    rounder = 1.5 * 2**23 + bias
    shifted = apply("fmuladd", x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = apply("fmuladd", n, -_LOG2_LOW, apply("fmuladd", n, -_LOG2_HIGH, x))
    series = _polynomial(r, _fit(_exp_tail, 4, math.log(2) / 2))
    return bitcast(shifted, "uint32"), apply("fmuladd", r * r, series, r)


def _exp(x: Node) -> Node:
    # A product that underflows is very slow, so a sure zero is never computed.
    vanishes = x < -104
    bounded = select(vanishes, const(0, x.dtype), select(x > 89, const(89, x.dtype), x))
    # Two factors reach the denormals and infinity, which one exponent cannot.
    both, q = _reduced_exp(bounded, 2 * _BIAS)
    first, second = _from_exponent(both >> 1), _from_exponent(both - (both >> 1))
    return select(vanishes, const(0, x.dtype), apply("fmuladd", first, q, first) * second)


def _sigmoid(x: Node) -> Node:
    """½/(½ + exp(−x)/2). The sum hides a tiny exponential, and half of one overflows in time."""
    negated = x * -1
    bounded = select(negated < -20, const(-20, x.dtype), negated)
    n, q = _reduced_exp(select(bounded > 89.25, const(89.25, x.dtype), bounded), _BIAS - 1)
    return const(0.5, x.dtype) / apply("fmuladd", q + 1, _from_exponent(n), 0.5)


def _tanh(x: Node) -> Node:
    size = apply("fabs", x)
    n, q = _reduced_exp(select(size > 10, const(10, x.dtype), size) * 2)
    scale = _from_exponent(n)
    expm1 = apply("fmuladd", scale, q, scale - 1)
    return apply("copysign", expm1 / (expm1 + 2), x)


def _log(x: Node) -> Node:
    denormal = x < 2.0**-126
    bits = bitcast(select(denormal, x * 2.0**24, x), "int32") & 0x7FFFFFFF
    # x = 2^n · m with m between √½ and √2, and log m = 2 atanh((m − 1) / (m + 1)).
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    m = bitcast(bits - exponent * 2**23, "float32")
    n = cast(select(denormal, exponent - 24, exponent), "float32")
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / k for k in (3, 5, 7, 9)]) * (s * s)
    log_m = apply("fmuladd", s, series - (m - 1), m - 1)
    result = apply("fmuladd", n, _LOG2_HIGH, apply("fmuladd", n, _LOG2_LOW, log_m))
    special = select(x.equals(0), const(-math.inf, x.dtype), select(x > 0, x, math.nan))
    return select((x > 0) & (x < math.inf), result, special)


def _log1p(x: Node) -> Node:
    """The logarithm of the rounded sum, and a first-order term for what the sum lost."""
    total = x + 1
    lost = select((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return select(total.equals(1), x, _log(total) + lost)


def _erf(x: Node) -> Node:
    taylor = [
        2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(11)
    ]
    size = apply("fabs", x)
    n, q = _reduced_exp(
        _polynomial(select(size > 4, const(4, x.dtype), size) - 2.5, _fit(_log_erfc, 9, 1.5))
    )
    tail = const(1, x.dtype) - (q + 1) * _from_exponent(n)
    return select(size < 1, x * _polynomial(x * x, taylor), apply("copysign", tail, x))


FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
}
