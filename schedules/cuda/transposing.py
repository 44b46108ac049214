"""The rule for an elementwise nest whose arrays are contiguous along two different axes.

A thread takes a small rectangle, which is whole packets in either direction, and transposes it in
registers. The threads of a block lie in a rectangle too, so each array is used in long runs.
"""

import itertools
import math
from dataclasses import dataclass, replace

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import are_constant, hint
from te_ops.schedules.cuda import points
from te_ops.schedules.cuda.config import Config
from te_ops.schedules.cuda.points import Point, ceil_power
from te_ops.schedules.cuda.sizes import ceil_div, expected
from te_ops.schedules.cuda.thread import Thread, below

# A warp then covers 8 packets one way and 4 the other.
_THREADS_ALONG = 8
_MAX_OPERATIONS = 3000


@dataclass(frozen=True)
class Side:
    """One side of a block's rectangle: `threads` threads, with `points` points each."""

    axis: Axis
    threads: int
    points: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.axis.extent, self.threads * self.points)

    def line(self, first: Index) -> list[Point]:
        """A thread's points. They share one guard if the extent is a multiple of their number."""
        count, extent = self.points, self.axis.extent
        guards = [below(first, ceil_div(extent - i, count) * count) for i in range(count)]
        return [Point.numbered([self.axis], first + i, guard) for i, guard in enumerate(guards)]

    def of(self, nest: Nest) -> "Side":
        """The same side in another version of the nest."""
        (axis,) = (axis for axis in nest.axes if axis.position == self.axis.position)
        return replace(self, axis=axis)


@dataclass(frozen=True)
class Transposing:
    nest: Nest
    across: Side
    along: Side

    @staticmethod
    def match(nest: Nest, config: Config) -> "Transposing | None":
        dense = _transposed_axes(nest)
        if not dense or expected(nest.size) <= config.threads:
            return None
        across, along, width = dense[-1], nest.axes[-1], points.packet_width(nest, config)
        width = min(width, 8, points.floor_power(math.isqrt(_MAX_OPERATIONS // len(nest.nodes))))
        high, long = _points(across, width), _points(along, width)
        rows, columns = ceil_div(hint(across.extent), high), ceil_div(hint(along.extent), long)
        threads = min(max(_THREADS_ALONG, config.threads // ceil_power(rows)), ceil_power(columns))
        return Transposing(
            nest, Side(across, config.threads // threads, high), Side(along, threads, long)
        )

    @property
    def _others(self) -> list[Axis]:
        return [axis for axis in self.nest.axes[:-1] if axis != self.across.axis]

    @property
    def tasks(self) -> int:
        return self.nest.points(frozenset(self._others)) * self.across.blocks * self.along.blocks

    def describe(self) -> str:
        return (
            f"transposing elementwise, {self.across.threads} x {self.along.threads} threads"
            f" of {self.across.points} x {self.along.points} points"
        )

    def emit(self, thread: Thread) -> None:
        with thread.blocks(self.tasks, self.across.threads * self.along.threads) as task:
            sides = {side.axis.extent: side.points for side in (self.along, self.across)}
            nest = thread.version.of(self.nest, sides)
            Transposing(nest, self.across.of(nest), self.along.of(nest))._emit_tile(thread, task)

    def _emit_tile(self, thread: Thread, task: Index) -> None:
        lines, place = [], thread.number
        for side in (self.along, self.across):
            task, block = thread.divide(task, side.blocks)
            place, within = thread.divide(place, side.threads)
            lines.append(side.line((block * side.threads + within) * side.points))
        origin = Point.counted(thread, self._others, task)
        tile = [origin | a | b for a, b in itertools.product(*lines)]
        thread.store([store for point in tile for store in point.stores(self.nest)])


def _points(axis: Axis, width: int) -> int:
    if not are_constant(axis.extent):
        return width
    return axis.extent if axis.extent <= width else math.gcd(axis.extent, width)


def why_not(nest: Nest) -> str | None:
    """Why the rule does not take a nest with a transposed array; None for any other nest."""
    strides = ([abs(hint(offset.coefficient(a))) for a in nest.axes] for _, offset in nest.streams)
    if not any(0 < min(outer, default=0) < fastest for *outer, fastest in strides):
        return None
    if nest.reduced:
        return "the nest reduces, and only elementwise nests are transposed"
    return None if _transposed_axes(nest) else "the transposed array is also strided or reversed"


def _transposed_axes(nest: Nest) -> list[Axis]:
    """The axes, other than the fastest, along which some array is contiguous."""
    return [a for a in nest.axes[:-1] if any(s.coefficient(a) == 1 for _, s in nest.streams)]
