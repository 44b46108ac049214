"""One group's trials: each piece of code that the search comes up with is tried once."""

import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from tvm.s_tir import meta_schedule as ms

from te_ops._errors import Error
from te_ops._runtime.records import TRIAL, Record
from te_ops._tuning.adapters import BuilderAdapter, RunnerAdapter
from te_ops._tuning.budget import Bar, Budget
from te_ops._tuning.builder import code_digest
from te_ops._tuning.group import Group, release
from te_ops._tuning.measure import TRIAL_ROUNDS, Comparison
from te_ops._tuning.process import HUNG, Message
from te_ops._tuning.search import Search, point_of
from te_ops._tuning.space import Point

# After this many proposals in a row with no new code, the space counts as covered.
_MOST_REPEATS = 100
# However short a run is, it takes up to this many proposals to find its first trial.
_FIRST_PROPOSALS = 20


class _Running(NamedTuple):
    point: Point
    code: str
    future: Any


class Trials:
    """The search loop of a group. It resumes from stored trials, and stores each new one."""

    def __init__(self, group: Group, budget: Budget, bar: Bar, folder: Path) -> None:
        self._group, self._budget, self._bar = group, budget, bar
        self._space, self._measurer = group.space, group.measurer
        self._builder, self._runner = (
            BuilderAdapter(self._build, folder),
            RunnerAdapter(self._submit),
        )
        baseline = self._measurer.builder.build(self._space.tuned(self._space.default))
        if baseline.failure:
            raise Error(f"it does not build with its other groups' winners ({baseline.failure})")
        self._baseline = baseline.blobs[0]
        self._running: deque[_Running] = deque()
        self._search = Search(self._space)
        self._search.learn(self._space.default, 1.0)
        self._ratio_of_code = {code_digest(self._baseline): 1.0}
        self._code_of_plan = {
            self._space.plan_digest(self._space.default): code_digest(self._baseline)
        }

        #: Each tried point's time over the default's.
        self.ratios: dict[Point, float] = {}
        self.made: list[Record] = []
        #: Of the points that did well in their trials, and then failed at other extents.
        self.overturned: list[Record] = []
        for record in group.stored():
            point = self._space.point(record.config)
            # Running out of time may have been the fault of that run's limit, or of a stall.
            is_final = record.kind == TRIAL and not record.failure.startswith(HUNG)
            if is_final and record.release == release() and point:
                self._code_of_plan[self._space.plan_digest(point)] = record.code
                self._learn(point, record.code, record.ratio)
        self.resumed = len(self.ratios)

    def run(self, reserved_seconds: float) -> None:
        """Try candidates until only the reserve is left of the budget, or the space is covered."""
        modules, repeats = self._search.modules(), 0
        while repeats < (_MOST_REPEATS if self._has_room(reserved_seconds) else self._grace):
            if (module := next(modules, None)) is None:
                break
            repeats = 0 if self._start(module) else repeats + 1
            # With one runner, nothing is compiled while it times.
            if len(self._running) >= len(self._measurer.pool):
                self._finish_one()
        while self._running:
            self._finish_one()

    def holds_elsewhere(self, point: Point) -> bool:
        """Try a point at other extents. A fault there replaces its trial, also for later runs."""
        tuned = self._space.tuned
        if fault := self._measurer.fault_elsewhere(tuned(self._space.default), tuned(point)):
            code, timing = (
                self._code_of_plan[self._space.plan_digest(point)],
                Comparison(failure=fault),
            )
            self.overturned.append(self._group.store(TRIAL, point, timing, time.time(), code))
        return not fault

    @property
    def _grace(self) -> int:
        """The number of proposals that are allowed beyond the budget."""
        return _FIRST_PROPOSALS if self._budget.is_untouched and not self._running else 0

    def _has_room(self, reserved_seconds: float) -> bool:
        has_time = self._budget.seconds > reserved_seconds + self._measurer.trial_seconds
        return has_time and self._budget.trials > len(self._running)

    def _start(self, module: Any) -> bool:
        """Begin a trial, unless the candidate's code has had one."""
        point = point_of(module)
        plan = self._space.plan_digest(point)
        if plan not in self._code_of_plan:
            (built,) = self._builder.build([ms.builder.BuilderInput(module, self._search.target)])
            code = self._code_of_plan[plan] = Path(built.artifact_path or plan[:16]).name
            if built.error_msg:
                self._record(point, code, Comparison(failure=str(built.error_msg)))
                return True
            if code not in self._ratio_of_code and all(code != t.code for t in self._running):
                device = self._measurer.pool.target.device
                (future,) = self._runner.run(
                    [ms.runner.RunnerInput(built.artifact_path, device, [])]
                )
                self._running.append(_Running(point, code, future))
                return True
        if ratio := self._ratio_of_code.get(self._code_of_plan[plan]):
            self._search.learn(point, ratio)
        return False

    def _finish_one(self) -> None:
        point, code, future = self._running.popleft()
        result = future.result()
        if result.error_msg:
            self._record(point, code, Comparison(failure=str(result.error_msg)))
        else:
            baseline, candidate = map(float, result.run_secs)
            self._record(point, code, Comparison([baseline], [candidate]))

    def _record(self, point: Point, code: str, timing: Comparison) -> None:
        is_cut_short = self._budget.seconds <= 0 and not self._budget.is_untouched
        if is_cut_short and timing.failure.startswith(HUNG):
            return  # It may have been the budget that ran out.
        self.made.append(self._group.store(TRIAL, point, timing, time.time(), code))
        self._budget.spend_trial()
        self._learn(point, code, timing.ratio)
        best = min(self.ratios.values())
        self._bar.show(f"best {1 / best:.2f}x" if best < 1 else "none faster yet")

    def _learn(self, point: Point, code: str, ratio: float) -> None:
        self.ratios[point] = self._ratio_of_code[code] = ratio
        self._search.learn(point, ratio)

    def _build(self, module: Any) -> Message:
        limit = self._trial_limit(self._measurer.builder.limit)
        return self._measurer.builder.build(self._space.tuned(point_of(module)), limit)

    def _submit(self, candidate: bytes) -> "Future[Message]":
        limit = self._trial_limit(self._measurer.run_limit(TRIAL_ROUNDS))
        return self._measurer.submit(self._baseline, candidate, TRIAL_ROUNDS, limit)

    def _trial_limit(self, usual: float) -> float:
        limit = min(usual, self._measurer.timeout or usual)
        if self._budget.is_untouched:
            return limit
        return min(limit, max(self._budget.seconds, self._measurer.trial_seconds))
