"""Prefix sums across a warp or a block, of one integer from each thread."""

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.reducer import named
from te_ops.schedules.cuda.config import WARP
from te_ops.schedules.cuda.teams import across_lanes
from te_ops.schedules.cuda.thread import Store, Thread, below


def warp_sum(thread: Thread, value: Node) -> Node:
    return across_lanes(thread, named("add", value.dtype), [value], WARP)[0]


def before_in_warp(thread: Thread, value: Node) -> Node:
    """The sum over the earlier lanes."""
    _, lane = thread.divide(thread.number, WARP)
    total = value
    for distance in (1, 2, 4, 8, 16):
        earlier = thread.shuffle("up", total, distance)
        total += expr.select(~below(lane, distance), earlier, 0)
    return total - value


def before_in_block(thread: Thread, value: Node) -> tuple[Node, Node]:
    """The sum over the earlier threads, and the sum over all. Uses shared slot 0."""
    warp, lane = thread.divide(thread.number, WARP)
    before, warps = before_in_warp(thread, value), thread.threads // WARP
    sums = thread.arrays.shared(value.dtype, WARP, slot=0)
    thread.barrier()
    thread.store([Store(sums, warp, before + value, ~below(lane, WARP - 1))])
    thread.barrier()
    (of_warp,) = thread.read([expr.load(sums, lane, below(lane, warps))])
    of_warp = expr.select(below(lane, warps), of_warp, 0)
    earlier = warp_sum(thread, expr.select(expr.nonneg(warp - lane - 1), of_warp, 0))
    return earlier + before, warp_sum(thread, of_warp)
