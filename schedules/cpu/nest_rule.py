"""What the elementwise and reduction rules share: the cost model, and the code for a tile."""

import contextlib
from collections.abc import Mapping, Sequence

from te_ops._fusion.reasons import in_bytes
from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Write
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy, dense_axes
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CACHE_LINE, PARALLEL_BYTES, Machine
from te_ops.schedules.cpu.nontemporal import NontemporalWriter
from te_ops.schedules.cpu.tiles import Lanes, Tile
from te_ops.schedules.cpu.vectors import Vector

_TASK_BYTES = 32 << 10
_LIGHT_NODES, _HEAVY_NODES = 20, 64


def cost(nest: Nest) -> int:
    """An estimate of the nest's time, in bytes: its traffic, plus an equivalent for arithmetic."""
    # A load that skips along an array pays for the rest of each cache line too.
    skipped = sum(
        min(CACHE_LINE, buffer.nbytes // max(nest.size, 1)) - buffer.itemsize
        for buffer, offset in nest.streams
        if nest.axes and abs(offset.coefficient(nest.axes[-1])) > 1
    )
    return nest.traffic + nest.size * max(skipped, 0) + nest.size * len(nest.nodes) // 4


def why_serial(nest: Nest, config: Config) -> str | None:
    """Why the nest should run on one thread; None if it should run on several."""
    if config.parallel is not None:
        return None if config.parallel else "the configuration has parallel=False"
    if (work := cost(nest)) >= PARALLEL_BYTES:
        return None
    return (
        f"its work is like moving {in_bytes(work)},"
        f" and waking threads pays from {in_bytes(PARALLEL_BYTES)}"
    )


def task_count(nest: Nest, config: Config) -> int:
    return min(config.tasks, max(2, cost(nest) // _TASK_BYTES))


def tile_for(nest: Nest, machine: Machine, config: Config) -> Tile:
    """A tile with vectors enough to hide latency, and few enough to compile quickly."""
    if config.vectors:
        return Tile.of(nest, machine.lanes, config.vectors, row_vectors=config.vectors + 1)
    if nest.size < 4096:
        return Tile.of(nest, machine.lanes, 1, row_vectors=4)
    if len(nest.nodes) > _HEAVY_NODES:
        return Tile.of(nest, machine.lanes, 2, row_vectors=4)
    itemsize = min((buffer.itemsize for buffer, _ in nest.streams), default=4)
    is_short = 4 * machine.lanes * itemsize < 2 * CACHE_LINE and len(nest.nodes) <= _LIGHT_NODES
    return Tile.of(nest, machine.lanes, 8 if is_short else 4, row_vectors=8)


class TileEmitter:
    """Emits one task's loads, arithmetic and stores for each tile. The caller accumulates."""

    def __init__(
        self, builder: Builder, nest: Nest, tile: Tile, policy: CachePolicy, interleave: int
    ) -> None:
        self._builder, self._nest, self._tile, self._interleave = builder, nest, tile, interleave
        self._plain = [write for write in nest.writes if not write.reducer]
        room = len(tile.vectors({}, Index())) * tile.width
        self._writers = {
            write: NontemporalWriter(builder, write.buffers[0], room)
            for write in self._plain
            if write.buffers[0] in policy.nontemporal
            and tile.axis in dense_axes(nest, write.offset)
        }
        self._prepared: list[Vector] = []

    def prepare(self, origin: Mapping[Axis, Index]) -> None:
        """Compute the loop invariants: the values that are the same in every tile at this origin.

        LLVM cannot hoist their loads out of the loops, since the arrays may overlap.
        """

        def fixed_despite(moving: set[Axis]) -> list[Node]:
            nodes = expr.walk(self._nest.values, enter=lambda node: bool(node.axes & moving))
            return [node for node in nodes if not node.axes & moving]

        moving = set(self._nest.axes) - origin.keys()
        tile = self._tile.vectors(origin, Index())
        shared = Vector(self._builder, tile[0])
        shared.compute(fixed_despite(moving))
        self._prepared = [shared.moved_to(lanes) for lanes in tile]
        for vector in self._prepared:
            vector.compute(fixed_despite(moving - set(self._tile.inner)))

    def run(self, tile: Sequence[Lanes]) -> list[Vector]:
        """Store a tile's elementwise results. The vectors then hold the terms of its reductions."""
        vectors = list(map(Vector.moved_to, self._prepared, tile))
        with contextlib.ExitStack() as stack:
            targets = [self._target(write, tile, stack) for write in self._plain]
            for first in range(0, len(vectors), self._interleave):
                group = vectors[first : first + self._interleave]
                Vector.compute_interleaved(group, self._lowered())
                for vector in group:
                    vector.assign(targets)
        return vectors

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _target(
        self, write: Write, tile: Sequence[Lanes], stack: contextlib.ExitStack
    ) -> tuple[Buffer, Index, Node]:
        if write not in self._writers:
            return write.buffers[0], write.offset, write.values[0]
        start = write.offset.substitute(tile[0].origin)
        count = sum(point is not None for lanes in tile for point in lanes.points)
        window = stack.enter_context(self._writers[write].staged(start, count))
        return window, write.offset - start, write.values[0]

    def _lowered(self) -> list[Node]:
        arithmetic = self._builder.arithmetic
        terms = [value for write in self._nest.writes if write.reducer for value in write.values]
        results = [expr.cast(write.values[0], write.buffers[0].dtype) for write in self._plain]
        return [*map(arithmetic.value, terms), *map(arithmetic.stored, results)]
