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


def lone_position(term: Node, axis: Axis) -> Node | None:
    """The one position on the axis at which a term may be other than 0, if data says which.

    A sum of such terms, as in the gradient of `y[i, label[i]]`, is a gather in disguise.
    """
    if term.op != "select" or not _is_zero(term.args[2]):
        return None
    own, pending, seen = expr.index_value(Index.of(axis)), [term.args[0]], set[Node]()
    while pending:
        for test in set(expr.conjuncts(pending.pop())) - seen:
            seen.add(test)
            if test.op == "select" and _is_zero(test.args[2]):
                pending += test.args[:2]
    pairs = (test.args for test in expr.walk([term.args[0]]) if test in seen and test.op == "eq")
    others = (b if a is own else a for a, b in pairs if a is own or b is own)
    return next((other for other in others if axis not in other.axes), None)


def term_at(term: Node, axis: Axis, position: Node) -> Node:
    """The term at that position, and 0 if the axis does not have it."""
    inside = (position >= 0) & (position < _size(axis.extent))
    return expr.select(inside, pick(term, {axis: position}, inside), 0)


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.attr == 0
