"""Reads an array across its rows: a tile loads a square of it, and transposes that in registers.

    for m in 0..64, c in 0..32: y[32·m + c] = x[64·c + m]

becomes loops over c // 16, m and c % 16, whose tile is 16 values of m by 16 of c.
"""

import math
from collections.abc import Sequence
from typing import Any

from te_ops._ir import axes, expr
from te_ops._ir.expr import NO_SHIFT, Node
from te_ops._ir.index import Axis, Index, make_axes
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import are_constant, hint
from te_ops.schedules.builder import shuffle
from te_ops.schedules.cpu import memory
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.tiles import Lanes, Tile
from te_ops.schedules.cpu.vectors import Register

#: The most lanes in any CPU's vector.
_SIDE = 16
# A square takes a copy of the body for each of its rows, which must be worth compiling.
_MAX_NODES, _MIN_POINTS = 64, 1 << 15


def across(nest: Nest) -> Axis | None:
    """The other side of the squares, beside the fastest axis, if the nest is done in those."""
    if len(nest.axes) < 2 or not are_constant(nest.size) or len(nest.nodes) > _MAX_NODES:
        return None
    # In cache blocking, the indices have a further axis, which counts the blocks.
    moving = frozenset(nest.axes).union(*(index.axes for index in nest.indices))
    if math.prod(hint(axis.extent) for axis in moving) < _MIN_POINTS or nest.size == 0:
        return None
    *others, fastest = nest.axes
    if fastest.extent > _SIDE and fastest.extent % _SIDE:
        return None
    if any(not write.reducer and write.offset.coefficient(fastest) != 1 for write in nest.writes):
        return None
    if any(True for index in nest.indices for _ in index.quotients()):
        return None
    long = (axis for axis in reversed(others) if axis.extent > memory.SHUFFLE_REACH)
    return next((a for a in long if any(is_transposed(x, a, fastest) for x in nest.loads)), None)


def is_transposed(node: Node, axis: Axis, fastest: Axis) -> bool:
    """Whether it is a plain load that is contiguous along the axis, and skips along the fastest."""
    if node.op != "load" or node.args != (expr.TRUE, NO_SHIFT):
        return False
    step, skip = map(node.index.coefficient, (axis, fastest))
    return are_constant(step, skip) and step == 1 and abs(skip) > memory.SHUFFLE_REACH


def arrange(nest: Nest, axis: Axis, width: int) -> Nest:
    """The nest with a square's two axes last."""
    if (fastest := nest.axes[-1]).extent > _SIDE:
        place = nest.axes.index(axis)
        nest = axes.split(nest, {fastest: [fastest.extent // width, width]})
        axis = nest.axes[place]
    order = [*(other for other in nest.axes[:-1] if other != axis), axis, nest.axes[-1]]
    fresh = make_axes(old.extent for old in order)
    return nest.reindexed(fresh, dict(zip(order, map(Index.of, fresh), strict=True)))


def tile_for(nest: Nest, width: int) -> Tile | None:
    """A square, if `arrange` has made the nest."""
    if not (axis := across(nest)) or axis != nest.axes[-2] or nest.axes[-1].extent > _SIDE:
        return None
    return Tile(axis, min(axis.extent, width), nest.axes[-1:], width, is_square=True)


def load(builder: Builder, node: Node, tile: Sequence[Lanes]) -> list[Register]:
    """A transposed load's value in each vector of a square."""
    width, (_, fastest) = tile[0].width, tile[0].axes
    length = 1 + max(point[0] for lanes in tile for point in lanes.points if point)
    start, skip = node.index.substitute(tile[0].origin), node.index.coefficient(fastest)
    offsets = [*range(length), *[None] * (width - length)]
    rows = [
        builder.bind(memory.load(builder, node.attr, start + i * skip, offsets)[0])
        for i in range(fastest.extent)
    ]
    rows += rows[:1] * (-len(rows) % width)
    squares = [_transposed(builder, rows[i : i + width]) for i in range(0, len(rows), width)]

    def gather(lanes: Lanes) -> Register:
        places = [(p[1] // width, p[0], p[1] % width) for p in lanes.points if p]
        sources = [*dict.fromkeys(place[:2] for place in places)]
        picks = [sources.index(place[:2]) * width + place[2] for place in places]
        picks += [0] * (width - len(picks))
        return Register(builder.bind(shuffle([squares[i][j] for i, j in sources], picks)), width)

    return [*map(gather, tile)]


def _transposed(builder: Builder, rows: Sequence[Any]) -> Sequence[Any]:
    """Each round zips the first half of the rows with the second."""
    width, half = len(rows), len(rows) // 2
    zips = [[first + i // 2 + i % 2 * width for i in range(width)] for first in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.bind(shuffle(pair, picks)) for pair in pairs for picks in zips]
    return rows
