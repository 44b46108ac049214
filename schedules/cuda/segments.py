"""The rule for `ScatterReduce`: sort the terms by position, and add up each row's segment.

    rank    each launch merges sorted runs, 16 at a time, by binary searches
    starts  finds where each row's segment starts
    chunks  adds up each stretch of 64 terms that lies within one segment
    rows    adds up the rest, so a thread's work on a crowded row is 64 times less

A key is `position * terms + term`, so all differ, and there is only one order. No thread waits for
another, or writes where another does.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Index
from te_ops._ir.nest import Extern
from te_ops._ir.scatter import ScatterReduce
from te_ops._symbolic.size import hint
from te_ops.schedules.cuda.config import PACKET_BYTES
from te_ops.schedules.cuda.sizes import ample, ceil_div, common_factor
from te_ops.schedules.cuda.thread import Store, Thread, Variable, below
from te_ops.schedules.step import Step

_WAYS = 16
_CHUNK = 64


class SortStep(Extern):
    """What one of the launches before a scatter's last reads and writes."""


@dataclass(frozen=True)
class _Launch:
    stage: ScatterReduce
    threads: int

    @property
    def extents(self) -> tuple[int, ...]:
        """There is a thread for each point of these."""
        raise NotImplementedError

    @property
    def tasks(self) -> int:
        return ceil_div(math.prod(self.extents), self.threads)

    @contextmanager
    def _point(self, thread: Thread) -> Iterator[list[Index]]:
        with thread.blocks(self.tasks, self.threads) as block:
            number, count = block * self.threads + thread.number, math.prod(self.extents)
            with thread.when(below(number, count)):
                number, point = thread.define(thread.axis(count), number), []
                for extent in reversed(self.extents[1:]):
                    number, place = thread.divide(number, extent)
                    point.append(place)
                yield [thread.define(thread.axis(self.extents[0]), number), *reversed(point)]


@dataclass(frozen=True)
class Rank(_Launch):
    """Merges `ways` sorted runs of `run` keys: a key's place is the number of smaller ones."""

    #: None for the first launch, which makes the keys.
    source: Buffer | None
    target: Buffer
    run: int
    ways: int

    @property
    def extents(self) -> tuple[int, ...]:
        return self.stage.lists, self.stage.term.extent

    def describe(self) -> str:
        return f"sort for a scatter, merging {hint(self.ways)} runs of {self.run}"

    def emit(self, thread: Thread) -> None:
        terms, merged = self.stage.term.extent, self.run * self.ways
        with self._point(thread) as (batch, term):
            (key,) = thread.compute([self._key(batch, term)])
            first = thread.divide(term, merged)[0] * merged
            place = Variable(thread, expr.index_value(first))
            with thread.loop(self.ways) as way:
                start = first + way * self.run
                with thread.when(below(start, terms)):
                    if self.source:
                        length = expr.apply("min", _int(start * -1 + terms), self.run)
                        smaller = _search(thread, self.source, batch * terms + start, length, key)
                    else:
                        smaller = expr.cast(self._key(batch, start) < key, "int64")
                    place.set(place.get() + smaller)
            thread.store([Store(self.target, batch * terms, key, shift=place.get())])

    def _key(self, batch: Index, term: Index) -> Node:
        stage = self.stage
        if self.source:
            return expr.load(self.source, batch * stage.term.extent + term)
        (position,) = expr.reindex([stage.position], {stage.batch: batch, stage.term: term})
        # The terms that are left out get negative keys.
        return expr.cast(position, "int64") * _int(stage.term.extent) + _int(term)


@dataclass(frozen=True)
class Starts(_Launch):
    keys: Buffer
    starts: Buffer

    @property
    def extents(self) -> tuple[int, ...]:
        return self.stage.lists, self.stage.row.extent + 1

    def describe(self) -> str:
        return "search for the terms of each row of a scatter"

    def emit(self, thread: Thread) -> None:
        with self._point(thread) as (batch, row):
            start = _start(thread, self.stage, self.keys, batch, row)
            thread.store([Store(self.starts, batch * self.extents[1] + row, start)])


