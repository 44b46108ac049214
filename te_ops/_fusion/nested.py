"""Turns a sum of sums into one sum, and likewise a maximum of maxima.

t[n, c] = Σ_hw x[n, c, hw];  y[c] = Σ_n t[n, c]   ->   y[c] = Σ_(n, hw) x[n, c, hw]
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from te_ops._ir import axes
from te_ops._ir.expr import NO_SHIFT, TRUE, Buffer
from te_ops._ir.index import Index, flatten
from te_ops._ir.nest import Nest, Stage


def join_nested(stages: Sequence[Stage], visible: Collection[Buffer]) -> list[Stage]:
    """Takes normalised stages, with one write to a nest. Buffers in `visible` stay written."""
    readers = Counter(buffer for stage in stages for buffer in stage.reads)
    private_sums: dict[Buffer, Nest] = {}
    result: dict[Stage, None] = {}
    for stage in stages:
        if isinstance(stage, Nest) and stage.reduced:
            inner = private_sums.get(stage.values[0].attr) if stage.values[0].op == "load" else None
            if inner and (joined := _join(inner, stage)):
                del result[inner]
                stage = joined
            target = stage.writes[0].buffers[0]
            if readers[target] == 1 and target not in visible:
                private_sums[target] = stage
        result[stage] = None
    return list(result)


def _join(inner: Nest, outer: Nest) -> Nest | None:
    (first,), (second,) = inner.writes, outer.writes
    load = second.values[0]
    if first.reducer != second.reducer or len(second.values) > 1 or load.args != (TRUE, NO_SHIFT):
        return None
    # Both must count through the inner results in order, each once.
    if first.offset != flatten(inner.kept) or load.index != flatten(outer.axes):
        return None
    if outer.size != first.buffers[0].size:
        return None
    pieces = axes.refine([axis.extent for axis in inner.kept], [axis.extent for axis in outer.axes])
    if pieces is None:
        return None
    inner = axes.split(inner, dict(zip(inner.kept, pieces[0], strict=True)))
    outer = axes.split(outer, dict(zip(outer.axes, pieces[1], strict=True)))
    same = dict(zip(outer.axes, inner.kept, strict=True))
    offset = outer.writes[0].offset.substitute({old: Index.of(new) for old, new in same.items()})
    write = replace(inner.writes[0], buffers=second.buffers, offset=offset)
    reduced = inner.reduced | {same[axis] for axis in outer.reduced}
    return axes.normalise(Nest(inner.axes, (write,), reduced))
