"""NumPy's `%` and `//` on two float expressions. Stock TVM cannot build its own nodes for them."""

from typing import Any

from tvm import te, tirx

from te_ops._frontend import markers
from te_ops._frontend.intrinsics import mark
from te_ops._frontend.values import dtype_of


def _constant(value: Any) -> Any:
    return mark(markers.STOP_GRADIENT, value)


def _overshoots(rest: Any, b: Any) -> Any:
    """Whether the truncated quotient lies above the floor."""
    zero = tirx.const(0, dtype_of(b))
    return te.any(te.all(rest < zero, b > zero), te.all(rest > zero, b < zero))


def remainder(a: Any, b: Any) -> Any:
    zero, rest = tirx.const(0, dtype_of(a)), tirx.Mod(a, b)
    # A zero with the divisor's sign, and with the remainder's gradient.
    signed = tirx.Sub(_constant(tirx.copysign(zero, b)), _constant(rest) - rest)
    truncated = tirx.Select(tirx.EQ(rest, zero), signed, rest)
    return tirx.Select(_overshoots(rest, b), rest + b, truncated)


def quotient(a: Any, b: Any) -> Any:
    """a // b, consistent with the exact remainder: 1 // 0.1 is 9, where `floor(a/b)` is 10."""
    dtype, rest, plain = dtype_of(a), tirx.Mod(a, b), tirx.Div(a, b)
    nearly = tirx.Div(tirx.Sub(a, rest), b) - _overshoots(rest, b).astype(dtype)
    whole = te.floor(nearly)
    whole = tirx.Select(
        nearly - whole > tirx.const(0.5, dtype), whole + tirx.const(1, dtype), whole
    )
    by_zero = tirx.EQ(b, tirx.const(0, dtype))
    return _constant(tirx.Select(by_zero, plain, tirx.copysign(whole, plain)))
