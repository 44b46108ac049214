"""Cuts a scan's axis into chunks, where it has too few rows to keep a device busy.

The first pass finds each chunk's total, and a small scan of those gives the value with which each
chunk ends. The second pass starts every chunk from its neighbour's. The number of chunks follows
from the shapes alone, and so the result has the same bits however many threads there are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Axis, Index, flatten
from te_ops._ir.nest import Extern, Nest, Write
from te_ops._ir.scan import Scan, prefix
from te_ops.schedules.step import Step


@dataclass(frozen=True, eq=False, repr=False)
class ChunkTotals(Extern):
    """The first pass: the terms of a scan, combined over each of `count` chunks."""

    count: int


@dataclass(frozen=True)
class Chunks:
    """The arrays that hold a value for each chunk of each row."""

    scan: Scan
    #: It counts the chunks in memory order, and stands in for the scanned axis.
    axis: Axis
    totals: tuple[Buffer, ...]
    ends: Buffer

    @staticmethod
    def of(scan: Scan, count: int) -> "Chunks":
        size = scan.nest.points(frozenset(scan.nest.axes) - {scan.axis}) * count
        ends, *totals = (Buffer(scan.prefix.dtype, size) for _ in range(len(scan.prefix.args) + 1))
        return Chunks(scan, Axis(scan.axis.position, count), tuple(totals), ends)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(self.axis if a == self.scan.axis else a for a in self.scan.nest.axes)

    def offset(self, chunk: Index) -> Index:
        return flatten(self.axes).substitute({self.axis: chunk})

    def start(self, chunk: Index) -> tuple[Index, Node]:
        """An index that is at least 0 if a chunk comes before this one, and that one's end."""
        if self.scan.reverse:
            exists, before = chunk * -1 + (self.axis.extent - 2), chunk + 1
        else:
            exists = before = chunk - 1
        return exists, expr.load(self.ends, self.offset(before))

    def steps(self, first: Any, second: Any, rule_for: Callable[[Scan], Any]) -> list[Step]:
        """The three steps, given the rules for the two passes and a way to get the small one's."""
        scan, offset = self.scan, flatten(self.axes)
        ends = prefix(scan.prefix.attr, [expr.load(buffer, offset) for buffer in self.totals])
        small = scan.with_nest(Nest(self.axes, (Write((self.ends,), offset, (ends,)),)), self.axis)
        return [
            Step((ChunkTotals(scan.term_buffers, self.totals, self.axis.extent),), first),
            Step((small,), rule_for(small)),
            Step((scan.also_reading(self.ends),), second),
        ]


def title(scan: Scan, chunks: Chunks | None, *, totals_only: bool) -> str:
    """What a step does, for `explain`."""
    name = "reversed scan" if scan.reverse else "scan"
    if not chunks:
        return name
    return f"{'totals for a ' * totals_only}{name} in {chunks.axis.extent} chunks"
