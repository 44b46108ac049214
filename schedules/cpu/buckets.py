"""The rule for `ScatterReduce`: sort the terms into buckets of rows, and add up each bucket.

A task owns a bucket's rows, or a run of their columns. Its totals stay in the first-level cache,
it writes each result once, and it adds the terms in their order. So threads need no atomics, and
any number of them gives the same bits.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from te_ops._ir import expr
from te_ops._ir.expr import NO_SHIFT, Buffer, Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.scatter import ScatterReduce
from te_ops._symbolic.size import are_constant, ceil_div, hint
from te_ops.schedules.builder import digits
from te_ops.schedules.cpu import memory
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy, moved_bytes
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CACHE_LINE, CORES, Machine
from te_ops.schedules.cpu.nest_rule import may_need_threads, pieces
from te_ops.schedules.cpu.nontemporal import NontemporalWriter
from te_ops.schedules.cpu.stack import aligned_address
from te_ops.schedules.cpu.tiles import Lanes, Tile, count_points
from te_ops.schedules.cpu.vectors import Vector, scalars

# A task's totals. It may have more of them if that makes one bucket, which needs no sort.
_TOTALS, _UNSORTED_TOTALS = 2048, 8192
# Short rows share a bucket up to this many totals. A larger one would less often be empty.
_BUCKET = 1024
# Shorter runs of columns would be read and written slowly.
_SHORTEST_RUN = 256
# The fewest terms that are worth sorting on a thread of their own.
_PIECE = 8192
_VECTORS = 4
_STREAMING_TASKS = 1024
# With fewer terms than this for each bucket, positions as uneven as a text's leave many empty.
_SPARSE_TERMS = 4
# How many terms ahead a row is prefetched.
_AHEAD = 4

Origin = Mapping[Axis, Index]


@dataclass(frozen=True)
class Buckets:
    """A task takes `rows` rows, and `run` tiles of each. Without columns, a tile spans rows."""

    stage: ScatterReduce
    tile: Tile
    rows: int
    run: int
    policy: CachePolicy

    @staticmethod
    def default(stage: ScatterReduce, machine: Machine, config: Config) -> "Buckets":
        policy = CachePolicy.of([stage], machine, config)
        if 4 * sum(stage.written.values()) < moved_bytes([stage]):
            # The stores are too few to matter, as in a histogram.
            policy = replace(policy, nontemporal=frozenset())
        batches, rows = hint(stage.batch.extent), hint(stage.row.extent)
        if stage.column.extent == 1:
            tile = _tile(stage.row, machine)
            most = rows if are_constant(stage.row.extent) and rows <= _UNSORTED_TOTALS else _TOTALS
            return Buckets(stage, tile, ceil_div(most, tile.step) * tile.step, 1, policy)
        tile = _tile(stage.column, machine)
        longest = _TOTALS if batches * rows >= CORES else _SHORTEST_RUN
        tiles = hint(tile.count)
        run = ceil_div(tiles, ceil_div(tiles * tile.step, longest))
        most = min(_BUCKET // (run * tile.step), batches * rows // CORES, rows)
        return Buckets(stage, tile, max(most, 1), run, policy)

    @property
    def tasks(self) -> int:
        return pieces(self._task_count, self._share) if may_need_threads(self._work) else 1

    @property
    def scratch(self) -> tuple[Buffer, ...]:
        return () if self._buckets == 1 else (self._starts, self._order)

    def describe(self) -> str:
        where = "in order" if self._buckets == 1 else f"sorted into buckets of {self.rows} row(s)"
        terms, rows = hint(self.stage.term.extent), hint(self.stage.row.extent)
        lanes = "one at a time" if self.stage.column.extent == 1 else self.tile.describe()
        return f"scatter of {terms} into {rows}, {where}, {lanes}{self.policy.describe()}"

    def emit(self, builder: Builder) -> None:
        stage, parallel = self.stage, self.tasks != 1
        if self.scratch:
            with builder.tasks(self._lists, 16 * self._order.size, parallel=parallel) as number:
                self._sort(builder, number)
        grid = [stage.batch.extent, self._buckets, self._runs]
        tasks = pieces(self._task_count, self._share)
        with builder.tasks(tasks, self._work, parallel=parallel) as task:
            writer = self._writer(builder)
            with builder.walk(task * self._share, self._share, grid) as (batch, bucket, run):
                self._reduce(builder, batch, bucket, run, writer)
            if writer:
                writer.close()

    @property
    def _work(self) -> int:
        return self.stage.points * (16 if self.stage.column.extent == 1 else 4)

    @property
    def _buckets(self) -> int:
        return pieces(self.stage.row.extent, self.rows)

    @property
    def _runs(self) -> int:
        return 1 if self.stage.column.extent == 1 else pieces(self.tile.count, self.run)

    @property
    def _task_count(self) -> int:
        return self.stage.batch.extent * self._buckets * self._runs

    @property
    def _share(self) -> int:
        """A task takes many buckets if it has to wait for its non-temporal stores at the end."""
        return pieces(self._task_count, _STREAMING_TASKS) if self.policy.nontemporal else 1

    def _writer(self, builder: Builder) -> NontemporalWriter | None:
        if not self.policy.nontemporal:
            return None
        room = len(self.tile.vectors({}, Index())) * self.tile.width
        return NontemporalWriter(builder, self.stage.outputs[0], room, self.policy.excess)

    @cached_property
    def _pieces(self) -> int:
        """Each piece of a list of positions is sorted apart, and a bucket visits them in turn."""
        terms = hint(self.stage.term.extent) // max(_PIECE, 4 * hint(self._buckets))
        return max(min(terms, CORES // hint(self.stage.lists)), 1)

    @property
    def _piece_length(self) -> int:
        return pieces(self.stage.term.extent, self._pieces)

    @property
    def _lists(self) -> int:
        return self.stage.lists * self._pieces

    @cached_property
    def _starts(self) -> Buffer:
        """For each piece, where each bucket's terms start in its part of `_order`."""
        return Buffer("int64", self._lists * (self._buckets + 2))

    @cached_property
    def _order(self) -> Buffer:
        terms = self.stage.term.extent
        dtype = "int32" if are_constant(terms) and terms < 2**31 else "int64"
        return Buffer(dtype, self._lists * self._piece_length)

    def _sort(self, builder: Builder, number: Index) -> None:
        """A counting sort of one piece, which keeps the order within a bucket."""
        stage, length = self.stage, self._piece_length
        batch, piece = digits(number, [stage.lists, self._pieces])
        base = number * (self._buckets + 2)

        def start(bucket: Index) -> Node:
            return expr.load(self._starts, base + bucket)

        def put(bucket: Index, value: Node) -> None:
            scalars(builder).assign([(self._starts, base + bucket, value)])

        @contextmanager
        def each_term() -> Iterator[tuple[Index, Index]]:
            with builder.loop(length, limit=piece * -length + stage.term.extent) as i:
                term = piece * length + i
                with self._row_of(builder, batch, term) as row:
                    yield term, row // self.rows

        with builder.loop(self._buckets + 2) as bucket:
            put(bucket, expr.const(0, "int64"))
        # Counts go two places on. Their sums then lie one place on, until placing moves them back.
        with each_term() as (_, bucket):
            put(bucket + 2, start(bucket + 2) + 1)
        with builder.loop(self._buckets) as bucket:
            put(bucket + 2, start(bucket + 1) + start(bucket + 2))
        with each_term() as (term, bucket):
            slot = _as_index(builder, start(bucket + 1), length)
            put(bucket + 1, expr.index_value(slot + 1))
            scalars(builder).assign([(self._order, number * length + slot, expr.index_value(term))])

    def _reduce(
        self,
        builder: Builder,
        batch: Index,
        bucket: Index,
        run: Index,
        writer: NontemporalWriter | None,
    ) -> None:
        stage, how = self.stage, self.stage.accumulator
        (identity,), first_row = how.identity, bucket * self.rows
        pitch = 1 if stage.column.extent == 1 else self.run * self.tile.step
        totals = Buffer(identity.dtype, self.rows * pitch)
        builder.declare(totals, aligned_address(builder, totals.nbytes), "totals")
        at = (Index.of(stage.row) - first_row) * pitch + Index.of(stage.column) - run * pitch
        total = expr.load(totals, at)

        def columns(origin: Origin) -> Iterator[list[Lanes]]:
            tile = self.tile if stage.column.extent != 1 else Tile(stage.column, 1, (), 1)
            for number, tail in tile.loop(builder, run * self.run, self.run):
                yield tile.vectors(origin, number, tail)

        def own_elements() -> Iterator[list[Lanes]]:
            if stage.column.extent == 1:
                tiles = self.rows // self.tile.step
                for number, tail in self.tile.loop(builder, bucket * tiles, tiles):
                    yield self.tile.vectors({stage.batch: batch}, number, tail)
                return
            with builder.loop(self.rows, limit=first_row * -1 + stage.row.extent) as i:
                yield from columns({stage.batch: batch, stage.row: first_row + i})

        def finish(total: Node) -> None:
            for tile in own_elements():
                self._store(builder, tile, stage.finished(total), writer)

        count = self._count(builder, batch, bucket) if self._is_sparse else Index((), 1)
        with builder.when(count - 1):
            for tile in own_elements():
                _assign(builder, tile, totals, at, identity)
            (added,) = how.combine([total], [expr.cast(stage.value, identity.dtype)])
            with (
                self._terms(builder, batch, bucket) as (term, upcoming),
                self._row_of(builder, batch, term) as row,
            ):
                for tile in columns({stage.batch: batch, stage.row: row, stage.term: term}):
                    self._prefetch(builder, tile, upcoming)
                    _assign(builder, tile, totals, at, added)
            finish(total)
        if self._is_sparse:
            with builder.when(count * -1):
                finish(identity)

    @property
    def _is_sparse(self) -> bool:
        """Whether many buckets are likely empty, as in an embedding, and so need no totals."""
        terms, buckets = hint(self.stage.term.extent), hint(self._buckets)
        return bool(self.scratch) and self._pieces == 1 and terms < _SPARSE_TERMS * buckets

    def _count(self, builder: Builder, batch: Index, bucket: Index) -> Index:
        """The terms in a bucket, where the positions are sorted in one piece."""
        at = bucket if self.stage.lists == 1 else batch * (self._buckets + 2) + bucket
        count = expr.load(self._starts, at + 1) - expr.load(self._starts, at)
        return _as_index(builder, count, self.stage.term.extent + 1)

    def _store(
        self, builder: Builder, tile: list[Lanes], result: Node, writer: NontemporalWriter | None
    ) -> None:
        offset = self.stage.offset
        if not writer:
            _assign(builder, tile, self.stage.outputs[0], offset, result)
            return
        start = offset.substitute(tile[0].origin)
        with writer.staged(start, count_points(tile), tile[0].left) as window:
            _assign(builder, tile, window, offset - start, result)

    @contextmanager
    def _terms(
        self, builder: Builder, batch: Index, bucket: Index
    ) -> Iterator[tuple[Index, Index]]:
        """A loop over a bucket's terms. It also gives a later one, to prefetch."""
        stage, length = self.stage, self._piece_length
        if not self.scratch:
            with builder.loop(stage.term.extent) as term:
                yield term, term + _AHEAD
            return
        with builder.loop(self._pieces) as piece:
            number = piece if stage.lists == 1 else batch * self._pieces + piece
            base = number * (self._buckets + 2)
            first, end, last = (
                _as_index(builder, expr.load(self._starts, base + at), length + 1)
                for at in (bucket, bucket + 1, Index((), self._buckets))
            )
            with builder.loop(length, limit=end - first) as i:
                slot = number * length + first + i
                step = expr.apply("min", expr.index_value(last - first - i - 1), _AHEAD)
                term, upcoming = (
                    _as_index(builder, expr.load(self._order, at), stage.term.extent)
                    for at in (slot, slot + _as_index(builder, step, _AHEAD + 1))
                )
                yield term, upcoming

    @contextmanager
    def _row_of(self, builder: Builder, batch: Index, term: Index) -> Iterator[Index]:
        """Runs the body unless the term is left out."""
        stage = self.stage
        (position,) = expr.reindex([stage.position], {stage.batch: batch, stage.term: term})
        lifted = _as_index(builder, expr.cast(position, "int64") + 1, stage.row.extent + 1)
        with builder.when(lifted - 1):
            row = builder.new_axis(stage.row.extent)
            yield builder.define(row, builder.index(lifted - 1))

    def _prefetch(self, builder: Builder, tile: list[Lanes], term: Index) -> None:
        """Sorted terms lie anywhere, so the hardware cannot guess the next."""
        stage, origin = self.stage, {**tile[0].origin, self.stage.term: term}
        for load in expr.walk([stage.value]):
            is_row = stage.term in load.index.axes and load.index.coefficient(stage.column) == 1
            if load.op == "load" and load.args[1] is NO_SHIFT and is_row:
                start = load.index.substitute(origin)
                for i in range(0, count_points(tile), CACHE_LINE // load.attr.itemsize):
                    memory.prefetch(builder, load.attr, start + i, soon=False)


def _tile(axis: Axis, machine: Machine) -> Tile:
    lanes, step = machine.lanes, _VECTORS * machine.lanes
    if not are_constant(axis.extent):
        return Tile(axis, step if hint(axis.extent) >= step else lanes, (), lanes, lanes)
    return Tile(axis, min(axis.extent, step), (), min(lanes, 1 << (axis.extent - 1).bit_length()))


def _assign(builder: Builder, tile: list[Lanes], buffer: Buffer, at: Index, value: Node) -> None:
    for lanes in tile:
        Vector(builder, lanes).assign([(buffer, at, value)])


def _as_index(builder: Builder, value: Node, extent: int) -> Index:
    """An integer that is computed at run time, and lies in `range(extent)`."""
    return builder.define(builder.new_axis(extent), scalars(builder).tir(expr.cast(value, "int64")))
