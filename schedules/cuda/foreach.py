"""The rule for one elementwise nest on many arrays, whose sizes are known only at run time.

The nest covers one chunk. foreach.cuh.in finds each block's chunk, and this is what it then does.
"""

from collections.abc import Sequence

from te_ops._errors import Unsupported
from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index import Index
from te_ops._ir.nest import Nest, Stage
from te_ops.schedules.cuda import points
from te_ops.schedules.cuda.config import DEFAULT
from te_ops.schedules.cuda.elementwise import Elementwise
from te_ops.schedules.cuda.points import Point
from te_ops.schedules.cuda.thread import Thread


def only_nest(stages: Sequence[Stage]) -> Nest:
    """The op's work, if each element of its results depends only on the same one of its arrays."""
    nest = stages[0]
    if len(stages) == 1 and isinstance(nest, Nest) and len(nest.axes) == 1 and not nest.reduced:
        by_position = any(node.index.terms for node in nest.nodes if node.op != "load")
        if not by_position and set(nest.indices) == {Index.of(nest.axes[0])}:
            return nest
    raise Unsupported("only an elementwise op can run on many arrays in one launch")


def emit(thread: Thread, nest: Nest, threads: int, count: Node, aligned: Node) -> None:
    """Emit the first `count` points: in packets for a whole, aligned chunk, else one by one."""
    width = points.packet_width(nest, DEFAULT)
    is_whole = aligned & count.equals(nest.size)
    with thread.blocks(1, threads):
        with thread.when(is_whole):
            Elementwise(nest, threads, width, nest.size // width // threads, threads).emit(thread)
        with thread.when(~is_whole):
            numbers = [thread.number + first for first in range(0, nest.size, threads)]
            tile = [Point.numbered(nest.axes, n, expr.index_value(n) < count) for n in numbers]
            thread.store([store for point in tile for store in point.stores(nest)])
