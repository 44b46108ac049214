"""One lock for tracing, emitting and linking, and a count of the builds that run without it.

A fork waits for both. A child forked in the middle of any of these would inherit LLVM's own locks,
held by nobody.
"""

import contextlib
import logging  # noqa: F401  Its hook then runs after ours, and so a build may log while we wait.
import os
import threading
import time
from collections.abc import Iterator

LOCK = threading.RLock()
#: Waits wake this often, since only then can `shutdown` stop the thread.
POLL_SECONDS = 0.02

#: Held to begin a build, and to keep builds from beginning.
_GATE = threading.RLock()
#: The thread that began each build in flight.
_in_flight: dict[object, int] = {}


@contextlib.contextmanager
def in_flight() -> Iterator[None]:
    """Make a fork wait for the block. That must not wait for `LOCK`, which the fork holds."""
    build = object()
    try:
        with _GATE:
            _in_flight[build] = threading.get_ident()
        yield
    finally:
        _in_flight.pop(build, None)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Run the block while no other thread is inside the compiler."""
    with LOCK:
        _close_gate()
        try:
            yield
        finally:
            _GATE.release()


def _close_gate() -> None:
    # It stays open during the wait, for a build may begin another.
    while True:
        _GATE.acquire()
        if {*_in_flight.values()} <= {threading.get_ident()}:
            return
        _GATE.release()
        time.sleep(POLL_SECONDS)


# Those before a fork run last to first.
os.register_at_fork(before=_close_gate, after_in_parent=_GATE.release, after_in_child=_GATE.release)
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
