"""Carries exceptions across MetaSchedule, which makes a RuntimeError of what a callback raises."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_state = threading.local()


def callback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function to record what it raises, for `restoring`."""

    @functools.wraps(function)
    def noting(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:
            _state.raised = error
            raise

    return noting


@contextmanager
def restoring() -> Iterator[None]:
    """Raise a callback's own exception, or Ctrl-C's, in place of TVM's RuntimeError."""
    handler = signal.getsignal(signal.SIGINT)
    is_ours = callable(handler) and threading.current_thread() is threading.main_thread()
    _state.raised = None
    try:
        if is_ours:
            signal.signal(signal.SIGINT, callback(handler))  # type: ignore[arg-type]
        yield
    except Exception as error:
        if _state.raised in (None, error):
            raise
        raise _state.raised from None
    finally:
        _state.raised = None
        if is_ours:
            signal.signal(signal.SIGINT, handler)
