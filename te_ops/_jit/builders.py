"""Runs builds side by side, on a thread for each usable core.

A thread starts when there is work for it and ends when there is none, so an idle process has no
thread of ours to fork or to stop.
"""

import contextlib
import ctypes
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from te_ops import _libraries
from te_ops._errors import Error
from te_ops._runtime import lock
from te_ops._runtime.cpu import host

_Result = TypeVar("_Result")

_queue: "deque[Build[Any]]" = deque()
_working = 0


class Build(futures.Future[_Result]):
    """The future of a submitted function. It can be cancelled until it starts.

    Once it has run, reading it takes no lock: a fork might find that held by another thread.
    """

    def __init__(self, function: Callable[[], _Result]) -> None:
        super().__init__()
        self._function = function
        self.has_run = False
        self.error: BaseException | None = None

    def result(self, timeout: float | None = None) -> _Result:
        """Unlike the usual wait, this one does not hold up the process's exit."""
        while timeout is None and not (self.has_run or self.cancelled()):
            with contextlib.suppress(futures.TimeoutError):
                self.exception(lock.POLL_SECONDS)
        if self.error:
            raise self.error
        return self._value if self.has_run else super().result(timeout)

    def run(self) -> None:
        try:
            if self.set_running_or_notify_cancel():
                self._value, self.has_run = self._function(), True
                self.set_result(self._value)
        except BaseException as error:
            self.error, self.has_run = error, True
            self.set_exception(error)
        finally:
            del self._function  # It holds the kernel's TIR.


def submit(function: Callable[[], _Result]) -> Build[_Result]:
    """Start a function such as `package.emit` returns, after those that were submitted before it.

    The caller may hold `LOCK`, here and while it waits. Neither the function nor a callback of the
    future may take it. A fork waits until all that was submitted is done, so no future is pending
    in the child. The process's exit waits only for native calls that have begun.
    """
    build, has_begun = Build(function), threading.Event()
    with lock.in_flight():
        with lock.MUTEX:
            _queue.append(build)
        worker = threading.Thread(
            target=_work, args=[has_begun], name="te-ops builder", daemon=True
        )
        try:
            worker.start()
        except RuntimeError:  # The process may have no more threads, or is exiting.
            _work(has_begun)
        while not has_begun.wait(lock.POLL_SECONDS):
            pass
    return build


@functools.cache
def warm_up() -> None:
    """For a caller who will soon compile: start the native part of loading the compiler."""
    with lock.LOCK, contextlib.suppress(Error, OSError):  # The import will say why.
        _libraries.load_library("tvm_runtime")
        _libraries.load_library("tvm_compiler", ctypes.RTLD_LOCAL)
        submit(_libraries.read_symbols)


def _work(has_begun: threading.Event) -> None:
    """Empty the queue, unless every core already has a thread that will."""
    with lock.in_flight():
        has_begun.set()
        while build := _claim():
            try:
                build.run()
            finally:
                _release()


def _claim() -> Build[Any] | None:
    global _working
    cores = host.usable_cpus()
    with lock.MUTEX:
        if not _queue or _working >= cores:
            return None
        _working += 1
        return _queue.popleft()


def _release() -> None:
    global _working
    with lock.MUTEX:
        _working -= 1
