"""Random numbers in a TE graph: a marker of the seed, the stream and the position."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from tvm import ir, te, tirx

from te_ops._errors import BadType, BadValue
from te_ops._frontend import markers, philox
from te_ops._frontend.counts import uncounted
from te_ops._frontend.extents import size_of, to_tir
from te_ops._frontend.values import dtype_of, only_element
from te_ops._symbolic.size import Size, example


def random(seed: Any, shape: Any, stream: Any) -> te.Tensor:
    operands = _as_int64(seed, "seed"), _as_int64(stream, "stream")
    sizes = [*map(_extent, shape if isinstance(shape, Sequence) else [shape])]
    if example(math.prod(sizes)) >= 2**63:
        raise BadValue(f"random: `shape` must have fewer than 2**63 elements, got {tuple(sizes)}")
    extents = [*map(to_tir, sizes)]

    def element(*at: Any) -> Any:
        position = to_tir(0)
        for index, extent in zip(at, extents, strict=True):
            position = position * extent + index
        return ir.Call(f"tirx.{markers.RANDOM}", [*operands, position], ret_ty="float32")

    return te.compute(extents, element, "random")


def lower(call: Any) -> Any:
    """The marker as plain arithmetic, for TVM's own compiler."""
    bindings = []

    def shared(value: Any) -> Any:
        bindings.append((tirx.Var("word", value.ty), value))
        return bindings[-1][0]

    def number(value: int) -> Any:
        return tirx.const(value, "uint64")

    def unsigned(value: Any) -> Any:
        # TVM refuses to cast a negative constant.
        return number(value.value % 2**64) if type(value) is tirx.IntImm else value.astype("uint64")

    seed, stream, position = (shared(unsigned(arg)) for arg in call.args)
    word, *others = philox.words(seed, stream, position >> number(2), number, shared)
    for place, other in enumerate(others, 1):
        word = tirx.Select(tirx.EQ(position & number(3), number(place)), other, word)
    high_bits = (word & number(philox.LOW_HALF)) >> number(32 - philox.PRECISION)
    result = high_bits.astype("float32") * tirx.const(2.0**-philox.PRECISION, "float32")
    for variable, value in reversed(bindings):
        result = tirx.Let(variable, value, result)
    return result


def _as_int64(value: Any, name: str) -> Any:
    """An integer of any dtype, modulo 2⁶⁴."""
    value = uncounted(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if not -(2**63) <= int(value) < 2**64:
            raise BadValue(f"random: `{name}` must fit in 64 bits, got {value}")
        return to_tir((int(value) + 2**63) % 2**64 - 2**63)
    element = only_element(value, f"random: `{name}`")
    if "int" not in dtype_of(element):
        raise BadType(f"random: `{name}` must be an integer, got {dtype_of(element)}")
    return element.astype("int64")


def _extent(value: Any) -> int:
    value = uncounted(value)
    size = int(value) if isinstance(value, numbers.Integral) else size_of(value)
    if isinstance(value, Size):
        size = value
    if size is None:
        raise BadType(f"random: `shape` must hold integers, as `x.shape` does, got {value!r}")
    if size < 0:
        raise BadValue(f"random: `shape` must have no negative extent, got {example(size)}")
    return size
