"""Scatters at indices that are data.

TOPI flattens the indices unchecked, so a bad one lands in another row. Here ordinary stages check
them and work out positions, and one loop applies the updates in order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from te_ops._errors import BadValue
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    axis_of,
    cast,
    checked,
    compute,
    index,
    number,
    replaced,
    require_shape,
    wide,
)
from te_ops._frontend.values import broadcast_load, dtype_of, shape_of
from te_ops._spec import is_float

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda old, new: new,
    "add": tirx.Add,
    "mul": tirx.Mul,
    "min": tirx.Min,
    "max": tirx.Max,
}


def _flat(places: Sequence[Any], shape: Sequence[int]) -> Any:
    position = index(0)
    for place, extent in zip(places, shape, strict=True):
        position = position * extent + place
    return position


def _scatter(name: str, x: Any, rows: Any, updates: Any, how: str) -> Any:
    """`rows` says where each row of the updates goes, in x as rows of the same width."""
    if how not in _COMBINE:
        raise BadValue(f"the reduction must be one of {list(_COMBINE)}, got {how!r}")
    count, size = math.prod(shape_of(rows)), math.prod(shape_of(x))
    if not math.prod(shape_of(updates)):
        return x
    if not size:
        raise BadValue(f"there is no place for an update in the shape {shape_of(x)}")
    width, dtype = math.prod(shape_of(updates)) // count, dtype_of(x)
    running = "int64" if dtype == "bool" else wide(dtype)

    def loops(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        with IRBuilder() as builder, T.seq_scope():
            old, places, new, result = map(T.buffer_proxy, (*inputs, *outputs))
            with T.serial(index(size)) as i:
                result[i] = old[i]
            with T.serial(index(count)) as i, T.serial(index(width)) as j:
                at = places[i] * width + j
                result[at] = _COMBINE[how](result[at], new[i * width + j])
        return builder.get()

    inputs = [_ranked(t) for t in (cast(x, running), rows, cast(cast(updates, dtype), running))]
    result = te.extern([inputs[0].shape], inputs, loops, name=name, dtype=[running])
    return cast(result if x.ndim else compute((), lambda: result(0), name), dtype)


def _ranked(x: Any) -> Any:
    return x if x.ndim else compute([1], lambda _: x(), x.op.name)


@repairs("scatter_elements")
def _scatter_elements(stock: Stock, x: Any, indices: Any, updates: Any, axis: Any, how: str) -> Any:
    axis, shape, given = axis_of(x, axis), shape_of(x), shape_of(indices)
    for what, limits in (("data", replaced(shape, axis, math.inf)), ("updates", shape_of(updates))):
        if len(limits) != len(given) or any(map(np.greater, given, limits)):
            found = shape if what == "data" else limits
            raise BadValue(f"indices of the shape {given} do not fit in {what} of {found}")
    position, name = checked(shape[axis], "scatter_elements"), "scatter_elements"
    rows = compute(
        given, lambda *at: _flat(replaced(at, axis, position(indices(*at))), shape), name
    )
    used = compute(given, updates, name)
    if how != "mean":
        return _scatter(name, x, rows, used, how)
    # TOPI halves after each update, which is the mean only if no index repeats.
    dtype = dtype_of(x)
    total = wide(dtype) if is_float(dtype) or dtype == "uint64" else "int64"
    sums = _scatter(name, cast(x, total), rows, used, "add")
    ones = [compute(extents, lambda *_: number(1, "int64"), name) for extents in (shape, given)]
    counts = cast(_scatter(name, ones[0], rows, ones[1], "add"), total)
    divide = tirx.Div if is_float(dtype) else tirx.FloorDiv
    return compute(shape, lambda *at: divide(sums(*at), counts(*at)).astype(dtype), name)


@repairs("scatter_nd")
def _scatter_nd(stock: Stock, x: Any, indices: Any, updates: Any, how: str) -> Any:
    shape = shape_of(x)
    if not indices.ndim or shape_of(indices)[0] > x.ndim:
        raise BadValue(f"indices of the shape {shape_of(indices)} do not fit in data of {shape}")
    depth, *given = shape_of(indices)
    require_shape(updates, (*given, *shape[depth:]), "the updates")
    positions = [checked(extent, "scatter_nd") for extent in shape[:depth]]

    def row(*at: Any) -> Any:
        return _flat([at_(indices(d, *at)) for d, at_ in enumerate(positions)], shape[:depth])

    return _scatter("scatter_nd", x, compute(given, row, "scatter_nd"), updates, how)


@repairs("index_put")
def _index_put(stock: Stock, x: Any, indices: Any, values: Any, accumulate: Any) -> Any:
    indices, shape = [indices] if isinstance(indices, te.Tensor) else list(indices), shape_of(x)
    if not 0 < len(indices) <= x.ndim:
        raise BadValue(f"{len(indices)} index tensors do not fit in data of {shape}")
    given = np.broadcast_shapes(*map(shape_of, indices))
    needed = (*given, *shape[len(indices) :])
    positions = [checked(extent, "index_put") for extent in shape[: len(indices)]]

    def row(*at: Any) -> Any:
        places = [at_(broadcast_load(i, at)) for at_, i in zip(positions, indices, strict=True)]
        return _flat(places, shape[: len(indices)])

    own = shape_of(values)
    # TOPI also takes one value for each index as a flat list.
    if own != (math.prod(needed),):
        pairs = zip(own[::-1], needed[::-1], strict=False)
        if len(own) > len(needed) or any(n not in (1, m) for n, m in pairs):
            raise BadValue(f"values of the shape {own} do not broadcast to {needed}")
        source = values
        values = compute(needed, lambda *at: broadcast_load(source, at), "index_put")
    rows = compute(given, row, "index_put")
    return _scatter("index_put", x, rows, values, "add" if accumulate else "update")
