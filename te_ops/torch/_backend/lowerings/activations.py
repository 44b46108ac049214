"""Activations and their gradients. Each is one node, and is rounded once as in eager."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from te_ops._dtypes import HALVES
from te_ops.torch._backend.lowerings.functions import (
    EXP2_SERIES,
    IN_FLOAT64,
    ROUNDER,
    expm1,
    polynomial,
    power_of_two,
)
from te_ops.torch._backend.lowerings.promotion import (
    FLOATS,
    REALS,
    Numbers,
    pointwise,
    why_not_dtypes,
)
from te_ops.torch._backend.lowerings.scalar import Scalar, converted, where
from te_ops.torch._backend.lowerings.stages import elementwise
from te_ops.torch._backend.lowerings.table import Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: Minimax fits in a = |x| of log₂ Φ(−a) and of φ(a)/Φ(−a). They are weighted for the absolute error
#: of Φ and of GELU's slope, which is about 1e-7 before rounding, like that of PyTorch's `1 + erf`.
_LOG_TAIL = (
    *(-1, -1.15111686, -0.459082737, -0.0529267384),
    *(0.0077240441, -0.000647758136, 1.77552446e-05),
)
_HAZARD = (
    *(0.79788336, 0.636620084, 0.10905081, -0.0192893931),
    *(7.308435e-05, 0.00105273661, -0.000283289326, 2.71995391e-05),
)
#: Here the first fit is −127, which `power_of_two` makes 0.
_END_OF_TAIL = 12.2918
#: GELU's approximation is x·sigmoid(x·(_LINEAR + _CUBIC·x²)), since 1 + tanh u = 2·sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715

_piecewise = functools.partial(pointwise, takes=FLOATS, numbers=Numbers.PARAMETERS)
_smooth = functools.partial(_piecewise, libm=IN_FLOAT64)


def _hard_gate(x: Scalar) -> Scalar:
    return (x + 3).clamp(0, 6)


def _hardswish_backward(dy: Scalar, x: Scalar) -> Scalar:
    return where(x <= -3, 0, where(x >= 3, dy, dy * (x / 3 + 0.5)))


def _leaky_relu_backward(dy: Scalar, x: Scalar, slope: float, is_result: bool) -> Scalar:
    return where(x > 0, dy, dy * slope)


def _why_not_from_result(out: Result, dy: Any, x: Any, slope: Any, is_result: bool) -> str | None:
    return "its result does not tell its input's sign" if is_result and slope < 0 else None


def _why_not_threshold(out: Result, *args: Any) -> str | None:
    is_inexact = any(type(x) in (int, float) and converted(x, out.dtype) != x for x in args)
    if is_inexact and out.device == "cuda" and out.dtype in HALVES:
        return f"its threshold may be rounded to {out.dtype}"
    return None


_threshold = functools.partial(_piecewise, takes=REALS, unless=_why_not_threshold)

pointwise(aten.relu, lambda x: x.maximum(0), REALS)
pointwise(aten.hardtanh, Scalar.clamp, FLOATS, numbers=Numbers.BOUNDS)
_piecewise(aten.hardtanh_backward, lambda dy, x, low, high: where((x > low) & (x < high), dy, 0))
_threshold(aten.threshold, lambda x, edge, value: where(x <= edge, value, x))
_threshold(aten.threshold_backward, lambda dy, x, edge: where(x <= edge, 0, dy))
_piecewise(aten.hardsigmoid, lambda x: _hard_gate(x) / 6)
_piecewise(aten.hardsigmoid_backward, lambda dy, x: where(abs(x) < 3, dy * (1 / 6), 0))
_piecewise(aten.hardswish, lambda x: x * _hard_gate(x) / 6)
_piecewise(aten.hardswish_backward, _hardswish_backward)
_piecewise(aten.leaky_relu, lambda x, slope: where(x > 0, x, x * slope))
_piecewise(aten.leaky_relu_backward, _leaky_relu_backward, unless=_why_not_from_result)
_piecewise(aten._prelu_kernel, lambda x, slope: where(x > 0, x, x * slope))


@lowers(aten._prelu_kernel_backward, unless=lambda out, *xs: why_not_dtypes(FLOATS, *xs))
def _prelu_backward(out: tuple[Result, Result], *operands: Tensor) -> list[Tensor]:
    def to_input(dy: Scalar, x: Scalar, slope: Scalar) -> Scalar:
        return where(x > 0, dy, dy * slope)

    def to_slope(dy: Scalar, x: Scalar, slope: Scalar) -> Scalar:
        return where(x > 0, 0, dy * x)

    return [elementwise(formula, *operands, name="prelu") for formula in (to_input, to_slope)]


def _normal(x: Scalar) -> tuple[Scalar, Scalar]:
    """The normal distribution Φ and its density φ. In float32 they share one exponential."""
    if x.dtype == "float64":
        density = (x * x * -0.5).call("exp") * (1 / math.sqrt(2 * math.pi))
        return ((x * math.sqrt(0.5)).call("erf") + 1) * 0.5, density
    size = abs(x).minimum(_END_OF_TAIL)
    exponent = polynomial(size, _LOG_TAIL)
    shifted = exponent + ROUNDER
    tail = polynomial(exponent - (shifted - ROUNDER), EXP2_SERIES) * power_of_two(shifted)
    return where(x > 0, 1 - tail, tail), tail * polynomial(size, _HAZARD)


def _tanh_gate(x: Scalar) -> Scalar:
    return (x * (x * x).times_plus(_CUBIC, _LINEAR)).call("sigmoid")


def _gelu(x: Scalar, approximate: str) -> Scalar:
    return x * (_tanh_gate(x) if approximate == "tanh" else _normal(x)[0])


def _gelu_backward(dy: Scalar, x: Scalar, approximate: str) -> Scalar:
    if approximate == "tanh":
        gate = _tanh_gate(x)
        slope = gate * (1 - gate) * (x * x).times_plus(3 * _CUBIC, _LINEAR)
    else:
        gate, slope = _normal(x)
    return dy * x.times_plus(slope, gate)


def _why_not_gelu(out: Result, *operands: Any, approximate: str) -> str | None:
    return None if approximate in ("none", "tanh") else "its approximation is unknown"


def _silu_backward(dy: Scalar, x: Scalar) -> Scalar:
    gate = x.call("sigmoid")
    return dy * gate * x.times_plus(1 - gate, 1)


def _mish_gate(x: Scalar) -> tuple[Scalar, Scalar]:
    """tanh(softplus(x)) and its slope, from one exponential. Beyond 20 they are 1 and 0."""
    e = x.minimum(20).call("exp")
    n = e * (e + 2)
    return n / (n + 2), where(x > 20, 0, e * (e + 1) / (n + 2) * (4 / (n + 2)))


def _mish_backward(dy: Scalar, x: Scalar) -> Scalar:
    gate, slope = _mish_gate(x)
    return dy * x.times_plus(slope, gate)


def _softplus(x: Scalar, beta: float, edge: float) -> Scalar:
    return where(x * beta > edge, x, (x * beta).call("exp").call("log1p") / beta)


def _softplus_backward(dy: Scalar, x: Scalar, beta: float, edge: float) -> Scalar:
    e = (x * beta).call("exp")
    return where(x * beta > edge, dy, dy * e / (e + 1))


def _elu(x: Scalar, alpha: float, scale: float, rate: float) -> Scalar:
    return where(x < 0, expm1(x * rate) * (x.like(alpha) * scale), x * scale)


def _elu_backward(
    dy: Scalar, alpha: float, scale: float, rate: float, is_result: bool, x: Scalar
) -> Scalar:
    depth = x.like(alpha) * scale
    below = dy * rate * (x + depth) if is_result else dy * rate * depth * (x * rate).call("exp")
    return where(x > 0, dy * scale, below)


def _why_not_elu_backward(
    out: Result, dy: Any, alpha: Any, scale: Any, rate: Any, is_result: bool, x: Any
) -> str | None:
    return _why_not_from_result(out, dy, x, alpha, is_result)


_piecewise(aten.sigmoid_backward, lambda dy, y: dy * (1 - y) * y)
_piecewise(aten.tanh_backward, lambda dy, y: dy * (-y).times_plus(y, 1))
_smooth(aten.gelu, _gelu, unless=_why_not_gelu)
_smooth(aten.gelu_backward, _gelu_backward, unless=_why_not_gelu)
_smooth(aten.silu, lambda x: x * x.call("sigmoid"))
_smooth(aten.silu_backward, _silu_backward)
_smooth(aten.mish, lambda x: x * _mish_gate(x)[0])
_smooth(aten.mish_backward, _mish_backward)
_smooth(aten.softplus, _softplus)
_smooth(aten.softplus_backward, _softplus_backward)
_smooth(aten.elu, _elu)
_smooth(aten.elu_backward, _elu_backward, unless=_why_not_elu_backward)
