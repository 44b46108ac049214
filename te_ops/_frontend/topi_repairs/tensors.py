"""Helpers for the repairs. Their stages have no tags: TOPI refuses one within a tag scope."""

import math
import numbers
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from te_ops._dtypes import FLOAT8, HALVES, INTEGERS, SIGNED
from te_ops._errors import BadType, BadValue
from te_ops._frontend.extents import to_tir
from te_ops._frontend.values import const, dtype_of, same_shape, shape_of
from te_ops._spec import float_info, is_float, numpy_dtype
from te_ops._symbolic.size import Size


def wide(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def index(value: int) -> Any:
    return to_tir(value)


def compute(shape: Sequence[int], element: Callable[..., Any], name: str) -> Any:
    return te.compute([index(n) for n in shape], lambda *at: element(*at), name)


def axis_over(extent: int) -> Any:
    return te.reduce_axis((index(0), index(extent)), "k")


def cast(x: Any, dtype: str) -> Any:
    """The tensor in another dtype. Unlike `topi.cast`, the stage has no tag and keeps x's name."""
    if dtype_of(x) == dtype:
        return x
    return te.compute(x.shape, lambda *at: x(*at).astype(dtype), x.op.name)


def widen(x: Any) -> Any:
    return cast(x, wide(dtype_of(x)))


def as_number(value: Any) -> Any:
    """The Python number behind a constant of NumPy's or TVM's. Anything else stays as it is."""
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def number(value: Any, dtype: str) -> Any:
    """A constant. Past a float's range it is infinite, where TVM would refuse it."""
    if isinstance(value, Size) or dtype in FLOAT8:
        return const(value, dtype)
    if not is_float(dtype):
        return tirx.const(int(value), dtype)
    if abs(value) > float(float_info(dtype).max):
        with np.errstate(over="ignore"):
            value = np.array(float(value)).astype(numpy_dtype(dtype))
    return tirx.const(float(value), dtype)


def scalar(value: Any, dtype: str) -> Any:
    """A number, a scalar expression or a 0-d tensor, as an expression of the dtype."""
    value = as_number(value)
    if isinstance(value, numbers.Real):
        return number(value, dtype)
    return (value() if isinstance(value, te.Tensor) else value).astype(dtype)


def limits(dtype: str) -> tuple[Any, Any]:
    """The least and the greatest integer, or boolean."""
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_infinite(value: Any) -> Any:
    return tirx.EQ(te.abs(value), number(math.inf, dtype_of(value)))


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def axis_of(x: Any, axis: Any) -> int:
    axis = operator.index(as_number(axis))
    if not -x.ndim <= axis < x.ndim:
        raise BadValue(f"axis {axis} is out of range for the shape {shape_of(x)}")
    return int(axis % x.ndim)


def spatial_axes(x: Any, layout: str, count: int) -> list[int]:
    """Where the last `count` of D, H and W are in a layout such as NCHW4c."""
    letters = re.sub(r"\d", "", layout)
    names = "DHW"[-count:]
    if len(letters) != x.ndim or any(letters.upper().count(name) != 1 for name in names):
        raise BadValue(f"the layout {layout!r} does not fit {count} axes of {shape_of(x)}")
    return [letters.index(name) for name in names]


def require_float(x: Any) -> None:
    if not is_float(dtype_of(x)):
        raise BadType(f"it takes floats, got {dtype_of(x)}; cast first")


def require_shape(x: Any, shape: Sequence[int], what: str) -> None:
    if not same_shape(shape_of(x), shape):
        raise BadValue(f"{what} must have the shape {tuple(shape)}, got {shape_of(x)}")


def checked(extent: int, name: str) -> Callable[[Any], Any]:
    """A function that resolves a negative index, by a table load that is bounds-checked."""
    positions = compute([extent], lambda i: i, name)

    def position(given: Any) -> Any:
        if dtype_of(given) not in INTEGERS:
            raise BadType(f"indices must be integers, got {dtype_of(given)}")
        long = given.astype("int64")
        is_signed = dtype_of(given) in SIGNED
        return positions(tirx.Select(long < 0, long + extent, long) if is_signed else long)

    return position
