"""Floats of eight bits and fewer, as values: rounding to them, and powers of two for scales."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._frontend.lazy_tvm import tirx
from te_ops._frontend.values import dtype_of
from te_ops.lang import const, stop_gradient, te, topi
from te_ops.ops._core.common import cast, clamp, number, round_like

if TYPE_CHECKING:
    from tvm.te import Tensor


class Minifloat(NamedTuple):
    #: None for the four-bit format, which is no dtype.
    dtype: str | None
    largest: float

    def cast(self, value: Tensor) -> Tensor:
        """There and back, as in PyTorch: only the format that has an infinity overflows."""
        return round_like(cast(value, self.dtype), value) if self.dtype else _nearest_e2m1(value)

    def nearest(self, value: Tensor) -> Tensor:
        """Round to this format, ties to even. It saturates, and NaN stays."""
        if self is E5M2:
            value = clamp(value, number(-self.largest, value), number(self.largest, value))
        return self.cast(value)


E2M1 = Minifloat(None, 6.0)
E4M3 = Minifloat("float8_e4m3fn", 448.0)
E5M2 = Minifloat("float8_e5m2", 57344.0)


def _nearest_e2m1(value: Tensor) -> Tensor:
    magnitude = topi.minimum(topi.abs(value), number(E2M1.largest, value))
    # A power of two whose last place is the format's step here: a sum with it rounds.
    spare_bits = np.finfo(dtype_of(value)).nmant - 1
    carrier = binade(magnitude, least=1) * number(2.0**spare_bits, value)
    nearest = (magnitude + carrier) - carrier
    return te.compute(value.shape, lambda *i: tirx.copysign(nearest(*i), value(*i)), name="e2m1")


def binade(magnitude: Tensor, least: float = 0.0) -> Tensor:
    """The power of two at or below each value. It is 0 for a denormal, and infinite for NaN."""
    dtype = dtype_of(magnitude)
    bits, magnitude = _bits_of(dtype), stop_gradient(magnitude)

    def literal(value: float) -> Any:
        return const(int(np.array(value, dtype).view(bits)), bits)

    def power(*i: Any) -> Any:
        field = tirx.reinterpret(bits, magnitude(*i)) & literal(np.inf)
        return tirx.reinterpret(dtype, tirx.Max(field, literal(least)))

    return stop_gradient(te.compute(magnitude.shape, power, name="binade"))


def exponent(power: Tensor) -> Tensor:
    """log2 of a normal power of two, in its dtype."""
    dtype = dtype_of(power)
    bits, facts = _bits_of(dtype), np.finfo(dtype)

    def unbiased(*i: Any) -> Any:
        field = tirx.reinterpret(bits, power(*i)) >> const(facts.nmant, bits)
        return (field - const(facts.maxexp - 1, bits)).astype(dtype)

    return stop_gradient(te.compute(power.shape, unbiased, name="exponent"))


def _bits_of(dtype: str) -> str:
    return dtype.replace("float", "int")
