"""A tensor's methods, with NumPy's arguments and result dtypes."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import ir, te, tirx, topi

from te_ops._dtypes import FLOAT8, UNSIGNED
from te_ops._errors import BadType, BadValue
from te_ops._frontend import markers
from te_ops._frontend.counts import counted
from te_ops._frontend.extents import is_run_time_constant
from te_ops._frontend.intrinsics import mark
from te_ops._frontend.syntax.operands import (
    cast,
    elementwise,
    extents,
    is_constant,
    operand,
    resolved,
    rounded,
)
from te_ops._frontend.syntax.properties import name_of
from te_ops._frontend.values import const, dtype_of, refuse_float8, shape_of, working_dtype
from te_ops._spec import ITEMSIZE, is_float
from te_ops._symbolic.size import Size, equal, fix, maximum

Axes = int | Sequence[int] | None


def astype(value: Any, dtype: Any, span: Any = None) -> Any:
    x = operand(value)
    try:
        name = name_of(dtype)
    except BadType:
        if not isinstance(dtype, str | ir.PrimType) or str(dtype) in ("float8", "fp8"):
            raise
        name = str(dtype)  # TVM has spellings and dtypes of its own.
    # TVM would keep all of a constant's digits.
    if is_constant(x) and name in FLOAT8:
        return const(x, name)
    if is_constant(x) and re.match(r"b?float(16|[468]_)", name):
        if is_run_time_constant(x) and name in ITEMSIZE:
            return mark(markers.EXACT, x.astype(name))
        return tirx.const(rounded(fix(resolved(x)), name), name)
    return x.astype(name, span)


def view(value: Any, dtype: Any, *shape: Any) -> Any:
    """The same bits, as another dtype of their width."""
    if shape or isinstance(dtype, int | tuple | list) or is_constant(dtype):
        raise BadType("view takes a dtype, as in NumPy; for another shape, use reshape")
    x, name = operand(value), name_of(dtype)
    own = dtype_of(x)
    if own == name:
        return x
    if ITEMSIZE.get(own) != ITEMSIZE[name]:
        raise BadType(f"cannot reinterpret {own} as {name}, which has another width")
    if name == "bool":
        raise BadType(f"cannot reinterpret {own} as bool, which holds only 0 and 1; write `!= 0`")

    def bits(element: Any) -> Any:
        return tirx.reinterpret(name, element.astype("uint8") if own == "bool" else element)

    return elementwise("reinterpret", bits, x)


def _integers(values: Sequence[Any], what: str) -> list[int]:
    """Integers that were given as `f(2, 3)` or as `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], Sequence | np.ndarray):
        values = list(values[0])
    try:
        return [n if isinstance(n, Size) else operator.index(n) for n in map(resolved, values)]
    except TypeError:
        raise BadType(f"{what} must be integers, got {tuple(values)}") from None


def axes_of(x: te.Tensor, axis: Any) -> list[int]:
    if axis is None:
        return list(range(x.ndim))
    given = [*map(fix, _integers([axis], "axes"))]
    if not all(-x.ndim <= i < x.ndim for i in given):
        raise BadValue(f"a tensor of shape {shape_of(x)} has no axis {axis}")
    axes = [i % x.ndim for i in given]
    if len(set(axes)) < len(axes):
        raise BadValue(f"an axis comes twice in {axis}")
    return axes


def reshape(x: te.Tensor, *shape: Any, order: str = "C") -> te.Tensor:
    given, size = _integers(shape, "a shape"), math.prod(shape_of(x))
    if order != "C":
        raise BadValue(f"reshape's order must be 'C', got {order!r}; transpose first")
    rest = math.prod(n for n in given if n != -1)
    sizes = [size // rest if n == -1 and rest else n for n in given]
    if given.count(-1) > 1 or any(n < 0 for n in sizes) or not equal(math.prod(sizes), size):
        raise BadValue(f"cannot reshape {shape_of(x)} to {tuple(given)}")
    return topi.reshape(x, extents(sizes))


def transpose(x: te.Tensor, *axes: Any) -> te.Tensor:
    is_reversal = not axes or (len(axes) == 1 and axes[0] is None)
    order = axes_of(x, range(x.ndim)[::-1] if is_reversal else tuple(_integers(axes, "axes")))
    if len(order) != x.ndim:
        raise BadValue(
            f"transpose takes an order of all {x.ndim} axes, as in NumPy, got {tuple(order)}"
        )
    return topi.transpose(x, order) if x.ndim > 1 else x


def reduce(function: Callable[..., Any], x: te.Tensor, axis: Axes, keepdims: bool) -> te.Tensor:
    axes = axes_of(x, axis)
    return function(x, axes, bool(keepdims)) if axes else x


def converted(x: te.Tensor, dtype: str) -> te.Tensor:
    return x if dtype_of(x) == dtype else topi.cast(x, dtype)


def _refuse_out(out: Any) -> None:
    """Refuse any `out` but the None that NumPy's functions pass to the methods."""
    if out is not None:
        raise BadType("`out` is for arrays; on TE tensors, use what the method returns")


def _sum(
    x: te.Tensor, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> te.Tensor:
    _refuse_out(out)
    return reduce(topi.sum, _as_terms(x, dtype), axis, keepdims)


def _cumsum(x: te.Tensor, axis: Any = None, dtype: Any = None, out: None = None) -> te.Tensor:
    return _cumulative(topi.cumsum, x, axis, dtype, out)


def _cumprod(x: te.Tensor, axis: Any = None, dtype: Any = None, out: None = None) -> te.Tensor:
    return _cumulative(topi.cumprod, x, axis, dtype, out)


def _cumulative(function: Any, x: te.Tensor, axis: Any, dtype: Any, out: None) -> te.Tensor:
    _refuse_out(out)
    if isinstance(axis, Sequence):
        raise BadType(f"{function.__name__} takes one axis or None, got {axis!r}")
    x = _as_terms(x if x.ndim else reshape(x, 1), dtype)
    return function(x, None if axis is None else axes_of(x, axis)[0])


def _as_terms(x: te.Tensor, dtype: Any) -> te.Tensor:
    """In the dtype in which NumPy adds or multiplies them."""
    own = dtype_of(x)
    usual = own if is_float(own) else "uint64" if own in UNSIGNED else "int64"
    return converted(x, usual if dtype is None else name_of(dtype))


def _statistic_dtypes(x: te.Tensor, dtype: Any) -> tuple[str, str]:
    """The dtype to compute in, and the result's."""
    own = dtype_of(x) if is_float(dtype_of(x)) else "float64"
    result = own if dtype is None else name_of(dtype)
    refuse_float8("a mean or a variance", result)
    if not is_float(result):
        raise BadType(f"a mean or a variance is a float, got dtype={result}; cast it with astype")
    return working_dtype(max(own, result, key=ITEMSIZE.__getitem__)), result


def _average(x: te.Tensor, axis: Axes, keepdims: bool, ddof: float = 0) -> te.Tensor:
    count: Any = math.prod(shape_of(x)[i] for i in axes_of(x, axis))
    count = maximum(count - ddof, 0) if isinstance(ddof, int) else max(fix(count) - ddof, 0)
    total = reduce(topi.sum, x, axis, keepdims)
    return elementwise("mean", tirx.Div, total, cast(count, dtype_of(x)))


def _mean(
    x: te.Tensor, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> te.Tensor:
    _refuse_out(out)
    working, result = _statistic_dtypes(x, dtype)
    return converted(_average(converted(x, working), axis, keepdims), result)


def _var(
    x: te.Tensor,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> te.Tensor:
    _refuse_out(out)
    working, result = _statistic_dtypes(x, dtype)
    wide = converted(x, working)
    centered = wide - _average(wide, axis, keepdims=True)
    return converted(_average(centered * centered, axis, keepdims, fix(resolved(ddof))), result)


def _max(x: te.Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> te.Tensor:
    return _extreme(topi.max, x, axis, out, keepdims)


def _min(x: te.Tensor, axis: Axes = None, out: None = None, keepdims: bool = False) -> te.Tensor:
    return _extreme(topi.min, x, axis, out, keepdims)


def _extreme(function: Any, x: te.Tensor, axis: Axes, out: None, keepdims: bool) -> te.Tensor:
    _refuse_out(out)
    ordered = converted(x, dtype_of(x).replace("bool", "uint8"))
    return converted(reduce(function, ordered, axis, keepdims), dtype_of(x))


METHODS: dict[str, Callable[..., te.Tensor]] = {
    "reshape": reshape,
    "transpose": transpose,
    "sum": _sum,
    "cumsum": _cumsum,
    "cumprod": _cumprod,
    "mean": _mean,
    "var": _var,
    "max": _max,
    "min": _min,
}


def as_object(x: te.Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """`__array__`: the tensor in a 0-d object array, so that NumPy's ufuncs use our operators."""
    holder = np.empty((), object)
    holder[()] = x
    return holder


def numpy_function(x: te.Tensor, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """`__array_function__`. Without it NumPy would take a tensor for a single element."""
    name = function.__name__
    if name in METHODS:
        return METHODS[name](*arguments, **keywords)
    if name in ("ndim", "shape"):
        return x.ndim if name == "ndim" else tuple(map(counted, shape_of(x)))
    raise BadType(f"np.{name} cannot compute on a tensor that is being traced; use topi")
