"""Limits on inlining: past them, a tensor is stored instead of recomputed.

Inlining saves passes over memory, but copies expressions. These limits bound what is copied, and so
keep the time to compile and to run in proportion to the graph. The catalogue stays under them.
Each `why_not_` function gives the limit that is passed, for a remark, or None.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import te

from te_ops._frontend import markers
from te_ops._frontend.limits import depths_of
from te_ops._ir import expr
from te_ops._ir.expr import Node

#: TE operations, producers first, each with its input tensors.
Ops = Mapping[Any, Sequence[Any]]

# LLVM's time grows with the square of a loop's body, so a chain is cut every so many stages.
_SEGMENT = 256
# A reader further on than this, as in a gradient, computes the tensor again from the last cut.
_NEARBY = 32
# Operations in a row. Fewer would not hide a pass over memory; more have slipped past the cuts.
_LONG, _TOO_LONG = 64, 1024
# Operations per element that may be copied to other indices, as in a chain of stencils.
_COPIED_WORK = 256
# The same with masks and per-channel work counted too.
_COPIED_NODES = 1024
# A reshape of a transpose can double the quotients, and each load that has one is a gather.
_COPIED_QUOTIENTS = 32
# Operations per element that may be recomputed in later passes, over all of them.
_RECOMPUTED_WORK = 192
# Passes further off are likely to read a later tensor that is stored.
_PASSES_IN_SIGHT = 12
# A tensor this many times smaller than the largest argument is cheap to store.
_SMALL_RATIO = 64
_SMALL_WORK = 24
# A load and a cast, which a gather may repeat for any number of picks.
_GATHERED_WORK = 4


def cuts(ops: Ops) -> set[Any]:
    """The stages at which long chains are cut: their results cross into the next segment."""
    depths = depths_of(ops)
    return {
        source.op
        for op, sources in ops.items()
        for source in sources
        if depths[op] % _SEGMENT < depths[op] - depths[source.op] <= _NEARBY
    }


def why_not_across_cut(element: Node) -> str | None:
    if element.depth > _LONG:
        return f"it ends a chain of {element.depth} operations, and long chains are cut"
    return None


def why_not_extended(element: Node) -> str | None:
    """For any reader. One at the same indices builds on the expression, and copies nothing."""
    if element.depth > _TOO_LONG:
        return f"it is {element.depth} operations deep, and the limit is {_TOO_LONG}"
    return None


def why_not_copied(element: Node) -> str | None:
    """For a reader at other indices, which needs its own copy of the expression."""
    nodes = expr.walk([element])
    for count, limit, what in (
        (len(nodes), _COPIED_NODES, "operations"),
        (sum(1 for n in nodes for _ in n.index.quotients()), _COPIED_QUOTIENTS, "index divisions"),
        (_work(element), _COPIED_WORK, "operations per element"),
    ):
        if count > limit:
            return f"a reader at other indices would copy {count} {what}, and the limit is {limit}"
    return None


def why_not_gathered(element: Node, size: int, picks: int) -> str | None:
    """For a reader that picks elements at indices that are computed at run time."""
    if picks > size and (work := _work(element)) > _GATHERED_WORK:
        return f"a gather would repeat its {work} operations for {picks} picks of {size} elements"
    return why_not_copied(element)


def count_passes(ops: Ops, outputs: Sequence[Any]) -> dict[Any, int]:
    """In about how many passes each stage would be computed, if only reductions were stored.

    Work that waits for equally many reductions in a row counts as one pass.
    """
    stored = {op for op in ops if not isinstance(op, te.ComputeOp) or len(op.reduce_axis)}
    stored.update(op for op in ops if op.tag == markers.STORED)
    levels: dict[Any, int] = {}
    for op, sources in ops.items():
        levels[op] = max((levels[s.op] + (s.op in stored) for s in sources), default=0)
    # Sets of levels, as bits.
    wanted = dict.fromkeys(ops, 0) | {tensor.op: 1 << levels[tensor.op] for tensor in outputs}
    for op, sources in reversed(list(ops.items())):
        for source in sources:
            wanted[source.op] |= 1 << levels[op] if op in stored else wanted[op]
    return {op: bits.bit_count() for op, bits in wanted.items()}


def why_not_recomputed(element: Node, size: int, largest: int, passes: int) -> str | None:
    """For a tensor of `size` elements that has several readers, in so many passes."""
    if size * _SMALL_RATIO <= largest and (work := _work(element)) > _SMALL_WORK:
        return f"it is small, and each of its readers would repeat {work} operations"
    repeats = min(passes - 1, _PASSES_IN_SIGHT)
    if repeats and (work := _work(element)) * repeats > _RECOMPUTED_WORK:
        return f"its {work} operations per element would be computed in {passes} passes"
    # Otherwise each pass would store whatever it had built on the tensor.
    return why_not_copied(element) if repeats else None


def _work(element: Node) -> int:
    """The operations that are done anew for every element."""
    return len(expr.walk([element], enter=lambda node: node.axes == element.axes))
