"""Builds candidates and times them against a baseline, as MetaSchedule's builder and runner."""

import hashlib
import json
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from te_ops._pipeline import package
from te_ops._pipeline.trace import Traced
from te_ops._runtime import artifact
from te_ops._runtime.lock import LOCK
from te_ops._tuning.callbacks import callback
from te_ops._tuning.process import Child, Message
from te_ops._tuning.workers import PATIENCE, Pool
from te_ops.schedules.groups import Tuned

TRIAL_ROUNDS = 3

# A winner saves at least this share of the time, and is ahead in this share of the rounds. Of 15
# rounds, chance alone gives that less than once in 50.
_MARGIN, _ROUNDS_AHEAD = 0.02, 0.8
# A limit is this many times what the default took, but not under these.
_LIMIT_FACTOR, _LEAST_BUILD_LIMIT, _LEAST_RUN_LIMIT = 20, 10, 3


@dataclass(frozen=True)
class Comparison:
    """The seconds of two kernels in each round, or why there are none."""

    baseline: Sequence[float] = ()
    candidate: Sequence[float] = ()
    failure: str = ""
    #: Whether other processes took CPUs from it.
    was_busy: bool = False

    @staticmethod
    def of(reply: Message) -> "Comparison":
        if reply.failure:
            return Comparison(failure=reply.failure)
        baseline, candidate = reply.header["seconds"]
        return Comparison(baseline, candidate, was_busy=reply.header["busy"])

    @property
    def ratio(self) -> float:
        """Taken within each round, so that the machine's drift cancels."""
        return statistics.median(self._ratios) if self._ratios else float("inf")

    @property
    def seconds(self) -> tuple[float, float]:
        """The baseline's and the candidate's."""
        baseline = statistics.median(self.baseline)
        return baseline, baseline * self.ratio

    @property
    def is_win(self) -> bool:
        ahead = sum(ratio < 1 for ratio in self._ratios)
        return self.ratio < 1 - _MARGIN and ahead >= _ROUNDS_AHEAD * len(self._ratios)

    @property
    def _ratios(self) -> list[float]:
        return [new / old for old, new in zip(self.baseline, self.candidate, strict=True)]


class Workshop:
    """Builds one kernel in any configuration, has the pool compare two, and knows the cost.

    The compiler runs in a forked child, since LLVM aborts on what it cannot do.
    """

    def __init__(self, traced: Traced, pool: Pool, timeout: float | None) -> None:
        self.pool, self._traced, self.timeout = pool, traced, timeout
        self._child: Child | None = None
        self._built: dict[str, Message] = {}
        start = time.monotonic()
        with LOCK:
            self.default = artifact.encode(package.build(traced, pool.target))
        self.build_seconds = time.monotonic() - start
        self.load_seconds = self.round_seconds = 0.0

    def load(self, inputs: Sequence[Any]) -> Message:
        """Give every station the arrays, and have it run the default kernel on them."""
        start = time.monotonic()
        reply = self.pool.ask_all(
            Message({"do": "load", "limit": PATIENCE}, [self.default, *inputs])
        )
        self.load_seconds = time.monotonic() - start
        return reply

    def time_default(self) -> Comparison:
        start = time.monotonic()
        reply = self.submit(self.default, self.default, TRIAL_ROUNDS, PATIENCE).result()
        self.round_seconds = (time.monotonic() - start) / TRIAL_ROUNDS
        return Comparison.of(reply)

    @property
    def trial_seconds(self) -> float:
        """Checking a candidate takes about as long as loading the arrays did."""
        return self.build_seconds + self.load_seconds + TRIAL_ROUNDS * self.round_seconds

    def run_limit(self, rounds: int) -> float:
        """A short `timeout` is for trials alone: it must not unseat an earlier winner."""
        usual = self.load_seconds + rounds * self.round_seconds
        asked = (self.timeout or 0) * rounds / TRIAL_ROUNDS
        return max(_LEAST_RUN_LIMIT, _LIMIT_FACTOR * usual, asked)

    @property
    def build_limit(self) -> float:
        return max(_LEAST_BUILD_LIMIT, _LIMIT_FACTOR * self.build_seconds, self.timeout or 0)

    def build(self, tuned: Tuned, limit: float | None = None) -> Message:
        """The artifact is the reply's one blob."""
        if not tuned:
            return Message({}, [self.default])
        key = json.dumps(tuned, sort_keys=True)
        if key in self._built:
            return self._built[key]
        if not (self._child and self._child.is_alive):
            self._child = Child.fork(self._build_in_child)
        reply = self._child.ask(Message({"tuned": tuned, "limit": limit or self.build_limit}))
        if not reply.failure:
            self._built[key] = reply
        return reply

    def submit(self, baseline: Any, candidate: Any, rounds: int, limit: float) -> "Future[Message]":
        header = {"do": "compare", "rounds": rounds, "limit": limit}
        return self.pool.submit(Message(header, [baseline, candidate]))

    def compare(self, baseline: Tuned, candidate: Tuned, rounds: int) -> Comparison:
        built = self.build(baseline), self.build(candidate)
        if failure := built[0].failure or built[1].failure:
            return Comparison(failure=failure)
        old, new = (reply.blobs[0] for reply in built)
        return Comparison.of(self.submit(old, new, rounds, self.run_limit(rounds)).result())

    def close(self) -> None:
        if self._child:
            self._child.end()

    def _build_in_child(self, request: Message) -> Message:
        built = package.build(self._traced, self.pool.target, tuned=request.header["tuned"])
        return Message({}, [artifact.encode(built)])


def code_digest(encoded: Any) -> str:
    """Of what runs, without the explanation."""
    kernel = artifact.decode(bytes(encoded))
    source = kernel.compressed_source if kernel.requirements.device == "cuda" else b""
    return hashlib.sha256(b"".join([source, *kernel.objects])).hexdigest()[:16]


@derived_object
class Builder(ms.builder.PyBuilder):
    """`build_module` makes the kernel that a module's annotations stand for."""

    def __init__(self, build_module: Callable[[Any], Message], folder: Path) -> None:
        self._build_module, self._folder = build_module, folder

    @callback
    def build(self, build_inputs: Sequence[Any]) -> list[Any]:
        return [self._result(self._build_module(given.mod)) for given in build_inputs]

    def _result(self, reply: Message) -> Any:
        if reply.failure:
            return ms.builder.BuilderResult(None, reply.failure)
        path = self._folder / code_digest(reply.blobs[0])
        path.write_bytes(reply.blobs[0])
        return ms.builder.BuilderResult(str(path), None)


@derived_object
class Runner(ms.runner.PyRunner):
    """A result's `run_secs` are the baseline's and then the candidate's, which took turns."""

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
