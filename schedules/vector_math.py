"""Vectorisable float32 functions, where TVM would call libm for each element."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from te_ops._ir.expr import Node, apply, bitcast, cast, const, node, select

# log 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LOG2_HIGH = round(math.log(2) * 2**12) / 2**12
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_BIAS = 127
# Adding this to a float64 rounds it to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**52
#: Up to here two float64 parts of 2/π reduce an angle.
_NEAR_ANGLE = 2.0**24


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


@cache
def _two_over_pi(*widths: int) -> list[float]:
    """Its leading bits, cut into parts of these widths. π is from Machin's formula."""
    one = 1 << (sum(widths) + 32)

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(sum(widths)))

    pi = 16 * arccot(5) - 4 * arccot(239)
    ends = zip(widths, itertools.accumulate(widths), strict=True)
    return [math.ldexp((2 * one << end) // pi % 2**width, -end) for width, end in ends]


def _near_quarter_turns(x: Node) -> tuple[Node, Node]:
    """`x = (n + f)·π/2`, in float64: the rounder plus n, and f. The first product is exact."""
    high, low = _two_over_pi(29, 53)
    shifted = apply("fmuladd", x, 2 / math.pi, _ROUNDER)
    rest = apply("fmuladd", x, high, (shifted - _ROUNDER) * -1)
    return shifted, apply("fmuladd", x, low, rest)


def _far_quarter_turns(x: Node) -> tuple[Node, Node]:
    """The same for any float32, with n modulo 4. Each product is exact, and sheds its whole turns.

    No float32 above 1 has an f under 2⁻³¹, so some 200 bits of 2/π are enough.
    """
    shifted, f = const(_ROUNDER, x.dtype), const(0, x.dtype)
    for part in _two_over_pi(*[26] * 8):
        turns = x * (part / 4)
        f += (turns - apply("nearbyint", turns)) * 4
        whole = apply("nearbyint", f)
        shifted, f = shifted + whole, f - whole
    return shifted, f


def _sine_of_turns(shifted: Node, f: Node, ahead: int) -> Node:
    """sin((n + ahead + f)·π/2), from the Taylor series of the sine and the cosine up to π/4."""
    quadrant = cast(bitcast(shifted, "uint64") + ahead, "uint32")
    r = cast(f * (math.pi / 2), "float32")
    square = r * r
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(11)]
    # The constant term of 0 keeps the sign of a zero.
    sine = apply("fmuladd", r, _polynomial(square, [0, *series[3::2]]), r)
    value = select((quadrant & 1).equals(0), sine, _polynomial(square, series[::2]))
    return bitcast(bitcast(value, "uint32") ^ ((quadrant >> 1) << 31), "float32")


def _sin(x: Node, ahead: int = 0) -> Node:
    """The sine of x plus so many quarter turns."""
    wide = cast(x, "float64")
    near, far = (_sine_of_turns(*f(wide), ahead) for f in (_near_quarter_turns, _far_quarter_turns))
    return _rarely(apply("fabs", x) > _NEAR_ANGLE, far, near)


def _rarely(condition: Node, then: Node, otherwise: Node) -> Node:
    """A select that computes `then` only for a vector in which some lane needs it."""
    return node("rarely", then.dtype, (condition, otherwise), attr=then)


def _wide_log2(x: Node) -> Node:
    """Of a positive, finite float64, to about 35 bits. It is `_log`'s method."""
    bits = bitcast(x, "int64")
    scale = (bits - int(np.float64(math.sqrt(0.5)).view(np.int64))) & -(2**52)
    m = bitcast(bits - scale, "float64")
    n = cast(cast(bitcast(scale, "uint64") >> 32, "int32") >> 20, "float64")
    s = (m - 1) / (m + 1)
    return apply(
        "fmuladd", s, _polynomial(s * s, [2 / k / math.log(2) for k in range(1, 13, 2)]), n
    )


def _wide_exp2(x: Node) -> Node:
    """Of a float64, to about 32 bits. It saturates well beyond the range of a float32."""
    bounded = select(x > 200, const(200, x.dtype), select(x < -200, const(-200, x.dtype), x))
    shifted = bounded + (_ROUNDER + 1023)
    r = (bounded - (shifted - (_ROUNDER + 1023))) * math.log(2)
    series = _polynomial(r, [1, 1, *_fit(_exp_tail, 5, math.log(2) / 2)])
    return series * bitcast(bitcast(shifted, "uint64") << 52, "float64")


def _pow(x: Node, y: Node) -> Node:
    """In float64, so that a result which a float32 can hold, such as 2¹⁰ or 3², is exact."""
    size, reach = apply("fabs", x), apply("fabs", y)
    special = cast(select(size.equals(0), const(-math.inf, x.dtype), size), "float64")
    log = select((size > 0) & (size < math.inf), _wide_log2(cast(size, "float64")), special)
    result = cast(_wide_exp2(log * cast(y, "float64")), "float32")
    # From 2²⁴ on every float32 is an even integer.
    small = select(reach < 2.0**24, y, 0)
    whole = cast(small, "int32")
    is_whole = cast(whole, "float32").equals(small)
    result = select(is_whole & (whole & 1).equals(1), apply("copysign", result, x), result)
    result = select(is_whole | (x >= 0) | size.equals(math.inf), result, math.nan)
    is_one = y.equals(0) | x.equals(1) | (size.equals(1) & reach.equals(math.inf))
    return select(is_one, const(1, x.dtype), result)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
    "sin": _sin,
    "cos": partial(_sin, ahead=1),
    "pow": _pow,
}
