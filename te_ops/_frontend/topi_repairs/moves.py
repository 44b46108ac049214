"""Data movement, where TOPI reads out of bounds, wraps indices or drops elements."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx, topi

from te_ops._dtypes import INTEGERS
from te_ops._errors import BadValue
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    as_number,
    axis_of,
    cast,
    checked,
    compute,
    index,
    replaced,
    require_shape,
)
from te_ops._frontend.values import dtype_of, shape_of


@repairs("slice_scatter")
def _slice_scatter(stock: Stock, x: Any, source: Any, *rest: Any) -> Any:
    start, end, step, axis = map(as_number, rest)
    axis, shape = axis_of(x, axis), shape_of(x)
    taken = range(shape[axis])[start:end:step]
    require_shape(source, replaced(shape, axis, len(taken)), "the source")

    def element(*at: Any) -> Any:
        distance = at[axis] - taken.start if taken.step > 0 else taken.start - at[axis]
        place, is_met = distance // abs(taken.step), tirx.EQ(distance % abs(taken.step), index(0))
        new = source(*replaced(at, axis, place)).astype(dtype_of(x))
        return te.if_then_else(te.all(distance >= 0, place < len(taken), is_met), new, x(*at))

    result = compute(shape, element, "slice_scatter") if taken else x
    # TOPI returns a list, unless the slice is the whole axis.
    return result if (start, end, step) == (0, shape[axis], 1) else [result]


@repairs("strided_set")
def _strided_set(stock: Stock, x: Any, values: Any, begin: Any, end: Any, strides: Any) -> Any:
    """`x[begin:end:strides] = values`. A slice of another shape makes the call raise an error."""
    shape, given = shape_of(x), shape_of(values)
    for vector in (begin, end, strides):
        if vector is not None and (vector.ndim != 1 or dtype_of(vector) not in INTEGERS):
            raise BadValue("`begin`, `end` and `strides` must be vectors of integers")
    if len(given) != len(shape):
        raise BadValue(f"values of the shape {given} do not fit in {shape}")

    def entry(vector: Any, axis: int, default: Any) -> Any:
        is_given = vector is not None and axis < shape_of(vector)[0]
        return vector(axis).astype("int64") if is_given else default

    def limit(value: Any, n: int, step: Any) -> Any:
        lowest = tirx.Select(step < 0, index(-1), index(0))
        return te.min(te.max(tirx.Select(value < 0, value + n, value), lowest), lowest + n)

    slices, fits = [], []
    for axis, n in enumerate(shape):
        step = entry(strides, axis, index(1))
        ends = tirx.Select(step < 0, index(n), index(0)), tirx.Select(step < 0, index(~n), index(n))
        start, stop = (
            limit(entry(v, axis, e), n, step) for v, e in zip((begin, end), ends, strict=True)
        )
        slices.append((start, step))
        count = te.max(-((start - stop) // step), index(0))
        fits.append(te.all(tirx.NE(step, index(0)), tirx.EQ(count, index(given[axis]))))
    position = checked(1, "strided_set")
    zero = compute(
        (), lambda: position(tirx.Select(te.all(*fits), index(0), index(1))), "strided_set"
    )

    def element(*at: Any) -> Any:
        places, inside = [], []
        for i, (start, step), n in zip(at, slices, given, strict=True):
            place = (i - start) // step + zero()
            inside += [tirx.EQ((i - start) % step, index(0)), place >= 0, place < n]
            places.append(te.max(te.min(place, index(n - 1)), index(0)))
        return te.if_then_else(te.all(*inside), values(*places).astype(dtype_of(x)), x(*at))

    return compute(shape, element, "strided_set")


@repairs("nn.fifo_buffer")
def _fifo_buffer(stock: Stock, x: Any, buffer: Any, axis: Any) -> Any:
    axis, shape = axis_of(buffer, axis), shape_of(buffer)
    count = shape_of(x)[axis] if x.ndim == buffer.ndim else 0
    require_shape(x, replaced(shape, axis, min(count, shape[axis])), "the data")
    kept = shape[axis] - count

    def element(*at: Any) -> Any:
        old = buffer(*replaced(at, axis, at[axis] + count))
        return te.if_then_else(at[axis] < kept, old, x(*replaced(at, axis, at[axis] - kept)))

    return compute(shape, element, "fifo_buffer")


@repairs("take")
def _take(stock: Stock, x: Any, indices: Any, axis: Any, batch_dims: Any, mode: str) -> Any:
    """Without an axis, TOPI wraps any index around."""
    if axis is None and mode == "fast" and isinstance(indices, te.Tensor):
        indices = _in_range(indices, lambda *_: index(math.prod(shape_of(x))), "take")
        if math.prod(shape_of(x)) == 1:  # It would not even read the index, nor so our check.
            x, axis = topi.reshape(x, [index(1)]), 0
    return stock(x, indices, axis, batch_dims, mode)


def _in_range(indices: Any, extent_at: Callable[..., Any], name: str) -> Any:
    """As `checked`, without a table as long as the axis."""
    position = checked(1, name)

    def element(*at: Any) -> Any:
        i, extent = indices(*at).astype("int64"), extent_at(*at)
        i = tirx.Select(i < 0, i + extent, i)
        return i + position(tirx.Select(te.all(i >= 0, i < extent), index(0), index(1)))

    return compute(shape_of(indices), element, name)


@repairs("unravel_index")
def _unravel_index(stock: Stock, indices: Any, shape: Any) -> Any:
    size = topi.prod(cast(shape, "int64"))
    inside = _in_range(indices, lambda *_: size(), "unravel_index")
    return stock(cast(inside, dtype_of(indices)), shape)


@repairs("sparse_to_dense")
def _sparse_to_dense(stock: Stock, indices: Any, shape: Any, *rest: Any) -> Any:
    """TOPI drops a value whose index is negative or too large."""

    def extent_at(*at: Any) -> Any:
        extent = index(int(shape[0]))
        for axis in range(1, len(shape) if indices.ndim == 2 else 0):
            extent = tirx.Select(at[1] < axis, extent, index(int(shape[axis])))
        return extent

    return stock(_in_range(indices, extent_at, "sparse_to_dense"), shape, *rest)


@repairs("nn.depth_to_space", "nn.space_to_depth")
def _regroup(stock: Stock, x: Any, block: Any, *rest: Any) -> Any:
    result = stock(x, block, *rest)
    if math.prod(shape_of(result)) != math.prod(shape_of(x)):
        raise BadValue(f"blocks of {block} do not divide the shape {shape_of(x)}")
    return result


@repairs("trilu")
def _trilu(stock: Stock, x: Any, k: Any, upper: Any) -> Any:
    return stock(x, topi.cast(index(k), "int32") if isinstance(k, int) else k, upper)


@repairs("nn.batch_to_space_nd")
def _batch_to_space(stock: Stock, x: Any, blocks: Any, *crops: Any) -> Any:
    """TOPI's version reads freed memory and crashes."""
    blocks, before, after = ([int(n) for n in numbers] for numbers in (blocks, *crops))
    (batch, *extents), count = shape_of(x), len(blocks)
    images, rest = divmod(batch, max(math.prod(blocks), 1))
    if rest or min(blocks) < 1 or not count == len(before) == len(after) < x.ndim:
        raise BadValue(f"blocks of {blocks} and their crops do not fit the shape {shape_of(x)}")
    sizes = [extents[d] * blocks[d] - before[d] - after[d] for d in range(count)]
    if min(*sizes, *before, *after) < 0:
        raise BadValue(f"cannot crop {before} and {after} from blocks of {shape_of(x)}")

    def element(image: Any, *at: Any) -> Any:
        block, places = index(0), []
        for i, start, n in zip(at, before, blocks, strict=False):
            block = block * n + (i + start) % n
            places.append((i + start) // n)
        return x(block * images + image, *places, *at[count:])

    return compute((images, *sizes, *extents[count:]), element, "batch_to_space_nd")
