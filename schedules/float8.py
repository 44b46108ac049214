"""Converts between float32 and the 8-bit floats, with PyTorch's bits for every input.

The results are lowered expressions with no branch, so they vectorise, and both targets agree.
"""

import math
from typing import NamedTuple

import numpy as np

from te_ops._dtypes import DTYPES
from te_ops._ir.expr import Node, apply, bitcast, cast, const, select

_FRACTION_BITS = 23
_INFINITY = 0xFF << _FRACTION_BITS
_NAN_CODE = 0x7F


class Rounded(NamedTuple):
    """A float8, as the float32 that holds its value and as its byte. A kernel may need only one."""

    value: Node
    code: Node


class _Grid(NamedTuple):
    least_normal: float
    #: Larger sizes round as this does: the largest value, or the next on the grid for infinity.
    ceiling: float


_GRIDS = {"float8_e4m3fn": _Grid(2.0**-6, 448.0), "float8_e5m2": _Grid(2.0**-14, 2.0**16)}


def narrow(value: Node, dtype: str) -> Rounded:
    """The float8 nearest to a float32."""
    # As integers, sizes compare as they do as floats, with NaN on top.
    bits = bitcast(value, "int32")
    size = bits & 0x7FFFFFFF
    if dtype == "float8_e8m0fnu":
        exponent = _nearest_exponent(size)
        return Rounded(_power_of_two(exponent), cast(exponent, "uint8"))

    rounded, code = _on_grid(size, dtype)
    sign, is_nan = apply("xor", bits, size), size > _INFINITY
    nan = _INFINITY | _NAN_CODE << _FRACTION_BITS - DTYPES[dtype].fraction_bits
    return Rounded(
        bitcast(select(is_nan, const(nan, "int32"), rounded) | sign, "float32"),
        cast(select(is_nan, const(_NAN_CODE, "int32"), code) | sign >> 24, "uint8"),
    )


def widen(code: Node, dtype: str) -> Node:
    """The float32 that a byte stands for."""
    if dtype == "float8_e8m0fnu":
        return _power_of_two(cast(code, "int32"))
    wide = cast(code, "uint16")
    if dtype == "float8_e5m2":
        return _from_float16(wide << 8)
    # In float16's fields it is 256 times too small, subnormals included. Only NaN carries into the
    # spare bit of the exponent, which makes it a NaN there too.
    size = (wide & 0x7F) << 7
    half = (wide & 0x80) << 8 | size | (size + 0x80) & 0x4000
    return apply("fence", _from_float16(half) * 256)


def _on_grid(size: Node, dtype: str) -> tuple[Node, Node]:
    """The float32 bits of the nearest size, with ties to even, and its code.

    The adder rounds: beside a power of two whose last place is the grid's step, the size keeps
    only whole steps, and the sum's low bits count them.
    """
    least_normal, ceiling = map(_bits_of, _GRIDS[dtype])
    dropped = _FRACTION_BITS - DTYPES[dtype].fraction_bits
    size = _at_most(size, ceiling)
    binade = _at_least(size & _INFINITY, least_normal)
    anchor = bitcast(binade + (dropped << _FRACTION_BITS), "float32")
    total = bitcast(size, "float32") + anchor
    code = (bitcast(total, "int32") & 0xFF) + ((binade - least_normal) >> dropped)
    rounded = total - anchor
    if not DTYPES[dtype].saturates:
        rounded = select(rounded > DTYPES[dtype].largest, const(math.inf, "float32"), rounded)
    return bitcast(rounded, "int32"), code


def _nearest_exponent(size: Node) -> Node:
    """A tie rounds up, but for 2^-127, which has the code 0. Infinity gets NaN's code."""
    half = 1 << _FRACTION_BITS - 1
    return select(size > half, (_at_most(size, _INFINITY) + half) >> _FRACTION_BITS, 0)


def _power_of_two(exponent: Node) -> Node:
    bits = _at_least(exponent << _FRACTION_BITS, _bits_of(2.0**-127))
    return bitcast(select(exponent < 0xFF, bits, _INFINITY + 1), "float32")


def _from_float16(bits: Node) -> Node:
    return apply("fence", cast(bitcast(bits, "float16"), "float32"))


def _at_most(value: Node, limit: int) -> Node:
    return select(value < limit, value, limit)


def _at_least(value: Node, limit: int) -> Node:
    return select(value > limit, value, limit)


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))
