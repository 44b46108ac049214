"""When a tensor is stored, rather than computed anew by each of its readers.

Inlining saves passes over memory, but copies expressions. These limits bound what is copied, and so
keep the time to compile and to run in proportion to the graph. The catalogue stays under them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import te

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
# Operations per element that may be repeated in later sweeps, over all of them.
_REPEATED_WORK = 192
# Sweeps further off are likely to read a later tensor that is stored.
_SWEEPS_IN_SIGHT = 12
# A tensor this many times smaller than the largest argument is cheap to store.
_SMALL_RATIO = 64
_SMALL_WORK = 24


def cuts(ops: Ops) -> set[Any]:
    """The stages whose results cross from one segment of the graph to the next."""
    depths = depths_of(ops)
    return {
        source.op
        for op, sources in ops.items()
        for source in sources
        if depths[op] % _SEGMENT < depths[op] - depths[source.op] <= _NEARBY
    }


def is_long(element: Node) -> bool:
    return element.depth > _LONG


def may_be_extended(element: Node) -> bool:
    """Whether a reader at the same indices may build on the expression, which copies nothing."""
    return element.depth <= _TOO_LONG


def may_be_copied(element: Node) -> bool:
    nodes = expr.walk([element])
    return (
        len(nodes) <= _COPIED_NODES
        and sum(1 for node in nodes for _ in node.index.quotients()) <= _COPIED_QUOTIENTS
        and _work(element) <= _COPIED_WORK
    )


def count_sweeps(ops: Ops, outputs: Sequence[Any]) -> dict[Any, int]:
    """In about how many sweeps each stage would be computed, if only reductions were stored.

    Work that waits for equally many reductions in a row counts as one sweep.
    """
    stored = {op for op in ops if not isinstance(op, te.ComputeOp) or len(op.reduce_axis)}
    levels: dict[Any, int] = {}
    for op, sources in ops.items():
        levels[op] = max((levels[s.op] + (s.op in stored) for s in sources), default=0)
    # Sets of levels, as bits.
    wanted = dict.fromkeys(ops, 0) | {tensor.op: 1 << levels[tensor.op] for tensor in outputs}
    for op, sources in reversed(list(ops.items())):
        for source in sources:
            wanted[source.op] |= 1 << levels[op] if op in stored else wanted[op]
    return {op: bits.bit_count() for op, bits in wanted.items()}


def may_be_repeated(element: Node, size: int, largest: int, sweeps: int) -> bool:
    """For a tensor of `size` elements that has several readers, in so many sweeps."""
    if size * _SMALL_RATIO <= largest and _work(element) > _SMALL_WORK:
        return False
    repeats = min(sweeps - 1, _SWEEPS_IN_SIGHT)
    return not repeats or _work(element) * repeats <= _REPEATED_WORK


def _work(element: Node) -> int:
    """The operations that are done anew for every element."""
    return len(expr.walk([element], enter=lambda node: node.axes == element.axes))
