"""The rule for a `Scan`. It needs no shared memory and no barrier.

Along the fastest axis, a team of up to a warp walks a row: each thread scans a packet, and the
packets' totals are scanned by shuffles. Across it, a thread walks down a packet of columns alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.reducer import Reducer
from te_ops._ir.scan import Scan
from te_ops._symbolic.size import divides, hint
from te_ops.schedules.chunks import Chunks, title
from te_ops.schedules.cuda import points
from te_ops.schedules.cuda.config import WARP, Config
from te_ops.schedules.cuda.points import Point
from te_ops.schedules.cuda.sizes import ceil_div, expected
from te_ops.schedules.cuda.thread import Store, Thread, Variable, below
from te_ops.schedules.step import Step

# With fewer columns than this, threads that walked down them would not share their cache lines.
_FEW_COLUMNS = 8
# Chunks cost a second pass, which pays where they give this many times the threads.
_LEAST_CHUNKS = 4
# The turns of a thread's loop in a chunk, at least.
_CHUNK_TURNS = 4


@dataclass(frozen=True)
class Scanning:
    """In each turn of its loop, a thread takes `unroll` packets of `steps` x `columns` points."""

    scan: Scan
    threads: int
    team: int
    steps: int
    columns: int
    unroll: int
    chunks: Chunks | None = None
    totals_only: bool = False

    @staticmethod
    def default(scan: Scan, config: Config, *, in_teams: bool = False) -> "Scanning":
        nest, length = scan.nest, expected(scan.axis.extent)
        width, inner = points.packet_width(nest, config), nest.axes[scan.axis.position + 1 :]
        if not in_teams and hint(math.prod(axis.extent for axis in inner)) >= _FEW_COLUMNS:
            team, steps, columns = 1, 1, min(width, points.floor_power(hint(inner[-1].extent)))
        else:
            steps, columns = 1 if inner else min(width, points.ceil_power(length)), 1
            team = min(WARP, points.ceil_power(ceil_div(length, steps)))
        unroll = points.unrolling(nest, width, config.in_flight)
        unroll = min(unroll, ceil_div(length, team * steps))
        return Scanning(scan, config.threads, team, steps, columns, unroll)

    @property
    def strips(self) -> list[int]:
        """For each axis, how many teams share it."""
        extents = [axis.extent for axis in self.scan.nest.axes]
        extents[-1] = ceil_div(extents[-1], self.columns)
        extents[self.scan.axis.position] = self.chunks.axis.extent if self.chunks else 1
        return extents

    @property
    def turns(self) -> int:
        """The turns that a team takes over its chunk."""
        chunks = self.strips[self.scan.axis.position]
        return ceil_div(self.scan.axis.extent, chunks * self.unroll * self.team * self.steps)

    @property
    def tasks(self) -> int:
        return ceil_div(math.prod(self.strips) * self.team, self.threads)

    def describe(self) -> str:
        name = title(self.scan, self.chunks, totals_only=self.totals_only)
        each = f"{self.unroll} x {self.steps * self.columns} points"
        return f"{name}, {self.threads} threads of {each}, in teams of {self.team}"

    def emit(self, thread: Thread) -> None:
        with thread.blocks(self.tasks, self.threads) as task:
            number, lane = thread.divide(task * self.threads + thread.number, self.team)
            axes = [thread.axis(extent) for extent in self.strips]
            strip = Point.counted(thread, axes, number)
            nest = self.scan.nest
            nest = thread.version.of(nest, {nest.axes[-1].extent: self.steps * self.columns})
            scan = self.scan.with_nest(nest, nest.axes[self.scan.axis.position])
            place = [strip.coordinates[axis] for axis in axes]
            self._walk(thread, scan, place, strip.inside, lane)

    def _walk(
        self, thread: Thread, scan: Scan, place: Sequence[Index], inside: Node, lane: Index
    ) -> None:
        """`scan` is as this version of the kernel knows it."""
        how, chunks, chunk = scan.reducer, self.chunks, place[scan.axis.position]
        columns = self._columns(scan.nest.axes, place, inside)
        in_chunks = self._columns(self.scan.nest.axes, place, inside)
        starts = [list(how.identity) for _ in columns]
        if chunks and not self.totals_only:
            exists, start = chunks.start(chunk)
            for column, values in zip(in_chunks, starts, strict=True):
                guarded = column | Point(guards=((None, expr.nonneg(exists)),))
                values[-1] = expr.select(guarded.inside, guarded.values([start])[0], values[-1])
        carried = [[Variable(thread, value) for value in values] for values in starts]

        with thread.loop(self.turns) as turn:
            packets = [self._packet(scan, chunk, turn, i, lane) for i in range(self.unroll)]
            rows = [
                [[column | step for step in packet] for packet in packets] for column in columns
            ]
            tile = [point for row in rows for packet in row for point in packet]
            # All the loads come first, so that they are in flight together.
            thread.compute([term for point in tile for term in _terms(scan, point)])
            stores = []
            for row, variables in zip(rows, carried, strict=True):
                running = [variable.get() for variable in variables]
                for packet in row:
                    terms = [_terms(scan, point) for point in packet]
                    prefixes, running = _scan_packets(thread, how, running, terms, self.team, lane)
                    for point, value in zip(packet, prefixes, strict=True):
                        stores += point.stores(scan.given(value))
                for variable, value in zip(variables, running, strict=True):
                    variable.set(value)
            if not self.totals_only:
                thread.store(stores)

        if chunks and self.totals_only:
            offset, leads = chunks.offset(chunk), below(lane, 1)
            thread.store([
                Store(buffer, column.offset(offset), variable.get(), column.inside & leads)
                for column, variables in zip(in_chunks, carried, strict=True)
                for buffer, variable in zip(chunks.totals, variables, strict=True)
            ])  # fmt: skip

    def _columns(self, axes: Sequence[Axis], place: Sequence[Index], inside: Node) -> list[Point]:
        """The rows that this thread scans, as points that lack the scanned axis."""
        coordinates = dict(zip(axes, place, strict=True))
        del coordinates[axes[self.scan.axis.position]]
        strip = Point(coordinates, ((None, inside),))
        if self.columns == 1:
            return [strip]
        return [strip | point for point in _points_of(axes[-1], place[-1], self.columns)]

    def _packet(self, scan: Scan, chunk: Index, turn: Index, i: int, lane: Index) -> list[Point]:
        """The steps of this thread's packet number `i` in a turn, in the order of the scan."""
        count, number = self.turns * self.unroll * self.team, (turn * self.unroll + i) * self.team
        number = (number + lane) * -1 + (count - 1) if scan.reverse else number + lane
        steps = _points_of(scan.axis, chunk * count + number, self.steps)
        return steps[::-1] if scan.reverse else steps