@dataclass(frozen=True)
class _Sum(_Launch):
    """A thread has a total for each of `width` neighbouring columns."""

    keys: Buffer
    width: int

    def _list(self, batch: Index) -> Index:
        return batch if self.stage.lists != 1 else Index()

    def _totals(self, thread: Thread) -> list[Variable]:
        return [Variable(thread, *self.stage.accumulator.identity) for _ in range(self.width)]

    def _add(self, thread: Thread, totals: Sequence[Variable], values: Sequence[Node]) -> None:
        how = self.stage.accumulator
        for total, value in zip(totals, thread.compute(values), strict=True):
            total.set(*how.combine([total.get()], [expr.cast(value, how.dtypes[0])]))

    def _values(self, thread: Thread, batch: Index, packet: Index, term: Node) -> list[Node]:
        stage = self.stage
        point = {stage.batch: batch, stage.term: _as_index(thread, term, stage.term.extent)}
        columns = ({stage.column: packet * self.width + i} for i in range(self.width))
        return [expr.reindex([stage.value], point | column)[0] for column in columns]

    def _in_chunks(self, batch: Index, chunk: Index, packet: Index) -> list[Index]:
        stage = self.stage
        first = (batch * _chunk_count(stage) + chunk) * stage.column.extent
        return [first + packet * self.width + i for i in range(self.width)]


@dataclass(frozen=True)
class Chunks(_Sum):
    chunks: Buffer

    @property
    def extents(self) -> tuple[int, ...]:
        stage = self.stage
        return stage.batch.extent, _chunk_count(stage), stage.column.extent // self.width

    def describe(self) -> str:
        return f"partial sums of {_CHUNK} terms for the crowded rows of a scatter"

    def emit(self, thread: Thread) -> None:
        terms = self.stage.term.extent
        with self._point(thread) as (batch, chunk, packet):
            first = self._list(batch) * terms + chunk * _CHUNK
            is_whole = below(chunk * _CHUNK + (_CHUNK - 1), terms)
            low, high = (expr.load(self.keys, first + i, is_whole) for i in (0, _CHUNK - 1))
            (base,) = thread.compute([low - expr.apply("floormod", low, _int(terms))])
            with thread.when(is_whole & (low >= 0) & (high - base < _int(terms))):
                totals = self._totals(thread)
                with thread.loop(_CHUNK) as i:
                    term = expr.load(self.keys, first + i) - base
                    self._add(thread, totals, self._values(thread, batch, packet, term))
                pairs = zip(self._in_chunks(batch, chunk, packet), totals, strict=True)
                thread.store([Store(self.chunks, at, total.get()) for at, total in pairs])


@dataclass(frozen=True)
class Rows(_Sum):
    starts: Buffer | None
    chunks: Buffer | None

    @property
    def extents(self) -> tuple[int, ...]:
        stage = self.stage
        return stage.batch.extent, stage.row.extent, stage.column.extent // self.width

    def describe(self) -> str:
        terms, rows = hint(self.stage.term.extent), hint(self.stage.row.extent)
        return f"scatter of {terms} into {rows}, sorted, {self.width} column(s) to a thread"

    def emit(self, thread: Thread) -> None:
        stage = self.stage
        with self._point(thread) as (batch, row, packet):
            first, end = (self._start(thread, self._list(batch), row + i) for i in (0, 1))
            totals = self._totals(thread)
            slot, again = Variable(thread, first), Variable(thread, first < end)
            with thread.repeat(again):
                at, is_chunk = slot.get(), expr.FALSE
                if self.chunks:
                    is_chunk = (at & (_CHUNK - 1)).equals(0) & (at + _CHUNK <= end)
                    with thread.when(is_chunk):
                        number = at >> (_CHUNK.bit_length() - 1)
                        chunk = _as_index(thread, number, _chunk_count(stage))
                        places = self._in_chunks(batch, chunk, packet)
                        self._add(thread, totals, [expr.load(self.chunks, i) for i in places])
                with thread.when(~is_chunk):
                    key = expr.load(self.keys, self._list(batch) * stage.term.extent, shift=at)
                    term = key - _int(row * stage.term.extent)
                    self._add(thread, totals, self._values(thread, batch, packet, term))
                following = at + expr.select(is_chunk, _int(_CHUNK), 1)
                slot.set(following)
                again.set(following < end)
            stores = []
            for i, total in enumerate(totals):
                point = {stage.batch: batch, stage.row: row, stage.column: packet * self.width + i}
                (result,) = expr.reindex([stage.finished(total.get())], point)
                stores.append(Store(stage.outputs[0], stage.offset.substitute(point), result))
            thread.store(stores)

    def _start(self, thread: Thread, batch: Index, row: Index) -> Node:
        if not self.starts:
            return _start(thread, self.stage, self.keys, batch, row)
        return thread.compute([expr.load(self.starts, batch * (self.stage.row.extent + 1) + row)])[
            0
        ]


