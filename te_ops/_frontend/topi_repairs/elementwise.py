"""Elementwise functions whose formulas overflow, cancel or truncate their constants."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from te_ops._dtypes import FLOAT8, FROM_ML_DTYPES, UNSIGNED
from te_ops._errors import BadType, BadValue
from te_ops._frontend.syntax import flooring
from te_ops._frontend.syntax.methods import view
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    as_number,
    cast,
    compute,
    is_infinite,
    limits,
    number,
    require_float,
    scalar,
    wide,
)
from te_ops._frontend.values import (
    broadcast_load,
    broadcast_shapes,
    dtype_of,
    refuse_float8,
    shape_of,
)
from te_ops._spec import is_float


def _map(name: str, formula: Callable[..., Any], dtype: str, *operands: Any) -> Any:
    """A formula of broadcast operands, which rounds to `dtype` once. Scalars give a scalar."""

    def element(*at: Any) -> Any:
        values = (broadcast_load(x, at, shape) if isinstance(x, te.Tensor) else x for x in operands)
        return formula(*(scalar(value, wide(dtype)) for value in values)).astype(dtype)

    shapes = [shape_of(x) for x in operands if isinstance(x, te.Tensor)]
    shape = broadcast_shapes(*shapes)
    return compute(shape, element, name) if shapes else element()


def _promoted(a: Any, b: Any) -> str:
    return dtype_of(topi.add(a, b))


@repairs("floor_mod", "floor_divide")
def _floor_division(stock: Stock, a: Any, b: Any) -> Any:
    """TOPI rounds a/b first, so its remainder can be negative, or larger than the divisor."""
    dtype = _promoted(a, b)
    if dtype == "bool":
        return topi.cast(stock(topi.cast(a, "uint8"), topi.cast(b, "uint8")), dtype)
    if not is_float(dtype):
        return stock(a, b)
    formula = flooring.remainder if stock.__name__ == "floor_mod" else flooring.quotient
    return _map(stock.__name__, formula, dtype, a, b)


@repairs("log_add_exp")
def _log_add_exp(stock: Stock, a: Any, b: Any) -> Any:
    def formula(a: Any, b: Any) -> Any:
        high, low = tirx.Select(a >= b, a, b), tirx.Select(a >= b, b, a)
        same_infinity = tirx.And(tirx.EQ(a, b), is_infinite(a))
        gap = tirx.Select(same_infinity, number(0, dtype_of(a)), low - high)
        return high + tirx.log1p(te.exp(gap))

    dtype = _promoted(a, b)
    return _map("log_add_exp", formula, dtype if is_float(dtype) else "float32", a, b)


@repairs("nn.softplus")
def _softplus(stock: Stock, x: Any, beta: Any, threshold: Any) -> Any:
    def formula(x: Any, beta: Any, threshold: Any) -> Any:
        z, zero = beta * x, number(0, dtype_of(x))
        # Selects, since the slopes of max and abs at 0 would not add up to a half.
        smooth = tirx.Select(z > zero, z, zero) + tirx.log1p(te.exp(tirx.Select(z > zero, -z, z)))
        return tirx.Select(z > threshold, x, smooth / beta)

    require_float(x)
    return _map("softplus", formula, dtype_of(x), x, beta, threshold)


@repairs("nn.leaky_relu")
def _leaky_relu(stock: Stock, x: Any, alpha: Any) -> Any:
    def formula(x: Any, alpha: Any) -> Any:
        return tirx.Select(x > number(0, dtype_of(x)), x, tirx.Mul(x, alpha))

    return _map("leaky_relu", formula, _holding(dtype_of(x), alpha), x, alpha)


@repairs("fast_exp", "fast_tanh", "fast_erf")
def _fast(stock: Stock, x: Any) -> Any:
    """TOPI's approximations clamp their argument, and ours are vectorised too."""
    name, dtype = stock.__name__.removeprefix("fast_"), dtype_of(x)
    return _map(name, getattr(te, name), dtype if is_float(dtype) else "float32", x)


@repairs("isnan", "isinf", "isfinite")
def _classify(stock: Stock, x: Any) -> Any:
    return stock(cast(x, "float32") if dtype_of(x) in FROM_ML_DTYPES else x)


@repairs("reinterpret")
def _reinterpret(stock: Stock, x: Any, dtype: Any) -> Any:
    return view(x, dtype)


@repairs("power")
def _power(stock: Stock, a: Any, b: Any) -> Any:
    refuse_float8("it", dtype := _promoted(a, b))
    if dtype != "bfloat16":
        return stock(a, b)
    return _map("power", te.power, "bfloat16", a, b)


@repairs("abs")
def _abs(stock: Stock, x: Any) -> Any:
    refuse_float8("it", dtype_of(x))
    return x if dtype_of(x) == "bool" else stock(x)


@repairs("max", "min")
def _extreme(stock: Stock, x: Any, axis: Any, keepdims: Any) -> Any:
    on_booleans = topi.any if stock.__name__ == "max" else topi.all
    return (on_booleans if dtype_of(x) == "bool" else stock)(x, axis, keepdims)


