"""Fourier transforms and windows. TOPI rounds the angle to float32 before it is reduced."""

import math
from typing import Any

from tvm import te

from te_ops._errors import BadType, BadValue
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    as_number,
    axis_over,
    compute,
    number,
    require_float,
    require_shape,
    scalar,
    wide,
)
from te_ops._frontend.values import dtype_of, shape_of
from te_ops._spec import is_float


def _angle(i: Any, period: int) -> Any:
    return i.astype("float64") * number(2 * math.pi / max(period, 1), "float64")


def _roots(n: int, sign: int, scale: float, dtype: str) -> Any:
    """Row i is the real and the imaginary part of `scale * exp(sign * 2πi/n)`."""

    def element(i: Any, part: Any) -> Any:
        real = te.cos(_angle(i, n)) * number(scale, "float64")
        imaginary = te.sin(_angle(i, n)) * number(sign * scale, "float64")
        return te.if_then_else(part < 1, real, imaginary).astype(dtype)

    return compute((n, 2), element, "roots")


@repairs("dft")
def _dft(stock: Stock, real: Any, imaginary: Any, inverse: Any) -> Any:
    shape = shape_of(real)
    require_float(real)
    require_shape(imaginary, shape, "the imaginary part")
    n, dtype = shape[-1], wide(dtype_of(real))
    roots = _roots(n, 1, 1 / max(n, 1), dtype) if as_number(inverse) else _roots(n, -1, 1, dtype)

    def part(first: Any, second: Any, sign: int) -> Any:
        k = axis_over(n)

        def element(*at: Any) -> Any:
            a, b = (x(*at[:-1], k).astype(dtype) for x in (first, second))
            turn = at[-1] * k % max(n, 1)
            return te.sum(a * roots(turn, 0) + b * roots(turn, 1) * sign, axis=k)

        sums = compute(shape, element, "dft")
        return compute(shape, lambda *at: sums(*at).astype(dtype_of(first)), "dft")

    return [part(real, imaginary, -1), part(imaginary, real, 1)]


@repairs("stft")
def _stft(stock: Stock, x: Any, n: Any, hop: Any, length: Any, window: Any, *rest: Any) -> Any:
    """As in PyTorch, a short window lies in the middle of its frame."""
    normalized, _, shape = rest
    n, hop, length, shape = int(n), int(hop), int(length), [int(extent) for extent in shape]
    require_float(x)
    require_shape(window, [length], "the window")
    if not 0 < length <= n:
        raise BadValue(f"`win_length` must be from 1 to `n_fft`, {n}, got {length}")
    dtype, k = wide(dtype_of(x)), axis_over(length)
    roots = _roots(n, -1, n**-0.5 if as_number(normalized) else 1, dtype)

    def element(batch: Any, frequency: Any, frame: Any, part: Any) -> Any:
        place = k + (n - length) // 2
        value = window(k).astype(dtype) * x(batch, frame * hop + place).astype(dtype)
        return te.sum(value * roots(frequency * place % n, part), axis=k)

    sums = compute(shape, element, "stft")
    return compute(shape, lambda *at: sums(*at).astype(dtype_of(x)), "stft")


@repairs("hamming_window")
def _hamming_window(
    stock: Stock, size: Any, periodic: Any, alpha: Any, beta: Any, dtype: Any
) -> Any:
    size = int(size)
    if not is_float(str(dtype)):
        raise BadType(f"`dtype` must be a float, got {dtype}")

    def element(i: Any) -> Any:
        wave = te.cos(_angle(i, size if as_number(periodic) else size - 1))
        value = scalar(alpha, "float64") - scalar(beta, "float64") * wave
        return (value if size > 1 else number(1, "float64")).astype(str(dtype))

    return compute([size], element, "hamming_window")
