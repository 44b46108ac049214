"""Functions whose plain formulas overflow or cancel.

Each is made of smooth pieces, so that derived gradients of any order are right where pieces meet.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from te_ops import _markers
from te_ops._errors import BadType
from te_ops._intrinsics import mark
from te_ops._spec import is_float
from te_ops._syntax.methods import Axes, axes_of, converted, reduce, reshape
from te_ops._syntax.operands import (
    Expr,
    call,
    cast,
    dtype_of,
    elementwise,
    is_number,
    operand,
    shape_of,
    working_dtype,
)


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
    working, result = _dtypes(x)
    return elementwise(name, lambda v: cast(formula(cast(v, working)), result), x)


def _like(number: float, x: Expr) -> Expr:
    return cast(number, dtype_of(x))


def _constant(x: Expr) -> Expr:
    return mark(_markers.STOP_GRADIENT, x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule; the constant term comes first."""
    terms = [_like(float(coefficient), x) for coefficient in reversed(coefficients)]
    return functools.reduce(lambda inner, term: inner * x + term, terms)


def log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = mark(_markers.EXACT, x + 1)
    excess = (mark(_markers.EXACT, total - 1) - x) / total
    excess = tirx.Select((total > 0) & (total < math.inf), excess, _like(0, x))
    return call("log", total) - _constant(excess)


def expm1(x: Expr) -> Expr:
    terms = 16 if dtype_of(x) == "float64" else 9
    series = x * _polynomial(x, [1 / math.factorial(k + 1) for k in range(terms)])
    return tirx.Select(call("fabs", x) < 0.5, series, call("exp", x) - 1)


def softplus(x: Expr) -> Expr:
    # `abs` and `max` would each take a side of their own at 0, and the slopes would not add up.
    return tirx.Select(x > 0, x, _like(0, x)) + log1p(call("exp", tirx.Select(x > 0, -x, x)))


def _gated(x: Expr, gate: Expr, reach: float) -> Expr:
    """x·gate, where the gate is 0 or 1 beyond ±reach. There, infinity times 0 must not arise."""
    return tirx.Select(x > reach, x, tirx.Select(x < -reach, _like(-0.0, x), x * gate))


def silu(x: Expr) -> Expr:
    return _gated(x, call("sigmoid", x), 750)


def gelu_by_tanh(x: Expr) -> Expr:
    """1 + tanh(u) is 2·sigmoid(2u), which does not cancel."""
    scale = 2 * math.sqrt(2 / math.pi)
    return _gated(x, call("sigmoid", x * _polynomial(x * x, [scale, scale * 0.044715])), 30)


def gelu(x: Expr) -> Expr:
    """Below −3, where 1 + erf cancels, the tail comes from the density and Mills's ratio."""
    centre = (call("erf", x * _like(math.sqrt(0.5), x)) + 1) * 0.5
    square = x * x
    above, below = _mills_ratio(40 if dtype_of(x) == "float64" else 8)
    ratio = -x * _polynomial(square, above / math.sqrt(2 * math.pi)) / _polynomial(square, below)
    # The slope of erf does not cancel, and is far shorter than the ratio's.
    tail = _constant(call("exp", square * -0.5) * ratio) + (centre - _constant(centre))
    return _gated(x, tirx.Select(x < -3, tail, centre), 40)


def _mills_ratio(depth: int) -> tuple[np.ndarray, np.ndarray]:
    """P and Q for a·P(a²)/Q(a²) = 1/(a + 1/(a + 2/(a + 3/…))), cut at an even depth."""
    a = np.polynomial.Polynomial([0, 1])
    above, below = a**0, a
    for k in range(depth - 1, 0, -1):
        above, below = below, a * below + k * above
    return above.coef[1::2], below.coef[::2]


def logsumexp(x: Any, axis: Axes, keepdims: bool) -> te.Tensor:
    if not isinstance(x, te.Tensor):
        raise BadType(f"logsumexp: `x` must be a TE tensor, got {type(x).__name__}")
    working, result = _dtypes(x)
    wide, axes = converted(x, working), axes_of(x, axis)
    zero = cast(0, working)

    def finite(v: Expr) -> Expr:
        return _constant(tirx.Select(call("fabs", v) < math.inf, v, zero))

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
