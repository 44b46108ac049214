"""The rule for a reduction along the fastest axis: over rows, everything, or NCHW's N and HW.

A team of neighbouring threads walks through the rows of one result, in packets. A row that does
not start on a packet's boundary, as with 7x7, has its two edges done point by point.
"""

from dataclasses import dataclass, replace

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import are_constant, hint, maximum
from te_ops.schedules.cuda import partial_results, points, teams
from te_ops.schedules.cuda.accumulate import (
    LONG_RUN,
    SHORT_RUN,
    Tile,
    Values,
    accumulate,
    reductions,
)
from te_ops.schedules.cuda.config import WARP, Config
from te_ops.schedules.cuda.points import Point, ceil_power
from te_ops.schedules.cuda.rows import Row
from te_ops.schedules.cuda.sizes import about, ceil_div
from te_ops.schedules.cuda.thread import Thread, below


@dataclass(frozen=True)
class InnerReduction:
    nest: Nest
    threads: int
    width: int
    unroll: int
    #: The threads that share a result: a power of two.
    team: int
    splits: int
    run: int

    @staticmethod
    def default(nest: Nest, config: Config, blocks: int) -> "InnerReduction":
        length, width = nest.axes[-1].extent, points.packet_width(nest, config)
        while are_constant(length) and 4 * _row(nest, width).edge > length:
            width //= 2
        results = nest.points(frozenset(nest.kept))
        per_row = _row(nest, width).packets if are_constant(length) else ceil_div(length, width)
        packets = nest.points(nest.reduced - {nest.axes[-1]}) * per_row
        unroll = points.unrolling(nest, width, config.in_flight)

        team = min(config.threads, ceil_power(ceil_div(hint(packets), unroll)))
        # Teams of a warp need no barrier, and will do if there are results enough.
        while team > WARP and hint(results) * team >= 2 * blocks * config.threads:
            team //= 2
        unroll = min(unroll, ceil_div(hint(packets), team))
        tasks = ceil_div(results * team, config.threads)
        count = partial_results.count_splits(ceil_div(packets, team * unroll), tasks, blocks)
        run = LONG_RUN if blocks > 1 else SHORT_RUN
        return InnerReduction(nest, config.threads, width, unroll, team, count, run)

    def with_final_nest(self) -> tuple["InnerReduction", Nest | None]:
        """The rule as launched, and the nest that combines its partial results if it is split."""
        if self.splits == 1:
            return self, None
        partial, finish = partial_results.split_reduction(self.nest, self.splits)
        return replace(self, nest=partial), finish

    @property
    def results_per_block(self) -> int:
        return self.threads // self.team

    @property
    def tasks(self) -> int:
        results = self.nest.points(frozenset(self.nest.kept))
        return ceil_div(results, self.results_per_block) * self.splits

    def describe(self) -> str:
        kept, reduced = self.nest.kept, self.nest.reduced
        pattern = "full" if not kept else "inner" if min(reduced) > max(kept) else "inner and outer"
        split = f", split {about(self.splits)} ways" if self.splits != 1 else ""
        return (
            f"{pattern} reduction, {self.threads} threads of {self.unroll} x {self.width} points,"
            f" teams of {self.team}{split}"
        )

    def emit(self, thread: Thread) -> None:
        nest = thread.version.of(self.nest, {self.nest.axes[-1].extent: self.width})
        with thread.blocks(self.tasks, self.threads) as task:
            replace(self, nest=nest)._emit_block(thread, task)

    def _emit_block(self, thread: Thread, task: Index) -> None:
        nest, per_block = self.nest, self.results_per_block
        group, split = thread.divide(task, self.splits)
        split = thread.define(partial_results.split_axis(self.splits), split)
        column, member = thread.divide(thread.number, self.team)
        result = group * per_block + column
        origin = Point.counted(thread, nest.kept, result)
        totals = self._thread_totals(thread, origin, split * self.team + member)

        for (write, reducer), values in zip(reductions(nest), totals, strict=True):
            values = teams.across_lanes(thread, reducer, values, min(self.team, WARP))
            if self.team <= WARP:
                leads = below(member, 1)
                thread.store(teams.result_stores(thread, nest, write, result, values, leads))
            else:
                warp, lane = thread.divide(member, WARP)
                partials = teams.SharedPartials(thread, reducer, self.team // WARP, per_block)
                partials.fill(warp, column, [values], below(lane, 1))
                partials.store_totals(nest, write, group * per_block)

    def _thread_totals(self, thread: Thread, origin: Point, worker: Index) -> list[Values]:
        """One thread's totals. `worker` numbers the threads of a result, over all its splits."""
        row = _row(self.nest, self.width)
        totals = self._walk(thread, origin, worker, row, edges=False)
        if row.edge == 0:
            return totals
        edges = self._walk(thread, origin, worker, row, edges=True)
        triples = zip(reductions(self.nest), totals, edges, strict=True)
        return [reducer.combine(left, right) for (_, reducer), left, right in triples]

    def _walk(
        self, thread: Thread, origin: Point, worker: Index, row: Row, *, edges: bool
    ) -> list[Values]:
        *outer, fastest = sorted(self.nest.reduced)
        # This stands in for the fastest axis, and counts a row's packets or its edge's points.
        slots = row.edge if edges else row.packets
        slot, has_slots = Axis(fastest.position, maximum(slots, 1)), below(Index(), slots)
        count, workers = slot.extent * self.nest.points(frozenset(outer)), self.team * self.splits
        unroll = min(self.unroll, hint(ceil_div(count, workers)))

        def packet(number: Index) -> list[Point]:
            counted = Point.counted(thread, [*outer, slot], number)
            guard = ((outer or [fastest])[0], counted.inside)
            start = origin | Point(counted.coordinates, (guard, (fastest, has_slots)))
            head, i = row.head(start), counted.coordinates[slot]
            if edges:
                places = [row.edge_point(thread, head, i)]
            else:
                places = [head + i * row.width + lane for lane in range(row.width)]
            return [start | Point({fastest: place}) for place in places]

        def tile_at(iteration: Index) -> Tile:
            return [
                packet((iteration * unroll + turn) * workers + worker) for turn in range(unroll)
            ]

        iterations = ceil_div(count, workers * unroll)
        return [
            slots[0] for slots in accumulate(thread, self.nest, tile_at, iterations, self.run, 1)
        ]


def _row(nest: Nest, width: int) -> Row:
    """How every row of the nest is cut."""
    fastest = nest.axes[-1]
    dense = [offset for _, offset in nest.streams if offset.coefficient(fastest) == 1]
    return Row(dense[0].substitute({fastest: Index()}) if dense else Index(), fastest.extent, width)
