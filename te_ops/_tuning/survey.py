"""Finds each kernel's share of a model's step: the default's time, times the kernel's calls."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence

from te_ops._errors import BadValue, naming
from te_ops._runtime.target import Target
from te_ops._tuning.budget import Bar, Budget
from te_ops._tuning.builder import Builder
from te_ops._tuning.jobs import Job
from te_ops._tuning.measure import Measurer
from te_ops._tuning.runners import RunnerPool

# The most of a run's seconds that it takes.
_BUDGET_SHARE = 0.2


def shares(
    jobs: Sequence[Job],
    pools: Mapping[Target, RunnerPool],
    budget: Budget,
    bar: Bar,
    timeout: float | None,
) -> tuple[list[float], dict[int, Builder]]:
    """The shares, and by its position the builder of each job that was compiled to time it.

    Those that move the most bytes are timed first. When time runs out, the rest are taken to move
    theirs at the usual speed of the others.
    """
    if len(jobs) == 1:
        return [1.0], {}
    part, sizes = budget.part(_BUDGET_SHARE), [job.size + 1 for job in jobs]
    seconds: dict[int, float] = {}
    builders: dict[int, Builder] = {}
    for i in sorted(range(len(jobs)), key=lambda i: -sizes[i] * jobs[i].calls):
        job, pool = jobs[i], pools[jobs[i].wanted.target]
        if part.seconds <= 0:
            break
        bar.start(job.name)
        # If it does not run, its turn will say why.
        with naming(job.name), contextlib.suppress(BadValue), job.assuming():
            builders[i] = Builder(job, pool.target, timeout)
            timing = Measurer(job, builders[i], pool, timeout).prepare()
            if not timing.failure:
                seconds[i] = timing.seconds[0]
    per_byte = statistics.median([seconds[i] / sizes[i] for i in seconds] or [1.0])
    spent = [job.calls * seconds.get(i, per_byte * sizes[i]) for i, job in enumerate(jobs)]
    total = sum(spent)
    return [one / total for one in spent], builders
