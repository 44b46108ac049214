"""MetaSchedule's evolutionary search, over a group's configurations.

Our rules write final TIR, so there is nothing for schedule primitives to transform. The module
that MetaSchedule sees is an empty block. The space generator samples each choice and annotates the
block with it, so a trace is a configuration, and the builder generates the code from that.
"""

import logging
import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from te_ops._tuning.space import Point, Space

# The candidates that are proposed between two looks at the results.
_BATCH = 6
_POPULATION = 24
# The defaults are good, so a sample keeps each with this probability.
_KEEP_DEFAULT = 0.6
# What a failure counts as, and the most that a slow candidate does, in default times.
_WORST_RATIO = 2.0


def point_of(module: Any) -> Point:
    annotations = module["main"].body.block.annotations
    return tuple(int(annotations[f"choice{i}"]) for i in range(len(annotations)))


class Search:
    """Proposes the points that the cost model rates best, given the results so far."""

    def __init__(self, space: Space) -> None:
        self._sizes = [len(values) for values in space.values.values()]
        block = s_tir.SBlock([], [], [], "root", tirx.Evaluate(0))
        function = tirx.PrimFunc([], s_tir.SBlockRealize([], True, block))
        self._module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
        #: MetaSchedule asks for one. The builder has the real one.
        self.target = tvm.target.Target("llvm")
        self._known: set[Point] = set()
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._module)
        self._model: Any = _Model(self._sizes)
        generator = ms.space_generator.ScheduleFn(
            self._sample, sch_rules=[], postprocs=[], mutator_probs={_ChangeOne(self._sizes): 1.0}
        )
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION,
            init_measured_ratio=0.25,
            init_min_unmeasured=_BATCH,
            genetic_num_iters=2,
            eps_greedy=1 / _BATCH,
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
        self._context.pre_tuning(2**30, _BATCH, database=self._database, cost_model=self._model)

    def modules(self) -> Iterator[Any]:
        """The module of each new candidate, until MetaSchedule finds no more."""
        while (batch := self._context.generate_measure_candidates()) is not None:
            modules = (candidate.sch.mod for candidate in batch)
            yield from (module for module in modules if point_of(module) not in self._known)

    def learn(self, point: Point, ratio: float) -> None:
        """`ratio` is the point's time over the default's, or infinite if it failed."""
        self._known.add(point)
        schedule = s_tir.Schedule(self._module)
        self._sample(schedule, point)
        cost = min(ratio, _WORST_RATIO)
        measured = [ms.MeasureCandidate(schedule, [])], [ms.runner.RunnerResult([cost], None)]
        self._context.notify_runner_results(*measured)
        self._model.update(self._context, *measured)
        record = ms.database.TuningRecord(schedule.trace, self._workload, [cost], self.target, [])
        self._database.commit_tuning_record(record)

    def _sample(self, schedule: Any, point: Point | None = None) -> None:
        root = schedule.get_sblock("root")
        for i, size in enumerate(self._sizes):
            chances = [_KEEP_DEFAULT] + [(1 - _KEEP_DEFAULT) / (size - 1)] * (size - 1)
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
class _Model(ms.cost_model.PyCostModel):
    """Bayesian linear regression of log time, with a term for each value that is no default.

    A score is optimistic by one standard deviation, so values that have not been tried get a turn.
    """

    # The standard deviations of a value's effect, and of a measurement about the model.
    _EFFECT, _NOISE = 0.15, 0.05
    # The effect expected of a value that has not been tried. It keeps candidates to a few changes.
    _HARM = 0.04

    def __init__(self, sizes: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *sizes])
        self._precision = np.eye(self._starts[-1]) / self._EFFECT**2
        self._evidence = np.full(self._starts[-1], self._HARM / self._EFFECT**2)

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        features = self._features(candidates)
        costs = [math.log(float(result.run_secs[0])) for result in results]
        self._precision += features.T @ features / self._NOISE**2
        self._evidence += features.T @ costs / self._NOISE**2

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        features = self._features(candidates)
        spread = features @ np.linalg.inv(self._precision)
        return np.exp(np.sqrt((spread * features).sum(axis=1)) - spread @ self._evidence)

    def _features(self, candidates: Sequence[Any]) -> np.ndarray:
        features = np.zeros((len(candidates), self._starts[-1]))
        for row, candidate in zip(features, candidates, strict=True):
            row[self._starts[:-1] + point_of(candidate.sch.mod)] = 1
        features[:, self._starts[:-1]] = 0
        return features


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
