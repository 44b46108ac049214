"""Orders the work on scalars so that a layer's state can be updated in place.

    scale' = f(scale)             t = g(scale)
    t = g(scale)           ->     scale' = f(scale)

On the left, an `out=` that is the old scale would need a temporary, and a launch to copy it back.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from te_ops._ir import expr
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.nest import LOOKAHEAD, Nest, Stage, Write
from te_ops.schedules.groups import Setting


def postpone_updates(settings: Mapping[Stage, Setting], graph: Graph) -> dict[Stage, Setting]:
    """Move each output that may be an input's new value behind the small steps that read that."""
    specs = dict(zip(graph.arguments, graph.inputs + graph.outputs, strict=True))
    inputs, read = graph.arguments[: len(graph.inputs)], {b for s in settings for b in s.reads}

    def old_values(write: Write) -> set[Buffer]:
        (buffer,) = write.buffers
        loaded = {node.attr for node in expr.walk(write.values) if node.op == "load"}
        alike = {b for b in loaded.intersection(inputs) if specs[b] == specs.get(buffer)}
        return set() if buffer in read else alike

    stages, ordered = list(settings), dict[Stage, Setting]()
    waiting: dict[Stage, dict[Stage, Setting]] = {}
    for place, stage in enumerate(stages):
        rest: Stage | None = stage
        if isinstance(stage, Nest) and stage.size == 1:
            updates = {write: old for write in stage.writes if (old := old_values(write))}
            stale, later = set().union(*updates.values()), stages[place + 1 : place + LOOKAHEAD]
            small = itertools.takewhile(lambda other: not settings[other].group, later)
            if readers := [other for other in small if stale.intersection(other.reads)]:
                # They move together, since one may read what another overwrites.
                late = replace(stage, writes=tuple(updates))
                waiting.setdefault(readers[-1], {})[late] = settings[stage]
                others = tuple(write for write in stage.writes if write not in updates)
                rest = replace(stage, writes=others) if others else None
        if rest:
            ordered[rest] = settings[stage]
        ordered |= waiting.pop(stage, {})
    return ordered
