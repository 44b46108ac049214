"""The row primitives as plain loops, for when TVM builds the graph. Our schedules ignore them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tvm import ir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from te_ops._spec import is_float


def select_largest(inputs: Sequence[Any], outputs: Sequence[Any], *, by_rank: bool) -> Any:
    """An insertion sort that keeps only its first k places."""
    n, k = _width(inputs[0]), _width(outputs[0])
    with IRBuilder() as builder, _each_row(inputs[0]) as at:
        x, values, positions = map(T.buffer_proxy, (*inputs, *outputs))
        state = T.buffer_proxy(T.decl_buffer([2], "int64", scope="local"))

        def insert(position: Any, filled: Any, precedes: Callable[[Any, Any], Any]) -> None:
            state[0], state[1] = filled, position
            place, new = state[0], state[1]
            previous = positions[at(place - 1)]
            with T.While(te.if_then_else(place > 0, precedes(new, previous), False)):
                with T.If(place < k), T.Then():
                    positions[at(place)] = previous
                state[0] = place - 1
            with T.If(place < k), T.Then():
                positions[at(place)] = new.astype("int32")

        with T.serial(n) as i:
            insert(i, te.min(i, k), lambda a, b: _outranks(x[at(a)], x[at(b)]))
        if not by_rank:
            with T.serial(k) as i:
                insert(positions[at(i)].astype("int64"), i, lambda a, b: a < b)
        with T.serial(k) as i:
            values[at(i)] = x[at(positions[at(i)])]
    return builder.get()


def scatter_rows(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    k, n = _width(inputs[0]), _width(outputs[0])
    with IRBuilder() as builder, _each_row(inputs[0]) as at:
        values, positions, result = map(T.buffer_proxy, (*inputs, *outputs))
        with T.serial(n) as i:
            result[at(i)] = tirx.const(0, outputs[0].dtype)
        with T.serial(k) as i:
            position = positions[at(i)].astype("int64")
            message = [ir.StringImm("an index is out of bounds")]
            inside = te.all(position >= 0, position < n)
            T.add_to_parent(tirx.AssertStmt(inside, ir.StringImm("IndexError"), message))
            result[at(position)] += values[at(i)]
    return builder.get()


@contextmanager
def _each_row(buffer: Any) -> Iterator[Callable[[Any], tuple[Any, ...]]]:
    """Loops over the leading axes. What it yields makes an index of a position in the row."""
    with ExitStack() as loops:
        row = [loops.enter_context(T.serial(extent)) for extent in buffer.shape[:-1]]
        loops.enter_context(T.serial(1))  # A lone row too needs a frame for its statements.
        yield lambda position: (*row, position)


def _width(buffer: Any) -> Any:
    return buffer.shape[-1].astype("int64")


def _outranks(a: Any, b: Any) -> Any:
    if not is_float(str(a.ty)):
        return a > b
    a, b = a.astype("float64"), b.astype("float64")  # isnan refuses bfloat16.
    return te.any(a > b, te.all(te.isnan(a), tirx.Not(te.isnan(b))))
