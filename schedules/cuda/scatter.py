"""The rule for `ScatterRows`: rows of zeros, with values added at given positions.

A block builds a chunk of the result in shared memory, so that each element is written once.
Values at the same position add up in their order: in each round only the first of them is taken.
"""

import math
from dataclasses import dataclass

from te_ops._ir import expr
from te_ops._ir.expr import TRUE, Buffer, Node
from te_ops._ir.index import Index
from te_ops._ir.nest import ScatterRows
from te_ops._symbolic.size import are_constant, minimum
from te_ops.schedules.cuda.config import PACKET_BYTES
from te_ops.schedules.cuda.sizes import ceil_div
from te_ops.schedules.cuda.thread import Store, Thread, Variable, below

_CHUNK = 2048
_NOBODY = expr.const(2**31 - 1, "int32")


@dataclass(frozen=True)
class Scatter:
    """A chunk runs on from one row into the next, so short rows fill a block too."""

    stage: ScatterRows
    threads: int

    @property
    def tasks(self) -> int:
        return ceil_div(self.stage.outputs[0].size, _CHUNK)

    def describe(self) -> str:
        return f"scatter of {self.stage.count} into {self.stage.width}, {self.threads} threads"

    def emit(self, thread: Thread) -> None:
        (result,) = self.stage.outputs
        width = math.gcd(PACKET_BYTES // result.itemsize, _CHUNK // self.threads)
        width = math.gcd(width, result.size) if are_constant(result.size) else width
        with thread.blocks(self.tasks, self.threads) as task:
            chunk = thread.arrays.shared(result.dtype, _CHUNK, slot=0)
            firsts = [(thread.number + i) * width for i in range(0, _CHUNK // width, self.threads)]
            mine = [first + i for first in firsts for i in range(width)]
            thread.store([Store(chunk, at, expr.const(0, result.dtype)) for at in mine])
            if self.stage.count:
                owners = thread.arrays.shared("int32", _CHUNK, slot=1)
                thread.store([Store(owners, at, _NOBODY) for at in mine])
                self._put_values(thread, chunk, owners, task * _CHUNK)
            size, stores = thread.version.rewrite({result.size: width})(result.size), []
            ends = [ceil_div(size - i, width) * width for i in range(width)]
            for first in firsts:
                offset = task * _CHUNK + first
                values = thread.read([expr.load(chunk, first + i) for i in range(width)])
                for i, (value, end) in enumerate(zip(values, ends, strict=True)):
                    stores.append(Store(result, offset + i, value, below(offset, end)))
            thread.store(stores)

    def _put_values(self, thread: Thread, chunk: Buffer, owners: Buffer, start: Index) -> None:
        (values, positions), width, count = self.stage.inputs, self.stage.width, self.stage.count
        rows = minimum(ceil_div(_CHUNK - 1, width) + 1, values.size // count)
        with thread.loop(ceil_div(rows * count, self.threads)) as turn:
            entry = start // width * count + turn * self.threads + thread.number
            exists = below(entry, values.size)
            # A position out of range is an error, which a check of its own reports.
            position = expr.cast(expr.load(positions, entry, exists), "int64")
            place = expr.index_value(entry // count * width - start) + position
            here = exists & (place >= 0) & (place < _CHUNK)
            _add_in_order(thread, chunk, owners, place, expr.load(values, entry, exists), here)


def _add_in_order(
    thread: Thread, chunk: Buffer, owners: Buffer, place: Node, value: Node, here: Node
) -> None:
    """Add in thread order: in each round, the lowest waiting thread at each place adds."""
    number = expr.cast(expr.index_value(thread.number), "int32")
    place, value = thread.compute([expr.cast(place, "int32"), value])
    pending, again = Variable(thread, here), Variable(thread, TRUE)
    with thread.repeat(again):
        waits = pending.get()
        thread.barrier()
        with thread.when(waits):
            thread.atomic("atomicMin", owners, place, number)
        thread.barrier()
        (owner,) = thread.read([expr.load(owners, Index(), waits, place)])
        wins = waits & owner.equals(number)
        (held,) = thread.read([expr.load(chunk, Index(), wins, place)])
        thread.store([Store(chunk, Index(), held + value, wins, place)])
        pending.set(waits & ~wins)
        again.set(thread.any_in_block(waits & ~wins))
        thread.store([Store(owners, Index(), _NOBODY, wins, place)])
