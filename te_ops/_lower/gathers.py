"""Inlines a computed tensor into a gather, which then computes only the elements that it picks.

y[i, j] = x[i, j] - shift[i];  y[i, label[i]]   ->   x[V*i + label[i]] - shift[i]
"""

from collections.abc import Mapping

from te_ops._ir import expr
from te_ops._ir.expr import NO_SHIFT, Node
from te_ops._ir.index import Atom, Axis, Index


def pick(element: Node, mapping: Mapping[Axis, Index | Node], mask: Node) -> Node:
    """As `expr.reindex`, but an axis may also become an int64 that is computed at run time."""
    known = {axis: index for axis, index in mapping.items() if isinstance(index, Index)}
    data = {axis: index for axis, index in mapping.items() if isinstance(index, Node)}

    def split(index: Index) -> tuple[Index, Node]:
        """The part that is still an index, and the part that is data."""
        rest = NO_SHIFT
        for atom, coefficient in index.terms:
            if (term := Index(((atom, coefficient),))).axes & data.keys():
                scaled = of_atom(atom) if coefficient == 1 else of_atom(atom) * _size(coefficient)
                index, rest = index - term, _add(rest, scaled)
        return index.substitute(known), rest

    def of_atom(atom: Atom) -> Node:
        if isinstance(atom, Axis):
            return data[atom]
        return expr.apply("floordiv", whole(atom.dividend), _size(atom.divisor))

    def whole(index: Index) -> Node:
        part, rest = split(index)
        return _add(expr.index_value(part), rest)

    def move(old: Node, args: list[Node]) -> Node:
        match old.op:
            case "load":
                offset, shift = split(old.index)
                return expr.load(old.attr, offset, mask & args[0], _add(args[1], shift))
            case "index":
                return whole(old.index)
            case "nonneg" if old.axes & data.keys():
                return whole(old.index) >= 0
            case "nonneg":
                return expr.nonneg(old.index.substitute(known))
        return expr.with_args(old, args)

    return expr.rewrite([element], move)[0]


def _size(size: int) -> Node:
    return expr.index_value(Index((), size))


def _add(a: Node, b: Node) -> Node:
    return b if a is NO_SHIFT else a if b is NO_SHIFT else a + b
