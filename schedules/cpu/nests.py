"""Chooses the rule for one nest."""

from dataclasses import replace

from te_ops._fusion.blocks import with_partials
from te_ops._ir.nest import Nest
from te_ops.schedules.cpu.cache_policy import Flow
from te_ops.schedules.cpu.config import DEFAULT, Config
from te_ops.schedules.cpu.elementwise import Elementwise
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.reduction import Reduction
from te_ops.schedules.cpu.unroll_and_jam import copies, jam
from te_ops.schedules.step import Step


def schedule_nest(
    nest: Nest, machine: Machine, config: Config, *, parallel: bool, flow: Flow | None = None
) -> list[Step]:
    flow = flow or Flow.of([nest], machine, config)
    count = copies(nest, config)
    if not nest.reduced:
        rule = Elementwise.default(jam(nest, count), machine, config, flow, parallel=parallel)
        return [Step((nest,), rule)]
    reduction = Reduction.default(jam(nest, count), machine, config, flow, parallel=parallel)
    if reduction.parts == 1:
        return [Step((nest,), reduction)]
    partial, finish = with_partials(nest, reduction.part)
    first = Step((partial,), replace(reduction, nest=jam(partial, count)))
    return [first, *schedule_nest(finish, machine, DEFAULT, parallel=False)]
