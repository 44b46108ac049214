"""Non-temporal stores. `nontemporal.ll` does the work, and explains how."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tvm import ir, tirx

from te_ops._ir.expr import Buffer
from te_ops._ir.index import Index
from te_ops.schedules.builder import as_integer, integer, shuffle
from te_ops.schedules.cpu import memory
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.machine import CACHE_LINE
from te_ops.schedules.cpu.stack import aligned_address
from te_ops.schedules.cpu.tiles import Lanes, count_points

#: The two ends of a run take ordinary stores, which shorter runs do not make up for.
MIN_RUN_BYTES = 2 << 10
# A longer burst of stores would hold up the loads.
_BATCH_BYTES = 384
_MODULE = Path(__file__).with_suffix(".ll").read_text()


class NontemporalWriter:
    """One task's non-temporal stores to one array, up to `size` consecutive elements at a time.

    In a call where `excess` is negative, the results take ordinary stores instead. So they do
    where the array is also one of the inputs in `read`, since its lines are then in cache already.
    """

    def __init__(
        self, builder: Builder, array: Buffer, size: int, excess: int, read: Collection[Buffer] = ()
    ) -> None:
        self._builder, self._array, self._size = builder, array, size
        sources = [x for output, x in builder.in_place if output is array and x in read]
        self._pays = _pays(builder, excess, array, sources)
        room = _BATCH_BYTES + size * array.itemsize + CACHE_LINE
        self._staging = aligned_address(builder, room)
        self._stream = builder.address(builder.local("int64", 3), Index())
        builder.imports.add(_MODULE)
        self._call("open", self._stream)

    def fills_lines(self, start: Index, tile: Sequence[Lanes]) -> bool:
        """Whether the tile is whole cache lines, in an array that starts on one."""
        per_line, points = CACHE_LINE // self._array.itemsize, count_points(tile)
        is_full = not tile[0].left and points == len(tile) * tile[0].width
        return is_full and points % per_line == 0 and start.split(per_line)[1] == Index()

    def write_lines(self, start: Index, vectors: Sequence[Any]) -> None:
        """Write a tile that `fills_lines`: straight from its registers, if the array is aligned."""
        builder, width = self._builder, vectors[0].ty.dtype.lanes
        per_line, points = CACHE_LINE // self._array.itemsize, len(vectors) * width
        with builder.block() as direct:
            for at in range(0, points, per_line):
                sources = vectors[at // width : math.ceil((at + per_line) / width)]
                line = shuffle(sources, range(at % width, at % width + per_line))
                data = ir.Call("tirx.reinterpret", [line], ret_ty="float32x16")
                self._call("store", builder.address(self._array, start + at), data)
        with builder.block() as staged, self.staged(start, points, None) as window:
            for i, vector in enumerate(vectors):
                memory.store(builder, window, Index((), i * width), range(width), vector)
        first = as_integer(builder.address(self._array, Index()))
        is_aligned = tirx.EQ(tirx.BitwiseAnd(first, integer(CACHE_LINE - 1)), integer(0))
        is_direct = tirx.And(is_aligned, tirx.GE(builder.index(self._pays), integer(0)))
        builder.emit(tirx.IfThenElse(is_direct, direct[0], staged[0]))

    @contextmanager
    def staged(self, start: Index, count: int, end: Index | None) -> Iterator[Buffer]:
        """A buffer whose first `count` elements, or `end` if fewer, go to the array at `start`."""
        builder, window = self._builder, Buffer(self._array.dtype, self._size)
        target = builder.address(self._array, start)
        address = tirx.call_extern(
            "handle", "te_ops_bypass_reserve", self._stream, self._staging, target
        )
        if not self._pays.is_constant:
            is_large = tirx.GE(builder.index(self._pays), integer(0))
            address = tirx.if_then_else(is_large, as_integer(address), as_integer(target))
        builder.declare(window, address, "staged")
        yield window
        nbytes = integer(count * self._array.itemsize)
        if end:
            nbytes = tirx.Min(nbytes, builder.index(end * self._array.itemsize))
        with builder.when(self._pays):
            self._call("commit", self._stream, self._staging, nbytes, integer(_BATCH_BYTES))

    def close(self) -> None:
        with self._builder.when(self._pays):
            self._call("close", self._stream, self._staging)

    def _call(self, name: str, *arguments: Any) -> None:
        self._builder.emit(
            tirx.Evaluate(tirx.call_extern("void", f"te_ops_bypass_{name}", *arguments))
        )


def _pays(builder: Builder, excess: int, array: Buffer, sources: Collection[Buffer]) -> Index:
    """What is negative where `excess` is, and in a call where the array is one of the sources."""
    if not sources:
        return Index((), excess)
    ours, *theirs = (as_integer(builder.address(b, Index())) for b in (array, *sources))
    pays = tirx.GE(builder.size(excess), integer(0))
    for address in theirs:
        pays = tirx.And(pays, tirx.NE(ours, address))
    return builder.define(builder.new_axis(2), tirx.Cast("int64", pays)) - 1
