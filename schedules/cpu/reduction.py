"""The rule for a nest with reductions, and any elementwise results that share its pass.

Every pattern gets the same loops, and they follow memory order:

    for each task:                  a block of rows of results, and one split of their terms
        for each run in the split:  a few iterations, accumulated in the reduction's own dtype
            for each iteration of the run, and each row of the block, the faster one inside:
                accumulate one tile
            add the run to the totals
        store the totals

With several splits, each stores partial results, and a small second nest combines them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tvm import tirx

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Write
from te_ops._symbolic.size import are_constant, ceil_div, count, hint
from te_ops.schedules.builder import digits, integer
from te_ops.schedules.cpu import nest_rule
from te_ops.schedules.cpu.accumulator import Accumulator, Slots
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.elementwise import Elementwise
from te_ops.schedules.cpu.machine import CORES, PARTIAL_SHARE, Machine
from te_ops.schedules.cpu.nest_rule import TileEmitter, pieces
from te_ops.schedules.cpu.prefetch import Span, prefetch
from te_ops.schedules.cpu.tiles import Tile

# A float32 result passes through at most two runs and about ten other roundings, which keeps a
# sum within 5e-6 of the sum of its terms' sizes.
_MAX_RUN = 32
# A block's accumulators should stay in the first-level cache.
_RUNNING_BYTES = 16 << 10
# A block that is cut down to make more tasks still reads this many neighbouring elements.
_MIN_BLOCK_POINTS = 64
_SPLIT = -2

#: The axes' values, the place in a group, and the piece of the short tile if it is that one.
_Place = tuple[dict[Axis, Index], Index, Index | None]


@dataclass(frozen=True)
class _Loops:
    """Some of the loops around a tile, slowest first. The tile's own axis counts in tiles."""

    tile: Tile
    axes: list[Axis]

    @staticmethod
    def kept_and_reduced(nest: Nest, tile: Tile) -> tuple["_Loops", "_Loops"]:
        axes = tile.outer(nest) + ([tile.axis] if tile.count != 1 else [])
        kept = [axis for axis in axes if axis not in nest.reduced]
        return _Loops(tile, kept), _Loops(tile, [axis for axis in axes if axis not in kept])

    def extents(self, group: int = 1) -> list[int]:
        """The trip counts, when the fastest loop goes `group` at a time."""
        counts = [self.tile.count if axis == self.tile.axis else axis.extent for axis in self.axes]
        return [*counts[:-1], ceil_div(counts[-1], group)] if counts else [1]

    def groups(self, group: int) -> int:
        return math.prod(self.extents(group))

    def runs_together(self, run: int) -> int:
        """How many runs are added up as one, where a run-time extent leaves each of them short."""
        iterations = self.extents()[-1]
        if len(self.axes) == 1 or are_constant(iterations):
            return 1
        if self.axes[-1] == self.tile.axis and not self.tile.masked:
            iterations += self.tile.step // self.tile.tail_step - 1  # Each piece is an addition.
        return count(run // count(iterations))

    def outside(self, other: "_Loops") -> list[Axis]:
        """Those of these loops that are slower than the other's fastest."""
        return [axis for axis in self.axes if other.axes and axis < other.axes[-1]]

    def group(self, builder: Builder, number: Index, size: int) -> Iterator[_Place]:
        """Loop over one group. Yields once for each copy of the body."""
        *outer, last = digits(number, self.extents(size))
        first = last * size
        if self.tile.axis in self.axes[-1:]:
            for tile, tail in self.tile.loop(builder, first, size):
                yield dict(zip(self.axes, [*outer, tile], strict=True)), tile - first, tail
        else:
            with builder.loop(size, limit=Index((), self.extents()[-1]) - first) as i:
                yield dict(zip(self.axes, [*outer, first + i], strict=False)), i, None


@dataclass(frozen=True)
class Reduction:
    CHOICES: ClassVar = (*Elementwise.CHOICES, "stretch")

    nest: Nest
    tile: Tile
    run: int
    block: int
    #: The most that `block` can be.
    room: int
    splits: int
    parallel: bool
    policy: CachePolicy
    interleave: int
    #: The terms that unroll-and-jam has left over. The tasks share them as they do the others.
    remainder: Nest | None = None

    @staticmethod
    def default(
        nest: Nest, machine: Machine, config: Config, policy: CachePolicy, *, parallel: bool
    ) -> "Reduction":
        tile = nest_rule.tile_for(nest, machine, config)
        kept, reduced = _Loops.kept_and_reduced(nest, tile)
        accumulators = sum(len(write.values) for write in _reductions(nest))
        iterations, rows = reduced.extents()[-1], kept.extents()[-1]
        run = min(iterations, _MAX_RUN) if are_constant(iterations) else _MAX_RUN
        block = splits = 1

        def groups() -> int:
            return hint(kept.groups(block))

        if reduced.outside(kept):
            # Neighbouring results read neighbouring memory, so take enough of them to stream.
            itemsize = min((buffer.itemsize for buffer, _ in nest.streams), default=4)
            room = _RUNNING_BYTES // (accumulators * len(_slots(nest, tile)) * tile.width * 4)
            enough = config.stretch // (hint(_row_points(kept, reduced)) * itemsize)
            block = max(1, min(room, enough, rows if are_constant(rows) else room))

        room = block
        if parallel:
            wanted = nest_rule.task_count(nest, config)
            runs = ceil_div(reduced.groups(run), reduced.runs_together(run))
            partial_bytes = 4 * accumulators * hint(nest.points(frozenset(nest.kept)))
            affordable = nest.traffic * PARTIAL_SHARE / partial_bytes
            most_splits = _even(hint(runs), max(1, min(hint(runs), int(affordable))))
            while block > 1 and groups() * most_splits < min(hint(wanted), CORES):
                block = math.ceil(block / 2)
            if groups() < CORES:
                splits = _even(hint(runs), min(most_splits, pieces(hint(wanted), groups())))
            # The same limits, at the extents of each call. A split may then have no terms.
            terms, most = nest.points(nest.reduced), 1
            if is_split := splits > 1 and not are_constant(nest.size):
                most = count(runs, count(terms // math.ceil(hint(terms) / affordable)))
            if room > 1 and not are_constant(rows):
                blocks = pieces(count(wanted, CORES), math.prod(kept.extents()[:-1]) * most)
                shortest = ceil_div(_MIN_BLOCK_POINTS, hint(_row_points(kept, reduced)))
                block = count(pieces(rows, count(blocks, pieces(rows, shortest))), room)
            if is_split:
                splits = count(pieces(wanted, kept.groups(block)), most)
        elif not are_constant(rows):
            block = count(rows, room)
        if are_constant(rows):
            room = block = _even(rows, block)
        longest = nest.size_hint // (hint(splits) * groups())
        if hops := _hops(kept, reduced, block):
            longest = hint(block) * hint(_row_points(kept, reduced))
        policy = policy.resolved(nest, longest, hops=hops)
        return Reduction(nest, tile, run, block, room, splits, parallel, policy, config.together)

    @property
    def split_axis(self) -> Axis:
        """The axis that counts the splits of a split reduction."""
        return Axis(_SPLIT, self.splits)

    @property
    def tasks(self) -> int:
        kept, _ = _Loops.kept_and_reduced(self.nest, self.tile)
        return self.splits * kept.groups(self.block) if self.parallel else 1

    def describe(self) -> str:
        split = f", split {hint(self.splits)} ways" if hint(self.splits) > 1 else ""
        return (
            f"{_pattern(self.nest)} reduction, {self.tile.describe()}, "
            f"runs of {self.run}, blocks of {hint(self.block)}{split}{self.policy.describe()}"
        )

    def emit(self, builder: Builder) -> None:
        kept, _ = _Loops.kept_and_reduced(self.nest, self.tile)
        extents = [self.splits, kept.groups(self.block)]
        work = nest_rule.work(self.nest)
        with builder.tasks(math.prod(extents), work, parallel=self.parallel) as task:
            _Task(builder, self, *digits(task, extents)).emit()


class _Task:
    """Emits one task: one block of results, and one split of their terms."""

    def __init__(self, builder: Builder, rule: Reduction, split: Index, block: Index) -> None:
        self._builder, self._rule, self._split, self._block = builder, rule, split, block
        self._kept, self._reduced = _Loops.kept_and_reduced(rule.nest, rule.tile)
        self._runs = self._reduced.groups(rule.run)
        self._together = self._reduced.runs_together(rule.run)

    def emit(self) -> None:
        builder, rule, slots = self._builder, self._rule, _slots(self._rule.nest, self._rule.tile)
        parts = [self, self._remainder(rule.remainder)] if rule.remainder else [self]
        runs = sum(part._runs for part in parts)
        share = pieces(runs, rule.splits)
        accumulators = [
            Accumulator(builder, write, slots, rule.block, rule.room, share)
            for write in _reductions(rule.nest)
        ]
        emitters = [part._emitter() for part in parts]
        first = self._split * share
        remaining = Index((), runs) - first
        pending = builder.bind(integer(0)) if self._together != 1 else None
        with builder.loop(share, limit=remaining) as i:
            run = first + i
            if len(parts) == 1:
                self._add_run(run, emitters[0], accumulators)
            else:
                with builder.when(run * -1 + (self._runs - 1)):
                    self._add_run(run, emitters[0], accumulators)
                with builder.when(run - self._runs):
                    parts[1]._add_run(run - self._runs, emitters[1], accumulators)
            with builder.when(self._ends_a_sum(i, share, remaining, pending)):
                for accumulator in accumulators:
                    accumulator.finish_run()
        emitters[0].close()
        for origin, row, tail in self._rows():
            origin[rule.split_axis] = self._split
            vectors = rule.tile.vectors(origin, origin.get(rule.tile.axis, Index()), tail)
            for accumulator in accumulators:
                accumulator.store(row, vectors)

    def _remainder(self, nest: Nest) -> "_Task":
        """The same task on the terms that unroll-and-jam has left over, in less code."""
        rule = self._rule
        tile = replace(rule.tile, axis=nest.axes[rule.nest.axes.index(rule.tile.axis)])
        if tile.axis != rule.tile.axis:
            tile = replace(tile, step=tile.tail_step)
        tile = nest_rule.masked(tile, nest, self._builder.machine)
        policy = CachePolicy(prefetch=0, nontemporal=frozenset())
        rule = replace(rule, nest=nest, tile=tile, policy=policy)
        return _Task(self._builder, rule, self._split, self._block)

    def _emitter(self) -> TileEmitter:
        rule = self._rule
        emitter = TileEmitter(self._builder, rule.nest, rule.tile, rule.policy, rule.interleave)
        emitter.prepare({})
        return emitter

    def _add_run(self, run: Index, emitter: TileEmitter, sums: Sequence[Accumulator]) -> None:
        rule = self._rule
        for origin, row, tail in self._tiles(run):
            tile = rule.tile.vectors(origin, origin.get(rule.tile.axis, Index()), tail)
            prefetch(self._builder, rule.nest, tile, rule.policy, self._span(origin, row))
            vectors = emitter.run(tile, is_tail=tail is not None)
            for accumulator, write in zip(sums, _reductions(rule.nest), strict=True):
                accumulator.add(row, [accumulator.terms(write, vector) for vector in vectors])

    def _ends_a_sum(self, i: Index, share: int, remaining: Index, pending: Any) -> Index:
        """At least 0 if the running values join the totals after the task's i-th run.

        `pending` counts the runs since they last did.
        """
        builder, together = self._builder, self._together
        if together == 1:
            return Index()
        is_full = tirx.EQ(tirx.Add(pending, integer(1)), builder.size(together))
        last = tirx.Min(builder.size(share), builder.index(remaining))
        ends = builder.bind(tirx.Or(is_full, tirx.EQ(builder.index(i + 1), last)))
        builder.rebind(pending, tirx.Select(ends, integer(0), tirx.Add(pending, integer(1))))
        return builder.define(builder.new_axis(2), tirx.Cast("int64", ends)) - 1

    def _rows(self) -> Iterator[_Place]:
        return self._kept.group(self._builder, self._block, self._rule.block)

    def _tiles(self, run: Index) -> Iterator[_Place]:
        def iterations() -> Iterator[_Place]:
            return self._reduced.group(self._builder, run, self._rule.run)

        if self._reduced.outside(self._kept) == self._reduced.axes:
            for term, _, _ in iterations():
                yield from ((term | at, row, tail) for at, row, tail in self._rows())
        else:
            for at, row, _ in self._rows():
                yield from ((term | at, row, tail) for term, _, tail in iterations())

    def _span(self, origin: dict[Axis, Index], row: Index) -> Span | None:
        if not _hops(self._kept, self._reduced, self._rule.block):
            return None
        points, tile = _row_points(self._kept, self._reduced), self._rule.tile
        place = row * points
        if tile.axis in self._reduced.axes:
            place += origin[tile.axis] * tile.size
        return Span(self._rule.block * points, place, self._reduced.outside(self._kept)[-1])


def _hops(kept: _Loops, reduced: _Loops, block: int) -> bool:
    """Whether a task skips other tasks' results between one term of its own and the next."""
    if not (outside := reduced.outside(kept)):
        return False
    counts = zip(kept.axes, kept.extents(block), strict=True)
    return any(axis > outside[-1] and hint(n) > 1 for axis, n in counts)


def _row_points(kept: _Loops, reduced: _Loops) -> int:
    """The points between one row of a block and the next."""
    tile = kept.tile
    if kept.axes[-1] == tile.axis:
        return tile.size
    inside = [axis for axis in reduced.axes if axis > kept.axes[-1]]
    return math.prod(axis.extent for axis in {*inside, *tile.axes})


def _reductions(nest: Nest) -> list[Write]:
    return [write for write in nest.writes if write.reducer]


def _even(total: int, size: int) -> int:
    """The least size that splits the total into no more pieces."""
    return math.ceil(total / math.ceil(total / size))


def _slots(nest: Nest, tile: Tile) -> Slots:
    return Slots(tile.vectors({}, Index()), nest.reduced)


def _pattern(nest: Nest) -> str:
    if not nest.kept:
        return "full"
    if nest.axes[-1] not in nest.reduced:
        return "outer"
    return "inner" if min(nest.reduced) > max(nest.kept) else "inner and outer"
