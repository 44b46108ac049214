"""The rule for a `Scan`.

Along the fastest axis, a vector is scanned in a logarithmic number of shifts, and then combined
with the value carried from the last vector:

    a b c d   ->   a ab bc cd   ->   a ab abc abcd

The same serves where the faster axes are so short that several steps fit a vector. Across the
fastest axis each lane has a row of its own, and a panel of vectors is carried from step to step.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.scan import Scan
from te_ops._symbolic.size import are_constant, ceil_div, hint
from te_ops.schedules.builder import digits
from te_ops.schedules.chunks import Chunks, title
from te_ops.schedules.cpu import memory, nest_rule, vectors
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CORES, Machine
from te_ops.schedules.cpu.nest_rule import pieces
from te_ops.schedules.cpu.tiles import Lanes, Tile
from te_ops.schedules.cpu.vectors import Vector
from te_ops.schedules.step import Step

# The points in a panel. Its carried values stay in the first-level cache; a narrower one would
# read memory in runs that are too short.
_WIDEST_PANEL, _NARROWEST_PANEL = 1024, 256
# Chunks cost a second pass, which is worth it for fewer strips than this.
_FEW_STRIPS = 8
_CHUNK_POINTS, _CHUNK_STEPS = 1 << 15, 64
_PREFETCH_POINTS = 1024


@dataclass(frozen=True)
class Scanning:
    """A strip is a panel of `panel` tiles, over one chunk of the scanned axis or all of it."""

    scan: Scan
    #: One vector.
    tile: Tile
    panel: int
    parallel: bool
    most_tasks: int
    chunks: Chunks | None = None
    totals_only: bool = False

    @staticmethod
    def default(scan: Scan, machine: Machine, config: Config, *, parallel: bool) -> "Scanning":
        tile, panel = _tile(scan, machine.lanes), 1
        if tile.axis != scan.axis:
            rows = scan.nest.size_hint // hint(scan.axis.extent)
            points = min(max(rows // _FEW_STRIPS, _NARROWEST_PANEL), _WIDEST_PANEL)
            panel = points // tile.width
            if are_constant(tile.count):
                panel = pieces(tile.count, pieces(tile.count, panel))
        most_tasks = nest_rule.task_count(scan.nest, config) if parallel else 1
        return Scanning(scan, tile, panel, parallel, most_tasks)

    @property
    def is_along(self) -> bool:
        return self.tile.axis == self.scan.axis

    @property
    def outer(self) -> list[Axis]:
        return [axis for axis in self.tile.outer(self.scan.nest) if axis != self.scan.axis]

    @property
    def strips(self) -> list[int]:
        """The extents that count the strips: of the outer axes, the chunks and the panels."""
        chunks = self.chunks.axis.extent if self.chunks else 1
        panels = 1 if self.is_along else pieces(self.tile.count, self.panel)
        return [*(axis.extent for axis in self.outer), chunks, panels]

    @property
    def share(self) -> int:
        """The strips in a task."""
        return pieces(math.prod(self.strips), self.most_tasks)

    @property
    def tasks(self) -> int:
        return pieces(math.prod(self.strips), self.share)

    def describe(self) -> str:
        name = title(self.scan, self.chunks, totals_only=self.totals_only)
        direction = "along" if self.is_along else "across"
        return f"{name}, {self.panel} x {self.tile.width} lanes {direction} its axis"

    def emit(self, builder: Builder) -> None:
        work = nest_rule.work(self.scan.nest)
        with builder.tasks(self.tasks, work, parallel=self.parallel) as task:
            first = task * self.share
            with builder.loop(self.share, limit=Index((), math.prod(self.strips)) - first) as i:
                *position, chunk, panel = digits(first + i, self.strips)
                origin = dict(zip(self.outer, position, strict=True))
                _Strip(builder, self, origin, panel).emit(chunk)


def schedule_scan(scan: Scan, machine: Machine, config: Config) -> list[Step]:
    """One step, or three for a scan in chunks."""
    parallel = not nest_rule.why_serial(scan.nest, config)
    rule = Scanning.default(scan, machine, config, parallel=parallel)
    strips = hint(math.prod(rule.strips))
    count = min(
        CORES // strips,
        scan.nest.size_hint // (strips * _CHUNK_POINTS),
        hint(scan.axis.extent) // _CHUNK_STEPS,
    )
    if not parallel or strips >= _FEW_STRIPS or count < 4:
        return [Step((scan,), rule)]
    chunks = Chunks.of(scan, count)
    rule = replace(rule, chunks=chunks)
    return chunks.steps(
        replace(rule, totals_only=True),
        rule,
        lambda small: Scanning.default(small, machine, config, parallel=False),
    )


def _tile(scan: Scan, lanes: int) -> Tile:
    """A vector along the scanned axis if two steps fit in it, and else along the fastest."""
    axis, inner = scan.axis, scan.nest.axes[scan.axis.position + 1 :]
    row = math.prod(faster.extent for faster in inner)
    if not are_constant(row) or 2 * row > lanes:
        axis, inner, row = inner[-1], (), 1
    if are_constant(axis.extent):
        lanes = min(lanes, 1 << (axis.extent * row - 1).bit_length())
    return Tile(axis, lanes // row, inner, lanes, tail_step=lanes // row)


class _Strip:
    """Emits the code for one strip."""

    def __init__(
        self, builder: Builder, rule: Scanning, origin: Mapping[Axis, Index], panel: Index
    ) -> None:
        self._builder, self._rule, self._origin, self._panel = builder, rule, origin, panel
        self._scan, self._tile, self._reducer = rule.scan, rule.tile, rule.scan.reducer
        self._width = rule.tile.width
        #: The steps of the scan in a vector, and the lanes that each takes.
        self._steps = rule.tile.step if rule.is_along else 1
        self._row = rule.tile.size // self._steps
        self._carried = [builder.local(d, rule.panel * self._width) for d in self._reducer.dtypes]

    def emit(self, chunk: Index) -> None:
        builder, scan, chunks = self._builder, self._scan, self._rule.chunks
        with builder.loop(self._rule.panel) as slot:
            self._carry(slot, self._reducer.identity)
        if chunks and not self._rule.totals_only:
            exists, start = chunks.start(chunk)
            with builder.when(exists):
                for slot, lanes in self._vectors(Index()):
                    (value,) = Vector(builder, lanes).compute([start])
                    self._carry(slot, [*self._reducer.identity[:-1], value])

        count = ceil_div(scan.axis.extent, self._steps)
        run = pieces(count, self._rule.strips[-2])
        for step, tail in _tiles(builder, scan.axis, self._steps, chunk * run, run, scan.reverse):
            for slot, lanes in self._vectors(step, tail):
                self._prefetch(lanes)
                self._advance(slot, Vector(builder, lanes))

        if chunks and self._rule.totals_only:
            for slot, lanes in self._vectors(Index()):
                totals = self._carried_in(slot)
                if self._is_lanewise:
                    totals = list(map(self._last, self._within_vector(totals)))
                lanes = lanes.only([lane < self._row for lane in range(self._width)])
                Vector(builder, lanes).assign(
                    [
                        (b, chunks.offset(chunk), v)
                        for b, v in zip(chunks.totals, totals, strict=True)
                    ]
                )

    @property
    def _is_lanewise(self) -> bool:
        """Whether each lane keeps a total of its own. The order matters to all but a sum."""
        return self._rule.totals_only and self._reducer.kind == "add"

    def _vectors(self, step: Index, tail: Index | None = None) -> Iterator[tuple[Index, Lanes]]:
        """Emit a loop over the panel at one step. Yields each vector's number in it, and lanes."""
        tile, panel = self._tile, self._rule.panel
        if self._rule.is_along:
            yield Index(), tile.vectors(self._origin, step, tail)[0]
            return
        origin, first = {**self._origin, self._scan.axis: step}, self._panel * panel
        for number, piece in _tiles(self._builder, tile.axis, tile.step, first, panel, False):
            yield number - first, tile.vectors(origin, number, piece)[0]

    def _advance(self, slot: Index, vector: Vector) -> None:
        pairs = zip(self._scan.prefix.args, self._reducer.identity, strict=True)
        # Along the axis, an idle lane would be combined with the live ones.
        live = vector.live() if self._rule.is_along else expr.TRUE
        terms = vector.compute([expr.select(live, term, identity) for term, identity in pairs])
        totals, carried = terms, self._carried_in(slot)
        if not self._is_lanewise:
            terms = self._within_vector(terms)
            totals = list(map(self._last, terms))
        # The next vector waits only for this, so no shuffle comes between.
        self._carry(slot, self._reducer.combine(carried, totals))
        if not self._rule.totals_only:
            writes = self._scan.given(self._reducer.combine(carried, terms)[-1]).writes
            vector.assign([(w.buffers[0], w.offset, w.values[0]) for w in writes])

    def _within_vector(self, values: list[Node]) -> list[Node]:
        scalars, width = vectors.scalars(self._builder), self._width
        identity = scalars.compute(self._reducer.identity)
        for bit in range((self._steps - 1).bit_length()):
            shift = (self._row << bit) * (1 if self._scan.reverse else -1)
            picks = [i + shift if 0 <= i + shift < width else width + i for i in range(width)]
            earlier = [vectors.pick(p, width, picks) for p in zip(values, identity, strict=True)]
            values = scalars.compute(self._reducer.combine(earlier, values))
        return values

    def _last(self, value: Node) -> Node:
        """The value at the vector's last step, in the lanes of every step."""
        if self._steps == 1:
            return value
        first = 0 if self._scan.reverse else self._row * (self._steps - 1)
        return vectors.pick(
            [value], self._width, [first + i % self._row for i in range(self._width)]
        )

    def _carried_in(self, slot: Index) -> list[Node]:
        return vectors.read(self._builder, self._carried, slot * self._width, self._width)

    def _carry(self, slot: Index, values: Sequence[Node]) -> None:
        vectors.write(self._builder, self._carried, slot * self._width, values, self._width)

    def _prefetch(self, lanes: Lanes) -> None:
        steps = ceil_div(_PREFETCH_POINTS, self._rule.panel * self._row)
        for buffer, offset in self._scan.nest.streams:
            is_used = buffer in self._scan.term_buffers or not self._rule.totals_only
            if is_used and offset.coefficient(lanes.axes[-1]) == 1:
                ahead = offset.coefficient(self._scan.axis) * (
                    -steps if self._scan.reverse else steps
                )
                at = offset.substitute(lanes.origin) + ahead
                memory.prefetch(self._builder, buffer, at, soon=True)


def _tiles(
    builder: Builder, axis: Axis, step: int, first: Index, count: int, reverse: bool
) -> Iterator[tuple[Index, Index | None]]:
    """As `Tile.loop`, but in either direction, and none of the tiles need exist."""
    whole, rest = divmod(axis.extent, step)
    left = Index((), whole) - first

    def short() -> Iterator[tuple[Index, Index | None]]:
        if rest != 0:
            is_short, is_here = builder.when(Index((), rest - 1)), builder.when(left)
            with is_short, is_here, builder.when(left * -1 + (count - 1)):
                yield Index((), whole), Index()

    if reverse:
        yield from short()
    if whole != 0:
        with builder.loop(count) as i:
            number = i * -1 + (count - 1) if reverse else i
            with builder.when(left - number - 1):
                yield first + number, None
    if not reverse:
        yield from short()
