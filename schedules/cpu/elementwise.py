"""The rule for a nest that reduces nothing."""

import math
from dataclasses import dataclass
from typing import ClassVar

from te_ops._ir.index import Axis
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import Size, are_constant, count, hint
from te_ops.schedules.cpu import nest_rule
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.nest_rule import pieces
from te_ops.schedules.cpu.prefetch import prefetch
from te_ops.schedules.cpu.tiles import Tile

# The elements of a row that are done at a time when another array is read across it. Their cache
# lines are then still there for the next rows.
_TRANSPOSE_RUN = 128


@dataclass(frozen=True)
class Elementwise:
    """A row is cut into pieces of `run` tiles, and each task takes `share` pieces."""

    CHOICES: ClassVar = ("vectors", "together", "jam", "prefetch", "bypass", "parallel", "tasks")

    nest: Nest
    tile: Tile
    run: int
    share: int
    policy: CachePolicy
    interleave: int

    @staticmethod
    def default(
        nest: Nest, machine: Machine, config: Config, policy: CachePolicy, *, parallel: bool
    ) -> "Elementwise":
        tile = nest_rule.tile_for(nest, machine, config)
        tasks = nest_rule.task_count(nest, config) if parallel else 1
        rows = math.prod(axis.extent for axis in tile.outer(nest))
        run, longest = pieces(tile.count, pieces(tasks, rows)), nest.size_hint // hint(tasks)
        if isinstance(nest.size, Size) and hint(rows) >= config.tasks:
            run = tile.count  # Whole rows save a division for each.
        if _transposed_axes(nest, tile):
            run, longest = count(run, pieces(_TRANSPOSE_RUN, tile.size)), 0
        share = 1 if rows == 1 else pieces(rows * pieces(tile.count, run), tasks)
        return Elementwise(nest, tile, run, share, policy.resolved(nest, longest), config.together)

    @property
    def tasks(self) -> int:
        rows = math.prod(axis.extent for axis in self.tile.outer(self.nest))
        return pieces(rows * pieces(self.tile.count, self.run), self.share)

    def describe(self) -> str:
        return f"elementwise, {self.tile.describe()}{self.policy.describe()}"

    def emit(self, builder: Builder) -> None:
        nest, tile = self.nest, self.tile
        across = _transposed_axes(nest, tile)
        outer = [axis for axis in tile.outer(nest) if axis not in across]
        runs = pieces(tile.count, self.run)
        extents = [*(axis.extent for axis in outer), runs, *(axis.extent for axis in across)]
        with builder.tasks(self.tasks, nest_rule.work(nest)) as task:
            emitter = nest_rule.TileEmitter(builder, nest, tile, self.policy, self.interleave)
            if not are_constant(tile.axis.extent) and (outer or across):
                emitter.prepare({})  # Rows may be too short to repay even this.
            with builder.walk(task * self.share, self.share, extents) as position:
                run = position.pop(len(outer))
                origin = dict(zip(outer + across, position, strict=True))
                emitter.prepare(origin)
                for number, tail in tile.loop(builder, run * self.run, self.run):
                    vectors = tile.vectors(origin, number, tail)
                    prefetch(builder, nest, vectors, self.policy)
                    emitter.run(vectors, is_tail=tail is not None)
            emitter.close()


def _transposed_axes(nest: Nest, tile: Tile) -> list[Axis]:
    """The axes outside the tile along which some array is contiguous."""
    strides = [offset for _, offset in nest.streams]
    return [axis for axis in tile.outer(nest) if any(s.coefficient(axis) == 1 for s in strides)]
