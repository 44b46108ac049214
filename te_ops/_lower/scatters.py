"""Lowers a scatter of any shape to one with four axes: batch, row, column and term."""

import math
from collections.abc import Mapping, Sequence

from te_ops._ir import expr
from te_ops._ir.axes import memory_order
from te_ops._ir.expr import TRUE, Buffer, Node
from te_ops._ir.index import Axis, Index, flatten, make_axes, unflatten
from te_ops._ir.nest import Nest, Stage, Write
from te_ops._ir.reducer import Reducer
from te_ops._ir.scatter import ScatterReduce, total_of
from te_ops._symbolic.size import are_constant, hint

# So few terms are compared with every position instead, which fuses with all that reads the result.
_COMPARED_TERMS = 4
# Many terms for a small table are cut into parts, each with a table of its own, until there are
# this many tables. A part has at least so many elements, and so many terms for each row.
_TABLES, _PART_ELEMENTS, _PART_TERMS_PER_ROW = 64, 4096, 32
# A table of the terms saves more than a load and a cast, for at least so many batches.
_HOISTED_DEPTH, _MIN_REUSE = 3, 4


def has_few_terms(count: int) -> bool:
    return are_constant(count) and count <= _COMPARED_TERMS


def lower(
    kept: Sequence[Axis],
    terms: Sequence[Axis],
    positions: Mapping[Axis, Node],
    value: Node,
    how: Reducer,
    dtype: str,
) -> tuple[list[Stage], Buffer, list[int]]:
    """The stages, the buffer that they fill, and the order of the `kept` axes in it."""
    position = _flat_position(positions)
    order = memory_order(Nest((*kept, *terms), (Write((Buffer("bool", 1),), Index(), (value,)),)))
    last_term = max(order.index(axis) for axis in terms if axis.extent != 1)
    # Columns are vectorised, so they should be the fastest axes of the result or of the terms.
    columns = [
        axis
        for axis in kept
        if axis not in positions
        and axis not in position.axes
        and (axis.position > max(positions).position or order.index(axis) > last_term)
    ]
    batches = [axis for axis in kept if axis not in positions and axis not in columns]
    groups = batches, list(positions), columns, terms
    axes = make_axes(math.prod(axis.extent for axis in group) for group in groups)
    mapping = {
        old: index
        for group, new in zip(groups, axes, strict=True)
        for old, index in unflatten(Index.of(new), group).items()
    }
    position, value = expr.reindex([position, value], mapping)
    output = Buffer(dtype, math.prod(axis.extent for axis in kept))
    make = _in_parts if _parts(axes) > 1 else _whole
    layout = [axis.position for group in groups[:3] for axis in group]
    return make(axes, position, value, how, output), output, layout


def _flat_position(positions: Mapping[Axis, Node]) -> Node:
    flat, inside = None, TRUE
    for axis, position in positions.items():
        extent = expr.index_value(Index((), axis.extent))
        flat = position if flat is None else flat * extent + position
        inside &= (position >= 0) & (position < extent)
    assert flat is not None
    return expr.select(inside, flat, -1)


def _whole(
    axes: Sequence[Axis], position: Node, value: Node, how: Reducer, output: Buffer
) -> list[Stage]:
    """The positions are stored first: the rules read them more than once, and out of order."""
    batch, row, column, term = axes
    along = (batch, term) if batch in position.axes else (term,)
    dtype = "int32" if are_constant(row.extent) and row.extent < 2**31 else "int64"
    table = Buffer(dtype, math.prod(axis.extent for axis in along))
    fill = Nest(along, (Write((table,), flatten(along), (expr.cast(position, dtype),)),))
    stored = expr.load(table, flatten(along))
    tables, value = _hoist(value, term) if hint(batch.extent) >= _MIN_REUSE else ([], value)
    result = expr.cast(total_of(value.dtype), output.dtype)
    stage = ScatterReduce((output,), batch, row, column, term, stored, value, how, result)
    return [fill, *tables, stage]


def _hoist(value: Node, term: Axis) -> tuple[list[Stage], Node]:
    """Tables of the work that all batches share, such as a resize's weights, and what is left."""
    tables: list[Stage] = []
    lookups = {}
    for node in expr.walk([value], enter=lambda node: not node.axes <= {term}):
        if node.axes == {term} and node.depth > _HOISTED_DEPTH:
            table = Buffer(node.dtype, term.extent)
            tables.append(Nest((term,), (Write((table,), Index.of(term), (node,)),)))
            lookups[node] = expr.load(table, Index.of(term))
    return tables, expr.replace([value], lookups)[0]


def _parts(axes: Sequence[Axis]) -> int:
    batches, rows, columns, terms = (hint(axis.extent) for axis in axes)
    least = max(_PART_ELEMENTS // columns, _PART_TERMS_PER_ROW * rows)
    return min(_TABLES // batches, terms // least)


def _in_parts(
    axes: Sequence[Axis], position: Node, value: Node, how: Reducer, output: Buffer
) -> list[Stage]:
    """A histogram has too few rows to share out, so its terms are, as further batches."""
    batch, row, column, term = axes
    parts = _parts(axes)
    length = (term.extent + parts - 1) // parts
    parted, part_term = Axis(0, parts * batch.extent), Axis(3, length)
    number = Index.of(parted) // batch.extent * length + Index.of(part_term)
    exists = ~expr.nonneg(number - term.extent)
    mapping = {batch: Index.of(parted) % batch.extent, term: number}
    position, value = expr.reindex([position, value], mapping, exists)
    position = expr.select(exists, position, -1)
    partials = Buffer(value.dtype, parts * output.size)
    stages = _whole((parted, row, column, part_term), position, value, how, partials)
    part, element = make_axes((parts, output.size))
    partial = expr.load(partials, flatten((part, element)))
    write = Write((output,), Index.of(element), (partial,), how)
    return [*stages, Nest((part, element), (write,), frozenset([part]))]