def _holding(dtype: str, *values: Any) -> str:
    """The dtype that also holds the values: float32 for integers, if one may be a fraction."""

    def may_be_fraction(value: Any) -> bool:
        if isinstance(value, numbers.Real):
            return not (math.isinf(value) or float(value).is_integer())
        return is_float(dtype_of(value))

    fractional = any(may_be_fraction(as_number(value)) for value in values)
    return "float32" if fractional and not is_float(dtype) else dtype


@repairs("clip")
def _clip(stock: Stock, x: Any, low: Any, high: Any) -> Any:
    low = as_number(-math.inf if low is None else low)
    high = as_number(math.inf if high is None else high)
    dtype = _holding(dtype_of(x), low, high)
    if not is_float(dtype):
        least, most = limits(dtype)
        # TVM's integers end at the largest int64, and a bound that far out clips nothing.
        low = None if isinstance(low, numbers.Real) and low <= least else _within(low, dtype)
        high = None if isinstance(high, numbers.Real) and high >= most else _within(high, dtype)
    steps = [(pick, end) for pick, end in ((tirx.Max, low), (tirx.Min, high)) if end is not None]

    def formula(value: Any, *ends: Any) -> Any:
        for (pick, _), end in zip(steps, ends, strict=True):
            value = pick(value, end)
        return value

    return _map("clip", formula, dtype, x, *(end for _, end in steps))


def _within(value: Any, dtype: str) -> Any:
    """Refuses a number that the integer dtype would wrap."""
    if isinstance(value, numbers.Real) and not is_float(dtype):
        least, most = limits(dtype)
        if not least <= value <= most:
            raise BadValue(f"{value} is outside the range of {dtype}; cast the tensor first")
    return value


@repairs("where")
def _where(stock: Stock, condition: Any, x: Any, y: Any) -> Any:
    """A number takes the other branch's dtype if it is of that kind, as in NumPy."""
    branches = [v.item() if isinstance(v, np.generic) else v for v in (x, y)]
    if not isinstance(condition, te.Tensor):
        condition = _as_tensor(condition, "bool")
    typed = [value for value in branches if not isinstance(value, numbers.Real)]
    if not all(isinstance(v, te.Tensor | te.TensorSlice) or hasattr(v, "ty") for v in typed):
        kinds = " and ".join(type(value).__name__ for value in branches)
        raise BadType(f"the branches must be tensors or numbers, got {kinds}")
    dtypes = {dtype_of(value) for value in typed}
    if len(dtypes) == 2 and not any(is_float(d) and d not in FLOAT8 for d in dtypes):
        refuse_float8("`where`", *sorted(dtypes))
    dtype = _promoted(*typed) if len(dtypes) == 2 else next(iter(dtypes), "bool")
    if any(isinstance(value, float) for value in branches) and not is_float(dtype):
        dtype = "float32"
    elif any(type(value) is int for value in branches) and dtype == "bool":
        dtype = "int32"
    return stock(condition, *(_as_tensor(_within(value, dtype), dtype) for value in branches))


def _as_tensor(value: Any, dtype: str) -> Any:
    if isinstance(value, te.Tensor):
        return cast(value, dtype)
    return compute((), lambda: scalar(value, dtype), "scalar")


@repairs("arange")
def _arange(stock: Stock, start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    """TOPI counts and steps in float32 or int32, whatever the dtype."""
    given = [as_number(v) for v in ((0, start, step) if stop is None else (start, stop, step))]
    if not all(isinstance(value, numbers.Real) for value in given):
        return stock(start, stop, step, dtype)
    start, stop, step = given
    if step == 0:
        raise BadValue("the step must not be 0")
    whole = all(isinstance(value, int) for value in given)
    count = len(range(*given)) if whole else max(math.ceil((stop - start) / step), 0)
    exact = "int64" if whole else "float64"

    def element(i: Any) -> Any:
        return (number(start, exact) + i.astype(exact) * number(step, exact)).astype(str(dtype))

    return compute([count], element, "arange")


@repairs("negative", "sign")
def _of_unsigned(stock: Stock, x: Any) -> Any:
    """For unsigned integers, which cannot hold the -1 in TOPI's formulas."""
    dtype = dtype_of(x)
    if dtype not in UNSIGNED:
        return stock(x)
    if stock.__name__ == "sign":
        return _map("sign", lambda value: tirx.Min(value, number(1, dtype)), dtype, x)
    return _map("negative", lambda value: tirx.Sub(number(0, dtype), value), dtype, x)


@repairs("logical_and", "logical_or", "logical_xor", "logical_not")
def _logical(stock: Stock, *operands: Any) -> Any:
    """Any number but 0 is true. TOPI's `logical_xor` would combine the bits of integers."""
    return stock(*(cast(x, "bool") if isinstance(x, te.Tensor) else x for x in operands))
