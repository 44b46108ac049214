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
from te_ops.schedules.cuda.checks import Trap
from te_ops.schedules.groups import Setting, keys

# Beyond so many operations for each reader, the code would grow by more than a launch is worth.
_MAX_OPERATIONS = 64


class RecomputedTables:
    """The prologue's tables that their readers recompute. Hoisting restores those that pay."""

    def __init__(self, stages: Sequence[Stage], graph: Graph) -> None:
        large, inputs = keys(stages), graph.arguments[: len(graph.inputs)]
        self._tables: dict[Buffer, tuple[Nest, Write]] = {}
        prologue = list(itertools.takewhile(lambda stage: stage not in large, stages))
        # Its launch would stay, and the inputs would be read after their new values are written.
        if any(s.size > 1 and s.written.keys() & graph.arguments for s in prologue):
            return
        for nest in prologue:
            if not isinstance(nest, Nest) or nest.reduced or len(nest.axes) > 1:
                continue
            for write in nest.writes if set(nest.reads) <= set(inputs) else ():
                (buffer,) = write.buffers
                is_table = buffer not in graph.arguments and not isinstance(buffer, Trap)
                is_dense = write.offset == sum(map(Index.of, nest.axes), Index())
                if is_table and is_dense and all(_can_recompute(s, write) for s in stages):
                    self._tables[buffer] = nest, write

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


def _can_recompute(reader: Stage, write: Write) -> bool:
    if not isinstance(reader, Nest):
        return write.buffers[0] not in reader.reads
    loads = [load for load in reader.loads if load.attr is write.buffers[0]]
    is_plain = all(load.args[0] is TRUE and load.args[1] is NO_SHIFT for load in loads)
    # Only what varies along few axes can be hoisted again, and a window varies along more.
    is_plain &= all(reader.points(load.axes) <= write.buffers[0].size for load in loads)
    return is_plain and len(loads) * len(expr.walk(write.values)) <= _MAX_OPERATIONS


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
