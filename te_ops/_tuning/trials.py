"""One group's trials: each piece of code that the search comes up with is tried once."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from tvm.s_tir import meta_schedule as ms

from te_ops._errors import Error
from te_ops._runtime.records import TRIAL, Record
from te_ops._tuning import model, verdict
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
        self._search = Search(self._space, model.experience(group.trials_of_others()))
        self._search.learn(self._space.default, 1.0)
        self._repeats = 0
        self._codes = {code_digest(self._baseline)}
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
        points = self._search.points()
        while batch := self._new_plans(points, reserved_seconds):
            modules = map(self._search.module, batch)
            inputs = [ms.builder.BuilderInput(module, self._search.target) for module in modules]
            for point, built in zip(batch, self._builder.build(inputs), strict=True):
                self._repeats = 0 if self._start(point, built) else self._repeats + 1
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

    def _new_plans(self, points: Iterator[Point], reserved_seconds: float) -> list[Point]:
        """As many candidates as can be built at once, and as there is room for."""
        found: dict[str, Point] = {}
        while len(found) < self._measurer.builder.width:
            begun = len(self._running) + len(found)
            if self._has_room(reserved_seconds, begun):
                patience = _MOST_REPEATS
            else:
                patience = _FIRST_PROPOSALS if self._budget.is_untouched and not begun else 0
            if self._repeats >= patience or (point := next(points, None)) is None:
                break
            if (plan := self._space.plan_digest(point)) in self._code_of_plan or plan in found:
                self._repeats += 1
            else:
                found[plan] = point
        return list(found.values())

    def _has_room(self, reserved_seconds: float, begun: int) -> bool:
        """For one more trial, beside those that have begun."""
        needed = reserved_seconds + self._measurer.trial_seconds(1 + begun)
        return self._budget.seconds > needed and self._budget.trials > begun

    def _start(self, point: Point, built: Any) -> bool:
        """Begin a trial, unless the candidate's code has had one."""
        plan = self._space.plan_digest(point)
        code = self._code_of_plan[plan] = Path(built.artifact_path or plan[:16]).name
        if built.error_msg:
            self._record(point, code, Comparison(failure=str(built.error_msg)))
            return True
        if code in self._codes:
            return False
        self._codes.add(code)
        device = self._measurer.pool.target.device
        (future,) = self._runner.run([ms.runner.RunnerInput(built.artifact_path, device, [])])
        self._running.append(_Running(point, code, future))
        return True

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
        self.ratios[point] = ratio
        self._codes.add(code)
        self._search.learn(point, ratio)

    def _build(self, modules: list[Any]) -> list[Message]:
        builder, tuned = self._measurer.builder, [self._space.tuned(point_of(m)) for m in modules]
        return builder.build_together(tuned, self._trial_limit(builder.limit))

    def _submit(self, candidate: bytes) -> "Future[Message]":
        limit = self._trial_limit(self._measurer.run_limit(TRIAL_ROUNDS))
        bar = verdict.bar(self.ratios)
        return self._measurer.submit(self._baseline, candidate, TRIAL_ROUNDS, limit, bar)

    def _trial_limit(self, usual: float) -> float:
        limit = min(usual, self._measurer.timeout or usual)
        if self._budget.is_untouched:
            return limit
        with_check = self._measurer.trial_seconds(1) + self._measurer.load_seconds
        return min(limit, max(self._budget.seconds, with_check))
