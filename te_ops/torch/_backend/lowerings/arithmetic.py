"""Sums, products, quotients and powers, with eager's bits.

A 16-bit op is done in float32 and rounded once. Whether a lone number is first rounded to 16 bits
depends on the op, the side and the device:

    | Op           | CPU                                    | CUDA                           |
    | + and -      | Rounded                                | A Python number is not         |
    | *            | Not, if it is one element on the right | A Python number is not         |
    | /            | Not, if it is one element on the right | A product with its reciprocal  |
    | All the rest | Rounded                                | Rounded                        |
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from te_ops._dtypes import HALVES
from te_ops._frontend.values import shape_of
from te_ops._spec import is_float
from te_ops._torch_internals.backend import multiply_add, statically_known_true
from te_ops.torch._backend.lowerings.functions import exp2
from te_ops.torch._backend.lowerings.promotion import (
    ALL,
    FLOATS,
    REALS,
    Numbers,
    as_dtype,
    has_dtype,
    pointwise,
    promoted,
    why_not_dtypes,
    why_not_libm,
    why_not_numbers,
)
from te_ops.torch._backend.lowerings.scalar import Scalar, converted, number, opmath, where
from te_ops.torch._backend.lowerings.stages import elementwise
from te_ops.torch._backend.lowerings.table import Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def _operand(x: Any, out: Result, *, unrounded: bool = False) -> Scalar:
    if unrounded or (out.device == "cuda" and not isinstance(x, Scalar)):
        return as_dtype(x, opmath(out.dtype))
    return promoted(x, out.dtype)


def _is_lone(x: Any, out: Result) -> bool:
    """Whether PyTorch's kernel reads this right operand once, before its loop."""
    return not has_dtype(x) or (out.device == "cpu" and all(n == 1 for n in shape_of(x)))


def _why_not_sum(out: Result, a: Any, b: Any, alpha: Any = 1) -> str | None:
    if not {bool: out.dtype == "bool", float: is_float(out.dtype)}.get(type(alpha), True):
        return f"its alpha is no {out.dtype}"
    return why_not_dtypes(ALL, a, b) or why_not_numbers(out.dtype, alpha)


@lowers(aten.add.Tensor, aten.add.Scalar, unless=_why_not_sum)
def _add(out: Result, a: Any, b: Any, alpha: Any) -> Tensor:
    def element(*values: Any) -> Scalar:
        x, y = (_operand(value, out) for value in values)
        if type(alpha) in (int, float) and abs(alpha) == 1 and out.dtype != "bool":
            return x + y if alpha == 1 else x - y
        return y.times_plus(_operand(alpha, out), x)

    return elementwise(element, a, b, name="add")


@lowers(aten.sub.Tensor, aten.sub.Scalar, unless=_why_not_sum)
def _sub(out: Result, a: Any, b: Any, alpha: Any) -> Tensor:
    return _add(out, a, b, -alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar, unless=_why_not_sum)
def _rsub(out: Result, a: Any, b: Any, alpha: Any) -> Tensor:
    return _add(out, b, a, -alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar, unless=lambda out, *xs: why_not_dtypes(ALL, *xs))
def _mul(out: Result, a: Any, b: Any) -> Tensor:
    lone = _is_lone(b, out)
    return elementwise(
        lambda x, y: _operand(x, out) * _operand(y, out, unrounded=lone), a, b, name="mul"
    )


@lowers(multiply_add, unless=lambda out, *xs: why_not_dtypes(REALS, *xs))
def _multiply_add(out: Result, *operands: Any) -> Tensor:
    def element(*values: Any) -> Scalar:
        return Scalar.times_plus(*(_operand(x, out, unrounded=True) for x in values))

    return elementwise(element, *operands, name="fma")


def _why_not_divisor(out: Result, a: Any, b: Any) -> str | None:
    """For a division of integers, or with a remainder."""
    if is_float(out.dtype):
        return why_not_libm(out)
    if isinstance(b, torch.SymInt):
        is_safe = out.dtype in ("int32", "int64") and statically_known_true(b > 0)
    else:
        is_safe = not has_dtype(b) and converted(b, out.dtype) != 0
    return None if is_safe or out.device == "cuda" else "PyTorch checks its divisors for zero"


def _why_not_quotient(out: Result, a: Any, b: Any, rounding_mode: str | None = None) -> str | None:
    if reason := why_not_dtypes(REALS if rounding_mode else ALL, a, b):
        return reason
    is_expanded = has_dtype(b) and any(statically_known_true(step == 0) for step in b.stride())
    if rounding_mode and is_expanded and out.dtype in HALVES:
        return "PyTorch's precision depends on the divisor's strides"
    if rounding_mode == "floor" and is_float(out.dtype) and out.device == "cuda":
        return None if has_dtype(b) else "PyTorch floors a product with the reciprocal"
    is_plain = rounding_mode is None or (rounding_mode == "trunc" and is_float(out.dtype))
    return None if is_plain else _why_not_divisor(out, a, b)


