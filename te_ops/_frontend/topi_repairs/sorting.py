"""Sorting. TVM's float comparison is not an order if there is a NaN, so it sorts integer keys."""

import math
from typing import Any

import numpy as np
from tvm import te, tirx, topi

from te_ops._errors import BadValue
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    as_number,
    axis_of,
    cast,
    compute,
    index,
    limits,
    number,
    replaced,
    wide,
    widen,
)
from te_ops._frontend.values import dtype_of, refuse_float8, shape_of
from te_ops._spec import ITEMSIZE, float_info, is_float


def _keys(x: Any) -> Any:
    """Integer keys in the order of the values. NaN is the largest, and the two zeros tie."""
    x = widen(x)
    dtype = dtype_of(x)
    refuse_float8("it", dtype)
    kind = "int64" if ITEMSIZE[dtype] == 8 or dtype == "uint32" else "int32"
    largest = tirx.max_value(kind)

    def key(*at: Any) -> Any:
        value = x(*at)
        if not is_float(dtype):
            return value.astype(kind) ^ ~largest if dtype == "uint64" else value.astype(kind)
        size = tirx.reinterpret(kind, value) & largest
        signed = tirx.Select(value < number(0, dtype), -size, size)
        return tirx.Select(te.isnan(value), largest, signed)

    return compute(shape_of(x), key, "sort_keys")


def _as_positions(order: Any, dtype: Any, highest: int) -> Any:
    dtype = str(dtype)
    most = 2 ** (float_info(dtype).nmant + 1) if is_float(dtype) else limits(dtype)[1]
    if highest > most:
        raise BadValue(f"{dtype} does not hold every position up to {highest}; ask for int64")
    return cast(order, dtype)


def _picked(x: Any, order: Any, axis: int) -> Any:
    last = index(shape_of(x)[axis] - 1)

    def element(*at: Any) -> Any:
        # The clamp changes nothing, and saves a check at run time.
        return x(*replaced(at, axis, te.max(te.min(order(*at), last), index(0))))

    return compute(shape_of(order), element, "sorted")


@repairs("sort")
def _sort(stock: Stock, x: Any, axis: Any, ascending: Any) -> Any:
    axis = axis_of(x, axis)
    if dtype_of(x) in ("int32", "int64"):
        return stock(x, axis, ascending)
    return _picked(x, topi.argsort(x, None, axis, ascending, "int64"), axis)


@repairs("argsort")
def _argsort(stock: Stock, x: Any, counts: Any, axis: Any, ascending: Any, dtype: Any) -> Any:
    axis, keys, shape = axis_of(x, axis), _keys(x), shape_of(x)
    if counts is None:
        return _as_positions(stock(keys, None, axis, ascending, "int64"), dtype, shape[axis] - 1)
    rows = replaced(shape, axis, 1)
    if math.prod(shape_of(counts)) != math.prod(rows):
        raise BadValue(f"`valid_count` must have {math.prod(rows)} counts, got {shape_of(counts)}")
    counts = topi.reshape(counts, rows)

    def key(*at: Any) -> Any:
        """The sort is stable, so what lies past the count stays where it is."""
        is_valid = at[axis] < counts(*replaced(at, axis, index(0))).astype("int64")
        own = keys(*at) if ascending else ~keys(*at)
        return tirx.Select(is_valid, own, tirx.max_value(dtype_of(keys)))

    return stock(compute(shape, key, "sort_keys"), None, axis, True, "int32")


@repairs("topk")
def _topk(stock: Stock, x: Any, k: Any, axis: Any, wanted: str, ascending: Any, dtype: Any) -> Any:
    axis, k = axis_of(x, axis), as_number(k)
    if not isinstance(k, int):
        raise BadValue("`k` must be a Python integer, since it sets the shape of the result")
    n = shape_of(x)[axis]
    if k > n:
        raise BadValue(f"`k` is {k}, but axis {axis} has only {n} entries")
    if wanted not in ("both", "values", "indices"):
        raise BadValue(f"`ret_type` must be 'both', 'values' or 'indices', got {wanted!r}")
    order = stock(_keys(x), k, axis, "indices", ascending, "int64")
    if wanted == "values":
        return _picked(x, order, axis)
    positions = _as_positions(order, dtype, n - 1)
    return positions if wanted == "indices" else [_picked(x, order, axis), positions]


@repairs("searchsorted")
def _searchsorted(stock: Stock, sequence: Any, values: Any, right: Any, dtype: Any) -> Any:
    shape, given = shape_of(sequence), shape_of(values)
    if not shape or (len(shape) > 1 and shape[:-1] != given[:-1]):
        raise BadValue(f"cannot search rows of {shape} for values of {given}")
    common = np.result_type(wide(dtype_of(sequence)), wide(dtype_of(values))).name
    keys = _keys(cast(sequence, common)), _keys(cast(values, common))
    if given:
        found = stock(*keys, right, "int64")
    else:
        found = topi.reshape(stock(keys[0], topi.reshape(keys[1], (1,)), right, "int64"), ())
    return _as_positions(found, dtype, shape[-1])
