"""The row primitives as plain loops, for a graph that TVM builds. Our own rules never read them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from te_ops._spec import is_float


def select_largest(inputs: Sequence[Any], outputs: Sequence[Any], *, by_rank: bool) -> Any:
    """An insertion sort that keeps only its first k places."""
    rows, n = _rows_and_width(inputs[0])
    _, k = _rows_and_width(outputs[0])
    with IRBuilder() as builder, T.serial(rows) as row:
        x, values, positions = map(T.buffer_proxy, (*inputs, *outputs))
        state = T.buffer_proxy(T.decl_buffer([2], "int64", scope="local"))

        def insert(position: Any, filled: Any, precedes: Callable[[Any, Any], Any]) -> None:
            state[0], state[1] = filled, position
            place, new = state[0], state[1]
            previous = positions[row * k + place - 1]
            with T.While(te.if_then_else(place > 0, precedes(new, previous), False)):
                with T.If(place < k), T.Then():
                    positions[row * k + place] = previous
                state[0] = place - 1
            with T.If(place < k), T.Then():
                positions[row * k + place] = new.astype("int32")

        with T.serial(n) as i:
            insert(i, te.min(i, k), lambda a, b: _outranks(x[row * n + a], x[row * n + b]))
        if not by_rank:
            with T.serial(k) as i:
                insert(positions[row * k + i].astype("int64"), i, lambda a, b: a < b)
        with T.serial(k) as i:
            values[row * k + i] = x[row * n + positions[row * k + i]]
    return builder.get()


def scatter_rows(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    rows, k = _rows_and_width(inputs[0])
    _, n = _rows_and_width(outputs[0])
    with IRBuilder() as builder, T.serial(rows) as row:
        values, positions, result = map(T.buffer_proxy, (*inputs, *outputs))
        with T.serial(n) as i:
            result[row * n + i] = tirx.const(0, outputs[0].dtype)
        with T.serial(k) as i:
            position = positions[row * k + i].astype("int64")
            message = [ir.StringImm("an index is out of bounds")]
            inside = te.all(position >= 0, position < n)
            T.add_to_parent(tirx.AssertStmt(inside, ir.StringImm("IndexError"), message))
            result[row * n + position] += values[row * k + i]
    return builder.get()


def _rows_and_width(buffer: Any) -> tuple[Any, Any]:
    *rows, width = map(int, buffer.shape)
    return tirx.IntImm("int64", math.prod(rows)), tirx.IntImm("int64", width)


def _outranks(a: Any, b: Any) -> Any:
    if not is_float(str(a.ty)):
        return a > b
    a, b = a.astype("float64"), b.astype("float64")  # isnan refuses bfloat16.
    return te.any(a > b, te.all(te.isnan(a), tirx.Not(te.isnan(b))))
