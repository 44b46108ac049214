"""MetaSchedule's evolutionary search, over a group's configurations.

Our rules write final TIR, so there is nothing for schedule primitives to transform. The module
that MetaSchedule sees is an empty block. The space generator samples each choice and annotates the
block with it, so a trace is a configuration, and the builder generates the code from that.
"""

import logging
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from te_ops._tuning.features import Features
from te_ops._tuning.model import WORST_RATIO, Belief, Model
from te_ops._tuning.space import Point, Space

# The candidates that are proposed between two looks at the results.
_BATCH = 3
_POPULATION = 32
# The defaults are good, so a sample changes only about this many.
_SAMPLED_CHANGES = 2
# A score is optimistic by this many standard deviations, so that what is unknown gets a turn.
_OPTIMISM = 1.0
# Parents are drawn in proportion to their scores, so a gain of a few percent must count for much.
_PRESSURE = 20


def point_of(module: Any) -> Point:
    annotations = module["main"].body.block.annotations
    return tuple(int(annotations[f"choice{i}"]) for i in range(len(annotations)))


class Search:
    """Proposes the points that the cost model rates best, given the results so far."""

    def __init__(self, space: Space, experience: Mapping[str, Belief]) -> None:
        self._sizes = [len(values) for values in space.values.values()]
        self._features = Features(space)
        self._model = Model(self._features.prior(experience))
        block = s_tir.SBlock([], [], [], "root", tirx.Evaluate(0))
        function = tirx.PrimFunc([], s_tir.SBlockRealize([], True, block))
        self._module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
        #: MetaSchedule asks for one. The builder has the real one.
        self.target = tvm.target.Target("llvm")
        #: The points that have been proposed or learnt of.
        self._known: set[Point] = set()
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._module)
        generator = ms.space_generator.ScheduleFn(
            self._sample, sch_rules=[], postprocs=[], mutator_probs={_ChangeOne(self._sizes): 1.0}
        )
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION,
            init_measured_ratio=0.25,
            init_min_unmeasured=_BATCH,
            genetic_num_iters=2,
            eps_greedy=0,
        )
        with _without_tensor_intrinsics():
            self._context = ms.TuneContext(
                self._module,
                target=self.target,
                space_generator=generator,
                search_strategy=strategy,
                num_threads=1,
                logger=logging.getLogger(__name__),
            )
        self._scorer: Any = _Scorer(self._scores)
        self._context.pre_tuning(2**30, _BATCH, database=self._database, cost_model=self._scorer)

    def points(self) -> Iterator[Point]:
        """Each candidate, resolved, until MetaSchedule finds no more. Some may be known already.

        The changes of structure come first, since what the numbers should be depends on those.
        """
        waiting = self._features.structural
        while waiting := [point for point in waiting if point not in self._known]:
            scores = self._scores(waiting)
            if scores.max() < 1:  # Experience says that none of the rest can win.
                break
            yield self._propose(waiting[scores.argmax()])
        while (batch := self._context.generate_measure_candidates()) is not None:
            yield from (self._propose(point_of(candidate.sch.mod)) for candidate in batch)

    def module(self, point: Point) -> Any:
        return self._schedule(point).mod

    def learn(self, point: Point, ratio: float) -> None:
        """`ratio` is the point's time over the default's, or infinite if it failed."""
        self._known.add(point)
        self._model.learn(self._features.of(point), ratio)
        schedule, cost = self._schedule(point), min(ratio, WORST_RATIO)
        measured = [ms.MeasureCandidate(schedule, [])], [ms.runner.RunnerResult([cost], None)]
        self._context.notify_runner_results(*measured)
        record = ms.database.TuningRecord(schedule.trace, self._workload, [cost], self.target, [])
        self._database.commit_tuning_record(record)

    def _propose(self, point: Point) -> Point:
        resolved = self._features.resolve(point)
        self._known |= {point, resolved}
        return resolved

    def _scores(self, points: Sequence[Point]) -> np.ndarray:
        """Above 1 for those that may well beat the default.

        A known point keeps its score, so that it has offspring. One that only repeats it does not.
        """
        guesses = list(map(self._features.guess, points))
        mean, deviation = self._model.predict(list(map(self._features.of, guesses)))
        repeats = [g != p and g in self._known for g, p in zip(guesses, points, strict=True)]
        return np.where(repeats, 1e-9, np.exp(_PRESSURE * (_OPTIMISM * deviation - mean)))

    def _schedule(self, point: Point) -> Any:
        schedule = s_tir.Schedule(self._module)
        self._sample(schedule, point)
        return schedule

    def _sample(self, schedule: Any, point: Point | None = None) -> None:
        root = schedule.get_sblock("root")
        changed = min(_SAMPLED_CHANGES / len(self._sizes), 0.5)
        for i, size in enumerate(self._sizes):
            chances = [1 - changed] + [changed / (size - 1)] * (size - 1)
            choice = schedule.sample_categorical([*range(size)], chances, point and point[i])
            schedule.annotate(root, f"choice{i}", choice)


@derived_object
class _ChangeOne(ms.mutator.PyMutator):
    """A mutator that changes one choice. MetaSchedule's own know only tile sizes and the like."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._random = random.Random()  # The user's own seeded sequence is left alone.

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        samples = [step for step in trace.insts if step.kind.name == "SampleCategorical"]
        sample, size = self._random.choice(list(zip(samples, self._sizes, strict=True)))
        other = (int(trace.get_decision(sample)) + self._random.randrange(1, size)) % size
        return trace.with_decision(sample, other, remove_postproc=True)

    def clone(self) -> Any:
        return _ChangeOne(self._sizes)


@derived_object
class _Scorer(ms.cost_model.PyCostModel):
    """Presents our cost model through MetaSchedule's interface for one."""

    def __init__(self, scores: Callable[[Sequence[Point]], np.ndarray]) -> None:
        self._scores = scores

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        return self._scores([point_of(candidate.sch.mod) for candidate in candidates])


@contextmanager
def _without_tensor_intrinsics() -> Iterator[None]:
    """Stop a TuneContext importing TVM's tensor intrinsics, which takes half a minute."""
    name, stub = "tvm.s_tir.tensor_intrin", ModuleType("tensor_intrin")
    try:
        sys.modules.setdefault(name, stub)
        yield
    finally:
        if sys.modules.get(name) is stub:
            del sys.modules[name]
