"""The CUDA scheduler: chooses a rule for each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from te_ops._fusion.fuse import fuse
from te_ops._fusion.reasons import is_worth_a_remark
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Extern, Nest, Opaque, ScatterRows, SelectLargest, Stage
from te_ops._ir.remarks import decline
from te_ops._ir.scan import Scan
from te_ops._ir.scatter import ScatterReduce
from te_ops._symbolic.size import hint
from te_ops.schedules import aliasing
from te_ops.schedules.cuda import fused, segments, transposing
from te_ops.schedules.cuda.checks import with_traps
from te_ops.schedules.cuda.config import OPTIONS, Config
from te_ops.schedules.cuda.elementwise import Elementwise
from te_ops.schedules.cuda.fallback import Fallback
from te_ops.schedules.cuda.fused import Fused
from te_ops.schedules.cuda.inner import InnerReduction
from te_ops.schedules.cuda.nests import schedule_nest
from te_ops.schedules.cuda.outer import OuterReduction
from te_ops.schedules.cuda.prologue import RecomputedTables, postpone_counters
from te_ops.schedules.cuda.scanning import Scanning, schedule_scan
from te_ops.schedules.cuda.scatter import Scatter
from te_ops.schedules.cuda.selection import Selection, selections
from te_ops.schedules.cuda.sizes import expected
from te_ops.schedules.cuda.tables import hoist_if_it_pays
from te_ops.schedules.cuda.transposing import Transposing
from te_ops.schedules.cuda.updates import postpone_updates
from te_ops.schedules.groups import Setting, Tuned, assign_settings
from te_ops.schedules.step import Schedule, Step

_ANY_NEST = ("threads", "in_flight", "blocks", "merged_points", "launch_instructions")
_CHOICES: dict[type, tuple[str, ...]] = {
    Elementwise: _ANY_NEST,
    Transposing: ("threads", "launch_instructions"),
    InnerReduction: _ANY_NEST,
    OuterReduction: (*_ANY_NEST, "columns"),
    Fused: (*_ANY_NEST, "columns", "cached_bytes"),
    Scanning: ("threads", "in_flight", "blocks"),
    Selection: ("in_flight",),
    Scatter: ("threads",),
    Fallback: ("threads",),
    **dict.fromkeys((segments.Rank, segments.Starts, segments.Chunks, segments.Rows), ("threads",)),
}


def fused_stages(graph: Graph) -> list[Stage]:
    """The graph's stages after fusion and before hoisting, which the groups' keys come from."""
    return fuse(with_traps(graph))


def schedule(
    graph: Graph, stages: Sequence[Stage], config: Config, tuned: Tuned | None = None
) -> list[Step]:
    """Schedule the `fused_stages`. Each group takes `config`, with its changes in `tuned`."""
    inputs = graph.arguments[: len(graph.inputs)]
    recomputed = RecomputedTables(stages, graph)

    def hoist(nest: Nest, config: Config) -> list[Nest]:
        nest = recomputed.apply(nest)
        return hoist_if_it_pays(nest, inputs, config) if nest.writes else [nest]

    settings = assign_settings(stages, hoist, config, OPTIONS, tuned)
    settings = postpone_updates(postpone_counters(settings, graph), graph)
    steps = [step for step in _schedule(list(settings), settings) if step.schedule.tasks != 0]
    return _alternate_directions(steps)


def tunable_fields(rule: Schedule) -> Sequence[str]:
    """The fields of the configuration that shape a rule's launch."""
    return _CHOICES[type(rule)]


def _schedule(stages: Sequence[Stage], settings: Mapping[Stage, Setting]) -> list[Step]:
    steps: list[Step] = []
    pending = list(stages)
    while pending:
        first = pending[0]
        config = settings[first].config
        if not isinstance(first, Nest):
            made, pending = _schedule_extern(first, config), pending[1:]
        elif expected(first.size) > config.merged_points and (
            found := fused.match_passes(pending, config)
        ):
            chain, rule = found
            rule, pending = rule.extended(chain.after)
            steps += _schedule(chain.before, settings)
            made = [Step(tuple(rule.members), rule)]
        else:
            made, pending = _schedule_nest(first, pending[1:], config)
        steps += settings[first].mark(made)
    return steps


def _alternate_directions(steps: Sequence[Step]) -> list[Step]:
    """Run an elementwise pass backwards, to start on what the pass before it left in L2."""
    result, recent = [], set[Buffer]()
    largest = max((hint(step.size) for step in steps), default=0)
    for step in steps:
        rule = step.schedule
        if hint(step.size) == largest:
            streams = {b for s in step.stages if isinstance(s, Nest) for b, _ in s.streams}
            if isinstance(rule, Elementwise) and recent & streams:
                step, streams = replace(step, schedule=replace(rule, backwards=True)), set()
            recent = streams
        result.append(step)
    return result


def _schedule_nest(nest: Nest, rest: list[Stage], config: Config) -> tuple[list[Step], list[Stage]]:
    """The steps for a nest and for any small ones that join it, and the stages that are left."""
    if is_worth_a_remark(nest) and (reason := transposing.why_not(nest)):
        decline("transposing", nest, reason)
    is_small = expected(nest.size) <= config.merged_points
    rule, finish = schedule_nest(nest, config, 1 if is_small and nest.reduced else config.blocks)
    alone = Step((rule.nest,), rule)
    if finish:
        group, rest = fused.start_small(finish, config).extended(rest)
        return [alone, Step(tuple(group.members), group)], rest
    if is_small:
        group, left = fused.start_small(nest, config).extended(rest)
    elif isinstance(rule, InnerReduction | OuterReduction) and len(nest.kept) == 1:
        group, left = fused.start_with(rule, config).extended(rest)
    else:
        return [alone], rest
    return [Step(tuple(group.members), group) if len(group.members) > 1 else alone], left


def _schedule_extern(stage: Extern, config: Config) -> list[Step]:
    if isinstance(stage, Scan):
        return schedule_scan(stage, config)
    if isinstance(stage, SelectLargest):
        return [Step((rule.stage,), rule) for rule in selections(stage, config)]
    if isinstance(stage, ScatterReduce):
        return segments.steps(stage, config.threads)
    if isinstance(stage, ScatterRows):
        return [Step((stage,), Scatter(stage, config.threads))]
    assert isinstance(stage, Opaque)
    return [Step((stage,), Fallback.default(stage, config))]


def in_place_pairs(graph: Graph, steps: Sequence[Step]) -> frozenset[tuple[int, int]]:
    """The (output, input) pairs that may share memory. A launch's nests are checked one by one."""
    apart = [Step((stage,), step.schedule) for step in steps for stage in step.stages]
    rules = [step.schedule for step in steps if isinstance(step.schedule, Fused)]
    outputs = graph.arguments[len(graph.inputs) :]
    return frozenset(
        (o, i)
        for o, i in aliasing.in_place_pairs(graph, apart)
        if graph.outputs[o] == graph.inputs[i]
        and all(rule.may_overwrite(outputs[o], graph.arguments[i]) for rule in rules)
    )
