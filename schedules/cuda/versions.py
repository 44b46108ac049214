"""A step whose packets depend on a run-time extent has two kernels: for aligned rows, and for any.

    x[i * 4 * ((n + 3) // 4) + j]        x[i * n + j]

The first knows what a kernel for such a fixed n knows, and so has the same packets. The host
launches one of the two. With a branch in one kernel, both would take the registers of the second.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import are_constant, divide, divides, maximum
from te_ops.schedules.cuda.sizes import ceil_div

#: Gives a formula for a size that has the same value wherever the version runs.
Rewrite = Callable[[int], int]


class Version:
    """One of the two. A rule tells it what each extent should be a multiple of."""

    def __init__(self, *, aligned: bool = False) -> None:
        self._aligned = aligned
        self._paddings: dict[int, None] = {}

    @property
    def applies(self) -> int:
        """1 where all that it has taken to be multiples are so, and 0 elsewhere."""
        return maximum(0, 1 - sum(self._paddings))

    def rewrite(self, multiples: Mapping[int, int]) -> Rewrite:
        rounded = {
            extent: ceil_div(extent, width) * width
            for extent, width in multiples.items()
            if self._aligned and not are_constant(extent) and not divides(width, extent)
        }
        self._paddings |= {multiple - extent: None for extent, multiple in rounded.items()}

        def aligned(size: int) -> int:
            for extent, multiple in rounded.items():
                times, rest = divide(size, extent)
                size = times * multiple + rest
            return size

        return aligned

    def of(self, nest: Nest, multiples: Mapping[int, int]) -> Nest:
        """The nest in this version. An extent that is part of no index need not be a multiple."""
        parts = {c for index in nest.indices for c in (index.constant, *dict(index.terms).values())}
        sizes = [part for part in parts if not are_constant(part)]
        wanted = {n: w for n, w in multiples.items() if any(divide(s, n)[0] != 0 for s in sizes)}
        rewrite = self.rewrite(wanted)
        return _rewritten(nest, rewrite) if any(rewrite(n) != n for n in wanted) else nest


def _rewritten(nest: Nest, rewrite: Rewrite) -> Nest:
    axes = {axis: Axis(axis.position, rewrite(axis.extent)) for axis in nest.axes}

    def index(old: Index) -> Index:
        new = Index((), rewrite(old.constant))
        for atom, coefficient in old.terms:
            if isinstance(atom, Axis):
                new += Index.of(axes.get(atom, atom)) * rewrite(coefficient)
            else:
                new += index(atom.dividend) // rewrite(atom.divisor) * rewrite(coefficient)
        return new

    def move(old: Node, args: list[Node]) -> Node:
        match old.op:
            case "load":
                return expr.load(old.attr, index(old.index), *args)
            case "index":
                return expr.index_value(index(old.index))
            case "nonneg":
                return expr.nonneg(index(old.index))
        return expr.with_args(old, args)

    moved = nest.map_values(lambda values: expr.rewrite(values, move))
    writes = tuple(replace(write, offset=index(write.offset)) for write in moved.writes)
    return Nest(tuple(axes.values()), writes, frozenset(axes[axis] for axis in nest.reduced))
