"""Times a candidate against a baseline: the builder compiles both, and a runner compares them."""

import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from te_ops._errors import Error
from te_ops._runtime.domain import Extents, describe
from te_ops._tuning import extents
from te_ops._tuning.builder import Builder
from te_ops._tuning.jobs import Job
from te_ops._tuning.process import Message
from te_ops._tuning.runners import LIMIT_FACTOR, PATIENCE, RunnerPool
from te_ops.schedules.groups import Tuned

#: The most rounds of a trial. One that is behind ends sooner.
TRIAL_ROUNDS = 5
_DEFAULT_ROUNDS = 2

# A winner saves at least this share of the time, and is ahead in this share of the rounds. Of 15
# rounds, chance alone gives that less than once in 50.
_MARGIN, _ROUNDS_AHEAD = 0.02, 0.8
_LEAST_RUN_LIMIT = 3  # Seconds.
# At other extents, a winner may take this many times as long as the default.
_MOST_LOSS, _OTHER_ROUNDS = 1.25, 5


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
        """The candidate's time over the baseline's, taken in each round so that drift cancels."""
        return statistics.median(self._ratios) if self._ratios else float("inf")

    @property
    def seconds(self) -> tuple[float, float]:
        """The baseline's time and the candidate's."""
        baseline = statistics.median(self.baseline)
        return baseline, baseline * self.ratio

    @property
    def is_win(self) -> bool:
        ahead = sum(ratio < 1 for ratio in self._ratios)
        return self.ratio < 1 - _MARGIN and ahead >= _ROUNDS_AHEAD * len(self._ratios)

    @property
    def _ratios(self) -> list[float]:
        return [new / old for old, new in zip(self.baseline, self.candidate, strict=True)]


class Measurer:
    """One kernel's builder and its runners, and how long each part of a measurement takes."""

    def __init__(self, job: Job, builder: Builder, pool: RunnerPool, timeout: float | None) -> None:
        self._job, self.builder, self.pool, self.timeout = job, builder, pool, timeout
        self.load_seconds = self.round_seconds = 0.0
        assumed = job.specialised.assumed
        #: The values of the run-time extents, if the kernel has any.
        self.extents = extents.usual(builder.domain, assumed.hints, assumed.values)
        self._others = extents.others(builder.domain, self.extents)

    def prepare(self) -> Comparison:
        """Give every runner its arrays, and time the default kernel on them."""
        self._usual, reply, self.load_seconds = self._load(self.extents)
        return Comparison(failure=reply.failure) if reply.failure else self._time_default()

    def _load(self, at: Extents) -> tuple[Message, Message, float]:
        """Find inputs with finite default results. Returns the request, reply and its seconds."""
        header = {"do": "load", "limit": PATIENCE, "extents": at}
        for inputs in self._job.input_sets(at):
            request, start = Message(header, [self.builder.default, *inputs]), time.monotonic()
            reply = self.pool.ask_all(request)
            seconds = time.monotonic() - start
            if not reply.failure and reply.header["finite"]:
                break
        return request, reply, seconds

    def _time_default(self) -> Comparison:
        start = time.monotonic()
        reply = self.submit(
            self.builder.default, self.builder.default, _DEFAULT_ROUNDS, PATIENCE
        ).result()
        self.round_seconds = (time.monotonic() - start) / _DEFAULT_ROUNDS
        return Comparison.of(reply)

    def trial_seconds(self, count: int) -> float:
        """The expected time of trials that are built together. Few of them need a check."""
        return self.builder.seconds + count * TRIAL_ROUNDS * self.round_seconds

    @property
    def elsewhere_seconds(self) -> float:
        """The expected time of `fault_elsewhere`."""
        sizes = sum(math.prod(at.values()) for at in self._others) / math.prod(
            self.extents.values()
        )
        return (
            sizes * 3 * self.load_seconds + len(self._others) * _OTHER_ROUNDS * self.round_seconds
        )

    def run_limit(self, rounds: int) -> float:
        """The time limit of a comparison. A short `timeout` must not unseat an earlier winner."""
        usual = self.load_seconds + rounds * self.round_seconds
        asked = (self.timeout or 0) * rounds / TRIAL_ROUNDS
        return max(_LEAST_RUN_LIMIT, LIMIT_FACTOR * usual, asked)

    def submit(
        self, baseline: Any, candidate: Any, rounds: int, limit: float, bar: float | None = None
    ) -> "Future[Message]":
        """With a `bar`, a candidate whose ratio is not under it is cut short, and not checked."""
        header = {"do": "compare", "rounds": rounds, "limit": limit, "bar": bar}
        return self.pool.submit(Message(header, [baseline, candidate]))

    def compare(
        self, baseline: Tuned, candidate: Tuned, rounds: int, limit: float = 0
    ) -> Comparison:
        built = self.builder.build(baseline), self.builder.build(candidate)
        if failure := built[0].failure or built[1].failure:
            return Comparison(failure=failure)
        old, new = (reply.blobs[0] for reply in built)
        return Comparison.of(
            self.submit(old, new, rounds, limit or self.run_limit(rounds)).result()
        )

    def fault_elsewhere(self, baseline: Tuned, candidate: Tuned) -> str:
        """How the candidate is wrong, or much slower, at other extents than the usual, if it is."""
        fault = next(
            filter(None, (self._fault(baseline, candidate, at) for at in self._others)), ""
        )
        if self._others and (failure := self.pool.ask_all(self._usual).failure):
            raise Error(f"the default kernel no longer runs on its inputs ({failure})")
        return fault

    def _fault(self, baseline: Tuned, candidate: Tuned, at: Extents) -> str:
        _, reply, seconds = self._load(at)
        if reply.failure:  # The op does not accept our inputs there, in any configuration.
            return ""
        limit = self.run_limit(_OTHER_ROUNDS) + LIMIT_FACTOR * _OTHER_ROUNDS * seconds
        timing = self.compare(baseline, candidate, _OTHER_ROUNDS, limit)
        if not timing.failure and timing.ratio <= _MOST_LOSS:
            return ""
        fault = timing.failure or f"slow: {timing.ratio:.2f} times the default's time"
        return f"{fault}, at {describe(at)}"
