"""Child processes that answer messages, and that may crash or hang without harm to their parent."""

import faulthandler
import json
import os
import resource
import signal
import struct
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import numpy as np

from te_ops._runtime.cpu import places

HUNG = "hung"

_LENGTH = struct.Struct("<Q")
# A child ends itself this long after its limit, in case its parent has been killed.
_ORPHAN_SECONDS = 10


class Message(NamedTuple):
    """A JSON header and binary blobs. A request has a time `limit`; a reply may be a `failure`."""

    header: dict[str, Any]
    blobs: Sequence[Any] = ()

    @property
    def failure(self) -> str:
        return self.header.get("failure", "")

    def pack(self) -> bytes:
        text = json.dumps([self.header, [len(blob) for blob in self.blobs]]).encode()
        return b"".join([_LENGTH.pack(len(text)), text, *self.blobs])

    @staticmethod
    def unpack(data: bytes) -> "Message":
        start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        header, sizes = json.loads(data[_LENGTH.size : start])
        blobs = []
        for size in sizes:
            blobs.append(memoryview(data)[start : start + size])
            start += size
        return Message(header, blobs)


Handler = Callable[[Message], Message]


class Child:
    """A child process. Any failure ends it, since a bad candidate may have corrupted its memory."""

    def __init__(self, connection: Connection, pid: int, wait: Callable[[], int]) -> None:
        self._connection, self._pid, self._wait = connection, pid, wait
        self._limit = self._deadline = 0.0
        self.is_alive = True

    @staticmethod
    def fork(handler: Handler) -> "Child":
        """A copy of this process, which has the compiler and the traced op at no cost."""
        ours, theirs = Pipe()
        with warnings.catch_warnings():
            # It takes no lock of another thread's: a fork waits for the compiler's own.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if not pid:
            try:
                ours.close()
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                serve(theirs, handler)
            finally:
                os._exit(0)
        theirs.close()
        return Child(ours, pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    @staticmethod
    def spawn(module: str) -> "Child":
        """A new interpreter, with our path, environment and CPUs, that calls `module.main`."""
        ours, theirs = Pipe()
        path = [os.fspath(entry) for entry in sys.path]
        code = (
            f"import sys; sys.path[:] = {path!r}; import {module} as m; m.main({theirs.fileno()})"
        )
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must not look like a candidate's crash.
            )
        places.unbind(process.pid, places.unbound_cpus())
        return Child(ours, process.pid, process.wait)

    def ask(self, request: Message) -> Message:
        self.tell(request)
        return self.answer()

    def tell(self, request: Message) -> None:
        """Have it start on a request. `answer` waits for the reply."""
        self._limit = request.header["limit"]
        try:
            _send(self._connection, request)
        except OSError:
            pass  # It has crashed, as `answer` will find.
        except BaseException:
            self.end()
            raise
        self._deadline = time.monotonic() + self._limit

    def answer(self) -> Message:
        try:
            if self._connection.poll(max(self._deadline - time.monotonic(), 0)):
                reply = _receive(self._connection)
            else:
                reply = Message({"failure": f"{HUNG}: no answer in {self._limit:.3g} s"})
        except (EOFError, OSError):
            status = self.end()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Message({"failure": f"crashed: {cause}"})
        except BaseException:  # After Ctrl-C there may be nobody else to end it.
            self.end()
            raise
        if reply.failure:
            self.end()
        return reply

    def end(self) -> int:
        """Kill it. Returns its exit status, or 0 if it had been ended already."""
        was_alive, self.is_alive = self.is_alive, False
        if not was_alive:
            return 0
        os.kill(self._pid, signal.SIGKILL)
        return self._wait()


def serve(connection: Connection, handler: Handler) -> None:
    """The child's loop, which answers requests until the parent has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        try:
            request = _receive(connection)
            signal.setitimer(signal.ITIMER_REAL, request.header["limit"] + _ORPHAN_SECONDS)
            reply = _answer(handler, request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            _send(connection, reply)
        except (EOFError, OSError):
            return


def _send(connection: Connection, message: Message) -> None:
    """The blobs go as they lie: for large arrays, `pack` and its copies take most of a second."""
    connection.send_bytes(json.dumps([message.header, [*map(len, message.blobs)]]).encode())
    for rest in (memoryview(blob) for blob in message.blobs):
        while rest:
            rest = rest[os.write(connection.fileno(), rest) :]


def _receive(connection: Connection) -> Message:
    header, sizes = json.loads(connection.recv_bytes())
    blobs = [np.empty(size, np.uint8).data for size in sizes]
    for rest in blobs:
        while rest:
            if not (count := os.readv(connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return Message(header, blobs)


def _answer(handler: Handler, request: Message) -> Message:
    try:
        return handler(request)
    except Exception as error:
        return Message({"failure": f"failed: {str(error) or type(error).__name__}"[:500]})
