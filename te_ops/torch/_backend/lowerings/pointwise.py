"""Comparisons, logic, rounding, and ops that choose among their operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from te_ops._dtypes import DTYPES, UNSIGNED
from te_ops._frontend.values import const
from te_ops._spec import is_float
from te_ops.torch._backend.lowerings.promotion import (
    BITS,
    FLOATS,
    REALS,
    WHOLE,
    Numbers,
    Promotion,
    as_dtype,
    dtype_of,
    has_dtype,
    pointwise,
    why_not_numbers,
)
from te_ops.torch._backend.lowerings.scalar import Scalar, number, where
from te_ops.torch._backend.lowerings.stages import compute, elementwise
from te_ops.torch._backend.lowerings.table import Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def _of_floats(test: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda x: test(x) if is_float(x.dtype) else number(False, "bool")


def _signbit(x: Scalar) -> Scalar:
    return (x.view(x.dtype.replace("float", "int")) if is_float(x.dtype) else x) < 0


_TESTS: dict[Any, Callable[..., Scalar]] = {
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
    aten.eq: Scalar.equals,
    aten.ne: Scalar.differs,
    aten.isnan: Scalar.is_nan,
    aten.isinf: _of_floats(lambda x: abs(x).equals(math.inf)),
    aten.isposinf: _of_floats(lambda x: x.equals(math.inf)),
    aten.isneginf: _of_floats(lambda x: x.equals(-math.inf)),
    aten.signbit: _signbit,
}
for _op, _test in _TESTS.items():
    pointwise(_op, _test, promotion=Promotion.COMMON)

pointwise(aten.logical_and, operator.and_)
pointwise(aten.logical_or, operator.or_)
pointwise(aten.logical_xor, operator.xor)
pointwise(aten.logical_not, operator.invert)
pointwise(aten.bitwise_and, operator.and_, BITS | {*UNSIGNED})
pointwise(aten.bitwise_or, operator.or_, BITS | {*UNSIGNED})
pointwise(aten.bitwise_xor, operator.xor, BITS | {*UNSIGNED})
pointwise(aten.bitwise_not, operator.invert, BITS)
pointwise([aten.bitwise_left_shift, aten.__lshift__], operator.lshift, WHOLE)
pointwise([aten.bitwise_right_shift, aten.__rshift__], operator.rshift, WHOLE)


def _rounding(name: str) -> Callable[[Scalar], Scalar]:
    return lambda x: x.call(name) if is_float(x.dtype) else x


def _round_to(x: Scalar, decimals: int) -> Scalar:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).call("nearbyint") * scale
    return (x * scale).call("nearbyint") / scale


def _why_not_decimals(out: Result, x: Any, decimals: int) -> str | None:
    if out.device == "cuda" and DTYPES[out.dtype].itemsize == 2:
        return "PyTorch rounds each of its steps"
    return "its power of ten may overflow" if abs(decimals) > 30 else None


def _sign(x: Scalar) -> Scalar:
    return x if x.dtype == "bool" else where(x < 0, -1, (x > 0).to(x.dtype))


pointwise(aten.floor, _rounding("floor"), REALS)
pointwise(aten.ceil, _rounding("ceil"), REALS)
pointwise(aten.trunc, _rounding("trunc"), REALS)
pointwise(aten.round.default, _rounding("nearbyint"), REALS)
pointwise(aten.round.decimals, _round_to, FLOATS, unless=_why_not_decimals)
pointwise(aten.frac, lambda x: x - x.call("trunc"), FLOATS)
pointwise(aten.abs, abs, REALS)
pointwise([aten.sign, aten.sgn], _sign)


def _ignoring_nan(pick: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Scalar]:
    return lambda a, b: where(a.is_nan(), b, where(b.is_nan(), a, pick(a, b)))


pointwise(aten.maximum, Scalar.maximum)
pointwise(aten.minimum, Scalar.minimum)
pointwise(aten.fmax, _ignoring_nan(Scalar.maximum))
pointwise(aten.fmin, _ignoring_nan(Scalar.minimum))
pointwise(aten.clamp, Scalar.clamp, REALS, numbers=Numbers.BOUNDS)
pointwise(aten.clamp_min, Scalar.maximum, REALS, numbers=Numbers.BOUNDS)
pointwise(aten.clamp_max, Scalar.minimum, REALS, numbers=Numbers.BOUNDS)


@lowers(aten.nan_to_num)
def _nan_to_num(out: Result, x: Tensor, nan: Any, posinf: Any, neginf: Any) -> Tensor:
    largest = DTYPES[out.dtype].largest

    def element(value: Scalar) -> Scalar:
        finite = where(value.equals(math.inf), largest if posinf is None else posinf, value)
        finite = where(value.equals(-math.inf), -largest if neginf is None else neginf, finite)
        return where(value.is_nan(), 0 if nan is None else nan, finite)

    return elementwise(element, x, name="nan_to_num") if is_float(out.dtype) else x


@lowers(aten.where.self)
def _where(out: Result, condition: Tensor, then: Any, otherwise: Any) -> Tensor:
    def element(test: Scalar, *values: Any) -> Scalar:
        return where(test.to("bool"), *(as_dtype(value, out.dtype) for value in values))

    return elementwise(element, condition, then, otherwise, name="where")


def why_not_filler(out: Result, value: Any) -> str | None:
    """PyTorch takes a 0-d tensor for a number here, and checks that it fits."""
    if not has_dtype(value):
        return why_not_numbers(out.dtype, value)
    dtype = getattr(torch, out.dtype)
    if value.ndim == 0 and torch.promote_types(value.dtype, dtype) == dtype:
        return None
    return f"its {dtype_of(value)} may not fit {out.dtype}"


@lowers(aten.masked_fill, unless=lambda out, x, mask, value: why_not_filler(out, value))
def _masked_fill(out: Result, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(out, mask, value, x)


def _triangle(keeps: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Tensor]:
    def lowering(out: Result, x: Tensor, diagonal: int) -> Tensor:
        def element(*at: Any) -> Scalar:
            edge = Scalar(at[-2]) + Scalar(const(diagonal, "int64"))
            return where(keeps(Scalar(at[-1]), edge), Scalar(x(*at)), 0)

        return compute(out.shape, element, "triangle")

    return lowering


lowers(aten.tril)(_triangle(operator.le))
lowers(aten.triu)(_triangle(operator.ge))
