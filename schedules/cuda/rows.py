"""Cuts a row into aligned packets, and the single points at its two edges.

| . . . e | p p p p | p p p p | e e . . |
"""

from dataclasses import dataclass

from te_ops._ir.index import Index
from te_ops._symbolic.size import are_constant, maximum
from te_ops.schedules.cuda.index_width import is_fixed
from te_ops.schedules.cuda.points import Point
from te_ops.schedules.cuda.sizes import common_factor, split_constant
from te_ops.schedules.cuda.thread import Thread


@dataclass(frozen=True)
class Row:
    """Wherever it starts, it has `packets` packets. At run time it may have none, or no edge."""

    start: Index
    length: int
    width: int

    @property
    def packets(self) -> int:
        varying, constant = split_constant(self.start.constant)
        step = common_factor(self.width, varying, *(c for _, c in self.start.terms))
        longest_head = self.width - step + -constant % step
        return maximum(0, (self.length - longest_head) // self.width)

    @property
    def edge(self) -> int:
        """The other points: fewer than two packets hold."""
        return self.length - self.packets * self.width

    def head(self, origin: Point) -> Index:
        """The points before the first packet."""
        start, last = origin.offset(self.start), self.width - 1
        if is_fixed(start):
            return start * -1 % self.width
        # The same, with no negative dividend: lifting one above zero takes a long formula.
        return (start + last) % self.width * -1 + last

    def edge_point(self, thread: Thread, head: Index, number: Index) -> Index:
        """The place in the row of one of the edges' points."""
        body = self.packets * self.width
        if are_constant(self.length):
            return (head + body + number) % self.length
        if head == Index():
            return number + body
        # This spares a division by the length, and holds where the head is longer than the row.
        head = thread.define(thread.axis(self.width), head)
        is_tail = (number - head + 2 * self.width) // (2 * self.width)
        return number + is_tail * body
