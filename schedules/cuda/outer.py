"""The rule for a reduction that keeps the fastest axis, as over NHWC's N, H and W.

A block is `rows` rows of `columns` threads. Each thread walks down one packet's worth of results,
and the rows are then combined in shared memory.

Where no packet divides the kept axis, as with C = 3, several rows count as one long row. Its
results are partial ones, and the launch that finishes the split reduction combines those too.
"""

from dataclasses import dataclass, replace

from te_ops._ir import axes, expr
from te_ops._ir.index import Index, flatten, make_axes
from te_ops._ir.nest import Nest
from te_ops._spec import ITEMSIZE
from te_ops._symbolic.size import are_constant, divides, hint
from te_ops.schedules.cuda import partial_results, points, teams
from te_ops.schedules.cuda.accumulate import (
    LONG_RUN,
    SHORT_RUN,
    Tile,
    accumulate,
    masked,
    reductions,
)
from te_ops.schedules.cuda.config import Config
from te_ops.schedules.cuda.points import Point
from te_ops.schedules.cuda.sizes import about, ceil_div, common_factor
from te_ops.schedules.cuda.thread import Thread, below

# What a thread may hold of all accumulators, and a block of one reduction's partial results.
_REGISTER_BYTES = 192
_PARTIALS_BYTES = 32 << 10
# So many packets fill a cache line.
_LINE_PACKETS = 8


@dataclass(frozen=True)
class OuterReduction:
    nest: Nest
    threads: int
    width: int
    unroll: int
    columns: int
    splits: int
    run: int
    #: How many rows count as one.
    fold: int = 1
    #: How many rows there were before that.
    unfolded_rows: int = 1

    @staticmethod
    def default(nest: Nest, config: Config, blocks: int) -> "OuterReduction":
        width, (*_, rows, kept) = _width(nest, config), (axis.extent for axis in nest.axes)
        dividing = common_factor(width, kept) if are_constant(kept) else width
        plain, fold = _configure(nest, dividing, config, blocks), width // dividing
        if are_constant(rows) or not all(write.reducer for write in nest.writes):
            fold = common_factor(fold, rows)
        if fold == 1 or plain.splits == 1 or nest.axes[-2] not in nest.reduced:
            return plain
        folded = _configure(_folded(nest, fold), plain.width * fold, config, blocks)
        return replace(folded, fold=fold, unfolded_rows=rows)

    def with_final_nest(self) -> tuple["OuterReduction", Nest | None]:
        """The rule as launched, and the nest that combines its partial results if it is split."""
        if self.splits * self.fold == 1:
            return self, None
        partial, finish = partial_results.split_reduction(self.nest, self.splits)
        return replace(self, nest=partial), finish

    @property
    def rows(self) -> int:
        most, length = self.threads // self.columns, self.nest.points(self.nest.reduced)
        return min(most, length) if are_constant(length) else most

    @property
    def results_per_block(self) -> int:
        return self.columns * self.width

    @property
    def _results(self) -> int:
        return self.nest.points(frozenset(self.nest.kept))

    @property
    def _packets(self) -> int:
        return ceil_div(self._results, self.width)

    @property
    def _iterations(self) -> int:
        return ceil_div(self.nest.points(self.nest.reduced), self.splits * self.rows * self.unroll)

    @property
    def tasks(self) -> int:
        return ceil_div(self._packets, self.columns) * self.splits

    def describe(self) -> str:
        folded = f", {self.fold} rows as one" if self.fold > 1 else ""
        split = f", split {about(self.splits)} ways" if self.splits != 1 else ""
        return (
            f"outer reduction, {self.rows} x {self.columns} threads of"
            f" {self.unroll} x {self.width} points{folded}{split}"
        )

    def emit(self, thread: Thread) -> None:
        multiples = {self.unfolded_rows: self.fold, self.nest.axes[-1].extent: self.width}
        with thread.blocks(self.tasks, self.threads) as task:
            replace(self, nest=thread.version.of(self.nest, multiples))._emit_block(thread, task)

    def _emit_block(self, thread: Thread, task: Index) -> None:
        nest, width, rows = self.nest, self.width, self.rows
        split, group = thread.divide(task, ceil_div(self._packets, self.columns))
        split = thread.define(partial_results.split_axis(self.splits), split)
        row, column = thread.divide(thread.number, self.columns)
        packet, busy = group * self.columns + column, below(row, rows)
        # The lanes share one guard, unless the last packet may be short.
        guards = [busy & below(packet, ceil_div(self._results - i, width)) for i in range(width)]
        lanes = [Point.numbered(nest.kept, packet * width + i, g) for i, g in enumerate(guards)]

        def tile_at(iteration: Index) -> Tile:
            first = (iteration * self.splits + split) * self.unroll * rows + row
            numbers = (first + turn * rows for turn in range(self.unroll))
            starts = [Point.counted(thread, sorted(nest.reduced), n) for n in numbers]
            return [[start | lane for lane in lanes] for start in starts]

        totals = accumulate(thread, nest, tile_at, self._iterations, self.run, width)
        for (write, reducer), entries in zip(reductions(nest), totals, strict=True):
            partials = teams.SharedPartials(thread, reducer, rows, self.results_per_block)
            partials.fill(row, column * width, entries, busy)
            partials.store_totals(nest, write, group * self.results_per_block)


