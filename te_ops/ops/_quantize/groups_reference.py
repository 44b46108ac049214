"""NumPy references of torchao's quantisers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from te_ops.ops._core.reference import statistic_dtype

#: The bits of mantissa, the least normal exponent and the largest value.
_FORMATS = {"e2m1": (1, 0, 6), "e4m3": (3, -6, 448), "e5m2": (2, -14, 57344)}


def _grouped(x: np.ndarray, size: int | None) -> tuple[np.ndarray, Callable[[Any], np.ndarray]]:
    """A group to a row, in the arithmetic's dtype; and the formulas' T."""
    wide = statistic_dtype(x)
    groups = x.astype(wide).reshape(-1, size or x.shape[-1])
    return groups, lambda value: np.asarray(value, wide).astype(x.dtype).astype(wide)


def _like(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y.reshape(x.shape).astype(x.dtype)


def _min(groups: np.ndarray) -> np.ndarray:
    return groups.min(1, keepdims=True)


def _max(groups: np.ndarray) -> np.ndarray:
    return groups.max(1, keepdims=True)


def _nearest(value: np.ndarray, format: str) -> np.ndarray:
    bits, least, largest = _FORMATS[format]
    value = value.clip(-largest, largest)
    if format != "e2m1":  # A cast to float8 goes through float32.
        value = value.astype(np.float32).astype(value.dtype)
    step = np.maximum(np.frexp(value)[1] - 1, least) - bits
    return np.ldexp(np.rint(np.ldexp(value, -step)), step)


def integer(
    x: np.ndarray,
    *,
    bits: int,
    group_size: int | None,
    scheme: str,
    eps: float | None,
    scale_dtype: str | None,
) -> np.ndarray:
    import ml_dtypes

    (groups, t), h = _grouped(x, group_size), 2 ** (bits - 1)
    default = 1e-6 if scheme == "midpoint" else ml_dtypes.finfo(x.dtype).smallest_normal
    least, low, high = t(default if eps is None else eps), _min(groups), _max(groups)
    if scheme == "symmetric":
        s = np.maximum(t(_max(abs(groups)) / (h - 0.5)), least)
        z = np.zeros_like(s)
    elif scheme == "asymmetric":
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        s = np.maximum(t(t(high - low) / (2 * h - 1)), least)
        z = (-h - np.rint(t(low / s))).clip(-h, h - 1)
    else:
        s = np.maximum(t(t(high - low) / (2 * h - 1)), least)
        z = t(low + t(s * h))
    z = np.where(abs(z) < 2**31, z, -(2**31)).astype(np.int32).astype(s.dtype)
    q = np.rint(groups * (1 / s) if scale_dtype else t(groups * t(1 / s))) + z
    return _like(x, t(q.clip(-h, h - 1) - z) * s)


def int4_weight(x: np.ndarray, *, group_size: int, activation_dtype: str) -> np.ndarray:
    if activation_dtype == "bfloat16":
        groups, _ = _grouped(x, group_size)
        low = _min(groups)
        s = np.maximum(_max(groups) - low, 1e-6) / 15
        return _like(x, (np.rint((groups - low) / s).clip(0, 15) - 8) * s + (low + 8 * s))
    w, t = _grouped(float8(x, format="e4m3", amax_min=1e-12, amax_max=None), group_size)
    s = np.maximum(t(_max(abs(w)) / 8), t(1e-6))
    return _like(x, (np.rint(t(w * t(1 / s))) + 0).clip(-8, 7) * s)


def float8(
    x: np.ndarray, *, format: str, amax_min: float | None, amax_max: float | None
) -> np.ndarray:
    rows, t = _grouped(x, None)
    amax = _max(abs(rows)).clip(t(amax_min or 0), t(np.inf if amax_max is None else amax_max))
    s = t(amax / _FORMATS[format][2])
    return _like(x, _nearest(rows / s, format) * s)


def block(
    x: np.ndarray, tensor_scale: np.ndarray | None = None, *, format: str, scaling: str
) -> np.ndarray:
    groups, _ = _grouped(x, 16 if format == "nvfp4" else 32)
    amax = _max(abs(groups))
    if format == "nvfp4":
        t = np.asarray(1 if tensor_scale is None else tensor_scale, amax.dtype)
        s = _nearest(np.maximum(amax / 6 / t, 2**-6), "e4m3")
        return _like(x, _nearest(groups * (1 / t / s), "e2m1") * (t * s))
    element = "e2m1" if format == "mxfp4" else format.removeprefix("mxfp8_")
    largest = _FORMATS[element][2]
    if scaling == "rceil":
        e = np.ceil(np.log2(amax / largest, dtype=np.float64).astype(amax.dtype))
    else:
        e = np.floor(np.log2(amax, dtype=np.float64)).clip(None, 128) - np.floor(np.log2(largest))
    s = np.exp2(e.clip(-127, 127), dtype=np.float64).astype(amax.dtype)
    divisor = np.where(e > -127, s, 1 if scaling == "rceil" else 2**-126)
    return _like(x, _nearest(groups / divisor, element) * s)
