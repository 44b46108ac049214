"""Random numbers in a TE graph: a marker of the seed, the stream and the position."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from tvm import te

from te_ops._errors import BadType, BadValue
from te_ops._frontend import markers
from te_ops._frontend.counts import uncounted
from te_ops._frontend.extents import size_of, to_tir
from te_ops._frontend.intrinsics import mark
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
        return mark(markers.RANDOM, *operands, position, dtype="float32")

    return te.compute(extents, element, "random")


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
    if isinstance(value, numbers.Integral):
        value = int(value)
    size = value if isinstance(value, int | Size) else size_of(value)
    if size is None:
        raise BadType(f"random: `shape` must hold integers, as `x.shape` does, got {value!r}")
    if size < 0:
        raise BadValue(f"random: `shape` must have no negative extent, got {example(size)}")
    return size
