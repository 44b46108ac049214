"""The text of `te-ops explain --ir`: an op after each compiler pass, with that pass's remarks."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator, Sequence

from te_ops._ir import remarks
from te_ops._ir.expr import Buffer
from te_ops._ir.nest import Nest, Stage
from te_ops._ir.printer import Printer, indent
from te_ops._ir.remarks import Remark
from te_ops._lower.te_printer import te_graph_lines
from te_ops._pipeline.observers import Pass, Snapshot, observing
from te_ops._runtime.domain import describe
from te_ops._symbolic.size import are_constant, as_symbol, hint, symbol
from te_ops.schedules.step import Step
from te_ops.schedules.workspace import workspace


class Listing:
    """The passes of the latest compilation, as far as it got."""

    def __init__(self) -> None:
        self._passes: dict[Pass, tuple[Snapshot, list[Remark]]] = {}
        #: That of the latest pass, which has the values and hints of any run-time extents.
        self._context = contextvars.Context()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def record(snapshot: Snapshot) -> None:
            # A pass that runs again, as for another op, makes the later ones stale.
            earlier = list(Pass)[: list(Pass).index(snapshot.after)]
            self._passes = {p: found for p, found in self._passes.items() if p in earlier}
            self._passes[snapshot.after] = snapshot, made.copy()
            self._context = contextvars.copy_context()
            made.clear()

        with remarks.collecting() as made, observing(record):
            yield

    @property
    def is_complete(self) -> bool:
        return len(self._passes) == len(Pass)

    def sections(self, wanted: Collection[Pass]) -> Iterator[str]:
        """Each pass is verified after its section is yielded, so that invalid IR can be read."""
        printer = self._context.run(self._printer)
        for after, (snapshot, made) in self._passes.items():
            if after in wanted:
                lines = self._context.run(_lines, snapshot, made, printer)
                yield "\n".join([f"=== {after.value} ===", *lines])
            self._context.run(snapshot.verify)

    def _printer(self) -> Printer:
        """A buffer has one name in all sections: the one in `Kernel.explain`, if it has one."""
        names: dict[Buffer, str] = {}
        for snapshot, _ in self._passes.values():
            if graph := snapshot.graph:
                names |= dict(zip(graph.arguments, snapshot.names, strict=True))
                if snapshot.after is Pass.SCHEDULED:
                    names |= {b: f"t{i}" for i, b in enumerate(workspace(graph, snapshot.ir)[0])}
        return Printer(names)


def _lines(snapshot: Snapshot, made: Sequence[Remark], printer: Printer) -> list[str]:
    if snapshot.graph is None:
        return te_graph_lines(*snapshot.ir)
    if snapshot.after is Pass.TIR:
        return [snapshot.ir.script(), *_comments(made)]
    stages = snapshot.stages
    placed = _place(made, stages)

    def annotated(stage: Stage) -> list[str]:
        return [*_comments(placed.get(stage, ())), *printer.stage(stage)]

    lines = printer.declarations(snapshot.graph, stages)
    if snapshot.after is Pass.SCHEDULED:
        for number, step in enumerate(snapshot.ir):
            body = (line for stage in step.stages for line in annotated(stage))
            lines += ["", *_heading(number, step), *indent(body)]
        lines = _name_parts(lines, stages)
        if typical := {s.name: hint(symbol(*s)) for s in snapshot.graph.symbols}:
            lines.insert(0, f"# Counts of tasks and parts are for {describe(typical)}")
    else:
        lines += (line for stage in stages for line in ("", *annotated(stage)))
    if None in placed:
        lines += ["", "# Of stages that are gone:", *_comments(placed[None])]
    return lines


def _name_parts(lines: list[str], stages: Sequence[Stage]) -> list[str]:
    """Give a name to each count of a reduction's parts that is a long formula of the extents."""
    offsets = (w.offset for stage in stages if isinstance(stage, Nest) for w in stage.writes)
    extents = (axis.extent for offset in offsets for axis in offset.axes if axis.position < 0)
    counts = dict.fromkeys(n for n in extents if not are_constant(n) and not as_symbol(n))
    names = {count: f"parts{i}" for i, count in enumerate(counts)}
    # A later count may be a formula of an earlier one.
    for count, name in reversed(names.items()):
        lines = [line.replace(str(count), name) for line in lines]
    return [f"# {name} varies, and is typically {hint(n)}" for n, name in names.items()] + lines


def _heading(number: int, step: Step) -> list[str]:
    rule, *details = step.schedule.describe().splitlines()
    tuned = ", tuned configuration" if step.tuned else ""
    return [f"step {number}: {rule}, {hint(step.schedule.tasks)} task(s){tuned}", *details]


def _comments(made: Sequence[Remark]) -> list[str]:
    return list(dict.fromkeys(f"# {remark.rule} declined: {remark.reason}" for remark in made))


def _place(made: Sequence[Remark], stages: Sequence[Stage]) -> dict[Stage | None, list[Remark]]:
    """The remarks on each stage. A pass rebuilds stages, so a remark may hold an earlier form."""
    writers = {buffer: stage for stage in stages for buffer in stage.written}
    # Splitting a reduction keeps its values, and leaves its buffers to the nest that finishes it.
    reducers = {_reduced_values(stage): stage for stage in stages}
    present = set(stages)
    placed: dict[Stage | None, list[Remark]] = {}
    for remark in made:
        stage: Stage | None = remark.stage
        if stage not in present:
            values = _reduced_values(remark.stage)
            stage = reducers.get(values) if values else None
            stage = stage or next(filter(None, map(writers.get, remark.stage.written)), None)
        placed.setdefault(stage, []).append(remark)
    return placed


def _reduced_values(stage: Stage) -> tuple[object, ...]:
    return tuple(w.values for w in stage.writes if w.reducer) if isinstance(stage, Nest) else ()
