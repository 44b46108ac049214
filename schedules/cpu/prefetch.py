"""Software prefetching for the arrays that a nest streams."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm import tirx

from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index, flatten
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import Size, count, floor_divide
from te_ops.schedules.cpu import branches, memory, transposes
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy, dense_axes
from te_ops.schedules.cpu.machine import CACHE_LINE
from te_ops.schedules.cpu.tiles import Lanes, count_points

# The share of the vectors in which a masked load must read something to be prefetched.
_DENSE = 0.75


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
    points, origin = count_points(tile), tile[0].origin

    def fetch(buffer: Buffer, start: Index, *, soon: bool) -> None:
        for point in range(0, points, CACHE_LINE // buffer.itemsize):
            memory.prefetch(builder, buffer, start + point, soon=soon)

    def fetch_stream(buffer: Buffer, offset: Index) -> None:
        here = offset.substitute(origin)
        if policy.next_block and (step := offset.coefficient(policy.next_block)) != 0:
            fetch(buffer, here + step, soon=False)
        if policy.prefetch and buffer not in policy.cached:
            ahead = policy.prefetch // buffer.itemsize
            if walked := span or _dense_span(nest, offset, origin):
                jumps = _jumps(builder, walked, ahead)
                here += jumps * (offset.coefficient(walked.axis) - walked.length)
            fetch(buffer, here + ahead, soon=not policy.stops_at_l2)

    if policy.next_block and transposes.tile_for(nest, tile[0].width):
        # Squares hop about their block, so each fetches the stretch that is next in turn.
        place = flatten(nest.axes).substitute(origin)
        for buffer, offset in nest.streams:
            if (step := offset.coefficient(policy.next_block)) != 0:
                start = offset.substitute(dict.fromkeys(nest.axes, Index()))
                fetch(buffer, start + place + step, soon=False)
        return

    streams = [s for s in nest.streams if s[1].coefficient(tile[0].axes[-1]) == 1]
    # Where a part of a join is masked, its offsets point at data that is not wanted soon.
    for load in nest.loads:
        if branches.share(load.args[0], tile[0]) < _DENSE and (load.attr, load.index) in streams:
            streams.remove((load.attr, load.index))
    for buffer, offset in streams:
        if buffer not in policy.nontemporal:
            fetch_stream(buffer, offset)
    if policy.nontemporal and policy.excess != 0:
        with builder.when(Index((), -policy.excess - 1)):
            for buffer, offset in streams:
                if buffer in policy.nontemporal:
                    fetch_stream(buffer, offset)


def _jumps(builder: Builder, span: Span, ahead: int) -> Index:
    """How many spans end in the next so many points."""
    if not isinstance(span.length, Size):
        return (span.place + ahead) // span.length
    # The place is less than the length, so a comparison does for a division in the loop.
    whole = floor_divide(ahead, count(span.length))
    carry = tirx.GE(builder.index(span.place + ahead), builder.size((whole + 1) * span.length))
    return builder.define(builder.new_axis(2), tirx.Cast("int64", carry)) + whole


def _dense_span(nest: Nest, offset: Index, origin: Mapping[Axis, Index]) -> Span | None:
    """The span over which an access is contiguous; None if that is the whole nest."""
    dense = dense_axes(nest, offset)
    if len(dense) == len(nest.axes):
        return None
    length = nest.points(frozenset(dense))
    return Span(length, flatten(dense).substitute(origin), nest.axes[-1 - len(dense)])
