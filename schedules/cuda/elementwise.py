"""The rule for a nest that reduces nothing.

The points are counted through in memory order and cut into packets, whatever the axes, so the
accesses are 16 bytes wide even with C = 3. A thread's packets lie `stride` packets apart. Where
that is a whole number of rows they hold the same channels, whose values are then loaded only once.
"""

import math
from dataclasses import dataclass, replace

from te_ops._ir.index import Index, flatten
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import are_constant, hint
from te_ops.schedules.cuda import points
from te_ops.schedules.cuda.config import WARP, Config
from te_ops.schedules.cuda.points import Point
from te_ops.schedules.cuda.rows import Row
from te_ops.schedules.cuda.sizes import ceil_div, expected
from te_ops.schedules.cuda.thread import Thread, below


@dataclass(frozen=True)
class Elementwise:
    """Each thread takes `unroll` packets of `width` points."""

    nest: Nest
    threads: int
    width: int
    unroll: int
    stride: int
    #: Whether the first block takes the last points.
    backwards: bool = False

    @staticmethod
    def default(nest: Nest, config: Config, blocks: int) -> "Elementwise":
        width = _width(nest, config)
        packets = expected(nest.size) // width
        # With no loop to carry loads over, more threads do better than more packets in each.
        unroll = points.unrolling(nest, width, config.in_flight // 2)
        # A thread takes fewer packets rather than leave part of the GPU idle.
        unroll = min(unroll, points.floor_power(ceil_div(packets, config.threads * blocks)))
        stride = _stride(nest, width, unroll, config.threads)
        return Elementwise(nest, config.threads, width, unroll, stride)

    @property
    def tasks(self) -> int:
        size, group = self.nest.size, self.stride * self.unroll
        if not are_constant(size):  # It may be less than a packet, and still needs a block.
            return ceil_div(ceil_div(size, group * self.width) * self.stride, self.threads)
        groups, rest = divmod(size // self.width, group)
        return ceil_div(groups * self.stride + min(rest, self.stride), self.threads)

    def describe(self) -> str:
        order = ", backwards" if self.backwards else ""
        return f"elementwise, {self.threads} threads of {self.unroll} x {self.width} points{order}"

    def emit(self, thread: Thread) -> None:
        with thread.blocks(self.tasks, self.threads) as task:
            if self.backwards:
                task = thread.define(thread.axis(self.tasks), task * -1 + (self.tasks - 1))
            number = task * self.threads + thread.number
            rows = {axis.extent: self.width for axis in self.nest.axes[-1:]}
            replace(self, nest=thread.version.of(self.nest, rows))._emit_points(thread, number)

    def _emit_points(self, thread: Thread, number: Index) -> None:
        nest, width = self.nest, self.width
        row = Row(_run_time_start(nest), nest.size, width)
        head, packets, rest = row.head(Point()), row.packets, row.edge
        group, place = thread.divide(number, self.stride)
        tile = []
        for turn in range(self.unroll):
            packet = (group * self.unroll + turn) * self.stride + place
            first, inside = head + packet * width, below(packet, packets)
            tile += [Point.numbered(nest.axes, first + i, inside) for i in range(width)]
        thread.store([store for point in tile for store in point.stores(nest)])
        if rest != 0:
            with thread.when(below(number, rest)):
                last = thread.define(thread.axis(rest if are_constant(rest) else 2 * width), number)
                is_tail = head == Index()
                last = last + packets * width if is_tail else row.edge_point(thread, head, last)
                thread.store(Point.counted(thread, nest.axes, last).stores(nest))


def _run_time_start(nest: Nest) -> Index:
    """Where the arrays start, if that depends on an extent, as for a block's rows of softmax."""
    if nest.axes and not are_constant(nest.size):
        for _, offset in nest.streams:
            start = offset - flatten(nest.axes)
            if start.axes.isdisjoint(nest.axes):
                return Index(start.terms)
    return Index()


def _width(nest: Nest, config: Config) -> int:
    """The packet width, halved if that keeps a packet within one channel's plane, as of 14x14."""
    width = points.packet_width(nest, config)
    if width < 8 or nest.axes[-1].extent % width != width // 2:
        return width
    by_plane = any(load.axes and nest.axes[-1] not in load.axes for load in nest.loads)
    return width // 2 if by_plane else width


def _stride(nest: Nest, width: int, unroll: int, threads: int) -> int:
    """The distance between a thread's packets: a period of the per-channel values, if one fits."""
    tables = [load.axes.intersection(nest.axes) for load in nest.loads]
    tables = [axes for axes in tables if axes and nest.axes[0] not in axes]
    if unroll == 1 or not tables:
        return threads
    fastest, slowest = nest.axes[-1], min(map(min, tables))
    if hint(fastest.extent) % width == 0 and not any(fastest in axes for axes in tables):
        # One load serves a whole packet, which is cheap enough.
        return threads
    span = math.prod(axis.extent for axis in nest.axes if axis >= slowest)
    if not are_constant(span):
        return threads
    period, packets = span // math.gcd(span, width), nest.size_hint // width
    for alignment in (WARP, 2, 1):
        stride = math.lcm(period, alignment)
        stride *= ceil_div(threads, stride)
        if -packets % (stride * unroll) <= packets // 4:
            return stride
    return threads