@lowers(aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor, unless=_why_not_quotient)
@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, unless=_why_not_quotient)
def _div(out: Result, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    lone = _is_lone(b, out)
    # With a tensor of divisors, each step of a rounded division is in the result's dtype.
    dtype = out.dtype if rounding_mode and not lone else opmath(out.dtype)

    def element(dividend: Any, divisor: Any) -> Scalar:
        x = promoted(dividend, out.dtype).to(dtype)
        y = _operand(divisor, out, unrounded=lone).to(dtype)
        if rounding_mode == "floor":
            return _floor_quotient(x, y) if dtype in HALVES else x // y
        if not is_float(dtype):
            return x.quotient(y)
        if out.device == "cuda" and lone:
            quotient = x * (1 / (y if rounding_mode else number(divisor, "float64"))).to(dtype)
        else:
            quotient = x / y
        return quotient.call("trunc") if rounding_mode else quotient

    return elementwise(element, a, b, name="div")


@lowers(aten.floor_divide, unless=functools.partial(_why_not_quotient, rounding_mode="floor"))
def _floor_divide(out: Result, a: Any, b: Any) -> Tensor:
    return _div(out, a, b, "floor")


def _floor_quotient(x: Scalar, y: Scalar) -> Scalar:
    """The IR's own method, with each step rounded."""
    rest = x.remainder(y)
    nearly = (x - rest) / y - _signs_differ(rest, y).to(x.dtype)
    whole = nearly.call("floor")
    whole = where(nearly - whole > 0.5, whole + 1, whole)
    return where(y.equals(0), x / y, whole.call("copysign", x / y))


def _signs_differ(rest: Scalar, divisor: Scalar) -> Scalar:
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    """Unlike Python's, a zero keeps the dividend's sign."""
    if not is_float(x.dtype):
        return x % y
    rest = x.remainder(y)
    return where(_signs_differ(rest, y), rest + y, rest)


def _lerp(start: Scalar, end: Scalar, weight: Any) -> Scalar:
    """From the nearer end, so that both are exact."""
    weight = start.like(weight)
    is_near = abs(weight) < 0.5
    return (end - start).times_plus(where(is_near, weight, weight - 1), where(is_near, start, end))


pointwise(aten.remainder, _remainder, REALS, unless=_why_not_divisor)
pointwise(aten.fmod, Scalar.remainder, REALS, unless=_why_not_divisor)
pointwise(aten.neg, operator.neg, REALS)
pointwise(aten.reciprocal, lambda x: 1 / x)
pointwise(aten.addcmul, lambda x, a, b, value: (a * value).times_plus(b, x), REALS)
pointwise(aten.addcdiv, lambda x, a, b, value: x + a * value / b, FLOATS)
pointwise(aten.lerp.Tensor, _lerp, FLOATS)
pointwise(aten.lerp.Scalar, _lerp, FLOATS, numbers=Numbers.PARAMETERS)

#: PyTorch's powers that call no `pow`. Each step is rounded.
_POWERS: dict[float, Callable[[Scalar], Scalar]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: lambda x: x.call("sqrt"),
    -0.5: lambda x: x.call("rsqrt"),
}


def _is_number(x: Any) -> bool:
    return type(x) in (bool, int, float)


def _why_not_power(out: Result, base: Any, exponent: Any) -> str | None:
    if reason := why_not_dtypes(REALS, base, exponent) or why_not_numbers(out.dtype, exponent):
        return reason
    if is_float(out.dtype):
        is_vectorised = out.dtype != "float64" or (_is_number(exponent) and exponent in _POWERS)
        return None if is_vectorised else why_not_libm(out)
    if (_is_number(exponent) and exponent >= 0) or (_is_number(base) and base == 2):
        return None
    return "its exponents are integers that vary, or negative"


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, unless=_why_not_power)
def _pow(out: Result, base: Any, exponent: Any) -> Tensor:
    constant = converted(exponent, out.dtype) if _is_number(exponent) else None
    # The CPU has no special cases for float16, so there they must round only once.
    is_general = (out.dtype, out.device) == ("float16", "cpu")
    if constant in (0.5, -0.5) and (is_general or constant != exponent):
        constant = None
    is_of_two = _is_number(base) and base == 2

    def element(*values: Any) -> Scalar:
        x, y = (promoted(value, out.dtype) for value in values)
        if not is_float(out.dtype):
            return x.like(1) << y if is_of_two else _whole_power(x, int(exponent))
        if constant in _POWERS:
            return _POWERS[constant](x if is_general else x.to(out.dtype))
        return exp2(y) if is_of_two else x.call("pow", y)

    return elementwise(element, base, exponent, name="pow")


def _whole_power(x: Scalar, exponent: int) -> Scalar:
    if exponent < 2:
        return x if exponent else x.like(1)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root
