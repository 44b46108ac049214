"""The accumulators of one reduction within one task."""

from collections.abc import Sequence

from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Write
from te_ops._ir.reducer import Reducer, named
from te_ops._symbolic.size import are_constant
from te_ops.schedules.cpu import vectors
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.stack import aligned_address
from te_ops.schedules.cpu.tiles import Lanes, Point, count_points
from te_ops.schedules.cpu.vectors import Vector


def combine_terms(reducer: Reducer, terms: Sequence[Sequence[Node]]) -> Sequence[Node]:
    """Combine them as a tree, or if they are products to add up, by a chain of multiply-adds.

    Only the sum sees that such a product is not rounded, so no two passes can disagree on it.
    """
    if not all(_is_product(reducer, term) for term in terms[1:]):
        return reducer.combine_all(terms)
    total = terms[0]
    for (product,) in terms[1:]:
        total = [expr.apply("fmuladd", *product.args, total[0])]
    return total


def _is_product(reducer: Reducer, term: Sequence[Node]) -> bool:
    return reducer.kind == "add" and term[0].op == "mul" and term[0].dtype == "float32"


class Slots:
    """Maps each vector of a tile to the accumulator vector, or slot, that it adds to.

    Vectors share one when their lanes belong to the same results. A row sum needs a single slot;
    a sum per channel needs one for each different pattern of channels.
    """

    def __init__(self, tile: Sequence[Lanes], reduced: frozenset[Axis]) -> None:
        self.width = tile[0].width
        self.of_vector: list[int] = []
        self.reduced = reduced
        self._results: list[list[Point | None]] = []
        for lanes in tile:
            results = self._results_of(lanes)
            fitting = (
                slot
                for slot, held in enumerate(self._results)
                if all(result in (None, other) for result, other in zip(results, held, strict=True))
            )
            self.of_vector.append(next(fitting, len(self._results)))
            if self.of_vector[-1] == len(self._results):
                self._results.append(results)

    def __len__(self) -> int:
        return len(self._results)

    def _results_of(self, lanes: Lanes) -> list[Point | None]:
        kept = [axis not in self.reduced for axis in lanes.axes]
        return [point and tuple(map(int.__mul__, point, kept)) for point in lanes.points]

    def members(self, tile: Sequence[Lanes]) -> dict[Point, list[int]]:
        """For each result that the tile adds to, its lanes in the slots laid end to end."""
        members: dict[Point, list[int]] = {r: [] for v in tile for r in self._results_of(v) if r}
        for lane, result in enumerate(result for slot in self._results for result in slot):
            if result in members:
                members[result].append(lane)
        return members


class Accumulator:
    """Holds a running value for each slot of each row, and totals if there are several runs.

    A float32 sum keeps its totals in float64, so its error does not grow with its length.
    The `rows` may be known only at run time, and are then at most `room`.
    """

    def __init__(
        self, builder: Builder, write: Write, slots: Slots, rows: int, room: int, runs: int
    ) -> None:
        assert write.reducer
        self.write = write
        self._builder, self._slots, self._rows, self._room = builder, slots, rows, room
        self._reducer = self._total_reducer = write.reducer
        self._running = self._totals = self._allocate(self._reducer)
        # An extreme is exact without totals, and a run-time count of runs is often 1.
        if runs != 1 and (are_constant(runs) or self._reducer.kind not in ("max", "min")):
            if self._reducer.kind == "add" and self._reducer.dtypes == ["float32"]:
                self._total_reducer = named("add", "float64")
            self._totals = self._allocate(self._total_reducer)

    def terms(self, write: Write, vector: Vector) -> list[Node]:
        """One vector's terms, with the identity in its idle lanes."""
        pairs = zip(write.values, self._reducer.identity, strict=True)
        live = vector.live()
        if live is expr.TRUE and _is_product(self._reducer, write.values):
            return [expr.apply("mul", *vector.compute(write.values[0].args))]
        return vector.compute([expr.select(live, value, identity) for value, identity in pairs])

    def add(self, row: Index, tile_terms: Sequence[list[Node]]) -> None:
        """Accumulate a tile. Its terms are combined first, to keep the loop-carried chain short."""
        by_slot: dict[int, list[list[Node]]] = {}
        for slot, vector_terms in zip(self._slots.of_vector, tile_terms, strict=False):
            by_slot.setdefault(slot, []).append(vector_terms)
        for slot, terms in by_slot.items():
            place = row * len(self._slots) + slot
            new = combine_terms(self._reducer, terms)
            total = combine_terms(self._reducer, [self._get(self._running, place), new])
            self._set(self._running, place, total)

    def finish_run(self) -> None:
        if self._totals is self._running:
            return
        how = self._total_reducer
        with self._builder.loop(self._rows * len(self._slots)) as place:
            run = list(map(expr.cast, self._get(self._running, place), how.dtypes))
            self._set(self._totals, place, how.combine(self._get(self._totals, place), run))
            self._set(self._running, place, self._reducer.identity)

    def store(self, row: Index, tile: Sequence[Lanes]) -> None:
        """Reduce the lanes that belong to each result, as a tree, and store the results."""
        builder, slots, members = self._builder, self._slots, self._slots.members(tile)
        vector = vectors.scalars(builder)
        sources = [self._get(self._totals, row * len(slots) + slot) for slot in range(len(slots))]
        sources.append(vector.compute(self._total_reducer.identity))

        # Each level halves every result's lanes, and keeps them together. A register then comes
        # from two of the level before, so several results cost little more than one.
        depth = 1 << (max(map(len, members.values())) - 1).bit_length()
        identity, width = len(slots) * slots.width, slots.width
        groups = [[*lanes, *[identity] * (depth - len(lanes))] for lanes in members.values()]
        held = list(zip(*sources, strict=True))

        def picked(part: slice) -> list[Node]:
            lanes = [lane for group in groups for lane in group[part]]
            return [vectors.pick(source, width, lanes) for source in held]

        while depth := depth // 2:
            halves = picked(slice(depth)), picked(slice(depth, None))
            held = [(value,) for value in vector.compute(self._total_reducer.combine(*halves))]
            width = depth * len(members)
            groups = [[*range(first, first + depth)] for first in range(0, width, depth)]
        values = picked(slice(1))

        first, left = tile[0], None
        if first.left and first.axes[0] not in slots.reduced:
            left = first.left // (count_points(tile) // len(members))
        results = Lanes(first.origin, first.axes, tuple(members), left)
        targets = zip(self.write.buffers, values, strict=True)
        Vector(builder, results).assign([(b, self.write.offset, value) for b, value in targets])

    def _allocate(self, how: Reducer) -> list[Buffer]:
        size = self._room * len(self._slots) * self._slots.width
        if self._room == 1:
            buffers = [self._builder.local(dtype, size) for dtype in how.dtypes]
        else:
            buffers = [Buffer(dtype, size) for dtype in how.dtypes]
            for buffer in buffers:
                self._builder.declare(buffer, aligned_address(self._builder, buffer.nbytes), "rows")
        with self._builder.loop(self._rows * len(self._slots)) as place:
            self._set(buffers, place, how.identity)
        return buffers

    def _get(self, buffers: Sequence[Buffer], slot: Index) -> list[Node]:
        return vectors.read(self._builder, buffers, slot * self._slots.width, self._slots.width)

    def _set(self, buffers: Sequence[Buffer], slot: Index, values: Sequence[Node]) -> None:
        vectors.write(self._builder, buffers, slot * self._slots.width, values, self._slots.width)
