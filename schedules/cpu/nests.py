"""Chooses the rule for one nest."""

from dataclasses import replace

from te_ops._fusion.partials import with_partials
from te_ops._ir.nest import Nest
from te_ops.schedules.cpu import transposes
from te_ops.schedules.cpu.cache_policy import CachePolicy
from te_ops.schedules.cpu.config import DEFAULT, Config
from te_ops.schedules.cpu.copies import Copy
from te_ops.schedules.cpu.elementwise import Elementwise
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.reduction import Reduction
from te_ops.schedules.cpu.unroll_and_jam import (
    remainder,
    unroll_and_jam,
    unroll_factor,
    unroll_residues,
)
from te_ops.schedules.step import Step


def schedule_nest(
    nest: Nest,
    machine: Machine,
    config: Config,
    *,
    parallel: bool,
    policy: CachePolicy | None = None,
) -> list[Step]:
    """One step, or two for a split reduction."""
    policy = policy or CachePolicy.of([nest], machine, config)
    if Copy.accepts(nest) and not policy.nontemporal:
        return [Step((nest,), Copy.default(nest, config, parallel=parallel))]
    stage = nest
    if axis := transposes.across(nest):
        nest = transposes.arrange(nest, axis, machine.lanes)
        # A square has many streams already, and none of them is long.
        policy = replace(policy, prefetch=0, nontemporal=frozenset(), excess=0)
        config = replace(config, jam=1)
    body = unroll_residues(nest, policy)
    factor = unroll_factor(body, config)
    if not nest.reduced:
        rule = Elementwise.default(
            unroll_and_jam(body, factor), machine, config, policy, parallel=parallel
        )
        return [Step((stage,), rule)]
    reduction = Reduction.default(
        unroll_and_jam(body, factor), machine, config, policy, parallel=parallel
    )
    if reduction.splits == 1:
        return [Step((stage,), replace(reduction, remainder=remainder(body, factor)))]
    partial, finish = with_partials(nest, reduction.split_axis)
    body = unroll_residues(partial, policy)
    jammed, rest = unroll_and_jam(body, factor), remainder(body, factor)
    first = Step((partial,), replace(reduction, nest=jammed, remainder=rest))
    return [first, *schedule_nest(finish, machine, DEFAULT, parallel=False)]
