"""The CPU scheduler: chooses a rule for each stage."""

from collections.abc import Sequence

from te_ops._fusion.fission import fission
from te_ops._fusion.fuse import fuse
from te_ops._fusion.hoist import hoist
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Nest, Opaque, ScatterRows, SelectLargest, Stage
from te_ops._ir.scan import Scan
from te_ops._ir.scatter import ScatterReduce
from te_ops.schedules.cpu import blocked, extremes, nest_rule, withheld
from te_ops.schedules.cpu.buckets import Buckets
from te_ops.schedules.cpu.config import DEFAULT, OPTIONS, Config
from te_ops.schedules.cpu.elementwise import Elementwise
from te_ops.schedules.cpu.fallback import Fallback
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.nests import schedule_nest
from te_ops.schedules.cpu.reduction import Reduction
from te_ops.schedules.cpu.scanning import schedule_scan
from te_ops.schedules.cpu.scatter import Scatter
from te_ops.schedules.cpu.selection import Selection
from te_ops.schedules.groups import Setting, Tuned, assign_settings
from te_ops.schedules.step import Schedule, Step


def fused_stages(graph: Graph) -> list[Stage]:
    """The graph's stages after fusion and before hoisting, which the groups' keys come from."""
    return fuse(graph)


def schedule(
    stages: Sequence[Stage], machine: Machine, config: Config = DEFAULT, tuned: Tuned | None = None
) -> list[Step]:
    """Schedule the `fused_stages`. Each group takes `config`, with its changes in `tuned`."""
    for stage in stages:
        if isinstance(stage, Nest):
            nest_rule.fix_short_rows(stage)
    settings = assign_settings(stages, _hoist, config, OPTIONS, tuned, _split)

    def in_order(pending: list[Stage]) -> list[Step]:
        steps: list[Step] = []
        while pending:
            setting = settings.get(pending[0], Setting(config))
            if found := blocked.match(pending, setting.config):
                chain, slices = found
                step, finishes = blocked.apply(chain, slices, machine, setting.config)
                steps += in_order(chain.before)
                made, pending = [step], [*finishes, *chain.after]
            else:
                made, pending = _schedule(pending[0], machine, setting.config), pending[1:]
            if setting.group:
                withheld.remark_on(made[0], machine, setting.config)
            steps += setting.mark(made)
        return steps

    return in_order(list(settings))


def tunable_fields(rule: Schedule) -> Sequence[str]:
    """The fields of the configuration that a rule reads, or that shape the nests which it gets."""
    fields = getattr(rule, "CHOICES", ())
    if isinstance(rule, blocked.Blocked):
        return (*fields, "block_run", "keep", "fission", "hoist")
    return (*fields, "fission", "hoist") if isinstance(rule, Elementwise | Reduction) else fields


def _split(nest: Nest, config: Config) -> list[Nest]:
    parts = fission(nest) if config.fission else [nest]
    return [rewritten for part in parts for rewritten in extremes.on_bits(part)]


def _hoist(nest: Nest, config: Config) -> list[Nest]:
    return hoist(nest) if config.hoist else [nest]


def _schedule(stage: Stage, machine: Machine, config: Config) -> list[Step]:
    if isinstance(stage, Nest):
        parallel = not nest_rule.why_serial(stage, config)
        return schedule_nest(stage, machine, config, parallel=parallel)
    if isinstance(stage, Scan):
        return schedule_scan(stage, machine, config)
    if isinstance(stage, SelectLargest):
        selection = Selection.default(stage)
        return [Step((selection.stage,), selection)]
    if isinstance(stage, ScatterReduce):
        buckets = Buckets.default(stage, machine, config)
        return [Step((stage,), buckets, scratch=buckets.scratch)]
    if isinstance(stage, ScatterRows):
        return [Step((stage,), Scatter(stage, machine.lanes))]
    assert isinstance(stage, Opaque)
    return [Step((stage,), Fallback(stage))]
