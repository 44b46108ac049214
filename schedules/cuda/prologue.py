"""Saves the launch of the prologue: the small stages before a kernel's first pass.

A launch costs the host more than all else in a call. So a small table of the inputs, such as batch
norm's pivots, is computed again where it is read, and a counter's update joins a later launch.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from te_ops._ir import expr
from te_ops._ir.expr import NO_SHIFT, TRUE, Buffer, Node
from te_ops._ir.graph import Graph
from te_ops._ir.index import Index
from te_ops._ir.nest import Nest, Stage, Write
from te_ops._ir.remarks import decline
from te_ops._symbolic.size import hint
from te_ops.schedules.cuda.checks import Trap
from te_ops.schedules.groups import Setting, keys

# Beyond so many operations for each reader, the code would grow by more than a launch is worth.
_MAX_OPERATIONS = 64
_HAS_OUTPUT = "an output is written before the first pass, so the launch would stay"


class RecomputedTables:
    """The prologue's tables that their readers recompute. Hoisting restores those that pay."""

    def __init__(self, stages: Sequence[Stage], graph: Graph) -> None:
        large = keys(stages)
        self._tables: dict[Buffer, tuple[Nest, Write]] = {}
        prologue = list(itertools.takewhile(lambda stage: stage not in large, stages))
        # Its launch would stay, and the inputs would be read after their new values are written.
        has_output = any(
            s.size not in (0, 1) and s.written.keys() & graph.arguments for s in prologue
        )
        for nest in (stage for stage in prologue if isinstance(stage, Nest)):
            reasons = []
            for write in _tables_of_inputs(nest, graph):
                if reason := _HAS_OUTPUT if has_output else _why_stored(write, stages):
                    reasons.append(reason)
                else:
                    self._tables[write.buffers[0]] = nest, write
            if reasons:
                decline("recomputation", nest, reasons[0])

    def apply(self, nest: Nest) -> Nest:
        """The nest with those tables inlined: it neither reads nor writes them."""
        values = {load: self._value(load) for load in nest.loads if load.attr in self._tables}
        writes = tuple(write for write in nest.writes if write.buffers[0] not in self._tables)
        if not values and len(writes) == len(nest.writes):
            return nest
        return replace(nest, writes=writes).map_values(lambda old: expr.replace(old, values))

    def _value(self, load: Node) -> Node:
        nest, write = self._tables[load.attr]
        (value,) = expr.reindex(write.values, dict.fromkeys(nest.axes, load.index))
        return expr.cast(value, load.dtype)


def _tables_of_inputs(nest: Nest, graph: Graph) -> list[Write]:
    """The nest's dense temporaries, if it is one loop that reads only inputs."""
    inputs = graph.arguments[: len(graph.inputs)]
    if nest.reduced or len(nest.axes) > 1 or not set(nest.reads) <= set(inputs):
        return []
    return [
        write
        for write in nest.writes
        if write.buffers[0] not in graph.arguments
        and not isinstance(write.buffers[0], Trap)
        and write.offset == sum(map(Index.of, nest.axes), Index())
    ]


def _why_stored(write: Write, stages: Sequence[Stage]) -> str | None:
    """Why some reader cannot recompute a table; None if all can."""
    (table,) = write.buffers
    for reader in (stage for stage in stages if table in stage.reads):
        if not isinstance(reader, Nest):
            return "a stage that is not a loop nest reads its table"
        loads = [load for load in reader.loads if load.attr is table]
        if any(load.args[0] is not TRUE or load.args[1] is not NO_SHIFT for load in loads):
            return "its table is read under a condition, or at an index that is data"
        # Only what varies along few axes can be hoisted again, and a window varies along more.
        if any(hint(reader.points(load.axes)) > hint(table.size) for load in loads):
            return "its table is read through a window"
        if (operations := len(loads) * len(expr.walk(write.values))) > _MAX_OPERATIONS:
            return f"a reader would gain {operations} operations, and may gain {_MAX_OPERATIONS}"
    return None


def postpone_counters(settings: Mapping[Stage, Setting], graph: Graph) -> dict[Stage, Setting]:
    """Drop empty nests, and move the scalar outputs at the start to just before the last stage."""
    stages = [stage for stage in settings if stage.written]
    unread = set(graph.arguments).difference(*(stage.reads for stage in stages))
    counters = list(
        itertools.takewhile(
            lambda s: isinstance(s, Nest) and s.size == 1 and unread.issuperset(s.written),
            stages[:-1],
        )
    )
    order = *stages[len(counters) : -1], *counters, *stages[-1:]
    return {stage: settings[stage] for stage in order}
