"""Reports an index that was computed at run time and is out of bounds.

The host does not wait for a kernel, so it cannot raise. As with PyTorch's device assertions, the
thread that finds the index traps, and the next call that waits for the stream fails.
"""

from dataclasses import replace

from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Nest, Stage


class Trap(Buffer):
    """A buffer that takes no memory: a thread that stores a true value in it traps."""


def with_traps(graph: Graph) -> Graph:
    """Turn each reduction into a fault flag into elementwise traps, which can join a pass."""

    def convert(stage: Stage) -> Stage:
        if not isinstance(stage, Nest) or not graph.faults.keys() & stage.written:
            return stage
        (write,) = stage.writes
        return Nest(stage.axes, (replace(write, buffers=(Trap("bool", 0),), reducer=None),))

    return replace(graph, stages=tuple(map(convert, graph.stages)))


def describe(graph: Graph) -> list[str]:
    stages = dict.fromkeys(graph.faults.values())
    return [f"traps if an index is out of bounds in stage {stage!r}" for stage in stages]
