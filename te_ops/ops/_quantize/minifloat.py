"""Floats of eight bits and fewer, as values: rounding to them, and powers of two for scales."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._frontend.lazy_tvm import tirx
from te_ops._frontend.values import dtype_of
from te_ops.lang import const, stop_gradient, te, topi
from te_ops.ops._core.common import clamp, number

if TYPE_CHECKING:
    from tvm.te import Tensor


class Minifloat(NamedTuple):
    mantissa_bits: int
    smallest_normal: float
    largest: float

    def nearest(self, value: Tensor) -> Tensor:
        """Round a float32 or float64 to this format, ties to even. It saturates; NaN stays."""
        magnitude = topi.minimum(topi.abs(value), number(self.largest, value))
        return copysign(self.unbounded(magnitude), value)

    def unbounded(self, magnitude: Tensor) -> Tensor:
        """Round as if there were larger exponents.

        The magnitude is added to a power of two whose last place is the format's step there.
        """
        spare_bits = np.finfo(dtype_of(magnitude)).nmant - self.mantissa_bits
        power = binade(magnitude, least=self.smallest_normal)
        carrier = power * number(2.0**spare_bits, power)
        return (magnitude + carrier) - carrier

    def clamp(self, value: Tensor) -> Tensor:
        return clamp(value, number(-self.largest, value), number(self.largest, value))


E2M1 = Minifloat(1, 1.0, 6.0)
E4M3 = Minifloat(3, 2.0**-6, 448.0)
E5M2 = Minifloat(2, 2.0**-14, 57344.0)


def copysign(magnitude: Tensor, sign: Tensor) -> Tensor:
    return te.compute(sign.shape, lambda *i: tirx.copysign(magnitude(*i), sign(*i)), "copysign")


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
