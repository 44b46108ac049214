"""Pooling, with sums in a wider dtype, and padding that is never the maximum."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx, topi

from te_ops._errors import BadType
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    axis_over,
    cast,
    compute,
    index,
    number,
    require_float,
    require_shape,
    spatial_axes,
    wide,
)
from te_ops._frontend.values import dtype_of, shape_of
from te_ops._spec import is_float
from te_ops._symbolic.size import are_constant


def _summable(x: Any) -> Any:
    dtype = dtype_of(x)
    if dtype == "bool":
        raise BadType("booleans have no average; cast first")
    return cast(x, wide(dtype) if is_float(dtype) or dtype == "uint64" else "int64")


def _pooled(stock: Stock, x: Any, kind: str, *arguments: Any) -> Any:
    if kind != "avg" and dtype_of(x) != "bool":
        return stock(x, *arguments)
    inner = _summable(x) if kind == "avg" else cast(x, "uint8")
    # TOPI's average of integers has the dtype of its count, if that is wider.
    model = x if kind != "avg" or is_float(dtype_of(x)) else stock(x, *arguments)
    return cast(stock(inner, *arguments), dtype_of(model))


@repairs("nn.global_pool")
def _global_pool(stock: Stock, x: Any, kind: str, layout: str) -> Any:
    return _pooled(stock, x, kind, kind, layout)


@repairs("nn.adaptive_pool", "nn.adaptive_pool1d", "nn.adaptive_pool3d")
def _adaptive_pool(stock: Stock, x: Any, size: Any, kind: str, layout: str) -> Any:
    return _pooled(stock, x, kind, size, kind, layout)


def _ints(values: Any) -> list[int]:
    return [int(value) for value in (values if hasattr(values, "__len__") else [values])]


@repairs("nn.pool1d", "nn.pool2d", "nn.pool3d")
def _pool(stock: Stock, x: Any, kernel: Any, stride: Any, dilation: Any, *rest: Any) -> Any:
    padding, kind, _, layout, _ = rest
    result = _pooled(stock, x, kind, kernel, stride, dilation, *rest)
    if kind == "avg" or not is_float(dtype_of(x)):
        return result
    # TOPI pads with the lowest finite number, which beats minus infinity.
    before, after = [0] * x.ndim, [0] * x.ndim
    axes = spatial_axes(x, layout, len(_ints(kernel)))
    for axis, k, s, d, p, tail in zip(
        axes,
        *map(_ints, (kernel, stride, dilation, padding, _ints(padding)[len(axes) :])),
        strict=False,
    ):
        excess = (shape_of(result)[axis] - 1) * s + (k - 1) * d + 1 - p - shape_of(x)[axis]
        # An extent is open only without `ceil_mode`, where no window passes the padding.
        before[axis], after[axis] = p, max(excess, 0) if are_constant(excess) else tail
    if not any(before + after):
        return result
    padded = topi.nn.pad(x, before, after, number(-math.inf, dtype_of(x)))
    return stock(padded, kernel, stride, dilation, [0] * 2 * len(axes), kind, False, layout)


def _moved(at: Sequence[Any], axes: Sequence[int], places: Sequence[Any]) -> list[Any]:
    new = dict(zip(axes, places, strict=True))
    return [new.get(axis, i) for axis, i in enumerate(at)]


@repairs("nn.pool_grad")
def _pool_grad(stock: Stock, dy: Any, x: Any, kernel: Any, stride: Any, *rest: Any) -> Any:
    """Each element gathers from the windows that hold it."""
    padding, kind, ceil_mode, counts_padding, layout = rest
    if kind == "avg":
        require_float(dy)
    pooled = topi.nn.pool2d(x, kernel, stride, (1, 1), padding, kind, ceil_mode, layout)
    require_shape(dy, shape_of(pooled), "the gradient")
    kernel, stride, padding = map(_ints, (kernel, stride, padding))
    axes, terms = spatial_axes(x, layout, 2), _summable(dy)
    sizes, counts = ([shape_of(tensor)[axis] for axis in axes] for tensor in (x, dy))
    zero = number(0, dtype_of(terms))

    def start(d: int, window: Any) -> Any:
        return window * stride[d] - padding[d]

    def place(windows: Sequence[Any], tap: Any) -> list[Any]:
        """Padding stands for the nearest element, which is in the same window."""
        offsets = tap // kernel[1], tap % kernel[1]
        places = (start(d, windows[d]) + offsets[d] for d in (0, 1))
        return [te.max(te.min(p, n - 1), 0) for p, n in zip(places, sizes, strict=True)]

    def tap(*at: Any) -> Any:
        return x(*_moved(at[:-1], axes, place([at[axis] for axis in axes], at[-1])))

    def width(d: int, window: Any) -> Any:
        low, high = (-padding[d], sizes[d] + padding[d + 2]) if counts_padding else (0, sizes[d])
        return te.min(start(d, window) + kernel[d], high) - te.max(start(d, window), low)

    if kind == "max":
        taps = compute((*shape_of(dy), math.prod(kernel)), tap, "pool_grad")
        winners = topi.argmax(taps, x.ndim)
    steps = [axis_over(-(-k // s)) for k, s in zip(kernel, stride, strict=True)]

    def element(*at: Any) -> Any:
        own = [at[axis] for axis in axes]
        windows = [(own[d] + padding[d]) // stride[d] - steps[d] for d in (0, 1)]
        holds = [
            te.all(w >= 0, w < counts[d], own[d] < start(d, w) + kernel[d])
            for d, w in enumerate(windows)
        ]
        source = _moved(at, axes, windows)
        if kind == "max":
            winner = place(windows, winners(*source).astype("int64"))
            won = functools.reduce(tirx.And, map(tirx.EQ, winner, own))
            share = tirx.Select(won, terms(*source), zero)
        else:
            area = te.max(width(0, windows[0]) * width(1, windows[1]), index(1))
            share = tirx.Div(terms(*source), area.astype(dtype_of(terms)))
        return te.sum(te.if_then_else(te.all(*holds), share, zero), axis=steps)

    return cast(compute(shape_of(x), element, "pool_grad"), dtype_of(dy))


@repairs("image.dilation2d_nchw", "image.dilation2d_nhwc")
def _dilation(stock: Stock, x: Any, weights: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    """TOPI pads with zeros, which beat any negative image."""
    model = stock(x, weights, stride, padding, *rest)
    dtype, planar = dtype_of(model), stock.__name__.endswith("nchw")
    channel, axes = (1, (2, 3)) if planar else (3, (1, 2))
    kernel = shape_of(weights)[planar : planar + 2]
    stride, dilation = ((_ints(pair) * 2)[:2] for pair in (stride, rest[0]))
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    before = _ints(topi.nn.get_pad_tuple(padding, reach))
    taps = [axis_over(k) for k in kernel]
    lowest = number(-math.inf, wide(dtype)) if is_float(dtype) else tirx.min_value(dtype)

    def element(*at: Any) -> Any:
        places = [at[axes[d]] * stride[d] + taps[d] * dilation[d] - before[d] for d in (0, 1)]
        inside = [te.all(p >= 0, p < x.shape[axis]) for p, axis in zip(places, axes, strict=True)]
        weight = weights(*((at[channel], *taps) if planar else (*taps, at[channel])))
        value = x(*_moved(at, axes, places)).astype(wide(dtype)) + weight.astype(wide(dtype))
        return te.max(te.if_then_else(te.all(*inside), value, lowest), axis=taps)

    return cast(compute(shape_of(model), element, "dilation2d"), dtype)
