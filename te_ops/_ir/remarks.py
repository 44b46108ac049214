"""Optimisation remarks: why a schedule rule or a fusion pass left some work as it was.

`te-ops explain --ir` prints them, and the logger `te_ops.remarks` has them at level DEBUG.
"""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from te_ops._ir.nest import Stage

_LOG = logging.getLogger("te_ops.remarks")


class Remark(NamedTuple):
    #: The rule or pass that declined.
    rule: str
    stage: Stage
    reason: str


_collected: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def decline(rule: str, stage: Stage, reason: str) -> None:
    """Say why `rule` does not apply to a stage. `reason` is a clause: "no block fits in cache"."""
    _LOG.debug("%s declined a stage of %s points: %s", rule, stage.size, reason)
    if (collected := _collected.get()) is not None:
        collected.append(Remark(rule, stage, reason))


@contextlib.contextmanager
def collecting() -> Iterator[list[Remark]]:
    """The remarks that this thread makes inside the block, in order."""
    collected: list[Remark] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
