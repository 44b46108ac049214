"""Partial results: a reduction is cut into parts, and a second nest combines theirs."""

from dataclasses import replace

from te_ops._ir import axes, expr
from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index, flatten, make_axes
from te_ops._ir.nest import Nest, Write


def with_partials(nest: Nest, split: Axis) -> tuple[Nest, Nest]:
    """Split a reduction: a nest that writes partial results, and one that combines them.

    Each value of the axis `split` gets its own row of partial results.
    """
    kept = flatten(nest.kept)
    width = nest.points(frozenset(nest.kept))
    finish_axes = make_axes([split.extent, *(axis.extent for axis in nest.kept)])
    renamed = {old: Index.of(new) for old, new in zip(nest.kept, finish_axes[1:], strict=True)}
    writes, finishes = [], []
    for write in nest.writes:
        if write.reducer:
            rows = tuple(Buffer(dtype, split.extent * width) for dtype in write.reducer.dtypes)
            loads = tuple(expr.load(row, flatten(finish_axes)) for row in rows)
            finishes.append(
                Write(write.buffers, write.offset.substitute(renamed), loads, write.reducer)
            )
            write = replace(write, buffers=rows, offset=Index.of(split) * width + kept)
        writes.append(write)
    # A rule may keep more axes apart than the results have.
    finish = Nest(finish_axes, tuple(finishes), frozenset(finish_axes) - finishes[0].offset.axes)
    return replace(nest, writes=tuple(writes)), axes.normalise(finish)
