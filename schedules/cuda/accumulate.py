"""The serial loop of a reduction: what each thread accumulates on its own."""

from collections.abc import Callable, Sequence

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index import Index
from te_ops._ir.nest import Nest, Write
from te_ops._ir.reducer import Reducer, named
from te_ops.schedules.cuda.points import Point
from te_ops.schedules.cuda.sizes import ceil_div
from te_ops.schedules.cuda.thread import Thread, Variable

#: One value for each member of a reducer's tuple.
Values = list[Node]
#: The packets of points that a thread takes in one iteration.
Tile = Sequence[Sequence[Point]]

# A float32 term passes through one long and one short run, and at most 36 other roundings. That
# keeps a sum within 5e-6 of the sum of its terms' sizes.
LONG_RUN, SHORT_RUN = 32, 8


def reductions(nest: Nest) -> list[tuple[Write, Reducer]]:
    return [(write, write.reducer) for write in nest.writes if write.reducer]


def combine_all(reducer: Reducer, terms: Sequence[Values]) -> Values:
    """Combine the terms pairwise, which rounds least and has the shortest dependency chain."""
    queue = list(terms)
    while len(queue) > 1:
        queue = [*queue[2:], reducer.combine(queue[0], queue[1])]
    return queue[0]


def masked(reducer: Reducer, mask: Node, values: Sequence[Node]) -> Values:
    return [expr.select(mask, *pair) for pair in zip(values, reducer.identity, strict=True)]


def accumulate(
    thread: Thread,
    nest: Nest,
    tile_at: Callable[[Index], Tile],
    iterations: int,
    run: int,
    slots: int,
) -> list[list[Values]]:
    """Loop over `iterations` tiles, and give each reduction's result in each slot.

    Point i of a packet goes to slot `i % slots`. A float32 sum of more than one run keeps its
    totals in float64, so its error does not grow with its length.
    """
    reducers = [reducer for _, reducer in reductions(nest)]
    runs = ceil_div(iterations, run) if any(map(_is_float32_sum, reducers)) else 1
    run = ceil_div(iterations, runs)

    def one_run(first: Index) -> list[list[Values]]:
        running = [[_Accumulator(thread, reducer) for _ in range(slots)] for reducer in reducers]
        with thread.loop(run) as iteration:
            terms = _terms(thread, nest, tile_at(first + iteration), slots)
            _add(running, terms)
        return [[slot.get() for slot in row] for row in running]

    _compute_invariants(thread, nest, tile_at)
    if runs == 1:
        return one_run(Index())
    wide = [named("add", "float64") if _is_float32_sum(r) else r for r in reducers]
    totals = [[_Accumulator(thread, reducer) for _ in range(slots)] for reducer in wide]
    with thread.loop(runs) as number:
        _add(totals, one_run(number * run))
    return [
        [list(map(expr.cast, slot.get(), reducer.dtypes)) for slot in row]
        for reducer, row in zip(reducers, totals, strict=True)
    ]


class _Accumulator:
    def __init__(self, thread: Thread, reducer: Reducer) -> None:
        self._reducer = reducer
        self._variables = [Variable(thread, value) for value in reducer.identity]

    def get(self) -> Values:
        return [variable.get() for variable in self._variables]

    def add(self, values: Values) -> None:
        total = self._reducer.combine(
            self.get(), list(map(expr.cast, values, self._reducer.dtypes))
        )
        for variable, value in zip(self._variables, total, strict=True):
            variable.set(value)


def _add(running: Sequence[Sequence[_Accumulator]], terms: Sequence[Sequence[Values]]) -> None:
    for row, row_terms in zip(running, terms, strict=True):
        for slot, values in zip(row, row_terms, strict=True):
            slot.add(values)


def _is_float32_sum(reducer: Reducer) -> bool:
    return reducer.kind == "add" and reducer.dtypes == ["float32"]


def _compute_invariants(thread: Thread, nest: Nest, tile_at: Callable[[Index], Tile]) -> None:
    """Hoist the loop invariants. The compiler cannot, since the arrays may overlap."""
    nodes = expr.walk(nest.values, enter=lambda node: bool(node.axes & nest.reduced))
    if fixed := [node for node in nodes if node.args and not node.axes & nest.reduced]:
        thread.compute([value for point in tile_at(Index())[0] for value in point.values(fixed)])


def _terms(thread: Thread, nest: Nest, tile: Tile, slots: int) -> list[list[Values]]:
    """Reduce one tile, and store the elementwise results that share the pass."""
    terms = []
    for write, reducer in reductions(nest):
        by_slot: list[list[Values]] = [[] for _ in range(slots)]
        for packet in tile:
            for slot, gathered in enumerate(by_slot):
                values = combine_all(reducer, [p.values(write.values) for p in packet[slot::slots]])
                gathered.append(masked(reducer, packet[0].inside, values))
        terms.append([combine_all(reducer, gathered) for gathered in by_slot])
    stores = [store for packet in tile for point in packet for store in point.stores(nest)]
    # All at once, so that every load is under way before the first is needed.
    wanted = [value for row in terms for values in row for value in values]
    nodes = expr.walk([*wanted, *(store.value for store in stores)])
    thread.compute([*(node for node in nodes if node.op == "load"), *wanted])
    thread.store(stores)
    return terms