def _folded(nest: Nest, fold: int) -> Nest:
    """The nest with `fold` rows kept apart. Any that the last such run lacks add the identity."""
    *others, rows, kept = nest.axes
    if divides(fold, rows.extent):
        folded = axes.split(nest, {rows: [rows.extent // fold, fold]})
        return replace(folded, reduced=folded.reduced - {folded.axes[-2]})
    new = make_axes([*(a.extent for a in others), ceil_div(rows.extent, fold), fold, kept.extent])
    mapping = {old: Index.of(axis) for old, axis in zip(others, new, strict=False)}
    mapping |= {rows: flatten(new[-3:-1]), kept: Index.of(new[-1])}
    exists, writes = below(mapping[rows], rows.extent), []
    for write, reducer in reductions(nest):
        values = masked(reducer, exists, expr.reindex(write.values, mapping, exists))
        writes.append(replace(write, offset=write.offset.substitute(mapping), values=tuple(values)))
    reduced = {axis for old in nest.reduced for axis in mapping[old].axes} - {new[-2]}
    return Nest(new, tuple(writes), frozenset(reduced))


def _width(nest: Nest, config: Config) -> int:
    sizes = [sum(ITEMSIZE[dtype] for dtype in reducer.dtypes) for _, reducer in reductions(nest)]
    room = min(_REGISTER_BYTES // sum(sizes), _PARTIALS_BYTES // config.threads // max(sizes))
    return min(points.packet_width(nest, config), points.floor_power(room))


def _configure(nest: Nest, width: int, config: Config, blocks: int) -> OuterReduction:
    results, length = nest.points(frozenset(nest.kept)), hint(nest.points(nest.reduced))
    packets = ceil_div(hint(results), width)
    unroll = min(points.unrolling(nest, width, config.in_flight), length)
    # Short columns need few rows of threads, which leaves more to lie side by side.
    columns = max(config.columns, config.threads // points.ceil_power(ceil_div(length, unroll)))
    if packets < min(2 * columns, config.threads):
        columns = packets if are_constant(results) else max(packets, _LINE_PACKETS)
    run = LONG_RUN if blocks > 1 else SHORT_RUN
    whole = OuterReduction(nest, config.threads, width, unroll, columns, 1, run)
    whole = replace(whole, unroll=min(unroll, ceil_div(length, whole.rows)))
    # Its accumulators take so many registers that often only three blocks fit where four would.
    resident = ceil_div(3 * blocks, 4)
    return replace(
        whole, splits=partial_results.count_splits(whole._iterations, whole.tasks, resident)
    )
