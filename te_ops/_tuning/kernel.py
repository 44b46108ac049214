"""Tunes one kernel: each of its fused groups in turn, with the others as they stand."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

from te_ops._errors import BadValue, Error
from te_ops._pipeline.package import group_keys
from te_ops._runtime import records
from te_ops._runtime.domain import describe
from te_ops._tuning import verdict
from te_ops._tuning.budget import Bar, Budget
from te_ops._tuning.builder import Builder
from te_ops._tuning.group import Group, release
from te_ops._tuning.jobs import Job
from te_ops._tuning.measure import Comparison, Measurer
from te_ops._tuning.report import NOT_REACHED, KernelReport
from te_ops._tuning.runners import RunnerPool
from te_ops._tuning.space import Planner, Space
from te_ops._tuning.trials import Trials
from te_ops.schedules.groups import Tuned, are_valid_options

_CLOSING_ROUNDS = 9


def stored(job: Job, pool: RunnerPool) -> dict[str, list[records.Record]]:
    """The records of each of the kernel's groups, in order."""
    with job.assuming():
        keys = group_keys(job.traced, pool.target)
    return {key: records.read(key, pool.device) for key in keys}


def earlier_trials(job: Job, pool: RunnerPool) -> int:
    found = (record for some in stored(job, pool).values() for record in some)
    return sum(record.kind == records.TRIAL and record.release == release() for record in found)


def untouched(job: Job, pool: RunnerPool) -> KernelReport:
    return KernelReport(str(job.traced.signature), pool.device, configuration=NOT_REACHED)


def tune(
    job: Job,
    pool: RunnerPool,
    budget: Budget,
    bar: Bar,
    timeout: float | None,
    builder: Builder | None,
) -> KernelReport:
    """`builder` is the job's, if it has one already."""
    bar.start(job.name)
    planner = Planner(job.traced.graph, pool.target)
    verdicts = {key: records.verdict(found) for key, found in stored(job, pool).items()}
    tuned: Tuned = {
        key: record.config
        for key, record in verdicts.items()
        if record and record.config and are_valid_options(record.config, planner.options)
    }
    report, builder = untouched(job, pool), builder or Builder(job, pool.target, timeout)
    with contextlib.closing(builder), tempfile.TemporaryDirectory() as folder:
        measurer = Measurer(job, builder, pool, timeout)
        default = _prepare(measurer)
        if builder.build(tuned).failure:
            tuned = {}  # As a call would have it.
        # Of the kernel as it stands, against the default.
        timing: Comparison | None = None
        keys = list(verdicts)
        for position, key in enumerate(keys):
            waiting = planner.choices(planner.steps(tuned)).keys() & keys[position:]
            if key not in waiting or (budget.is_over and not budget.is_untouched):
                continue
            others = {k: changes for k, changes in tuned.items() if k != key}
            group = Group(key, report.kernel, Space(planner, key, others), measurer)
            trials = Trials(group, budget.part(1 / len(waiting)), bar, Path(folder))
            trials.run(verdict.seconds_needed(measurer, is_resumed=bool(trials.resumed)))
            bar.show("timing the best again")
            winner, win = verdict.settle(group, trials.ratios, trials.holds_elsewhere)
            if group.space.tuned(winner) != tuned or not others:
                tuned, timing = group.space.tuned(winner), None if others else win
            report = _with_trials(report, trials)
        in_use = dict.fromkeys(records.describe(s.tuned) for s in planner.steps(tuned) if s.tuned)
        if in_use and not timing:
            timing = measurer.compare({}, tuned, _CLOSING_ROUNDS)
    if timing and timing.failure:
        raise Error(
            f"the configurations of its groups fail together ({timing.failure}); "
            "drop them with `te-ops tuning forget`"
        )
    default_seconds, best_seconds = timing.seconds if timing else (default.seconds[0],) * 2
    return replace(
        report,
        default_seconds=default_seconds,
        best_seconds=best_seconds,
        configuration="; ".join(in_use) or "default",
        was_busy=(timing or default).was_busy,
        _extents=describe(measurer.extents),
    )


def _prepare(measurer: Measurer) -> Comparison:
    timing = measurer.prepare()
    if timing.failure:
        raise BadValue(
            f"the default kernel does not run on the inputs ({timing.failure}); "
            "give `te_ops.tune` arrays that the op accepts"
        )
    return timing


def _with_trials(report: KernelReport, trials: Trials) -> KernelReport:
    failed = (trial for trial in (*trials.made, *trials.overturned) if trial.failure)
    failures = (f"{records.describe(trial.config)}: {trial.failure}" for trial in failed)
    return replace(
        report,
        trials=report.trials + len(trials.made),
        resumed=report.resumed + trials.resumed,
        failures=(*report.failures, *failures),
    )
