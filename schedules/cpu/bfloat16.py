"""Conversions of bfloat16 by the CPU's own instructions, which `bfloat16.ll` wraps.

A `narrow` or `widen` node has its portable form as its `attr`, for what is not a whole vector.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm import tirx

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops.schedules.arithmetic import Arithmetic
from te_ops.schedules.builder import integer, shuffle, typed

if TYPE_CHECKING:
    from te_ops.schedules.cpu.builder import Builder

LANES = 16
_MODULE = Path(__file__).with_suffix(".ll").read_text()


class Bfloat16Arithmetic(Arithmetic):
    def narrow(self, value: Node, dtype: str) -> Node:
        bits = super().narrow(value, dtype)
        return expr.node("narrow", "uint16", [value], bits) if dtype == "bfloat16" else bits

    def widen(self, bits: Node, dtype: str) -> Node:
        value = super().widen(bits, dtype)
        return expr.node("widen", "float32", [bits], value) if dtype == "bfloat16" else value


def narrow(
    builder: "Builder", vectors: Sequence[Any], portably: Callable[[], Sequence[Any]]
) -> list[Any]:
    """The rounded bits of each vector. If any has a denormal, `portably` emits them instead."""
    builder.imports.add(_MODULE)
    pairs = [
        builder.bind(tirx.call_extern(typed("uint16", 2 * LANES), "te_ops_narrow", *pair))
        for pair in _in_pairs(vectors)
    ]
    with builder.block() as body:
        for both, pair in zip(pairs, _in_pairs(portably()), strict=True):
            builder.rebind(both, shuffle(pair, range(2 * LANES)))
    lanes = (tirx.call_extern("uint16", "te_ops_denormals", vector) for vector in vectors)
    builder.rarely(tirx.NE(reduce(tirx.BitwiseOr, lanes), integer(0, "uint16")), body[0])
    halves = range(LANES), range(LANES, 2 * LANES)
    return [shuffle([both], half) for both in pairs for half in halves][: len(vectors)]


def _in_pairs(vectors: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False))


def widen(builder: "Builder", bits: Any) -> Any:
    builder.imports.add(_MODULE)
    return tirx.call_extern(typed("float32", LANES), "te_ops_widen", bits)
