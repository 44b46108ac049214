"""Branches around the side of a select that a whole vector can do without.

    select(c < 128, a[m, c], select(c < 160, b[m, c − 128], ...))

A join of n arrays would otherwise cost n masked loads for each vector. Only conditions on indices
count: a scalar comparison settles them, and the processor predicts it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index import Axis, Index
from te_ops._symbolic.size import are_constant, hint
from te_ops.schedules.cpu.tiles import Lanes

# In operations on a vector: a masked load, and the least that a branch must save on average.
_LOAD_COST, _LEAST_SAVING = 4, 3.5
# A side that is skipped less often than this is not looked into.
_LEAST_SHARE = 0.05
# A join's branches nest, and Python emits them by recursion.
_MOST_BRANCHES = 64


class Outcomes(NamedTuple):
    """Scalar conditions that say what a condition may be in the lanes of one vector."""

    may_hold: Node
    may_fail: Node
    #: Whether all lanes agree, so that `may_hold` is the condition itself.
    is_uniform: bool


def find(roots: Sequence[Node], lanes: Lanes) -> dict[Node, list[Node]]:
    """The selects that are worth a branch, each with the values to compute ahead of it."""
    found = {}
    for select in expr.walk(roots):
        if select.op != "select" or select.dtype == "bool":
            continue
        condition, saving, private = select.args[0], 0.0, set[Node]()
        tests = expr.conjuncts(condition)
        is_known = all(_is_plain(test, lanes.axes) for test in tests)
        skips = 1 - share(condition, lanes), is_known * share(condition, lanes, every=True)
        for side, skipped in enumerate(skips, 1):
            if skipped >= _LEAST_SHARE:
                own = _private(roots, select, side)
                saving += skipped * sum(_LOAD_COST if node.op == "load" else 1 for node in own)
                private |= own
        if saving >= _LEAST_SAVING:
            reached = expr.walk(select.args, enter=private.__contains__)
            found[select] = [node for node in reached if node not in private]
        if len(found) > _MOST_BRANCHES:
            return {}
    return found


def share(condition: Node, lanes: Lanes, *, every: bool = False) -> float:
    """Roughly in what share of the vectors the condition holds in some lane, or in `every` one."""
    result = 1.0
    for test in expr.conjuncts(condition):
        if _is_plain(test, lanes.axes):
            low, high = map(hint, test.index.bounds)
            offsets = _live_offsets(test.index, lanes)
            spread = (max(offsets) - min(offsets)) * (-1 if every else 1)
            result *= min(max((high + 1 + spread) / max(high - low + 1, 1), 0), 1)
    return result


def outcomes(condition: Node, lanes: Lanes) -> Outcomes:
    may_hold, may_fail, is_uniform = expr.TRUE, expr.FALSE, True
    for test in expr.conjuncts(condition):
        if not _is_plain(test, lanes.axes):
            may_fail, is_uniform = expr.TRUE, False
            continue
        start, offsets = test.index.substitute(lanes.origin), _live_offsets(test.index, lanes)
        least, most = start + min(offsets), start + max(offsets)
        if _have_one_sign(least, most):
            least = most
        may_hold, may_fail = may_hold & expr.nonneg(most), may_fail | ~expr.nonneg(least)
        is_uniform &= expr.nonneg(least) is expr.nonneg(most)
    return Outcomes(may_hold, may_fail, is_uniform)


def _is_plain(test: Node, axes: Sequence[Axis]) -> bool:
    """Whether it is a condition on an index that takes a known step from lane to lane."""
    return (
        test.op == "nonneg"
        and are_constant(*map(test.index.coefficient, axes))
        and not any(q.dividend.axes.intersection(axes) for q in test.index.quotients())
    )


def _live_offsets(index: Index, lanes: Lanes) -> list[int]:
    return [offset for offset in lanes.offsets(index) if offset is not None]


def _have_one_sign(first: Index, second: Index) -> bool:
    """Of two that differ by a constant. 16·i − 32 and 16·i − 17 are never on both sides of 0."""
    steps = [coefficient for _, coefficient in first.terms]
    if not steps or not are_constant(first.constant, *steps):
        return False
    return first.constant // math.gcd(*steps) == second.constant // math.gcd(*steps)


def _private(roots: Sequence[Node], select: Node, side: int) -> set[Node]:
    """The nodes that only this side needs. Random numbers are drawn for several vectors at once."""
    others = [arg for place, arg in enumerate(select.args) if place != side]
    shared = set(expr.walk([*roots, *others], enter=lambda node: node is not select))
    shared.update(expr.walk(node for node in expr.walk([select]) if node.op == "random"))
    return {node for node in expr.walk([select.args[side]]) if node.axes and node not in shared}
