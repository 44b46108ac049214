"""Inspect, make and convert TE tensors and scalar expressions. Importing this loads no TVM."""

from __future__ import annotations

import math
import numbers
from typing import Any

from te_ops._errors import BadType, BadValue
from te_ops._frontend.lazy_tvm import te, tirx
from te_ops._frontend.results import is_sequence, unflatten
from te_ops._spec import dtype_name, is_float


def dtype_of(value: Any) -> str:
    """The name of the dtype of a tensor, an element of one, or a scalar expression."""
    return str(value.expr_ty())


def shape_of(tensor: te.Tensor) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape))


def working_dtype(dtype: str) -> str:
    """The float dtype in which to compute with values of this dtype, and with their gradients."""
    return "float64" if dtype == "float64" else "float32"


def const(value: Any, dtype: Any = None) -> Any:
    """A scalar constant of the given dtype, from a number or an extent such as `x.shape[0]`.

    Unlike a bare Python float, it does not widen the 16-bit values that it meets.
    """
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        value, dtype = value.value, value.ty if dtype is None else dtype
    elif getattr(value, "shape", None) == () and hasattr(value, "item"):
        value, dtype = value.item(), value.dtype if dtype is None else dtype
    if not isinstance(value, numbers.Real):
        raise BadType(f"const: `value` must be a number, got {type(value).__name__}")
    if dtype is None:
        return tirx.const(value)
    dtype = dtype_name(str(dtype) if type(dtype).__module__.startswith("tvm") else dtype)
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


def as_tensor(value: Any, what: str) -> te.Tensor:
    """A tensor as it is, and a scalar as a 0-d tensor. `what` names the value in an error."""
    if isinstance(value, te.Tensor):
        return value
    scalar = as_scalar(value, what)
    return te.compute((), lambda: scalar, "scalar")


def as_scalar(value: Any, what: str) -> Any:
    if hasattr(value, "asobject"):  # x[i] and a == b become expressions on demand.
        value = value.asobject()
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return const(value)
    if type(getattr(value, "ty", None)).__name__ != "PrimType":
        raise BadType(
            f"{what} must be a TE tensor, a scalar expression or a number, "
            f"got {type(value).__name__}"
        )
    return value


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
