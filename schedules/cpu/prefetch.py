"""Software prefetching for the arrays that a nest streams."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index, flatten
from te_ops._ir.nest import Nest
from te_ops.schedules.cpu import memory
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy, dense_axes
from te_ops.schedules.cpu.machine import CACHE_LINE
from te_ops.schedules.cpu.tiles import Lanes


class Span(NamedTuple):
    """An access pattern: `length` consecutive points, then a jump to the next value of `axis`."""

    length: int
    place: Index
    axis: Axis


def prefetch(
    builder: Builder,
    nest: Nest,
    tile: Sequence[Lanes],
    policy: CachePolicy,
    span: Span | None = None,
) -> None:
    """Prefetch ahead of this tile in each streamed array."""
    points, origin = sum(p is not None for lanes in tile for p in lanes.points), tile[0].origin

    def fetch(buffer: Buffer, start: Index, *, soon: bool) -> None:
        for point in range(0, points, CACHE_LINE // buffer.itemsize):
            memory.prefetch(builder, buffer, start + point, soon=soon)

    for buffer, offset in nest.streams:
        if offset.coefficient(tile[0].axes[-1]) != 1 or buffer in policy.nontemporal:
            continue
        here = offset.substitute(origin)
        if policy.next_block and (step := offset.coefficient(policy.next_block)):
            fetch(buffer, here + step, soon=False)
        if policy.prefetch and buffer not in policy.cached:
            ahead = policy.prefetch // buffer.itemsize
            if walked := span or _dense_span(nest, offset, origin):
                jumps = (walked.place + ahead) // walked.length
                here += jumps * (offset.coefficient(walked.axis) - walked.length)
            fetch(buffer, here + ahead, soon=True)


def _dense_span(nest: Nest, offset: Index, origin: Mapping[Axis, Index]) -> Span | None:
    """The span over which an access is contiguous; None if that is the whole nest."""
    dense = dense_axes(nest, offset)
    if len(dense) == len(nest.axes):
        return None
    length = nest.points(frozenset(dense))
    return Span(length, flatten(dense).substitute(origin), nest.axes[-1 - len(dense)])
