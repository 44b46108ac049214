"""Writes the text of `Kernel.explain()`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

from te_ops._ir.expr import Buffer, Node
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Nest, Stage
from te_ops._ir.scan import Scan
from te_ops._symbolic.size import hint, symbol
from te_ops.schedules.step import Step
from te_ops.schedules.workspace import workspace

#: Says what keeps a nest from running at full speed, given the buffers' names.
SlowPaths = Callable[[Nest, Mapping[Buffer, str]], Iterable[str]]


def explain(
    graph: Graph,
    steps: Sequence[Step],
    argument_names: Sequence[str],
    slow_paths: SlowPaths,
    *,
    task: str = "task",
    configuration: str = "default",
) -> str:
    """Describe each step. One at least half the size of the largest is called a pass."""
    names = dict(zip(graph.arguments, argument_names, strict=True))
    temporaries, workspace_bytes = workspace(graph, steps)
    names |= {buffer: f"t{i}" for i, buffer in enumerate(temporaries)}
    largest = max((step.size_hint for step in steps), default=0)

    lines, passes = [], 0
    for step in steps:
        is_pass = 2 * step.size_hint >= largest
        passes += is_pass
        rule, _, details = step.schedule.describe().partition("\n")
        title = f"pass {passes}" if is_pass else "small step"
        tasks = f"{hint(step.schedule.tasks)} {task}(s)"
        origin = f"{configuration} configuration"
        if step.tuned:
            changes = ", ".join(f"{name}={value}" for name, value in sorted(step.tuned.items()))
            origin = f"tuned configuration ({changes})"
        lines.append(f"{title}: {rule}, {tasks}, {origin}")
        lines += details.splitlines()
        # A stage fills its buffers. Its own count leaves out the axis of a split reduction.
        written = {b: hint(b.nbytes) for stage in step.stages for b in stage.written}
        reads = (read for stage in step.stages for read in stage.reads.items())
        read = {b: hint(n) for b, n in reads if b not in written}
        for verb, moved in (("reads", read), ("writes", written)):
            listed = ", ".join(names[buffer] for buffer in names if buffer in moved)
            lines.append(f"  {verb} {sum(moved.values())} bytes: {listed or 'nothing'}")
        if is_pass:
            nests = [
                stage
                for stage in map(_own_work, step.stages)
                if isinstance(stage, Nest) and stage.size == step.size and stage.size_hint > 1
            ]
            notes = dict.fromkeys(note for nest in nests for note in slow_paths(nest, names))
            lines += (f"  slow: {note}" for note in notes)
    lines.append(f"workspace: {hint(workspace_bytes)} bytes")
    if graph.symbols:
        typical = ", ".join(f"{s.name} = {hint(symbol(*s))}" for s in graph.symbols)
        lines.append(f"bytes and counts vary with the run-time extents, and are for {typical}")
    return "\n".join(lines)


def _own_work(stage: Stage) -> Stage:
    """A scan's work apart from the scanning, which is never slow."""
    if not isinstance(stage, Scan):
        return stage
    return stage.given(reduce(Node.__add__, stage.prefix.args))
