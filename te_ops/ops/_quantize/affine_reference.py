"""The formulas of PyTorch's quantisers in NumPy. Steps round to float32, unless x is float64."""

from typing import Any

import numpy as np

from te_ops.ops._core.reference import wide
from te_ops.ops._quantize.reference import other_axes, spread, working


def _codes(x: np.ndarray, scale: Any, zero_point: Any, axis: int | None) -> tuple[Any, ...]:
    values, s, z = working(x, scale, zero_point)
    s, z = spread(x, axis, s), spread(x, axis, z)
    return np.rint(values * (1 / s)) + z, s, z


def affine(x: np.ndarray, *grid: Any, quant_min: int, quant_max: int, axis: int | None) -> Any:
    q, s, z = _codes(x, grid[0], grid[1], axis)
    return ((np.clip(q, quant_min, quant_max) - z) * s).astype(x.dtype)


def affine_grad(
    dy: np.ndarray, x: np.ndarray, *grid: Any, quant_min: int, quant_max: int, axis: int | None
) -> Any:
    q, _, _ = _codes(x, grid[0], grid[1], axis)
    return np.where((quant_min <= q) & (q <= quant_max), dy, np.zeros_like(dy))


def learnable(x: np.ndarray, scale: Any, zero_point: Any, grad_factor: float, **grid: Any) -> Any:
    z = np.clip(np.rint(zero_point), grid["quant_min"], grid["quant_max"])
    return affine(x, scale, z, **grid)


def learnable_grad(
    *inputs: np.ndarray, quant_min: int, quant_max: int, axis: int | None, grad_factor: float
) -> Any:
    dy, x, scale, zero_point = inputs
    _, s, z = _codes(x, scale, np.clip(np.rint(zero_point), quant_min, quant_max), axis)
    ratio = wide(x) * (1 / s)
    q = np.rint((ratio + z).astype(s.dtype))
    inside = (quant_min <= q) & (q <= quant_max)
    slope = np.clip(q, quant_min, quant_max) - z - np.where(inside, ratio.astype(s.dtype), 0)
    sums = (
        (grad_factor * terms.sum(other_axes(x, axis))).astype(scale.dtype).reshape(scale.shape)
        for terms in (wide(dy) * slope, np.where(inside, 0, -s * wide(dy)))
    )
    return np.where(inside, dy, np.zeros_like(dy)), *sums


def _fused_grid(lo: Any, hi: Any, qmin: int, qmax: int, symmetric: bool) -> tuple[Any, int]:
    """For one range."""
    n, real = qmax - qmin, type(lo)
    if symmetric and lo < 0 < hi:
        step = max(-lo / (n // 2 + 1), hi / (n // 2))
        lo, hi = -step * (n // 2 + 1), step * (n // 2)
    scale = real((float(hi) - float(lo)) / n)
    if np.isinf(1 / scale):
        scale = real(0.1)
    if scale < real(6.1e-5):
        lo, hi, scale = lo * (real(6.1e-5) / scale), hi * (real(6.1e-5) / scale), real(6.1e-5)
    ends = [(code, float(end) / float(scale)) for code, end in ((qmax, hi), (qmin, lo))]
    code, steps = min(ends, key=lambda end: abs(end[0]) + abs(end[1]))
    centred = symmetric and lo < 0 < hi
    return scale, round((qmin + qmax) / 2 if centred else min(max(code - steps, qmin), qmax))


def observer(
    x: np.ndarray,
    *state: np.ndarray,
    averaging_constant: float | None,
    quant_min: int,
    quant_max: int,
    axis: int | None,
    flavour: str,
    symmetric: bool,
    symmetric_zero_point: int,
    eps: float,
) -> Any:
    values, low, high = working(x, *state)
    least, most = values.min(other_axes(x, axis)), values.max(other_axes(x, axis))
    if averaging_constant is None:
        low, high = np.minimum(low, least), np.maximum(high, most)
    else:
        low = np.where(np.isinf(low), least, low + averaging_constant * (least - low))
        high = np.where(np.isinf(high), most, high + averaging_constant * (most - high))
    lo, hi, n = np.minimum(low, 0).ravel(), np.maximum(high, 0).ravel(), quant_max - quant_min
    if flavour == "fused":
        grids = [_fused_grid(a, b, quant_min, quant_max, symmetric) for a, b in np.c_[lo, hi]]
        scale, z = (np.array(column) for column in zip(*grids, strict=True))
    elif symmetric:
        scale = np.maximum(np.maximum(-lo, hi) / (n / 2), eps)
        z = np.full(scale.shape, symmetric_zero_point)
    else:
        scale = np.maximum((hi - lo) / n, eps)
        z = np.clip(quant_min - np.rint(lo / scale), quant_min, quant_max)
    return low, high, scale, z.astype(np.int32)
