"""Combines what the threads of a block have accumulated, in a fixed order and without atomics."""

from collections.abc import Sequence

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index import Index
from te_ops._ir.nest import Nest, Write
from te_ops._ir.reducer import Reducer
from te_ops.schedules.cuda.accumulate import Values, combine_all, masked
from te_ops.schedules.cuda.config import WARP
from te_ops.schedules.cuda.points import Point, floor_power
from te_ops.schedules.cuda.sizes import ceil_div
from te_ops.schedules.cuda.thread import Store, Thread, below


def across_lanes(thread: Thread, reducer: Reducer, values: Values, team: int) -> Values:
    """Reduce over each `team` neighbouring lanes of a warp, by shuffles."""
    while team > 1:
        team //= 2
        values = reducer.combine(values, [thread.shuffle("xor", value, team) for value in values])
    return values


def result_stores(
    thread: Thread, nest: Nest, write: Write, number: Index, values: Values, mask: Node
) -> list[Store]:
    """The stores of the result with this number, masked if it is out of range."""
    point = Point.counted(thread, nest.kept, number)
    offset, mask = point.offset(write.offset), mask & point.inside
    return [Store(b, offset, v, mask) for b, v in zip(write.buffers, values, strict=True)]


class SharedPartials:
    """Partial results in shared memory, with a column for each result of the block."""

    def __init__(self, thread: Thread, reducer: Reducer, rows: int, columns: int) -> None:
        self._thread, self._reducer, self._rows, self._columns = thread, reducer, rows, columns
        self._arrays = [
            thread.arrays.shared(d, rows * columns, slot=i) for i, d in enumerate(reducer.dtypes)
        ]

    def fill(self, row: Index, column: Index, entries: Sequence[Values], mask: Node) -> None:
        """Each thread puts its entries side by side, from the given column on.

        The first barrier lets the readers of the slots' earlier contents finish.
        """
        stores = [
            Store(array, row * self._columns + column + i, value, mask)
            for i, values in enumerate(entries)
            for array, value in zip(self._arrays, values, strict=True)
        ]
        self._thread.barrier()
        self._thread.store(stores)
        self._thread.barrier()

    def store_totals(self, nest: Nest, write: Write, first: Index) -> None:
        """Reduce each column with a team of lanes, and store it as result `first + column`."""
        thread, reducer, rows, columns = self._thread, self._reducer, self._rows, self._columns
        team = floor_power(min(WARP, rows, thread.threads // columns))
        with thread.loop(ceil_div(columns * team, thread.threads)) as iteration:
            column, member = thread.divide(iteration * thread.threads + thread.number, team)
            exists, entries = below(column, columns), []
            for row in (member + start for start in range(0, rows, team)):
                mask = exists & below(row, rows)
                loads = [expr.load(array, row * columns + column, mask) for array in self._arrays]
                entries.append(masked(reducer, below(row, rows), thread.read(loads)))
            totals = across_lanes(thread, reducer, combine_all(reducer, entries), team)
            leads = exists & below(member, 1)
            thread.store(result_stores(thread, nest, write, first + column, totals, leads))