def schedule_scan(scan: Scan, config: Config) -> list[Step]:
    """One step, or three for a scan in chunks."""
    rule = Scanning.default(scan, config)
    threads = expected(math.prod(rule.strips)) * rule.team
    count = min(config.blocks * config.threads // threads, expected(rule.turns) // _CHUNK_TURNS)
    if count < _LEAST_CHUNKS:
        return [Step((scan,), rule)]
    chunks = Chunks.of(scan, ceil_div(expected(rule.turns), ceil_div(expected(rule.turns), count)))
    rule = replace(rule, chunks=chunks)
    # The totals are in cache, and lone threads would wait for one load after another.
    return chunks.steps(
        replace(rule, totals_only=True),
        rule,
        partial(Scanning.default, config=config, in_teams=True),
    )


def _points_of(axis: Axis, packet: Index, width: int) -> list[Point]:
    """A packet along an axis. Its points share a guard if they can, and so one access."""
    positions = [packet * width + i for i in range(width)]
    if divides(width, axis.extent):
        guards = [below(packet, axis.extent // width)] * width
    else:
        guards = [below(position, axis.extent) for position in positions]
    return [Point({axis: i}, ((axis, guard),)) for i, guard in zip(positions, guards, strict=True)]


def _terms(scan: Scan, point: Point) -> list[Node]:
    pairs = zip(point.values(scan.prefix.args), scan.reducer.identity, strict=True)
    return [expr.select(point.inside, term, identity) for term, identity in pairs]


def _scan_packets(
    thread: Thread,
    how: Reducer,
    carried: list[Node],
    terms: Sequence[list[Node]],
    team: int,
    lane: Index,
) -> tuple[list[Node], list[Node]]:
    """The prefix at each of this thread's terms, and what is carried past the team's last."""
    own = [terms[0]]
    for term in terms[1:]:
        own.append(how.combine(own[-1], term))
    # In each round two groups of lanes swap their totals, and become one.
    before, total = list(how.identity), own[-1]
    for distance in (1 << bit for bit in range(team.bit_length() - 1)):
        other = [thread.shuffle("xor", value, distance) for value in total]
        is_later = ~below(lane % (2 * distance), distance)
        before = _either(is_later, how.combine(other, before), before)
        total = how.combine(_either(is_later, other, total), _either(is_later, total, other))
    before = how.combine(carried, before) if team > 1 else carried
    prefixes = thread.compute([how.combine(before, values)[-1] for values in own])
    return prefixes, thread.compute(how.combine(carried, total))


def _either(condition: Node, then: Sequence[Node], otherwise: Sequence[Node]) -> list[Node]:
    return [expr.select(condition, a, b) for a, b in zip(then, otherwise, strict=True)]
