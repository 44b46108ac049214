"""The quantisers' formulas in NumPy. Every step rounds to float32, unless x is float64."""

from typing import Any

import numpy as np

from te_ops.ops._core.reference import Axes, statistic_dtype


def working(x: np.ndarray, *others: Any) -> list[np.ndarray]:
    """The arrays in the dtype that arithmetic on x is done in."""
    return [np.asarray(array).astype(statistic_dtype(x)) for array in (x, *others)]


def _away(v: np.ndarray) -> np.ndarray:
    return np.where(abs(v - np.trunc(v)) >= 0.5, np.trunc(v) + np.sign(v), np.trunc(v))


def _nudged(
    low: np.ndarray, high: np.ndarray, num_bits: int, narrow_range: bool, symmetric: bool = False
) -> tuple[np.ndarray, ...]:
    """s, qmin − z, lo and hi."""
    if symmetric:
        low, high = -np.maximum(abs(low), abs(high)), np.maximum(abs(low), abs(high))
    qmin, qmax = (1 if narrow_range else 0), 2**num_bits - 1
    s = (high - low) / (qmax - qmin)
    z = _away(np.clip(qmin - (low / s), qmin, qmax))
    return s, qmin - z, (qmin - z) * s, (qmax - z) * s


def other_axes(x: np.ndarray, channel_axis: int | None) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if channel_axis is None else Axes(x, channel_axis).others


def spread(x: np.ndarray, channel_axis: int | None, vector: np.ndarray) -> np.ndarray:
    return (
        vector.reshape(())
        if channel_axis is None
        else np.expand_dims(vector, other_axes(x, channel_axis))
    )


def min_max(
    x: np.ndarray,
    *state: Any,
    ema: bool,
    ema_decay: float,
    quant_delay: int,
    training: bool,
    channel_axis: int | None = None,
    **grid: Any,
) -> Any:
    values, low, high, d = working(x, *state[:2], ema_decay)
    if training:
        axes = other_axes(x, channel_axis)
        seen_low, seen_high = values.min(axes), values.max(axes)
        if ema:
            seen_low, seen_high = (1 - d) * seen_low + d * low, (1 - d) * seen_high + d * high
        low, high = np.minimum(0, seen_low), np.maximum(0, seen_high)
    s, first, lo, hi = (spread(x, channel_axis, v) for v in _nudged(low, high, **grid))
    q = np.floor(((np.clip(values, lo, hi) - lo) / s) + 0.5)
    y = x if training and state[2] < quant_delay else np.where(s == 0, 0, (q + first) * s)
    return y.astype(x.dtype), low.reshape(-1), high.reshape(-1)


def min_max_grad(
    dy: np.ndarray,
    x: np.ndarray,
    *state: Any,
    ema: bool,
    ema_decay: float,
    quant_delay: int,
    training: bool,
    channel_axis: int | None = None,
    **grid: Any,
) -> Any:
    values, low, high = working(x, *state[:2])
    if training and state[2] < quant_delay:
        return dy
    s, _, lo, hi = (spread(x, channel_axis, v) for v in _nudged(low, high, **grid))
    return np.where((s == 0) | ((lo <= values) & (values <= hi)), dy, np.zeros_like(dy))


def min_max_vars(x: np.ndarray, *bounds: np.ndarray, num_bits: int, narrow_range: bool) -> Any:
    values, low, high = working(x, *bounds)
    s, _, lo, hi = _nudged(low, high, num_bits, narrow_range)
    inv = (2**num_bits - (2 if narrow_range else 1)) / (high - low)
    k = np.floor((-lo * inv) + 0.5)
    y = np.floor((((np.clip(values, lo, hi) - lo) * inv) - k) + 0.5) * s
    return np.where(s == 0, 0, y).astype(x.dtype)


def min_max_vars_gradient(dy: np.ndarray, x: np.ndarray, *bounds: np.ndarray, **grid: Any) -> Any:
    values, low, high = working(x, *bounds)
    s, _, lo, hi = _nudged(low, high, **grid)
    dx, below, above = (
        np.where(mask, dy, np.zeros_like(dy))
        for mask in (
            (s == 0) | ((lo <= values) & (values <= hi)),
            (s != 0) & (values < lo),
            (s != 0) & (values > hi),
        )
    )
    axes = Axes(x, -1)
    return dx, axes.sum(below).astype(s.dtype), axes.sum(above).astype(s.dtype)


def _qdq(x: np.ndarray, scale: np.ndarray, bit_length: int, round_type: int) -> np.ndarray:
    values, s = working(x, scale)
    b = 2 ** (bit_length - 1) - 1
    k = b * np.where(s <= 1e-30, 1 / (s + 1e-6), 1 / s)
    if round_type == 0:
        q = np.clip(np.rint(k * values), -b - 1, b)
    else:
        q = _away(k * np.clip(values, -s, s))
    return ((q * s) / b).astype(x.dtype)


def abs_max(x: np.ndarray, *, quant_axis: int | None = None, **rounding: int) -> Any:
    (values,) = working(x)
    scale = abs(values).max(other_axes(x, quant_axis))
    return _qdq(x, spread(x, quant_axis, scale), **rounding), scale.reshape(-1)


def moving_average_abs_max(
    x: np.ndarray,
    in_scale: Any,
    in_accum: Any = None,
    in_state: Any = None,
    *,
    moving_rate: float,
    is_test: bool,
    **rounding: int,
) -> Any:
    values, rate = working(x, moving_rate)
    scale, accum, state = (
        None if value is None else np.full(1, value, values.dtype)
        for value in (in_scale, in_accum, in_state)
    )
    if not is_test:
        state, accum = rate * state + 1, rate * accum + abs(values).max()
        scale = accum / state
    return _qdq(x, np.asarray(scale).reshape(()), **rounding), scale, state, accum


def straight_through(dy: np.ndarray, **attributes: Any) -> Any:
    return dy
