"""What the elementwise and reduction rules share: the cost model, and the code for a tile."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from te_ops._fusion.reasons import in_bytes
from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Write
from te_ops._symbolic.assumptions import may_specialise
from te_ops._symbolic.size import Size, are_constant, ceil_div, count, fix, hint, maximum
from te_ops.schedules.cpu import branches, transposes
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy, dense_axes
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CACHE_LINE, HINT_RANGE, PARALLEL_BYTES, Machine
from te_ops.schedules.cpu.nontemporal import NontemporalWriter
from te_ops.schedules.cpu.tiles import Lanes, Tile, count_points
from te_ops.schedules.cpu.vectors import Vector

_TASK_BYTES = 32 << 10
_LIGHT_NODES, _HEAVY_NODES = 20, 64
_SMALL_NEST, _LARGE_NEST = 4096, 1 << 18
_SMALL_TABLE = 1 << 14
_SHORT_ROW = 32


def cost(nest: Nest) -> int:
    """An estimate of the nest's time, in bytes: its traffic, plus an equivalent for arithmetic."""
    size = nest.size_hint
    # A load that skips along an array pays for the rest of each cache line too.
    skipped = sum(
        min(CACHE_LINE, hint(buffer.nbytes) // max(size, 1)) - buffer.itemsize
        for buffer, offset in nest.streams
        if nest.axes and abs(hint(offset.coefficient(nest.axes[-1]))) > 1
    )
    return nest.traffic + size * max(skipped, 0) + size * len(nest.nodes) // 4


def work(nest: Nest) -> int:
    """Its cost at the extents of each call, roughly."""
    if not isinstance(nest.size, Size):
        return cost(nest)
    return nest.size * ceil_div(cost(nest), max(nest.size_hint, 1))


def may_need_threads(work: int) -> bool:
    return hint(work) * (HINT_RANGE if isinstance(work, Size) else 1) >= PARALLEL_BYTES


def why_serial(nest: Nest, config: Config) -> str | None:
    """Why the nest should run on one thread; None if it should run on several."""
    if config.parallel is not None:
        return None if config.parallel else "the configuration has parallel=False"
    if may_need_threads(work(nest)):
        return None
    return (
        f"its work is like moving {in_bytes(cost(nest))},"
        f" and waking threads pays from {in_bytes(PARALLEL_BYTES)}"
    )


def task_count(nest: Nest, config: Config) -> int:
    if isinstance(nest.size, Size):
        points = max(1, _TASK_BYTES * nest.size_hint // cost(nest))
        return count(nest.size // points, config.tasks)
    return min(config.tasks, max(2, cost(nest) // _TASK_BYTES))


def pieces(total: int, size: int) -> int:
    """How many pieces of a size cover the total; or, the size at which so many pieces do."""
    if total == size or total == 1:
        return 1
    return total if size == 1 else count(ceil_div(total, size))


def fix_short_rows(nest: Nest) -> None:
    """Specialise a large call whose rows would leave many lanes idle, since fixed ones are joined.

    Any other call gets a kernel on the condition that it is not such.
    """
    if len(nest.axes) < 2 or are_constant(row := nest.axes[-1].extent) or not may_specialise():
        return
    if maximum(row - _SHORT_ROW, _LARGE_NEST - nest.size) < 0:
        fix(row, "short rows fill vectors only if their length is known")


def tile_for(nest: Nest, machine: Machine, config: Config) -> Tile:
    """A tile with vectors enough to hide latency, and few enough to compile quickly."""
    if square := transposes.tile_for(nest, machine.lanes):
        return square
    if nest.size_hint < _SMALL_NEST and _has_run_time_stride(nest):
        # A gather is as slow as scalar code, and takes many times as long to compile.
        return Tile(nest.axes[-1], 1, (), 1)
    vectors, row_vectors = _vectors(nest, machine, config)
    tile = Tile.of(nest, machine.lanes, vectors, row_vectors=row_vectors)
    if nest.reduced and tile.axis not in nest.reduced and isinstance(tile.axis.extent, Size):
        # Each vector has accumulators of its own, so a tail would cost as much as a whole tile.
        tile = Tile.of(nest, machine.lanes, config.vectors or 1, row_vectors=0)
        return masked(tile, nest, machine) if nest.size_hint < _SMALL_NEST else tile
    row = hint(tile.axis.extent) * (tile.size // tile.step)
    is_small = nest.size_hint < _SMALL_NEST
    if are_constant(tile.axis.extent) or (row > tile.size and not is_small):
        return tile
    # The row is likely shorter than that tile, and would all be tail.
    if row >= 2 * machine.lanes and not is_small:
        return Tile.of(nest, machine.lanes, max(2, row // machine.lanes // 2), row_vectors=0)
    vectors = min(vectors, ceil_div(row, machine.lanes))
    return masked(Tile.of(nest, machine.lanes, vectors, row_vectors=0), nest, machine)


def _has_run_time_stride(nest: Nest) -> bool:
    strides = (load.index.coefficient(axis) for load in nest.loads for axis in nest.axes[-1:])
    return not are_constant(*strides)


def _vectors(nest: Nest, machine: Machine, config: Config) -> tuple[int, int]:
    """The vectors in a tile, and in the longest row that is not cut."""
    if config.vectors:
        return config.vectors, config.vectors + 1
    # Each lane of a gather by a run-time stride takes a register for its offset.
    if nest.size_hint < _SMALL_NEST or _has_run_time_stride(nest):
        return 1, 4
    # A sine is hundreds of instructions for each vector, which a small table does not repay.
    if nest.size_hint < _SMALL_TABLE and any(node.op in ("sin", "cos") for node in nest.nodes):
        return 1, 1
    if len(nest.nodes) > _HEAVY_NODES:
        return 2, 4
    itemsize = min((buffer.itemsize for buffer, _ in nest.streams), default=4)
    is_short = 4 * machine.lanes * itemsize < 2 * CACHE_LINE and len(nest.nodes) <= _LIGHT_NODES
    return 8 if is_short else 4, 8


def masked(tile: Tile, nest: Nest, machine: Machine) -> Tile:
    """The tile with one body for whole and short tiles alike, if masks make that cheap.

    It compiles faster, but takes a fifth longer over a long row.
    """
    if not machine.masks or are_constant(tile.axis.extent % tile.step):
        return tile
    accesses = [load.index for load in nest.loads if tile.axis in load.axes]
    accesses += [write.offset for write in nest.writes if not write.reducer]
    return replace(tile, masked=all(tile.axis in dense_axes(nest, at) for at in accesses))


class TileEmitter:
    """Emits one task's loads, arithmetic and stores for each tile. The caller accumulates."""

    def __init__(
        self, builder: Builder, nest: Nest, tile: Tile, policy: CachePolicy, interleave: int
    ) -> None:
        self._builder, self._nest, self._tile, self._interleave = builder, nest, tile, interleave
        self._plain = [write for write in nest.writes if not write.reducer]
        room = len(tile.vectors({}, Index())) * tile.width
        self._writers = {
            write: NontemporalWriter(builder, write.buffers[0], room, policy.excess, nest.reads)
            for write in self._plain
            if write.buffers[0] in policy.nontemporal
            and tile.axis in dense_axes(nest, write.offset)
        }
        self._shared: Vector | None = None
        self._prepared: list[Vector] = []

    def prepare(self, origin: Mapping[Axis, Index]) -> None:
        """Compute the loop invariants: the values that are the same in every tile at this origin.

        LLVM cannot hoist their loads out of the loops, since the arrays may overlap. A later call,
        inside further loops, builds on this one.
        """

        def fixed_despite(moving: set[Axis]) -> list[Node]:
            nodes = expr.walk(self._nest.values, enter=lambda node: bool(node.axes & moving))
            return [node for node in nodes if not node.axes & moving]

        moving = set(self._nest.axes) - origin.keys()
        tile = self._tile.vectors(origin, Index())
        if not self._shared:
            self._shared = Vector(self._builder, tile[0], branches.find(self._lowered(), tile[0]))
        shared = self._shared = self._shared.moved_to(tile[0])
        shared.compute(fixed_despite(moving))
        self._prepared = [shared.moved_to(lanes) for lanes in tile]
        for vector in self._prepared:
            vector.compute(fixed_despite(moving - set(self._tile.inner)))

    def run(self, tile: Sequence[Lanes], *, is_tail: bool) -> list[Vector]:
        """Store a tile's elementwise results. The vectors then hold the terms of its reductions."""
        vectors = list(map(Vector.moved_to, self._prepared, tile))
        for node in expr.walk(self._lowered()) if self._tile.is_square else ():
            if transposes.is_transposed(node, *self._tile.axes):
                registers = transposes.load(self._builder, node, tile)
                for vector, register in zip(vectors, registers, strict=True):
                    vector.give(node, register)
        direct = {
            write: start
            for write, writer in self._writers.items()
            if writer.fills_lines(start := write.offset.substitute(tile[0].origin), tile)
        }
        with contextlib.ExitStack() as stack:
            others = (write for write in self._plain if write not in direct)
            targets = [self._target(write, tile, stack, is_tail) for write in others]
            for first in range(0, len(vectors), self._interleave):
                group = vectors[first : first + self._interleave]
                Vector.compute_interleaved(group, self._lowered())
                for vector in group:
                    vector.assign(targets)
        for write, start in direct.items():
            result = expr.cast(write.values[0], write.buffers[0].dtype)
            self._writers[write].write_lines(start, [v.tir_to_store(result) for v in vectors])
        return vectors

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _target(
        self, write: Write, tile: Sequence[Lanes], stack: contextlib.ExitStack, is_tail: bool
    ) -> tuple[Buffer, Index, Node]:
        # A run-time tail at the very end of a contiguous run is not worth the code.
        ends_run = is_tail and dense_axes(self._nest, write.offset)[:1] == (self._tile.axis,)
        if write not in self._writers or (ends_run and isinstance(self._tile.axis.extent, Size)):
            return write.buffers[0], write.offset, write.values[0]
        start = write.offset.substitute(tile[0].origin)
        staged = self._writers[write].staged(start, count_points(tile), tile[0].left)
        window = stack.enter_context(staged)
        return window, write.offset - start, write.values[0]

    def _lowered(self) -> list[Node]:
        arithmetic = self._builder.arithmetic
        terms = [value for write in self._nest.writes if write.reducer for value in write.values]
        results = [expr.cast(write.values[0], write.buffers[0].dtype) for write in self._plain]
        return [*map(arithmetic.value, terms), *map(arithmetic.stored, results)]
