"""Remarks on the optimisations that a scheduled step goes without.

They are made once for the step, since a rule may schedule a nest several times over.
"""

from te_ops._fusion.reasons import in_bytes, is_worth_a_remark
from te_ops._ir.nest import Nest, ScatterRows, SelectLargest, Stage
from te_ops._ir.remarks import decline
from te_ops._ir.scatter import ScatterReduce
from te_ops._symbolic.size import hint
from te_ops.schedules.cpu import cache_policy, nest_rule, unroll_and_jam
from te_ops.schedules.cpu.blocked import Blocked
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.elementwise import Elementwise
from te_ops.schedules.cpu.machine import CACHE_BYTES, Machine
from te_ops.schedules.cpu.nontemporal import MIN_RUN_BYTES
from te_ops.schedules.cpu.reduction import Reduction
from te_ops.schedules.step import Step

# Nobody expects non-temporal stores of a step that moves less.
_NEARLY_LARGE_BYTES = CACHE_BYTES // 4


def remark_on(step: Step, machine: Machine, config: Config) -> None:
    stage, rule = step.stages[0], step.schedule
    if not is_worth_a_remark(stage):
        return
    reasons = {"non-temporal stores": _why_ordinary_stores(step, machine, config)}
    if rule.tasks == 1:
        reasons["threads"] = _why_one_task(stage, config)
    if isinstance(rule, Blocked):
        reasons["value reuse"] = rule.whole.why_not_kept
    elif isinstance(stage, Nest):
        reasons["unroll-and-jam"] = unroll_and_jam.why_not(stage, config)
    for name, reason in reasons.items():
        if reason:
            decline(name, stage, reason)


def _why_one_task(stage: Stage, config: Config) -> str | None:
    if isinstance(stage, Nest):
        return nest_rule.why_serial(stage, config) or "it is too small to cut into tasks"
    if isinstance(stage, SelectLargest | ScatterRows):
        rows = stage.inputs[0] if isinstance(stage, SelectLargest) else stage.outputs[0]
        if rows.size == stage.width:
            return "it has one row, and threads do not share a row"
        return f"its rows take {in_bytes(hint(rows.nbytes))}, too little to be worth waking threads"
    if isinstance(stage, ScatterReduce):
        return "it has too few terms or rows to share out"
    # A fallback says why in `explain`.
    return None


def _why_ordinary_stores(step: Step, machine: Machine, config: Config) -> str | None:
    nests = [stage for stage in step.stages if isinstance(stage, Nest)]
    outputs = {
        w.buffers[0] for n in nests if n.size == step.size for w in n.writes if not w.reducer
    }
    moved = cache_policy.moved_bytes(nests)
    if not outputs or (moved < _NEARLY_LARGE_BYTES and not config.bypass):
        return None
    if reason := cache_policy.why_ordinary_stores(nests, machine, config):
        return reason
    rules = step.schedule.whole.schedules if isinstance(step.schedule, Blocked) else [step.schedule]
    for rule in rules:
        if isinstance(rule, Elementwise | Reduction):
            outputs -= rule.policy.nontemporal
    if any(outputs & nest.reads.keys() for nest in nests):
        return "a later nest of the step reads the output, and should find it in cache"
    if outputs:
        return f"a task writes an output in contiguous runs of less than {in_bytes(MIN_RUN_BYTES)}"
    return None
