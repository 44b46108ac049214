"""Finds the extremes of floats among their bits, which need no widening and no test for NaN.

As integers, sizes are in order, with NaN on top. Signed values are not, but the greatest, the least
and any NaN are among three: the integers' signed maximum and minimum, and their unsigned maximum.
"""

from dataclasses import replace
from functools import partial, reduce

from te_ops._dtypes import HALVES
from te_ops._ir import axes, expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import flatten
from te_ops._ir.nest import Nest, Write
from te_ops._ir.reducer import named
from te_ops._spec import ITEMSIZE
from te_ops._symbolic.size import hint

# Fewer do not repay the nest that turns the integers back.
_MIN_TERMS, _MIN_POINTS = 256, 1 << 16

#: An integer reduction: `max` or `min`, and its term.
_Search = tuple[str, Node]


def on_bits(nest: Nest) -> list[Nest]:
    """The nest with integer reductions, and one that finds its extremes among their results."""
    if hint(nest.points(nest.reduced)) < _MIN_TERMS or nest.size_hint < _MIN_POINTS:
        return [nest]
    offset, size = flatten(nest.kept), nest.points(frozenset(nest.kept))
    searches: dict[_Search, Buffer] = {}
    others, finishes = [], []
    for write in nest.writes:
        if not (found := _searches_for(write)):
            others.append(write)
            continue
        assert write.reducer
        dtype, wanted = found
        results = (searches.setdefault(s, Buffer(s[1].dtype, size)) for s in wanted)
        floats = (expr.cast(expr.bitcast(expr.load(b, offset), dtype), "float32") for b in results)
        extreme = reduce(partial(expr.apply, write.reducer.kind), floats)
        stored = expr.cast(extreme, write.buffers[0].dtype)
        finishes.append(Write(write.buffers, write.offset, (stored,)))
    if not finishes:
        return [nest]
    integers = (
        Write((buffer,), offset, (term,), named(kind, term.dtype))
        for (kind, term), buffer in searches.items()
    )
    finish = axes.normalise(Nest(nest.kept, tuple(finishes)))
    return [replace(nest, writes=(*others, *integers)), finish]


def _searches_for(write: Write) -> tuple[str, list[_Search]] | None:
    """For an extreme of an array's elements or their sizes: its dtype, and what to search for."""
    if not write.reducer or write.reducer.kind not in ("max", "min"):
        return None
    value, is_size = write.values[0], False
    while value.dtype in ("float32", *HALVES) and value.op in ("cast", "fabs"):
        # A cast to 16 bits rounds.
        if value.op == "cast" and value.dtype in HALVES:
            return None
        value, is_size = value.args[0], is_size or value.op == "fabs"
    if value.op != "load" or value.dtype not in ("float32", *HALVES):
        return None
    width = 8 * ITEMSIZE[value.dtype]
    signed, unsigned = (expr.bitcast(value, f"{kind}{width}") for kind in ("int", "uint"))
    if is_size:
        size = signed & (2 ** (width - 1) - 1)
        return (value.dtype, [("max", size)]) if write.reducer.kind == "max" else None
    if value.dtype in HALVES:
        return value.dtype, [("max", signed), ("min", signed), ("max", unsigned)]
    return None
