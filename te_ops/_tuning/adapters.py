"""Presents our builder and runners through MetaSchedule's interfaces for them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from te_ops._tuning.builder import code_digest
from te_ops._tuning.callbacks import callback
from te_ops._tuning.measure import Comparison
from te_ops._tuning.process import Message


@derived_object
class BuilderAdapter(ms.builder.PyBuilder):
    """Writes each candidate's artifact, which `build_modules` compiles, to a file in `folder`."""

    def __init__(self, build_modules: Callable[[list[Any]], list[Message]], folder: Path) -> None:
        self._build_modules, self._folder = build_modules, folder

    @callback
    def build(self, build_inputs: Sequence[Any]) -> list[Any]:
        return list(map(self._result, self._build_modules([given.mod for given in build_inputs])))

    def _result(self, reply: Message) -> Any:
        if reply.failure:
            return ms.builder.BuilderResult(None, reply.failure)
        path = self._folder / code_digest(reply.blobs[0])
        path.write_bytes(reply.blobs[0])
        return ms.builder.BuilderResult(str(path), None)


@derived_object
class RunnerAdapter(ms.runner.PyRunner):
    """Submits each artifact for timing. `run_secs` are the baseline's and the candidate's."""

    def __init__(self, submit: Callable[[bytes], "Future[Message]"]) -> None:
        self._submit = submit

    @callback
    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        return [self._start(Path(given.artifact_path)) for given in runner_inputs]

    def _start(self, path: Path) -> Any:
        future = self._submit(path.read_bytes())

        @callback
        def result() -> Any:
            comparison = Comparison.of(future.result())
            if comparison.failure:
                return ms.runner.RunnerResult(None, comparison.failure)
            return ms.runner.RunnerResult(list(comparison.seconds), None)

        return ms.runner.RunnerFuture(future.done, result)
