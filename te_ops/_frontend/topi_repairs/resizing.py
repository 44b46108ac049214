"""Resizing, an axis at a time.

TOPI reads every pixel as a float32 and truncates the result. Here a pixel that is only moved keeps
its bits, coordinates are exact fractions, and integers round and saturate.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import te, tirx

from te_ops._errors import BadValue
from te_ops._frontend import markers
from te_ops._frontend.intrinsics import mark
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    as_number,
    axis_over,
    cast,
    compute,
    index,
    limits,
    number,
    replaced,
    require_float,
    require_shape,
    scalar,
    spatial_axes,
    wide,
    widen,
)
from te_ops._frontend.values import dtype_of, shape_of
from te_ops._spec import ITEMSIZE, is_float

_NEAREST = "nearest_neighbor"
_CROP = "tf_crop_and_resize"
_ROUNDINGS = ("floor", "ceil", "round", "round_prefer_floor", "round_prefer_ceil")


class _Filter(NamedTuple):
    method: str
    rounding: str = "round"
    alpha: Any = -0.75
    excludes_outside: bool = False


class _Place(NamedTuple):
    """The coordinate `whole + part / scale`, where the fraction is less than 1."""

    whole: Any
    part: Any
    scale: int = 1


def _working_dtype(x: Any, method: str) -> str:
    dtype = dtype_of(x)
    if method not in (_NEAREST, "linear", "cubic"):
        raise BadValue(f"the method must be {_NEAREST!r}, 'linear' or 'cubic', got {method!r}")
    if method == _NEAREST:
        return dtype
    return wide(dtype) if is_float(dtype) else "float32" if ITEMSIZE[dtype] < 2 else "float64"


def _narrowed(x: Any, dtype: str) -> Any:
    if is_float(dtype) or not is_float(dtype_of(x)):
        return cast(x, dtype)
    x = cast(x, "float64") if ITEMSIZE[dtype] > 2 else widen(x)
    low, high = limits(dtype)
    # The largest 64-bit integer would round up, out of range.
    high = np.nextafter(float(high), 0) if high > 2**53 else high
    low, high = (number(end, dtype_of(x)) for end in (low, high))

    def element(*at: Any) -> Any:
        return te.min(te.max(te.nearbyint(x(*at)), low), high).astype(dtype)

    return compute(shape_of(x), element, "resize")


def _line(mode: str, n: int, size: int) -> tuple[int, int, int]:
    """Position i of the result lies at `(slope * i + start) / scale` of the source."""
    half_pixel = 2 * n, n - size, 2 * size
    lines = {
        "half_pixel": half_pixel,
        "pytorch_half_pixel": half_pixel if size > 1 else (0, 0, 1),
        "tf_half_pixel_for_nn": (2 * n, n, 2 * size),
        "align_corners": (n - 1, 0, max(size - 1, 1)),
        "asymmetric": (n, 0, size),
    }
    if mode not in lines:
        raise BadValue(f"the coordinate mode must be one of {[*lines, _CROP]}, got {mode!r}")
    slope, start, scale = (int(v) for v in np.array(lines[mode]) // np.gcd.reduce(lines[mode]))
    return slope, start, scale


def _in_box(i: Any, n: int, size: int, start: Any, end: Any) -> Any:
    """The coordinate of position i, in a box whose corners are fractions of the axis."""
    dtype = dtype_of(start)
    share = i.astype(dtype) / number(size - 1, dtype) if size > 1 else number(0.5, dtype)
    return (start * (number(1, dtype) - share) + end * share) * number(n - 1, dtype)


def _split(coordinate: Any) -> _Place:
    return _Place(te.floor(coordinate).astype("int64"), coordinate - te.floor(coordinate))


def _is_inside(coordinate: Any, n: int) -> Any:
    dtype = dtype_of(coordinate)
    return te.all(coordinate >= number(0, dtype), coordinate <= number(n - 1, dtype))


def _sample(pixel: Callable[[Any], Any], place: _Place, n: int, how: _Filter) -> Any:
    whole, part, scale = place
    if how.method == _NEAREST:
        is_odd = tirx.EQ(whole % 2, index(1))
        goes_up = {
            "ceil": part > 0,
            "round_prefer_floor": part * 2 > scale,
            "round_prefer_ceil": part * 2 >= scale,
            "round": te.any(part * 2 > scale, te.all(part * 2 >= scale, is_odd)),
        }
        if how.rounding == "floor":
            return pixel(whole)
        return te.if_then_else(goes_up[how.rounding], pixel(whole + 1), pixel(whole))
    taps, weights = _taps(place, n, how, dtype_of(pixel(whole)))
    return functools.reduce(operator.add, map(operator.mul, map(pixel, taps), weights))


def _taps(place: _Place, n: int, how: _Filter, dtype: str) -> tuple[list[Any], list[Any]]:
    """The neighbouring positions that are interpolated, and their weights."""
    whole, part, scale = place
    t, one = part.astype(dtype) / number(scale, dtype), number(1, dtype)
    if how.method == "linear":
        return [whole, whole + 1], [one - t, t]
    a = scalar(how.alpha, dtype)
    near = [((a + 2) * s - (a + 3)) * s * s + one for s in (t, one - t)]
    weights = [a * t * (one - t) * (one - t), *near, a * t * t * (one - t)]
    taps = [whole + offset for offset in (-1, 0, 1, 2)]
    if how.excludes_outside:
        zero, pairs = number(0, dtype), zip(taps, weights, strict=True)
        weights = [tirx.Select(te.all(i >= 0, i < n), weight, zero) for i, weight in pairs]
        weights = [weight / functools.reduce(operator.add, weights) for weight in weights]
    return taps, weights


def _clamped(i: Any, n: int) -> Any:
    return te.max(te.min(i, index(n - 1)), index(0))


def _resize_axis(x: Any, axis: int, size: int, mode: str, how: _Filter) -> Any:
    n = shape_of(x)[axis]
    slope, start, scale = _line(mode, n, size)
    if (slope, start, size) == (scale, 0, n):
        return x

    def place(i: Any) -> _Place:
        numerator = i * slope + start
        return _Place(numerator // scale, numerator % scale, scale)

    def element(*at: Any) -> Any:
        def pixel(i: Any) -> Any:
            # A choice of loads keeps each index linear, for vectors and for the gradient.
            first, own, last = (x(*replaced(at, axis, j)) for j in (index(0), i, index(n - 1)))
            return te.if_then_else(i < 0, first, te.if_then_else(i < n, own, last))

        return _sample(pixel, place(at[axis]), n, how)

    shape = replaced(shape_of(x), axis, size)
    y = compute(shape, element, "resize")
    if how.method == _NEAREST:
        return y
    twin = _weighted_gather(x, axis, size, place, how)
    return compute(shape, lambda *at: mark(markers.WITH_SLOPE_OF, y(*at), twin(*at)), "resize")


def _weighted_gather(
    x: Any, axis: int, size: int, place: Callable[[Any], _Place], how: _Filter
) -> Any:
    """The same interpolation, in the form whose gradient is one scatter for all taps and edges."""
    n, count = shape_of(x)[axis], 2 if how.method == "linear" else 4

    def table(column: int) -> Any:
        def entry(i: Any, tap: Any) -> Any:
            *others, chosen = _taps(place(i), n, how, dtype_of(x))[column]
            for k, other in enumerate(others):
                chosen = tirx.Select(tirx.EQ(tap, index(k)), other, chosen)
            return chosen

        return compute((size, count), entry, "resize")

    taps, weights, k = table(0), table(1), axis_over(count)

    def element(*at: Any) -> Any:
        source = replaced(at, axis, _clamped(taps(at[axis], k), n))
        return te.sum(x(*source) * weights(at[axis], k), axis=k)

    return compute(replaced(shape_of(x), axis, size), element, "resize")


def _crop_axis(x: Any, axis: int, size: int, box: Sequence[Any], how: _Filter, fill: Any) -> Any:
    n = shape_of(x)[axis]

    def element(*at: Any) -> Any:
        coordinate = _in_box(at[axis], n, size, *(scalar(end, "float64") for end in box))
        value = _sample(
            lambda i: x(*replaced(at, axis, _clamped(i, n))), _split(coordinate), n, how
        )
        return tirx.Select(_is_inside(coordinate, n), value, scalar(fill, dtype_of(x)))

    return compute(replaced(shape_of(x), axis, size), element, "resize")


@repairs("image.resize1d", "image.resize2d", "image.resize3d")
def _resize(stock: Stock, x: Any, roi: Any, size: Any, layout: str, *rest: Any) -> Any:
    method, mode, rounding, alpha, excludes_outside, fill, out_dtype, out_shape = rest
    rounding = rounding or ("round" if mode == "align_corners" else "floor")
    how = _Filter(method.lower(), rounding, alpha, bool(excludes_outside))
    if how.method == _NEAREST and rounding not in _ROUNDINGS:
        raise BadValue(f"the rounding must be one of {_ROUNDINGS}, got {rounding!r}")
    count = int(stock.__name__[-2])
    axes, sizes = spatial_axes(x, layout, count), [int(as_number(n)) for n in size]
    if len(sizes) != count or min(*sizes, *(shape_of(x)[axis] for axis in axes)) < 1:
        raise BadValue(f"cannot resize {count} axes of {shape_of(x)} to {sizes}")
    y = cast(x, _working_dtype(x, how.method))
    for d, (axis, n) in reversed(list(enumerate(zip(axes, sizes, strict=True)))):
        if mode == _CROP:
            # In three dimensions TOPI lists the box from the last axis to the first.
            first = 2 - d if count == 3 else d
            y = _crop_axis(y, axis, n, (roi[first], roi[first + count]), how, fill)
        else:
            y = _resize_axis(y, axis, n, mode, how)
    if out_shape is not None:
        require_shape(y, [int(n) for n in out_shape], "the result")
    return _narrowed(y, str(out_dtype or dtype_of(x)))


@repairs("image.crop_and_resize")
def _crop_and_resize(stock: Stock, x: Any, boxes: Any, images: Any, size: Any, *rest: Any) -> Any:
    layout, method, fill, out_dtype = rest
    how = _Filter(method.lower().removeprefix("bi"))
    require_float(boxes)
    require_shape(boxes, (*shape_of(images), 4), "`boxes`")
    (down, across), y = spatial_axes(x, layout, 2), cast(x, _working_dtype(x, how.method))
    height, width = shape_of(x)[down], shape_of(x)[across]
    rows, columns = (int(as_number(n)) for n in size)

    def element(box: Any, *others: Any) -> Any:
        at = (images(box), *others)
        top, left, bottom, right = (boxes(box, i).astype("float64") for i in range(4))
        row = _in_box(at[down], height, rows, top, bottom)
        column = _in_box(at[across], width, columns, left, right)

        def in_row(i: Any) -> Any:
            line = replaced(at, down, _clamped(i, height))
            return _sample(
                lambda j: y(*replaced(line, across, _clamped(j, width))), _split(column), width, how
            )

        inside = te.all(_is_inside(row, height), _is_inside(column, width))
        outside = scalar(0 if fill is None else fill, dtype_of(y))
        return tirx.Select(inside, _sample(in_row, _split(row), height, how), outside)

    shape = replaced(replaced((*shape_of(images), *shape_of(x)[1:]), down, rows), across, columns)
    return _narrowed(compute(shape, element, "crop_and_resize"), str(out_dtype or dtype_of(x)))


@repairs("image.affine_grid")
def _affine_grid(stock: Stock, theta: Any, size: Any, align_corners: Any) -> Any:
    require_float(theta)
    sizes, wider = [int(as_number(n)) for n in size], widen(theta)
    count, dtype = len(sizes), dtype_of(wider)
    require_shape(theta, (shape_of(theta)[0], count, count + 1), "the transformation")

    def element(image: Any, row: Any, *at: Any) -> Any:
        value = wider(image, row, count)
        for d, (i, n) in enumerate(zip(at, sizes, strict=True)):
            span = number(max(n - 1, 1) if align_corners else n, dtype)
            value += wider(image, row, count - 1 - d) * ((i * 2 - (n - 1)).astype(dtype) / span)
        return value.astype(dtype_of(theta))

    return compute((shape_of(theta)[0], count, *sizes), element, "affine_grid")
