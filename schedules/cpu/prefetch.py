"""Asks for the cache lines that a sweep will want next."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index, flatten
from te_ops._ir.nest import Nest
from te_ops.schedules.cpu import memory
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import Flow, dense_axes
from te_ops.schedules.cpu.machine import CACHE_LINE
from te_ops.schedules.cpu.tiles import Lanes


class Stretch(NamedTuple):
    """A task that walks `length` points in a row, and then jumps by one step of `axis`."""

    length: int
    place: Index
    axis: Axis


def prefetch(
    builder: Builder, nest: Nest, tile: Sequence[Lanes], flow: Flow, stretch: Stretch | None = None
) -> None:
    """Look ahead of this tile in each array that streams."""
    points, origin = sum(p is not None for lanes in tile for p in lanes.points), tile[0].origin

    def fetch(buffer: Buffer, start: Index, *, soon: bool) -> None:
        for point in range(0, points, CACHE_LINE // buffer.itemsize):
            memory.prefetch(builder, buffer, start + point, soon=soon)

    for buffer, offset in nest.streams:
        if offset.coefficient(tile[0].axes[-1]) != 1 or buffer in flow.bypassing:
            continue
        here = offset.substitute(origin)
        if flow.next_block and (step := offset.coefficient(flow.next_block)):
            fetch(buffer, here + step, soon=False)
        if flow.prefetch and buffer not in flow.cached:
            ahead = flow.prefetch // buffer.itemsize
            if walked := stretch or _dense_stretch(nest, offset, origin):
                jumps = (walked.place + ahead) // walked.length
                here += jumps * (offset.coefficient(walked.axis) - walked.length)
            fetch(buffer, here + ahead, soon=True)


def _dense_stretch(nest: Nest, offset: Index, origin: Mapping[Axis, Index]) -> Stretch | None:
    """The trailing axes along which an array is dense, if there is a gap after them."""
    dense = dense_axes(nest, offset)
    if len(dense) == len(nest.axes):
        return None
    length = nest.points(frozenset(dense))
    return Stretch(length, flatten(dense).substitute(origin), nest.axes[-1 - len(dense)])
