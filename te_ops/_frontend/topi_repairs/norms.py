"""Normalisations: float32 inside, float64 where it is given, and a variance that cannot cancel."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx, topi

from te_ops._errors import BadValue
from te_ops._frontend import markers
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    as_number,
    axis_of,
    axis_over,
    cast,
    compute,
    number,
    replaced,
    require_float,
    require_shape,
    scalar,
    widen,
)
from te_ops._frontend.values import dtype_of, marked, shape_of
from te_ops._spec import is_float
from te_ops._symbolic.size import maximum


def _axes(x: Any, axes: Any) -> list[int]:
    found = sorted({axis_of(x, axis) for axis in (axes if hasattr(axes, "__len__") else [axes])})
    return found or list(range(x.ndim))


def _mean(x: Any, axes: Sequence[int]) -> Any:
    count = math.prod(shape_of(x)[axis] for axis in axes)
    return topi.divide(topi.sum(x, list(axes), True), number(maximum(count, 1), dtype_of(x)))


def _standardised(x: Any, axes: Sequence[int], epsilon: Any) -> tuple[Any, Any, Any]:
    """With the mean and variance. A second mean takes out what the first one rounded off."""
    pivot = marked(markers.STOP_GRADIENT, _mean(x, axes))
    shifted = x - pivot
    rest = _mean(shifted, axes)
    variance = topi.maximum(_mean(shifted * shifted, axes) - rest * rest, number(0, dtype_of(x)))
    scale = topi.rsqrt(variance + scalar(epsilon, dtype_of(x)))
    return (shifted - rest) * scale, pivot + rest, variance


def _along(parameter: Any, x: Any, axes: Sequence[int], name: str) -> Any:
    """A parameter that has the given axes of x, ready to broadcast."""
    shape = shape_of(x)
    require_shape(parameter, [shape[axis] for axis in axes], f"`{name}`")
    spread = [n if axis in axes else 1 for axis, n in enumerate(shape)]
    return compute(spread, lambda *at: widen(parameter)(*(at[axis] for axis in axes)), name)


def _affine(y: Any, gamma: Any, beta: Any, axes: Sequence[int]) -> Any:
    if gamma is not None:
        y = y * _along(gamma, y, axes, "gamma")
    return y if beta is None else y + _along(beta, y, axes, "beta")


@repairs("nn.layer_norm")
def _layer_norm(stock: Stock, x: Any, gamma: Any, beta: Any, axes: Any, epsilon: Any) -> Any:
    require_float(x)
    axes = _axes(x, axes)
    y, _, _ = _standardised(widen(x), axes, epsilon)
    return cast(_affine(y, gamma, beta, axes), dtype_of(x))


@repairs("nn.instance_norm")
def _instance_norm(
    stock: Stock, x: Any, gamma: Any, beta: Any, channel_axis: Any, axes: Any, epsilon: Any
) -> Any:
    require_float(x)
    y, _, _ = _standardised(widen(x), _axes(x, axes), epsilon)
    return cast(_affine(y, gamma, beta, [axis_of(x, channel_axis)]), dtype_of(x))


@repairs("nn.group_norm")
def _group_norm(
    stock: Stock, x: Any, gamma: Any, beta: Any, groups: Any, channel: Any, axes: Any, epsilon: Any
) -> Any:
    require_float(x)
    shape, channel, groups = shape_of(x), axis_of(x, channel), as_number(groups)
    if groups < 1 or shape[channel] % groups:
        raise BadValue(f"{shape[channel]} channels do not make {groups} groups")
    others = {axis_of(x, axis) for axis in axes}
    if channel in others:
        raise BadValue(f"`axes` must not include the channel axis, {channel}")
    split = (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])
    reduced = sorted([channel + 1, *(axis + (axis > channel) for axis in others)])
    y, _, _ = _standardised(topi.reshape(widen(x), split), reduced, epsilon)
    return cast(_affine(topi.reshape(y, x.shape), gamma, beta, [channel]), dtype_of(x))


@repairs("nn.rms_norm")
def _rms_norm(stock: Stock, x: Any, weight: Any, axes: Any, epsilon: Any) -> Any:
    require_float(x)
    axes, y = _axes(x, axes), widen(x)
    y = y * topi.rsqrt(_mean(y * y, axes) + scalar(epsilon, dtype_of(y)))
    return cast(_affine(y, weight, None, axes), dtype_of(x))


@repairs("nn.batch_norm")
def _batch_norm(stock: Stock, x: Any, *rest: Any) -> Any:
    """As in TOPI, what is computed from 16-bit values stays float32."""
    *parameters, axis, epsilon, center, scale, training, momentum = rest
    x = widen(x) if is_float(dtype_of(x)) else cast(x, "float32")
    axis = axis_of(x, 1 if axis is None else axis)
    widened = [parameter if parameter is None else widen(parameter) for parameter in parameters]
    y, *moving = stock(x, *widened, axis, epsilon, center, scale, training, momentum)
    if training:
        return [y, *moving]
    return [y, *(parameter * 1 for parameter in parameters[2:])]


@repairs("nn.lrn")
def _lrn(stock: Stock, x: Any, size: Any, axis: Any, alpha: Any, beta: Any, bias: Any) -> Any:
    require_float(x)
    size, axis, y = as_number(size), axis_of(x, axis), widen(x)
    if size < 1 or size % 2 == 0:
        raise BadValue(f"`size` must be odd, got {size}")
    dtype, k = dtype_of(y), axis_over(size)
    padded = topi.nn.pad(y * y, replaced([0] * x.ndim, axis, size // 2))

    def window(*at: Any) -> Any:
        return te.sum(padded(*replaced(at, axis, at[axis] + k)), axis=k)

    def element(*at: Any) -> Any:
        mean = sums(*at) / number(size, dtype)
        base = scalar(bias, dtype) + scalar(alpha, dtype) * mean
        return tirx.Div(y(*at), te.power(base, scalar(beta, dtype))).astype(dtype_of(x))

    sums = compute(shape_of(x), window, "lrn_sum")
    return compute(shape_of(x), element, "lrn")
