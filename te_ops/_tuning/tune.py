"""`tune`, and how several kernels share one budget."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from te_ops import _libraries
from te_ops._errors import BadType, BadValue, naming
from te_ops._jit import memory_cache
from te_ops._jit.kernel import Kernel
from te_ops._jit.op import Op
from te_ops._runtime import records
from te_ops._runtime.target import Target
from te_ops._tuning.budget import Bar, Budget, showing
from te_ops._tuning.callbacks import restoring
from te_ops._tuning.jobs import Job
from te_ops._tuning.report import KernelReport, Report
from te_ops._tuning.runners import LocalRunner, RunnerPool, check_key, tracker_address

_DEFAULT_SECONDS = 30
# Less than this does a kernel no good. The rest then wait for the next run.
_LEAST_SECONDS, _LEAST_TRIALS = 4, 4
# The system's timers overflow on limits of a few weeks.
_LONGEST_TIMEOUT = 24 * 3600


def tune(
    op: Callable[..., Any],
    /,
    *inputs: Any,
    seconds: float | None = None,
    trials: int | None = None,
    target: Any = None,
    timeout: float | None = None,
    tracker: str | None = None,
    key: str | None = None,
    progress: bool = True,
) -> Report:
    """Search for a faster schedule, and store it for later calls in any process.

    `inputs` are arrays or Specs, as for `op.compile`; with named extents, the kernel for any size
    is tuned. In place of an op, give a model or any function: it is called once on the inputs, and
    every kernel that it uses is tuned.

    The run ends when `seconds` or `trials` is spent; with neither, after 30 seconds. `timeout`
    limits one candidate. With `tracker="host:port"`, the RPC servers of `key` do the measuring.
    """
    settings = Settings(seconds, trials, timeout, tracker, key, progress)
    if isinstance(op, Op):
        budget = settings.budget()
        return run([Job.of_op(op, inputs, target)], settings, budget)
    if not callable(op) or isinstance(op, Kernel):
        raise BadType(f"tune: expected an op, a model or a function, got {type(op).__name__}")
    if target is not None:
        raise BadValue("tune: `target` is for an op; a model's kernels follow its arrays")
    if not (jobs := Job.used_by(lambda: op(*inputs))):
        raise BadValue(
            f"tune: {getattr(op, '__name__', type(op).__name__)} used no kernel of te-ops; "
            'a TE function needs @te_ops.op, and a model needs torch.compile(backend="te_ops") '
            "or te_ops.torch.accelerate"
        )
    return run(jobs, settings, settings.budget())


@dataclass(frozen=True)
class Settings:
    """The keywords of `tune`. Making one checks them, and that tuning can be done here."""

    seconds: float | None = None
    trials: int | None = None
    timeout: float | None = None
    tracker: str | None = None
    key: str | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        _check_positive("seconds", self.seconds, numbers.Real)
        _check_positive("trials", self.trials, numbers.Integral)
        _check_positive("timeout", self.timeout, numbers.Real)
        if (self.tracker is None) != (self.key is None):
            raise BadValue("tune: `tracker` and `key` go together, and only one was given")
        if self.tracker is not None:  # Now, and not after a long script.
            tracker_address(self.tracker)
            check_key(self.key)
        records.check_writable()

    def budget(self) -> Budget:
        """A budget whose clock starts now."""
        seconds = self.seconds or (math.inf if self.trials else _DEFAULT_SECONDS)
        return Budget(float(seconds), self.trials or math.inf)


def _check_positive(name: str, value: Any, kind: Any) -> None:
    expected = "a whole number above 0" if kind is numbers.Integral else "a finite number above 0"
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind)):
        raise BadType(f"tune: `{name}` must be {expected}, got {value!r}")
    if value is not None and not 0 < value < math.inf:
        raise BadValue(f"tune: `{name}` must be {expected}, got {value!r}")


def run(jobs: Sequence[Job], settings: Settings, budget: Budget) -> Report:
    _libraries.import_compiler()
    timeout = settings.timeout and float(min(settings.timeout, _LONGEST_TIMEOUT))
    if settings.tracker:
        jobs = _of_one_target(jobs)
    with contextlib.ExitStack() as stack:
        # Also after Ctrl-C, this process uses the verdicts so far.
        stack.callback(memory_cache.forget_all)
        bar = stack.enter_context(showing(budget, shown=settings.progress))
        pools = {
            target: stack.enter_context(contextlib.closing(_open(target, settings)))
            for target in dict.fromkeys(job.wanted.target for job in jobs)
        }
        return Report(tuple(_tune_all(jobs, pools, budget, bar, timeout)))


def _of_one_target(jobs: Sequence[Job]) -> list[Job]:
    """The jobs with the largest kernel's target, since a key's servers are held for only one."""
    target = max(jobs, key=lambda job: job.size).wanted.target
    if others := [job.name for job in jobs if job.wanted.target != target]:
        message = f"the servers measure for one target, so these are not tuned: {', '.join(others)}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return [job for job in jobs if job.wanted.target == target]


def _open(target: Target, settings: Settings) -> RunnerPool:
    if settings.tracker is None or settings.key is None:
        return RunnerPool([LocalRunner(target)])
    from te_ops._tuning.rpc import connect

    return RunnerPool(connect(settings.tracker, settings.key, target))


def _tune_all(
    jobs: Sequence[Job],
    pools: dict[Target, RunnerPool],
    budget: Budget,
    bar: Bar,
    timeout: float | None,
) -> list[KernelReport]:
    """Each kernel gets a part of the budget by its share of their time, less if tuned before."""
    from te_ops._tuning import kernel, survey

    shares, builders = survey.shares(jobs, pools, budget, bar, timeout)
    claims = [
        share / (1 + kernel.earlier_trials(job, pools[job.wanted.target]))
        for job, share in zip(jobs, shares, strict=True)
    ]
    reports: list[KernelReport] = []
    waiting = sorted(range(len(jobs)), key=lambda i: -claims[i])
    for position, i in enumerate(waiting):
        job, pool = jobs[i], pools[jobs[i].wanted.target]
        report = kernel.untouched(job, pool)
        if not reports or (budget.trials > 0 and budget.seconds >= _LEAST_SECONDS / 2):
            share = claims[i] / sum(claims[other] for other in waiting[position:])
            part = budget.part(share, least_seconds=_LEAST_SECONDS, least_trials=_LEAST_TRIALS)
            with naming(job.name), restoring():
                try:
                    with job.assuming():
                        report = kernel.tune(job, pool, part, bar, timeout, builders.pop(i, None))
                except BadValue as error:
                    if len(jobs) == 1:
                        raise
                    warnings.warn(f"{job.name} is not tuned: {error}", RuntimeWarning, stacklevel=4)
                    report = replace(report, configuration="no inputs")
                # With the winner in the cache, the next process needs no compiler.
                memory_cache.of(job.wanted.definition).forget()
                memory_cache.find(job.wanted).executable()
        reports.append(replace(report, _calls=job.calls, _share=shares[i]))
    return reports
