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
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest
from te_ops.schedules.builder import digits
from te_ops.schedules.cpu import nest_rule
from te_ops.schedules.cpu.accumulator import Accumulator, Slots
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.elementwise import Elementwise
from te_ops.schedules.cpu.machine import CORES, PARTIAL_SHARE, Machine
from te_ops.schedules.cpu.prefetch import Span, prefetch
from te_ops.schedules.cpu.tiles import Tile

# A float32 result passes through at most two runs and about ten other roundings, which keeps a
# sum within 5e-6 of the sum of its terms' sizes.
_MAX_RUN = 32
# A block's accumulators should stay in the first-level cache.
_RUNNING_BYTES = 16 << 10
_SPLIT = -2


@dataclass(frozen=True)
class _Loops:
    """Some of the loops around a tile, slowest first. The tile's own axis counts in tiles."""

    tile: Tile
    axes: list[Axis]

    @staticmethod
    def kept_and_reduced(nest: Nest, tile: Tile) -> tuple["_Loops", "_Loops"]:
        axes = tile.outer(nest) + ([tile.axis] if tile.count > 1 else [])
        kept = [axis for axis in axes if axis not in nest.reduced]
        return _Loops(tile, kept), _Loops(tile, [axis for axis in axes if axis not in kept])

    def extents(self, group: int = 1) -> list[int]:
        """The trip counts, when the fastest loop goes `group` at a time."""
        counts = [self.tile.count if axis == self.tile.axis else axis.extent for axis in self.axes]
        return [*counts[:-1], math.ceil(counts[-1] / group)] if counts else [1]

    def groups(self, group: int) -> int:
        return math.prod(self.extents(group))

    def outside(self, other: "_Loops") -> list[Axis]:
        """Those of these loops that are slower than the other's fastest."""
        return [axis for axis in self.axes if other.axes and axis < other.axes[-1]]

    def group(
        self, builder: Builder, number: Index, size: int
    ) -> Iterator[tuple[dict[Axis, Index], Index, bool]]:
        """Loop over one group. Yields the axes' values, the place in the group, and whether the
        tile is the short one, once for each copy of the body."""
        *outer, last = digits(number, self.extents(size))
        first = last * size
        if self.tile.axis in self.axes[-1:]:
            for tile, short in self.tile.loop(builder, first, size):
                yield dict(zip(self.axes, [*outer, tile], strict=True)), tile - first, short
        else:
            with builder.loop(size, limit=Index((), self.extents()[-1]) - first) as i:
                yield dict(zip(self.axes, [*outer, first + i], strict=False)), i, False


@dataclass(frozen=True)
class Reduction:
    CHOICES: ClassVar = (*Elementwise.CHOICES, "stretch")

    nest: Nest
    tile: Tile
    run: int
    block: int
    splits: int
    parallel: bool
    policy: CachePolicy
    interleave: int

    @staticmethod
    def default(
        nest: Nest, machine: Machine, config: Config, policy: CachePolicy, *, parallel: bool
    ) -> "Reduction":
        tile = nest_rule.tile_for(nest, machine, config)
        kept, reduced = _Loops.kept_and_reduced(nest, tile)
        accumulators = sum(len(write.values) for write in nest.writes if write.reducer)
        run, block, splits = min(reduced.extents()[-1], _MAX_RUN), 1, 1

        if reduced.outside(kept):
            # Neighbouring results read neighbouring memory, so take enough of them to stream.
            itemsize = min((buffer.itemsize for buffer, _ in nest.streams), default=4)
            room = _RUNNING_BYTES // (accumulators * len(_slots(nest, tile)) * tile.width * 4)
            enough = config.stretch // (_row_points(kept, reduced) * itemsize)
            block = max(1, min(kept.extents()[-1], room, enough))

        if parallel:
            wanted = nest_rule.task_count(nest, config)
            partial_bytes = 4 * accumulators * nest.points(frozenset(nest.kept))
            runs = reduced.groups(run)
            most_splits = max(1, min(runs, int(nest.traffic * PARTIAL_SHARE / partial_bytes)))
            most_splits = _even(runs, most_splits)
            while block > 1 and kept.groups(block) * most_splits < min(wanted, CORES):
                block = math.ceil(block / 2)
            if kept.groups(block) < CORES:
                splits = _even(runs, min(most_splits, math.ceil(wanted / kept.groups(block))))
        block = _even(kept.extents()[-1], block)
        longest = nest.size // (splits * kept.groups(block))
        if reduced.outside(kept) and kept.groups(block) > 1:
            longest = block * _row_points(kept, reduced)
        policy = policy.resolved(nest, longest)
        return Reduction(nest, tile, run, block, splits, parallel, policy, config.together)

    @property
    def split_axis(self) -> Axis:
        """The axis that counts the splits of a split reduction."""
        return Axis(_SPLIT, self.splits)

    @property
    def tasks(self) -> int:
        kept, _ = _Loops.kept_and_reduced(self.nest, self.tile)
        return self.splits * kept.groups(self.block) if self.parallel else 1

    def describe(self) -> str:
        split = f", split {self.splits} ways" if self.splits > 1 else ""
        return (
            f"{_pattern(self.nest)} reduction, {self.tile.describe()}, "
            f"runs of {self.run}, blocks of {self.block}{split}{self.policy.describe()}"
        )

    def emit(self, builder: Builder) -> None:
        kept, _ = _Loops.kept_and_reduced(self.nest, self.tile)
        extents = [self.splits, kept.groups(self.block)]
        with builder.loop(math.prod(extents), parallel=self.parallel) as task:
            _Task(builder, self, *digits(task, extents)).emit()


