"""Turns a sum of sums into one sum, and likewise a maximum of maxima.

t[n, c] = Σ_hw x[n, c, hw];  y[c] = Σ_n t[n, c]   ->   y[c] = Σ_(n, hw) x[n, c, hw]
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from te_ops._fusion.producers import fuse_producers
from te_ops._ir import axes
from te_ops._ir.expr import NO_SHIFT, TRUE, Buffer
from te_ops._ir.index import Index, flatten
from te_ops._ir.nest import Nest, Stage


def join_nested(stages: Sequence[Stage], visible: Collection[Buffer]) -> list[Stage]:
    """Takes normalised stages, with one write to a nest. Buffers in `visible` stay written."""
    return fuse_producers(
        "nested reductions", stages, visible, offers=_result, join=_join, pairs=_are_alike
    )


def _result(stage: Stage) -> Buffer | None:
    return stage.writes[0].buffers[0] if isinstance(stage, Nest) and stage.reduced else None


def _are_alike(inner: Nest, outer: Stage) -> bool:
    if not (isinstance(outer, Nest) and outer.reduced and len(outer.loads) == 1):
        return False
    return inner.writes[0].reducer == outer.writes[0].reducer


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
