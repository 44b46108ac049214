"""Hoisting: moves loop-invariant work out of a large nest, into a precomputed table.

y[m, c] = x[m, c] * (gamma[c] / sqrt(v[c]))   ->   t[c] = gamma[c] / sqrt(v[c])
                                                   y[m, c] = x[m, c] * t[c]
"""

from te_ops._ir import axes, expr
from te_ops._ir.expr import NO_SHIFT, Buffer, Node
from te_ops._ir.index import Axis, flatten
from te_ops._ir.nest import Nest, Write
from te_ops._symbolic.size import hint

# A table must save this many evaluations per entry, which also keeps it small.
_MIN_REUSE = 16
# A table of merely converted elements saves so little that it must fit the first-level cache.
_MAX_CONVERTED = 8192


def hoist(nest: Nest) -> list[Nest]:
    """The nests that fill the tables, then the nest that reads them."""

    def is_reused(node: Node) -> bool:
        return hint(nest.points(node.axes)) * _MIN_REUSE <= nest.size_hint

    def is_large_copy(node: Node) -> bool:
        is_copy = node.op == "cast" and node.args[0].op == "load"
        return is_copy and hint(nest.points(node.axes)) > _MAX_CONVERTED

    nest = nest.map_values(lambda values: expr.rewrite(values, _without_needless_mask))
    tables: dict[frozenset[Axis], list[Write]] = {}
    lookups: dict[Node, Node] = {}
    worthy = _worth_a_table(nest)
    # A seed stays in place: with a table in each, no two nests would have a draw in common.
    for node in expr.walk(nest.values, enter=lambda n: not is_reused(n) and n.op != "random"):
        if is_reused(node) and node in worthy and not is_large_copy(node):
            table = Buffer(node.dtype, nest.points(node.axes))
            offset = flatten(axis for axis in nest.axes if axis in node.axes)
            tables.setdefault(node.axes, []).append(Write((table,), offset, (node,)))
            lookups[node] = expr.load(table, offset)
    fills = [
        axes.normalise(Nest(tuple(a for a in nest.axes if a in along), tuple(writes)))
        for along, writes in tables.items()
    ]
    rest = axes.collapse(nest.map_values(lambda values: expr.replace(values, lookups)))
    return [*(part for fill in fills for part in hoist(fill)), rest]


def _without_needless_mask(old: Node, args: list[Node]) -> Node:
    """A pad masks every load under it. That of gamma[c] would then vary with the pixel too."""
    is_plain_load = old.op == "load" and args[1] is NO_SHIFT
    if is_plain_load and not args[0].axes <= old.index.axes and old.index.within(old.attr.size):
        return expr.load(old.attr, old.index)
    return expr.with_args(old, args)


def _worth_a_table(nest: Nest) -> set[Node]:
    """The nodes that are computed from loads. Index arithmetic is cheaper than a lookup."""
    found: set[Node] = set()
    for node in nest.nodes:
        if node.op != "load" and any(arg.op == "load" or arg in found for arg in node.args):
            found.add(node)
    return found
