"""Cumulative sums and products, as scans that te-ops schedules and differentiates."""

import math
from collections.abc import Callable
from typing import Any

from tvm import topi

from te_ops._frontend.scans import Recurrence
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import axis_of, cast, compute, index, number, wide
from te_ops._frontend.values import dtype_of, shape_of


@repairs("cumsum", "cumprod")
def _cumulative(stock: Stock, x: Any, axis: Any, dtype: Any, exclusive: Any) -> Any:
    def scan(x: Any, axis: int) -> Any:
        recurrence = Recurrence("add" if stock.__name__ == "cumsum" else "mul", axis)
        return recurrence.scan(recurrence.delayed(x) if exclusive else x)

    return _widened(scan, x, axis, dtype)


@repairs("scanop")
def _scanop(stock: Stock, x: Any, combine: Any, start: Any, name: str, *rest: Any) -> Any:
    """Nothing is known of the caller's function, so this one is left to TVM."""
    axis, dtype, exclusive = rest
    return _widened(
        lambda x, axis: stock(x, combine, start, name, axis, None, exclusive), x, axis, dtype
    )


def _widened(scan: Callable[[Any, int], Any], x: Any, axis: Any, dtype: Any) -> Any:
    """16-bit results are rounded once. TVM would add booleans modulo 2."""
    dtype = str(dtype or dtype_of(x))
    shape = [math.prod(shape_of(x))] if axis is None else shape_of(x)
    along = 0 if axis is None else axis_of(x, axis)
    if 0 in shape:
        return compute(shape, lambda *_: number(0, dtype), "scan")
    if x.ndim != len(shape):
        x = topi.reshape(x, [index(shape[0])])
    running = "int64" if dtype == "bool" else wide(dtype)
    return cast(scan(cast(cast(x, dtype), running), along), dtype)
