"""Lays out the workspace, which holds the buffers that are neither inputs nor outputs."""

from collections.abc import Sequence

from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._symbolic.size import ceil_div
from te_ops.schedules.step import Step

ALIGNMENT = 64


def workspace(graph: Graph, steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer that is not an argument, and the bytes that all of them take."""
    offsets, size = {}, 0
    for buffer in (b for step in steps for b in step.written):
        if buffer not in graph.arguments and buffer not in offsets:
            offsets[buffer] = size
            size += ceil_div(buffer.nbytes, ALIGNMENT) * ALIGNMENT
    return offsets, size
