"""Says on a terminal what is being compiled, once the user has waited for long.

The line is there only while a thread waits, so it is gone before that thread prints anything.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

#: Waits show once those in a row add up to this.
_PATIENCE_SECONDS = 2.0
#: A longer pause between two waits ends the row.
_PAUSE_SECONDS = 2.0
_ERASE = "\r\x1b[K"


class _Row:
    """Waits that follow each other closely, or overlap."""

    def __init__(self) -> None:
        self._mutex = threading.RLock()
        #: The waits that have not ended, oldest first.
        self._names: dict[object, str] = {}
        self._done = 0
        self._waited = 0.0
        self._updated = time.monotonic()
        self._is_shown = False

    def begin(self, wait: object, name: str) -> float:
        """Returns the seconds until the line is due."""
        with self._mutex:
            self.update()
            self._names[wait] = name
            self.update()
            return _PATIENCE_SECONDS - self._waited

    def end(self, wait: object, is_last: bool) -> None:
        with self._mutex:
            self._count_time()
            self._done += self._names.pop(wait, None) is not None and is_last
            self.update()

    def update(self) -> None:
        with self._mutex:
            self._count_time()
            if self._names and self._waited >= _PATIENCE_SECONDS:
                self._is_shown = True
                _draw(f"te-ops: compiling {[*self._names.values()][-1]} ({self._done} done)")
            elif self._is_shown:
                _draw("")
                self._is_shown = False

    def _count_time(self) -> None:
        before, self._updated = self._updated, time.monotonic()
        if self._names:
            self._waited += self._updated - before
        elif self._updated - before > _PAUSE_SECONDS:
            self._done, self._waited = 0, 0.0


_row = _Row()


@contextlib.contextmanager
def compiling(name: str, *, is_last_wait: bool = True) -> Iterator[None]:
    """Wrap the time for which a caller waits for one kernel, of the op with this name.

    A kernel's last wait counts it as done. Blocks may nest, and overlap on several threads. Unless
    stderr is a terminal, this does nothing.
    """
    if not _is_terminal():
        yield
        return
    row, wait, timer = _row, object(), None
    try:
        if (seconds := row.begin(wait, name)) > 0:
            timer = threading.Timer(seconds, row.update)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # The process may have no more threads.
                timer.start()
        yield
    finally:
        row.end(wait, is_last_wait)
        if timer:
            timer.cancel()


def _is_terminal() -> bool:
    """Whether stderr is one that can erase a line, and this process is not in its background."""
    try:
        if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
            return False
    except (AttributeError, ValueError):  # It is None, or closed.
        return False
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # It does not control this process.
        return True


def _draw(line: str) -> None:
    # Not through the stream, whose lock a fork or the process's exit might find held.
    with contextlib.suppress(AttributeError, ValueError, OSError):
        terminal = sys.stderr.fileno()
        width = os.get_terminal_size(terminal).columns or 80
        # A line that wrapped could not be erased.
        text = "".join(c if " " <= c <= "~" else "?" for c in line[: width - 1])
        os.write(terminal, (_ERASE + text).encode())


def _start_afresh() -> None:
    global _row
    _row = _Row()


os.register_at_fork(after_in_child=_start_afresh)
