"""Logs the time of each compiler pass, and shows its result to any observers.

The observers are the process's and not a call's, so that they see the compilation that a call
really makes, with its tuning records. Importing this module does not load TVM.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from te_ops._ir.graph import Graph
    from te_ops._ir.nest import Stage

_LOG = logging.getLogger("te_ops.compile")


class Pass(str, Enum):
    """The compiler passes in order, each named for its result."""

    TRACED = "traced"  # The input and the output TE tensors.
    LOWERED = "lowered"  # Stages.
    FUSED = "fused"  # Stages.
    SCHEDULED = "scheduled"  # Steps.
    TIR = "tir"  # An IRModule.


@dataclass(frozen=True)
class Snapshot:
    """An op after a compiler pass."""

    after: Pass
    ir: Any
    #: From lowering on: the graph, and the names of its arguments.
    graph: "Graph | None" = None
    names: Sequence[str] = ()

    @property
    def stages(self) -> "list[Stage]":
        if self.after is Pass.SCHEDULED:
            return [stage for step in self.ir for stage in step.stages]
        return list(self.ir) if self.after in (Pass.LOWERED, Pass.FUSED) else []

    def verify(self) -> None:
        from te_ops._ir.verify import InvalidIR, verify

        if self.graph and self.after is not Pass.TIR:
            try:
                verify(self.graph, self.stages, normalised=self.after is not Pass.LOWERED)
            except InvalidIR as error:
                message = f"the {self.after.value} IR is invalid, which is a bug in te-ops: {error}"
                raise InvalidIR(message) from None


Observer = Callable[[Snapshot], None]

_observers: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Call `observer` after each compiler pass that any thread runs inside the block."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


class Reporter:
    """Reports one op's passes as they end. Each is timed from the end of the one before."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._start = time.perf_counter()

    def report(self, snapshot: Snapshot) -> None:
        self.log("emitted" if snapshot.after is Pass.TIR else snapshot.after.value)
        for observer in tuple(_observers):
            observer(snapshot)
        self._start = time.perf_counter()

    def log(self, done: str) -> None:
        milliseconds = 1e3 * (time.perf_counter() - self._start)
        _LOG.debug("%s: %s in %.1f ms", self._op, done, milliseconds)
