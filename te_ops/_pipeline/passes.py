"""The compiler passes that follow lowering, in order: fuse, schedule, emit TIR."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from te_ops._codegen.backend import Backend, Emitted
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Stage
from te_ops._pipeline.observers import Pass, Reporter, Snapshot
from te_ops.schedules.groups import Tuned
from te_ops.schedules.step import Step


@dataclass
class PassResults:
    """The results of the passes that have run."""

    fused: list[Stage] = field(init=False)
    steps: list[Step] = field(init=False)
    explanation: str = field(init=False)
    emitted: Emitted = field(init=False)


def run_passes(
    op: str,
    graph: Graph,
    names: Sequence[str],
    backend: Backend,
    tuned: Tuned | None = None,
    *,
    until: Pass = Pass.TIR,
) -> PassResults:
    """`names` are those of the graph's arguments. The op's name is for the log."""
    result, reporter = PassResults(), Reporter(op)

    result.fused = backend.fuse(graph)
    reporter.report(Snapshot(Pass.FUSED, result.fused, graph, names))
    if until is Pass.FUSED:
        return result

    result.steps = backend.schedule(graph, result.fused, tuned)
    result.explanation = backend.explain(graph, result.steps, names)
    reporter.report(Snapshot(Pass.SCHEDULED, result.steps, graph, names))
    if until is Pass.SCHEDULED:
        return result

    result.emitted = backend.generate(graph, result.steps, names)
    reporter.report(Snapshot(Pass.TIR, result.emitted.tir, graph, names))
    return result