class _Task:
    """Emits one task: one block of results, and one split of their terms."""

    def __init__(self, builder: Builder, rule: Reduction, split: Index, block: Index) -> None:
        self._builder, self._rule, self._split, self._block = builder, rule, split, block
        self._kept, self._reduced = _Loops.kept_and_reduced(rule.nest, rule.tile)
        self._runs = math.ceil(self._reduced.groups(rule.run) / rule.splits)
        slots = _slots(rule.nest, rule.tile)
        self._accumulators = [
            Accumulator(builder, write, slots, rule.block, several_runs=self._runs > 1)
            for write in rule.nest.writes
            if write.reducer
        ]
        self._emitter = nest_rule.TileEmitter(
            builder, rule.nest, rule.tile, rule.policy, rule.interleave
        )
        self._emitter.prepare({})

    def emit(self) -> None:
        rule, first_run = self._rule, self._split * self._runs
        remaining = Index((), self._reduced.groups(rule.run)) - first_run
        with self._builder.loop(self._runs, limit=remaining) as i:
            for origin, row, short in self._tiles(first_run + i):
                self._accumulate(origin, row, short=short)
            for accumulator in self._accumulators:
                accumulator.finish_run()
        self._emitter.close()
        for origin, row, short in self._rows():
            origin[rule.split_axis] = self._split
            tile = rule.tile.vectors(origin, origin.get(rule.tile.axis, Index()), short=short)
            for accumulator in self._accumulators:
                accumulator.store(row, tile)

    def _rows(self) -> Iterator[tuple[dict[Axis, Index], Index, bool]]:
        return self._kept.group(self._builder, self._block, self._rule.block)

    def _tiles(self, run: Index) -> Iterator[tuple[dict[Axis, Index], Index, bool]]:
        def iterations() -> Iterator[tuple[dict[Axis, Index], Index, bool]]:
            return self._reduced.group(self._builder, run, self._rule.run)

        if self._reduced.outside(self._kept) == self._reduced.axes:
            for term, _, _ in iterations():
                yield from ((term | at, row, short) for at, row, short in self._rows())
        else:
            for at, row, _ in self._rows():
                yield from ((term | at, row, short) for term, _, short in iterations())

    def _accumulate(self, origin: dict[Axis, Index], row: Index, *, short: bool) -> None:
        rule = self._rule
        tile = rule.tile.vectors(origin, origin.get(rule.tile.axis, Index()), short=short)
        prefetch(self._builder, rule.nest, tile, rule.policy, self._span(origin, row))
        vectors = self._emitter.run(tile)
        for accumulator in self._accumulators:
            accumulator.add(row, list(map(accumulator.terms, vectors)))

    def _span(self, origin: dict[Axis, Index], row: Index) -> Span | None:
        outside = self._reduced.outside(self._kept)
        if not outside or self._kept.groups(self._rule.block) == 1:
            return None
        points, tile = _row_points(self._kept, self._reduced), self._rule.tile
        place = row * points
        if tile.axis in self._reduced.axes:
            place += origin[tile.axis] * tile.size
        return Span(self._rule.block * points, place, outside[-1])


def _row_points(kept: _Loops, reduced: _Loops) -> int:
    """The points between one row of a block and the next."""
    tile = kept.tile
    if kept.axes[-1] == tile.axis:
        return tile.size
    inside = [axis for axis in reduced.axes if axis > kept.axes[-1]]
    return math.prod(axis.extent for axis in {*inside, *tile.axes})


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
