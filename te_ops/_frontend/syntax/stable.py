"""Numerically stable forms of functions whose plain formulas overflow or cancel.

The derivatives of the plain formulas seldom do, so `_with_slope_of` pairs the stable value with the
plain formula's derivative, at every order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from te_ops._errors import BadType
from te_ops._frontend import markers
from te_ops._frontend.intrinsics import mark
from te_ops._frontend.syntax.methods import Axes, axes_of, converted, reduce, reshape
from te_ops._frontend.syntax.operands import (
    Expr,
    call,
    cast,
    check_computable,
    elementwise,
    is_number,
    operand,
)
from te_ops._frontend.values import dtype_of, shape_of, working_dtype
from te_ops._spec import is_float

#: Maps the sizes of x to a range in which a short polynomial fits the normal tail.
_KNEE = 4


def _dtypes(x: Any) -> tuple[str, str]:
    """The dtype to compute in, and the result's."""
    result = dtype_of(x) if not is_number(x) and is_float(dtype_of(x)) else "float32"
    return working_dtype(result), result


def apply(name: str, formula: Callable[[Expr], Expr], value: Any) -> Any:
    """A formula on a tensor or a scalar, in at least float32, rounded once."""
    if (x := operand(value)) is None:
        raise BadType(
            f"{name}: `x` must be a TE tensor, a scalar expression or a number, "
            f"got {type(value).__name__}"
        )
    check_computable(name, x)
    working, result = _dtypes(x)
    return elementwise(name, lambda v: cast(formula(cast(v, working)), result), x)


def _like(number: float, x: Expr) -> Expr:
    return cast(number, dtype_of(x))


def _with_slope_of(plain: Expr, value: Expr) -> Expr:
    return mark(markers.WITH_SLOPE_OF, value, plain)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule; the constant term comes first."""
    terms = [_like(float(coefficient), x) for coefficient in reversed(coefficients)]
    return functools.reduce(lambda inner, term: inner * x + term, terms)


def log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = mark(markers.EXACT, x + 1)
    excess = (mark(markers.EXACT, total - 1) - x) / total
    is_usual = (total > 0) & (total < math.inf)
    value = call("log", total) - tirx.Select(is_usual, excess, _like(0, x))
    return _with_slope_of(call("log1p", x), tirx.Select(tirx.EQ(total, _like(1, x)), x, value))


def expm1(x: Expr) -> Expr:
    terms = 16 if dtype_of(x) == "float64" else 9
    series = x * _polynomial(x, [1 / math.factorial(k + 1) for k in range(terms)])
    plain = call("exp", x) - 1
    return _with_slope_of(plain, tirx.Select(call("fabs", x) < 0.5, series, plain))


def softplus(x: Expr) -> Expr:
    # `abs` and `max` would each take a side of their own at 0, and the slopes would not add up.
    return tirx.Select(x > 0, x, _like(0, x)) + log1p(call("exp", tirx.Select(x > 0, -x, x)))


def _gated(x: Expr, gate: Expr, reach: float) -> Expr:
    """x·gate, where the gate is 0 or 1 beyond ±reach. There, infinity times 0 must not arise."""
    return tirx.Select(x > reach, x, tirx.Select(x < -reach, _like(-0.0, x), x * gate))


def silu(x: Expr) -> Expr:
    return _gated(x, call("sigmoid", x), 750)


def gelu_by_tanh(x: Expr) -> Expr:
    """GELU's tanh approximation, with 1 + tanh(u) as 2·sigmoid(2u), which does not cancel."""
    scale = 2 * math.sqrt(2 / math.pi)
    return _gated(x, call("sigmoid", x * _polynomial(x * x, [scale, scale * 0.044715])), 30)


def gelu(x: Expr) -> Expr:
    """GELU from the tail of the normal distribution, since 1 + erf cancels for a negative x."""
    t = _KNEE / (call("fabs", x) + _KNEE)
    # It is exactly 1/2 at 0, where the two sides meet.
    scaled = t * ((1 - t) * _polynomial(t - 0.5, _tail_fit(dtype_of(x))) + 0.5)
    tail = call("exp", x * x * -0.5) * scaled
    plain = (call("erf", x * _like(math.sqrt(0.5), x)) + 1) * 0.5
    return _gated(x, _with_slope_of(plain, tirx.Select(x > 0, 1 - tail, tail)), 39)


@functools.cache
def _tail_fit(dtype: str) -> list[float]:
    """P(t − 1/2), where Φ(−a) = exp(−a²/2)·t·(1/2 + (1 − t)·P) and t = knee/(a + knee)."""
    degree, reach = (21, 37) if dtype == "float64" else (8, 14)
    nodes = np.interp(np.polynomial.chebyshev.chebpts1(200), (-1, 1), (_KNEE / (reach + _KNEE), 1))
    # With so few digits, z² is exact.
    z = ((_KNEE / nodes - _KNEE) / math.sqrt(2)).astype("float32").astype("float64")
    t = _KNEE / (z * math.sqrt(2) + _KNEE)
    scaled = np.array([math.erfc(v) * math.exp(v * v) / 2 for v in z])
    fit = np.polynomial.Chebyshev.fit(
        t - 0.5, (scaled / t - 0.5) / (1 - t), degree, w=(1 - t) ** 0.5
    )
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def logsumexp(x: Any, axis: Axes, keepdims: bool) -> te.Tensor:
    if not isinstance(x, te.Tensor):
        raise BadType(f"logsumexp: `x` must be a TE tensor, got {type(x).__name__}")
    working, result = _dtypes(x)
    wide, axes = converted(x, working), axes_of(x, axis)
    zero = cast(0, working)

    def finite(v: Expr) -> Expr:
        return mark(markers.STOP_GRADIENT, tirx.Select(call("fabs", v) < math.inf, v, zero))

    def logarithm(total: Expr, shift: Expr) -> Expr:
        # The choice gives a row that is all −inf a gradient of 0.
        return tirx.Select(
            tirx.EQ(total, zero), cast(-math.inf, working), call("log", total) + shift
        )

    shift = zero
    if all(shape_of(x)[i] for i in axes):
        shift = elementwise("shift", finite, reduce(topi.max, wide, axes, keepdims=True))
    terms = elementwise("exp", lambda v, m: call("exp", v - m), wide, shift)
    y = elementwise("logsumexp", logarithm, reduce(topi.sum, terms, axes, keepdims=True), shift)
    kept = [n for i, n in enumerate(shape_of(x)) if i not in axes]
    return converted(y if keepdims else reshape(y, kept), result)
