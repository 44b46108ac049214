"""A scatter in a TE graph: a reduction in which each term counts for one position.

    table[row, c] = Σ_k dy[k, c]  where  row == ids[k]

That is its meaning, under TVM's own compiler too. A marker tells lowering and differentiation that
they need not try every term for every row.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from tvm import te, tirx

from te_ops._frontend import markers
from te_ops._frontend.extents import to_tir

#: Gets the result's axes and the terms'. Gives the term, and its position on each scattered axis.
Term = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, Mapping[int, Any]]]

_PRODUCT = te.comm_reducer(lambda a, b: tirx.Mul(a, b), lambda dtype: tirx.const(1, dtype), "prod")
#: Each reducer, and its identity in a dtype.
_REDUCERS: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "add": (te.sum, partial(tirx.const, 0)),
    "mul": (_PRODUCT, partial(tirx.const, 1)),
    "min": (te.min, tirx.max_value),
    "max": (te.max, tirx.min_value),
}


def scatter(how: str, shape: Sequence[int], counts: Sequence[int], term: Term, name: str) -> Any:
    """Reduce terms of the shape `counts`. One whose position is out of range is left out.

    A term is a load, and neither it nor its int64 positions depend on a scattered axis.
    """
    axes = [te.reduce_axis((to_tir(0), to_tir(count)), "k") for count in counts]

    def element(*at: Any) -> Any:
        value, positions = term(at, [axis.var for axis in axes])
        matches = (tirx.EQ(at[axis], position) for axis, position in positions.items())
        holds, (reducer, identity) = reduce(tirx.And, matches), _REDUCERS[how]
        # TVM's own lowering ignores `where`.
        chosen = tirx.Select(holds, value, identity(str(value.ty)))
        return reducer(chosen, axis=axes, where=holds)

    return te.compute([to_tir(n) for n in shape], element, name, attrs={markers.SCATTER: True})


def is_scatter(op: Any) -> bool:
    return isinstance(op, te.ComputeOp) and markers.SCATTER in (op.attrs or ())


def term_of(op: Any) -> Any:
    return op.body[0].source[0].true_value


def positions_of(op: Any) -> dict[int, Any]:
    """A term's position on each scattered axis."""
    matches = [op.body[0].condition]
    while isinstance(matches[0], tirx.And):
        matches[:1] = matches[0].a, matches[0].b
    return {i: m.b for i, axis in enumerate(op.axis) for m in matches if m.a.same_as(axis.var)}
