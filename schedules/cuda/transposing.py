"""The rule for an elementwise nest whose arrays are contiguous along two different axes.

A thread takes a small rectangle, which is whole packets in either direction, and transposes it in
registers. The threads of a block lie in a rectangle too, so each array is used in long runs.
"""

import itertools
import math
from dataclasses import dataclass

from te_ops._ir.index import Axis
from te_ops._ir.nest import Nest
from te_ops.schedules.cuda import points
from te_ops.schedules.cuda.config import Config
from te_ops.schedules.cuda.points import Point, ceil_div, ceil_power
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


@dataclass(frozen=True)
class Transposing:
    nest: Nest
    across: Side
    along: Side

    @staticmethod
    def match(nest: Nest, config: Config) -> "Transposing | None":
        dense = _transposed_axes(nest)
        if not dense or nest.size <= config.threads:
            return None
        across, along, width = dense[-1], nest.axes[-1], points.packet_width(nest, config)
        width = min(width, 8, points.floor_power(math.isqrt(_MAX_OPERATIONS // len(nest.nodes))))
        high, long = (
            axis.extent if axis.extent <= width else math.gcd(axis.extent, width)
            for axis in (across, along)
        )
        threads = max(_THREADS_ALONG, config.threads // ceil_power(across.extent // high))
        threads = min(threads, ceil_power(along.extent // long))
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
            lines, place = [], thread.number
            for side in (self.along, self.across):
                task, block = thread.divide(task, side.blocks)
                place, within = thread.divide(place, side.threads)
                first = (block * side.threads + within) * side.points
                inside = below(first, side.axis.extent)
                lines.append(
                    [Point.numbered([side.axis], first + i, inside) for i in range(side.points)]
                )
            origin = Point.counted(thread, self._others, task)
            tile = [origin | a | b for a, b in itertools.product(*lines)]
            thread.store([store for point in tile for store in point.stores(self.nest)])


def why_not(nest: Nest) -> str | None:
    """Why the rule does not take a nest with a transposed array; None for any other nest."""
    strides = ([abs(offset.coefficient(axis)) for axis in nest.axes] for _, offset in nest.streams)
    if not any(0 < min(outer, default=0) < fastest for *outer, fastest in strides):
        return None
    if nest.reduced:
        return "the nest reduces, and only elementwise nests are transposed"
    return None if _transposed_axes(nest) else "the transposed array is also strided or reversed"


def _transposed_axes(nest: Nest) -> list[Axis]:
    """The axes, other than the fastest, along which some array is contiguous."""
    return [a for a in nest.axes[:-1] if any(s.coefficient(a) == 1 for _, s in nest.streams)]
