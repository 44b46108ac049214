"""The rule for `SelectLargest`: the top k of each row.

A heap holds the best so far. The row is scanned in vectors for elements that beat the heap's
least, and in random data only about k·ln(n/k) do.
"""

from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from te_ops._ir import expr, reducer
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Index
from te_ops._ir.nest import SelectLargest
from te_ops._spec import ITEMSIZE, is_float
from te_ops.schedules.builder import integer
from te_ops.schedules.cpu import memory
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.heap import Heap
from te_ops.schedules.cpu.machine import CACHE_LINE
from te_ops.schedules.cpu.nest_rule import may_need_threads
from te_ops.schedules.cpu.tiles import consecutive
from te_ops.schedules.cpu.vectors import Register, Vector, scalars

# The elements that are compared at a time: one for each bit of a mask.
_GROUP = 64
_STACK_BYTES = 16 << 10
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Selection:
    #: With a third output to hold the heaps, if one is too large for the stack.
    stage: SelectLargest

    @staticmethod
    def default(stage: SelectLargest) -> "Selection":
        words = _heap_words(stage)
        if 8 * words > _STACK_BYTES:
            stage = replace(stage, outputs=(*stage.outputs, Buffer("int64", _rows(stage) * words)))
        return Selection(stage)

    @property
    def tasks(self) -> int:
        return _rows(self.stage) if may_need_threads(_work(self.stage)) else 1

    def describe(self) -> str:
        return f"selection of {self.stage.count} from {self.stage.width}, by scan and heap"

    def emit(self, builder: Builder) -> None:
        with builder.tasks(
            _rows(self.stage), _work(self.stage), parallel=self.tasks != 1
        ) as number:
            row = _Row(builder, self.stage, number)
            row.fill()
            groups, rest = divmod(self.stage.width - self.stage.count, _GROUP)
            if groups:
                with builder.loop(groups) as group:
                    row.scan(group * _GROUP + self.stage.count, _GROUP)
            if rest:
                row.scan(Index((), self.stage.width - rest), rest)
            row.drain()


def _rows(stage: SelectLargest) -> int:
    return stage.inputs[0].size // stage.width


def _work(stage: SelectLargest) -> int:
    # Each element that enters a heap costs about as much as reading 4 KiB.
    return stage.inputs[0].nbytes + stage.outputs[0].size * 4096


def _entry_bits(stage: SelectLargest) -> int:
    return 128 if stage.inputs[0].itemsize == 8 else 64


def _heap_words(stage: SelectLargest) -> int:
    return Heap.slots(stage.count) * _entry_bits(stage) // 64


def _rank_key(value: Node) -> Node:
    """A signed integer in the order of the values, with NaN on top and the two zeros alike."""
    dtype = "int64" if ITEMSIZE[value.dtype] == 8 else "int32"
    lowest, highest = (reducer.extreme(dtype, largest=largest) for largest in (False, True))
    if not is_float(value.dtype):
        wraps = value.dtype == f"u{dtype}"
        return expr.apply("xor", expr.cast(value, dtype), lowest if wraps else 0)
    value = expr.cast(value, reducer.accumulator_dtype(value.dtype))
    size = expr.bitcast(value, dtype) & highest
    return expr.select(expr.isnan(value), highest, expr.select(value < 0, size * -1, size))


class _Row:
    """Emits the work on one row. A heap entry is a rank key, then the position's complement."""

    def __init__(self, builder: Builder, stage: SelectLargest, number: Index) -> None:
        self._builder, self._stage, self._number = builder, stage, number
        words = _heap_words(stage)
        if len(stage.outputs) > 2:
            address = builder.address(stage.outputs[2], number * words)
        else:
            address = builder.address(builder.local("int64", words), Index())
        self._heap = Heap(builder, address, stage.count, _entry_bits(stage))

    def fill(self) -> None:
        self._heap.clear()
        with self._builder.loop(self._stage.count) as position:
            self._heap.replace_least(self._entry(self._builder.index(position)))

    def scan(self, start: Index, length: int) -> None:
        builder, (x,) = self._builder, self._stage.inputs
        offset = self._number * self._stage.width + start
        for byte in range(0, length * x.itemsize, CACHE_LINE):
            memory.prefetch(builder, x, offset + (_PREFETCH_BYTES + byte) // x.itemsize, soon=True)
        lanes, lane = consecutive(_GROUP)
        vector = Vector(builder, lanes.only([i < length for i in range(_GROUP)]))
        threshold = self._element(self._position(self._heap.least()))
        beats = vector.tir(~(expr.load(x, offset + lane) <= threshold) & vector.live())
        pending = builder.bind(ir.Call("tirx.reinterpret", [beats], ret_ty="uint64"))

        zero, one = integer(0, "uint64"), integer(1, "uint64")
        with builder.block() as body:
            bit = tirx.call_llvm_pure_intrin("uint64", "llvm.cttz", pending, integer(1, "bool"))
            entry = self._entry(tirx.Add(builder.index(start), tirx.Cast("int64", bit)))
            # An entry that no longer beats the least leaves the heap as it is.
            self._heap.replace_least(tirx.Max(entry, self._heap.least()))
            rest = tirx.BitwiseAnd(pending, tirx.Sub(pending, one))
            builder.emit(tirx.BufferStore(pending.source, rest, pending.indices))
        builder.emit(tirx.While(tirx.NE(pending, zero), body[0]))

    def drain(self) -> None:
        builder, heap, count = self._builder, self._heap, self._stage.count
        self._write_results()
        if not self._stage.by_rank:
            # Without their keys, the entries come out in the order of their positions.
            positions = builder.buffers[self._stage.outputs[1]]
            heap.clear()
            with builder.loop(count) as slot:
                position = tirx.BufferLoad(positions, [builder.index(self._number * count + slot)])
                heap.replace_least(self._complement(position))
            self._write_results()

    def _write_results(self) -> None:
        builder, count = self._builder, self._stage.count
        values, positions = self._stage.outputs[:2]
        with builder.loop(count) as i:
            position = builder.bind(self._position(self._heap.pop()))
            slot = self._number * count + (count - 1) - i
            as_node = Register(position, 1).node("int64")
            scalars(builder).assign(
                [(values, slot, self._element(position)), (positions, slot, as_node)]
            )

    def _element(self, position: Any) -> Node:
        shift = Register(position, 1).node("int64")
        return expr.load(self._stage.inputs[0], self._number * self._stage.width, shift=shift)

    def _entry(self, position: Any) -> Any:
        position, dtype = self._builder.bind(position), self._heap.dtype
        key = tirx.Cast(dtype, scalars(self._builder).tir(_rank_key(self._element(position))))
        return tirx.Add(tirx.Mul(key, tirx.Cast(dtype, integer(2**32))), self._complement(position))

    def _complement(self, position: Any) -> Any:
        return tirx.Cast(self._heap.dtype, tirx.BitwiseNot(tirx.Cast("uint32", position)))

    def _position(self, entry: Any) -> Any:
        return tirx.Cast("int64", tirx.BitwiseNot(tirx.Cast("uint32", entry)))
