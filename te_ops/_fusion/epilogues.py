"""Fuses a scatter with the elementwise nest that reads it, so that its totals are never stored.

t[ids[k], c] += dy[k, c];  y[i] = bfloat16(t[i])   ->   y[row, c] = bfloat16(total)
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from te_ops._fusion.producers import fuse_producers
from te_ops._ir import expr
from te_ops._ir.expr import Buffer
from te_ops._ir.index import flatten, unflatten
from te_ops._ir.nest import Nest, Stage
from te_ops._ir.scatter import ScatterReduce


def fuse_epilogues(stages: Sequence[Stage], visible: Collection[Buffer]) -> list[Stage]:
    """Takes normalised stages, with one write to a nest. Buffers in `visible` stay written."""
    return fuse_producers("epilogue fusion", stages, visible, offers=_totals, join=_fuse)


def _totals(stage: Stage) -> Buffer | None:
    return stage.outputs[0] if isinstance(stage, ScatterReduce) else None


def _fuse(scatter: ScatterReduce, nest: Stage) -> ScatterReduce | str:
    if not isinstance(nest, Nest) or nest.reduced:
        return "the stage that reads its result is not elementwise"
    (source,), (write,) = scatter.outputs, nest.writes
    total = expr.load(source, flatten(nest.axes))
    is_alike = write.offset == total.index and write.buffers[0].size == nest.size == source.size
    if not is_alike or [load for load in nest.loads if load.attr is source] != [total]:
        return "its reader does not take each of its results once, in order"
    (value,) = expr.reindex(write.values, unflatten(scatter.offset, nest.axes))
    fastest = scatter.row if scatter.column.extent == 1 else scatter.column
    quotients = (q for node in expr.walk([value]) for q in node.index.quotients())
    if any(fastest in quotient.dividend.axes for quotient in quotients):
        return "its reader's loops do not match its rows"
    (result,) = expr.replace([value], {expr.load(source, scatter.offset): scatter.result})
    fused = replace(scatter, outputs=write.buffers, result=result)
    return "its reader's loops do not match its rows" if source in fused.inputs else fused
