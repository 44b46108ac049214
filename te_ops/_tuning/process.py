"""Child processes that answer messages, and that may crash or hang without harm to their parent."""

import faulthandler
import json
import os
import resource
import signal
import struct
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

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
        limit = request.header["limit"]
        try:
            self._connection.send_bytes(request.pack())
            if self._connection.poll(limit):
                reply = Message.unpack(self._connection.recv_bytes())
            else:
                reply = Message({"failure": f"{HUNG}: no answer in {limit:.3g} s"})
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
            request = Message.unpack(connection.recv_bytes())
            signal.setitimer(signal.ITIMER_REAL, request.header["limit"] + _ORPHAN_SECONDS)
            reply = _answer(handler, request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send_bytes(reply.pack())
        except (EOFError, OSError):
            return


def _answer(handler: Handler, request: Message) -> Message:
    try:
        return handler(request)
    except Exception as error:
        return Message({"failure": f"failed: {str(error) or type(error).__name__}"[:500]})
