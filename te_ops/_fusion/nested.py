"""Turns a sum of sums into one sum, and likewise a maximum of maxima.

t[n, c] = Σ_hw x[n, c, hw];  y[c] = Σ_n t[n, c]   ->   y[c] = Σ_(n, hw) x[n, c, hw]
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from te_ops._fusion.reasons import is_worth_a_remark
from te_ops._ir import axes
from te_ops._ir.expr import NO_SHIFT, TRUE, Buffer
from te_ops._ir.index import Index, flatten
from te_ops._ir.nest import Nest, Stage
from te_ops._ir.remarks import decline


def join_nested(stages: Sequence[Stage], visible: Collection[Buffer]) -> list[Stage]:
    """Takes normalised stages, with one write to a nest. Buffers in `visible` stay written."""
    readers = Counter(buffer for stage in stages for buffer in stage.reads)
    reductions: dict[Buffer, Nest] = {}
    result: dict[Stage, None] = {}
    for stage in stages:
        if isinstance(stage, Nest) and stage.reduced:
            inner = reductions.get(stage.loads[0].attr) if len(stage.loads) == 1 else None
            if inner and inner.writes[0].reducer == stage.writes[0].reducer:
                source = stage.loads[0].attr
                del reductions[source]
                is_private = readers[source] == 1 and source not in visible
                joined = _join(inner, stage) if is_private else "its result is also used elsewhere"
                if isinstance(joined, Nest):
                    del result[inner]
                    stage = joined
                elif is_worth_a_remark(inner):
                    decline("nested reductions", inner, joined)
            reductions[stage.writes[0].buffers[0]] = stage
        result[stage] = None
    return list(result)


def _join(inner: Nest, outer: Nest) -> Nest | str:
    """One nest for two reductions with the same reducer, or the reason why there is none."""
    (first,), (second,) = inner.writes, outer.writes
    load = second.values[0]
    if len(second.values) > 1 or load.op != "load":
        return "its results are converted or computed on before the outer reduction takes them"
    # Both must count through the inner results in order, each once.
    in_order = first.offset == flatten(inner.kept) and load.index == flatten(outer.axes)
    if not in_order or load.args != (TRUE, NO_SHIFT) or outer.size != first.buffers[0].size:
        return "the outer reduction does not read each of its results once, in order"
    pieces = axes.refine([axis.extent for axis in inner.kept], [axis.extent for axis in outer.axes])
    if pieces is None:
        return "the outer reduction's loops cannot be split to match those over its results"
    inner = axes.split(inner, dict(zip(inner.kept, pieces[0], strict=True)))
    outer = axes.split(outer, dict(zip(outer.axes, pieces[1], strict=True)))
    same = dict(zip(outer.axes, inner.kept, strict=True))
    offset = outer.writes[0].offset.substitute({old: Index.of(new) for old, new in same.items()})
    write = replace(inner.writes[0], buffers=second.buffers, offset=offset)
    reduced = inner.reduced | {same[axis] for axis in outer.reduced}
    return axes.normalise(Nest(inner.axes, (write,), reduced))
