"""Inspect, make and convert TE tensors and scalar expressions. Importing this loads no TVM."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

from te_ops._dtypes import FLOAT8
from te_ops._errors import BadType, BadValue
from te_ops._frontend.counts import Count, uncounted
from te_ops._frontend.lazy_tvm import te, tirx
from te_ops._frontend.results import is_sequence, unflatten
from te_ops._spec import dtype_name, is_float
from te_ops._symbolic.size import Size, are_constant, equal, example


def dtype_of(value: Any) -> str:
    """The name of the dtype of a tensor, an element of one, or a scalar expression."""
    return str(value.expr_ty())


def shape_of(tensor: te.Tensor) -> tuple[int, ...]:
    """A run-time extent is a `Size`, so compare shapes with `same_shape`, and not with `==`."""
    from te_ops._frontend.extents import size_of

    return tuple(int(e) if (size := size_of(e)) is None else size for e in tensor.shape)


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether the extents are equal: proved, or else assumed."""
    if len(first) != len(second):
        return False
    # One difference is all that a False needs to assume.
    pairs = sorted(zip(first, second, strict=True), key=lambda p: example(p[0]) == example(p[1]))
    return all(equal(*pair) for pair in pairs)


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """NumPy's rule. Two run-time extents are assumed to be equal, unless one of them is 1."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            own, common = shape[axis], result[axis]
            if own == 1 or (example(own) == example(common) and common != 1 and equal(own, common)):
                continue
            if common == 1 or (example(common) == 1 and equal(common, 1)):
                result[axis] = own
            elif not equal(own, 1):
                raise BadValue(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def broadcast_load(tensor: te.Tensor, at: Sequence[Any], shape: Sequence[int] = ()) -> Any:
    """The element at a point of `shape`, their broadcast. Only run-time extents need the shape."""
    axes = range(-tensor.ndim, 0)
    own = shape_of(tensor)
    return tensor(*(0 if is_spread(own[i], (shape or own)[i]) else at[i] for i in axes))


def is_spread(extent: int, over: int) -> bool:
    """Whether an axis is read only at 0. `broadcast_shapes` has assumed all that this needs."""
    return extent == 1 or example(extent) != example(over)


def working_dtype(dtype: str) -> str:
    """The float dtype in which to compute with values of this dtype, and with their gradients."""
    return "float64" if dtype == "float64" else "float32"


def refuse_float8(what: str, *dtypes: str) -> None:
    """Float8 is for storage. `what` names the operation that would compute in it."""
    for dtype in dtypes:
        if dtype in FLOAT8:
            raise BadType(f"{what} cannot compute in {dtype}; cast first, with astype('float32')")


def const(value: Any, dtype: Any = None) -> Any:
    """A scalar constant of the given dtype, from a number or an extent such as `x.shape[0]`.

    Unlike a bare Python float, it does not widen the 16-bit values that it meets.
    """
    from te_ops._frontend.extents import is_run_time_constant

    if type(value) is Count:
        value = int(value) if dtype is None else uncounted(value)
    if isinstance(value, Size) or is_run_time_constant(value):
        own = getattr(value, "ty", "int64")
        return _run_time_const(value, _dtype_name(own if dtype is None else dtype))
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        value, dtype = value.value, value.ty if dtype is None else dtype
    elif getattr(value, "shape", None) == () and hasattr(value, "item"):
        value, dtype = value.item(), value.dtype if dtype is None else dtype
    if not isinstance(value, numbers.Real):
        raise BadType(f"const: `value` must be a number, got {type(value).__name__}")
    if dtype is None:
        return tirx.const(value)
    dtype = _dtype_name(dtype)
    if dtype in FLOAT8:
        # TVM would fold a constant of the dtype into its next cast, without rounding it.
        return tirx.Cast(dtype, tirx.const(float(value), "float64"))
    if is_float(dtype):
        number: float = float(value)
    elif math.isfinite(value) and value == int(value):  # type: ignore[call-overload]
        number = int(value)  # type: ignore[call-overload]
    else:
        raise BadValue(f"const: `value` must be a whole number for {dtype}, got {value}")
    try:
        return tirx.const(number, dtype)
    except ValueError as error:
        raise BadValue(f"const: `value` must be within {dtype}'s range, got {value}") from error


def _dtype_name(dtype: Any) -> str:
    return dtype_name(str(dtype) if type(dtype).__module__.startswith("tvm") else dtype)


def _run_time_const(value: Any, dtype: str) -> Any:
    from te_ops._frontend.extents import fixed, holds, size_of, to_tir

    if dtype in FLOAT8:
        return tirx.Cast(dtype, _run_time_const(value, "float64"))
    size = value if isinstance(value, Size) else size_of(value)
    if size is None:
        # A fraction's range and wholeness cannot be made conditions.
        is_safe = dtype in ("bfloat16", "float32", "float64")
        return value.astype(dtype) if is_safe else const(fixed(value), dtype)
    if not holds(dtype, size):
        raise BadValue(f"const: `value` must be within {dtype}'s range, got {example(size)}")
    return to_tir(size).astype(dtype)


def ratio(dividend: float, divisor: float, dtype: str) -> Any:
    """`const(dividend / divisor, dtype)`, where either may be a run-time extent."""
    if are_constant(dividend, divisor):  # type: ignore[arg-type]
        return const(dividend / divisor, dtype)
    return tirx.Div(const(dividend, "float64"), const(divisor, "float64")).astype(dtype)


def as_tensor(value: Any, what: str) -> te.Tensor:
    """A tensor as it is, and a scalar as a 0-d tensor. `what` names the value in an error."""
    if isinstance(value, te.Tensor):
        return value
    scalar = as_scalar(value, what)
    return te.compute((), lambda: scalar, "scalar")


def as_scalar(value: Any, what: str) -> Any:
    if hasattr(value, "asobject"):  # x[i] and a == b become expressions on demand.
        value = value.asobject()
    if isinstance(value, numbers.Real | Size) or getattr(value, "shape", None) == ():
        return const(value)
    if type(getattr(value, "ty", None)).__name__ != "PrimType":
        raise BadType(
            f"{what} must be a TE tensor, a scalar expression or a number, "
            f"got {type(value).__name__}"
        )
    return value


def describe(tensors: Sequence[te.Tensor | None]) -> str:
    return ", ".join(
        "None" if tensor is None else f"{tensor.dtype}{list(shape_of(tensor))}"
        for tensor in tensors
    )


def only_element(value: Any, what: str) -> Any:
    if not isinstance(value, te.Tensor):
        return as_scalar(value, what)
    if not same_shape(shape_of(value), [1] * value.ndim):
        raise BadValue(f"{what} must have one element, got {describe([value])}")
    return value(*[0] * value.ndim)


def marked(marker: str, value: Any) -> Any:
    """Wrap a scalar, each element of a tensor, or a tuple of either in one of `markers`."""
    name = marker.rpartition(".")[2]
    if is_sequence(value):
        return unflatten(value, [None if part is None else marked(marker, part) for part in value])
    if isinstance(value, te.Tensor):
        return te.compute(value.shape, lambda *index: marked(marker, value(*index)), name)
    scalar = as_scalar(value, f"{name}: `value`")
    from te_ops._frontend.intrinsics import mark

    return mark(marker, scalar)
