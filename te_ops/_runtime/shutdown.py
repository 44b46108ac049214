"""Stops daemon threads that are inside te-ops, just before Python's exit would end them.

Python ends such a thread by unwinding its stack when it next asks for the GIL. If that is on the
way out of a call to tvm-ffi or PyTorch, their destructors ask again, and the process aborts. So we
let each thread's native call return, and keep it in Python for good. Calls pay nothing for this.
"""

import atexit
import contextlib
import ctypes
import sys
import threading
import time
import traceback
from types import FrameType

from te_ops._runtime.lock import LOCK, MUTEX

#: A thread may be waiting for something that never comes.
_PATIENCE_SECONDS = 10
_START = threading.Thread.start.__code__

_stopped: set[int] = set()


class _Stop(BaseException):
    """Raised in another thread. Making it never ends, so no handler of that thread's runs."""

    def __init__(self) -> None:
        for lock in LOCK, MUTEX:
            with contextlib.suppress(RuntimeError):
                while True:  # A thread that waits for a lock can be stopped only once it has it.
                    lock.release()
        _stopped.add(threading.get_ident())
        threading.Event().wait()


def _stop_threads() -> None:
    deadline, told = time.monotonic() + _PATIENCE_SECONDS, set[int]()
    while (inside := _threads_inside()) and time.monotonic() < deadline:
        for thread in inside - told:
            if not _is_starting_another(thread):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(_Stop)
                )
                told.add(thread)
        time.sleep(0.001)


def _is_starting_another(thread: int) -> bool:
    """Until a new thread runs it has its creator's id, and would get the exception in its place."""
    frames = traceback.walk_stack(top) if (top := sys._current_frames().get(thread)) else ()
    return any(frame.f_code is _START for frame, _ in frames)


def _threads_inside() -> set[int]:
    inside = {thread for thread, frame in sys._current_frames().items() if _is_inside(frame)}
    return inside - _stopped - {threading.get_ident()}


def _is_inside(top: FrameType) -> bool:
    """Tuning's own threads do not count: they wait for other processes and machines."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(top))
    return any(m.startswith("te_ops.") and not m.startswith("te_ops._tuning") for m in modules)


class _LastAtExit:
    """`atexit` drops its functions once all have run. Until then, one may still join a thread."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        # A child of multiprocessing drops them when it starts, too.
        if not threading.main_thread().is_alive():
            _stop_threads()


def guard_exit() -> None:
    atexit.register(_LastAtExit())
