"""Peer formulas of torchao's quantisers."""

import math
from typing import Any

from te_ops._bench.peers.arrays import Array, Arrays

_FLOAT8 = {"e4m3": ("float8_e4m3fn", 448.0), "e5m2": ("float8_e5m2", 57344.0)}


def _groups(x: Array, size: int | None) -> Array:
    return x.reshape(-1, size or x.shape[-1])


def _min(xp: Arrays, groups: Array) -> Array:
    return xp.amin(groups, 1)[:, None]


def _max(xp: Arrays, groups: Array) -> Array:
    return xp.amax(groups, 1)[:, None]


def _nearest(xp: Arrays, value: Array, format: str) -> Array:
    if format in _FLOAT8:
        dtype, largest = _FLOAT8[format]
        return xp.cast(xp.cast(xp.clip(value, -largest, largest), xp.dtype(dtype)), value.dtype)
    value = xp.clip(value, -6, 6)
    coarse = xp.where(xp.abs(value) < 4, xp.round(value), xp.round(value * 0.5) * 2)
    return xp.where(xp.abs(value) < 2, xp.round(value * 2) * 0.5, coarse)


def fake_quantize_int(
    xp: Arrays,
    x: Array,
    *,
    bits: int,
    group_size: int | None,
    scheme: str,
    eps: float | None,
    scale_dtype: str | None,
) -> Array:
    groups, half = _groups(x, group_size), 2 ** (bits - 1)
    if eps is None:
        eps = 1e-6 if scheme == "midpoint" else float(xp.library.finfo(x.dtype).tiny)
    zero_point: Any = 0
    if scheme == "symmetric":
        scale = xp.clip(_max(xp, xp.abs(groups)) / (half - 0.5), min=eps)
    elif scheme == "asymmetric":
        low, high = xp.clip(_min(xp, groups), max=0), xp.clip(_max(xp, groups), min=0)
        scale = xp.clip((high - low) / (2 * half - 1), min=eps)
        zero_point = xp.clip(-half - xp.round(low / scale), -half, half - 1)
    else:
        low = _min(xp, groups)
        scale = xp.clip((_max(xp, groups) - low) / (2 * half - 1), min=eps)
        zero_point = xp.trunc(low + scale * half)
    scale = xp.widen(scale) if scale_dtype else scale
    code = xp.clip(xp.round(groups * (1 / scale)) + zero_point, -half, half - 1)
    return xp.cast((code - zero_point) * scale, x.dtype).reshape(x.shape)


def fake_quantize_int4_weight(
    xp: Arrays, x: Array, *, group_size: int, activation_dtype: str
) -> Array:
    if activation_dtype == "bfloat16":
        groups = xp.widen(_groups(x, group_size))
        low = _min(xp, groups)
        scale = xp.clip(_max(xp, groups) - low, min=1e-6) / 15
        y = (xp.clip(xp.round((groups - low) / scale), 0, 15) - 8) * scale + (low + scale * 8)
    else:
        w = fake_quantize_float8(xp, x, format="e4m3", amax_min=1e-12, amax_max=None)
        groups = _groups(w, group_size)
        scale = xp.clip(_max(xp, xp.abs(groups)) / 8, min=1e-6)
        y = xp.clip(xp.round(groups * (1 / scale)), -8, 7) * scale
    return xp.cast(y, x.dtype).reshape(x.shape)


def fake_quantize_float8(
    xp: Arrays, x: Array, *, format: str, amax_min: float | None, amax_max: float | None
) -> Array:
    rows = _groups(x, None)
    amax = xp.clip(_max(xp, xp.abs(rows)), amax_min or 0, amax_max)
    scale = xp.widen(amax / _FLOAT8[format][1])
    return xp.cast(_nearest(xp, xp.widen(rows) / scale, format) * scale, x.dtype).reshape(x.shape)


def fake_quantize_block(
    xp: Arrays, x: Array, tensor_scale: Array | None, *, format: str, scaling: str
) -> Array:
    groups = xp.widen(_groups(x, 16 if format == "nvfp4" else 32))
    amax, element = _max(xp, xp.abs(groups)), format.removeprefix("mxfp8_")
    largest = _FLOAT8[element][1] if element in _FLOAT8 else 6
    if format == "nvfp4":
        overall = 1 if tensor_scale is None else tensor_scale
        scale = _nearest(xp, xp.clip(amax / largest / overall, min=2**-6), "e4m3") * overall
    else:
        if scaling == "rceil":
            exponent = xp.library.ceil(xp.library.log2(amax / largest))
        else:
            exponent = xp.floor(xp.library.log2(amax)) - math.floor(math.log2(largest))
        scale = xp.library.exp2(xp.clip(exponent, -126, 127))
    return xp.cast(_nearest(xp, groups * (1 / scale), element) * scale, x.dtype).reshape(x.shape)
