"""Baselines: the op's own tensor expression, built by TVM without te-ops' schedules."""

import logging
import sys
import tempfile
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from te_ops import _libraries
from te_ops._bench.peers import Peer
from te_ops._bench.peers.arrays import Array
from te_ops._dtypes import HALVES
from te_ops._errors import Unsupported
from te_ops._frontend.tape import apply, outputs_of
from te_ops._runtime.cpu import threads
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case

#: MetaSchedule's budget for a case, in two batches, so that its cost model guides the second.
TRIALS = 32
#: Of its evolutionary search. With the usual 512, choosing a batch can take a minute.
_POPULATION = 64


class Unscheduled(Peer):
    """`te.create_prim_func`, built as it is, for this CPU."""

    name, package = "tvm", "tvm"

    def __init__(self) -> None:
        self._tvm = tvm = _libraries.import_compiler()
        cpu = tvm.target.codegen.llvm_get_system_cpu()
        self._target = tvm.target.Target(
            {"kind": "llvm", "mcpu": cpu, "num-cores": threads.count()}
        )

    def covers(self, record: Record) -> bool:
        # The others rest on primitives that TE does not have.
        return record.bandwidth_bound

    def prepare(self, record: Record, case: Case) -> Callable[[], Any]:
        from te_ops._lower.opaque import _unmarked

        tvm, definition = self._tvm, record.op._definition
        arrays = [np.asarray(value, order="C") for value in case.inputs]
        inputs = [tvm.te.placeholder(array.shape, array.dtype.name) for array in arrays]
        attributes = definition.complete_attributes(case.attributes)
        outputs: Any = outputs_of(
            apply(definition, definition.complete_tensors(inputs), attributes)
        )
        if narrow := {str(t.dtype) for t in (*inputs, *outputs)} & {*HALVES}:
            # TVM's linker may lack a conversion routine, and then the call crashes.
            raise Unsupported(f"the baselines take no 16-bit floats, got {min(narrow)}")
        function = tvm.te.create_prim_func([*inputs, *outputs])
        function = function.with_body(_unmarked(function.body))
        kernel = _build(self._schedule(function), self._target).main
        tensors = [tvm.runtime.tensor(array) for array in arrays]
        specs = [([int(n) for n in output.shape], str(output.dtype)) for output in outputs]

        def call() -> list[Any]:
            results = [tvm.runtime.empty(*spec) for spec in specs]
            kernel(*tensors, *results)
            return results

        return call

    def _schedule(self, function: Any) -> Any:
        return function

    def _to_numpy(self, output: Array) -> np.ndarray:
        return output.numpy()


class MetaSchedule(Unscheduled):
    """The best of `TRIALS` from MetaSchedule's own space, search and cost model."""

    name, package, requirement = "tvm-tuned", "xgboost", "te-ops[tune] and xgboost-cpu"

    def _schedule(self, function: Any) -> Any:
        # Its import takes half a minute, and no rule for these ops uses what it registers.
        intrinsics = "tvm.s_tir.tensor_intrin"
        sys.modules.setdefault(intrinsics, types.ModuleType(intrinsics))
        from tvm.s_tir import meta_schedule as ms

        logging.getLogger(ms.__name__).setLevel(logging.ERROR)  # It would print into our table.
        with tempfile.TemporaryDirectory() as folder:
            database = ms.tune_tir(
                function,
                self._target,
                folder,
                TRIALS,
                num_trials_per_iter=TRIALS // 2,
                space="llvm",  # On AVX-512 the default adds rules that need those intrinsics.
                builder=ms.builder.LocalBuilder(max_workers=threads.count(), f_build=_build),
                strategy=ms.search_strategy.EvolutionarySearch(population_size=_POPULATION),
                seed=1,
            )
            schedule = ms.tir_integration.compile_tir(database, function, self._target)
        if schedule is None:
            raise RuntimeError(f"none of {TRIALS} trials ran")
        return schedule.mod


def _build(module: Any, target: Any, _parameters: Any = None) -> Any:
    """Build in this process. MetaSchedule's workers would time out importing the intrinsics."""
    import tvm

    return tvm.tirx.build(module, target=target)


BASELINES: dict[str, type[Peer]] = {kind.name: kind for kind in (Unscheduled, MetaSchedule)}
