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
#: Guards the state that builds share. No build can begin while it is held.
MUTEX = threading.RLock()
#: Waits wake this often, since only then can `shutdown` stop the thread.
POLL_SECONDS = 0.02

#: The thread that began each build in flight.
_in_flight: dict[object, int] = {}


@contextlib.contextmanager
def in_flight() -> Iterator[None]:
    """Make a fork wait for the block. That must not wait for `LOCK`, which the fork holds."""
    build = object()
    try:
        with MUTEX:
            _in_flight[build] = threading.get_ident()
        yield
    finally:
        _in_flight.pop(build, None)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Run the block while no other thread is inside the compiler."""
    with LOCK:
        _wait_for_builds()
        try:
            yield
        finally:
            MUTEX.release()


def _wait_for_builds() -> None:
    """Take `MUTEX` once no other thread has a build. It stays free until then, for they need it."""
    while True:
        MUTEX.acquire()
        if {*_in_flight.values()} <= {threading.get_ident()}:
            return
        MUTEX.release()
        time.sleep(POLL_SECONDS)


# Those before a fork run last to first.
os.register_at_fork(
    before=_wait_for_builds, after_in_parent=MUTEX.release, after_in_child=MUTEX.release
)
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