def steps(stage: ScatterReduce, threads: int) -> list[Step]:
    batches, rows, columns, terms = (
        axis.extent for axis in (stage.batch, stage.row, stage.column, stage.term)
    )
    made: list[Step] = []

    def launch(rule: Rank | Starts | Chunks, reads: Sequence[Buffer], writes: Buffer) -> None:
        made.append(Step((SortStep(tuple(reads), (writes,)),), rule))

    keys, run, is_last = None, 1, False
    while keys is None or not is_last:
        # The last launch merges however many runs there are.
        is_last = 2 * _WAYS * run >= ample(terms)
        ways = ceil_div(terms, run) if is_last else _WAYS
        source, keys = keys, Buffer("int64", stage.lists * terms)
        launch(Rank(stage, threads, source, keys, run, ways), [source or stage.position.attr], keys)
        run *= _WAYS

    narrowest = min(buffer.itemsize for buffer in (*stage.outputs, *stage.inputs))
    width = common_factor(PACKET_BYTES // max(narrowest, 2), columns)
    starts = chunks = None
    if hint(batches * columns) > hint(stage.lists) * width:  # Several threads need each start.
        starts = Buffer("int64", stage.lists * (rows + 1))
        launch(Starts(stage, threads, keys, starts), [keys], starts)
    if ample(terms) > 4 * _CHUNK:
        dtype = stage.accumulator.dtypes[0]
        chunks = Buffer(dtype, batches * _chunk_count(stage) * columns)
        launch(Chunks(stage, threads, keys, width, chunks), [keys, *stage.inputs], chunks)
    return [*made, Step((stage,), Rows(stage, threads, keys, width, starts, chunks))]


def _chunk_count(stage: ScatterReduce) -> int:
    return ceil_div(stage.term.extent, _CHUNK)


def _start(thread: Thread, stage: ScatterReduce, keys: Buffer, batch: Index, row: Index) -> Node:
    terms = stage.term.extent
    return _search(thread, keys, batch * terms, _int(terms), _int(row * terms))


def _search(thread: Thread, keys: Buffer, start: Index, length: Node, key: Node) -> Node:
    """How many of a sorted run's keys are smaller. The run is not empty."""
    (key,) = thread.compute([key])
    low, high, again = (Variable(thread, value) for value in (_int(0), length, expr.TRUE))
    with thread.repeat(again):
        first, end = low.get(), high.get()
        middle = (first + end) >> 1
        is_smaller = expr.load(keys, start, shift=middle) < key
        first, end = (
            expr.select(is_smaller, middle + 1, first),
            expr.select(is_smaller, end, middle),
        )
        low.set(first)
        high.set(end)
        again.set(first < end)
    return low.get()


def _int(value: Index | int) -> Node:
    return expr.index_value(value if isinstance(value, Index) else Index((), value))


def _as_index(thread: Thread, value: Node, extent: int) -> Index:
    """An integer that is computed at run time, and lies in `range(extent)`."""
    axis = thread.axis(extent)
    thread.known[axis] = thread.tir(value)
    return Index.of(axis)
