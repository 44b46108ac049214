"""Runners, which check and time candidates on one device each, and a pool of them."""

import queue
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from te_ops._errors import BadValue, Error
from te_ops._runtime.cuda import driver
from te_ops._runtime.target import Target
from te_ops._tuning.process import Child, Message

#: The limit, in seconds, on what is no candidate's doing: starting up, and the default kernel.
PATIENCE = 600
#: A candidate may take this many times as long as the default did, to build and to run.
LIMIT_FACTOR = 20

_WORKER = "te_ops._tuning.worker"


class Lost(Exception):
    """A server has gone, through no fault of the candidate's."""


class Runner(Protocol):
    """Has a worker process answer requests, on this machine or behind an RPC server."""

    #: The name that its records are kept under, and the target to compile for.
    device: str
    target: Target

    def ask(self, request: Message) -> Message: ...

    def close(self) -> None: ...


class LocalRunner:
    """Keeps a worker on this machine. After a failure it starts another, with the same arrays."""

    def __init__(self, target: Target) -> None:
        self.target = target
        header = {"do": "open", "limit": PATIENCE, "kind": target.device, "options": target.options}
        self._open = Message(header | ({"gpu": _gpu(target)} if target.device == "cuda" else {}))
        self._load: Message | None = None
        self._child: Child | None = None
        self._is_closed = False
        self.device: str = self._start().header["device"]

    def ask(self, request: Message) -> Message:
        is_load = request.header["do"] == "load"
        if is_load:
            self._load = None
        if not (self._child and self._child.is_alive):
            self._start()
        assert self._child
        reply = self._child.ask(request)
        if is_load and not reply.failure:
            self._load = request
        return reply

    def close(self) -> None:
        self._is_closed = True
        if self._child:
            self._child.end()

    def _start(self) -> Message:
        if self._is_closed:
            raise Lost("the worker was stopped")
        self._child = Child.spawn(_WORKER)
        reply = opened = self._child.ask(self._open)
        if self._load and not reply.failure:
            reply = self._child.ask(self._load)
        if reply.failure:
            raise Error(f"the process that times candidates could not start ({reply.failure})")
        return opened


def _gpu(target: Target) -> int:
    driver.load()
    if not (gpu := driver.find_device(target.options)):
        raise BadValue(
            f"tuning for {target.options} needs such a GPU, and this machine has none; "
            "name a tracker to measure on another"
        )
    return gpu.index


def tracker_address(tracker: Any) -> tuple[str, int]:
    host, _, port = str(tracker).rpartition(":")
    if not (isinstance(tracker, str) and host and port.isdecimal() and 0 < int(port) < 2**16):
        raise BadValue(f'`tracker` must be "host:port", got {tracker!r}')
    return host.strip("[]"), int(port)


def check_key(key: Any) -> None:
    if not (isinstance(key, str) and key.split() == [key]):
        raise BadValue(f"`key` must be one word, got {key!r}")


class RunnerPool:
    """Runners of one device. A request goes to a free one, and on to another if that is lost."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self.device, self.target = runners[0].device, runners[0].target
        self._runners = list(runners)
        self._free: queue.SimpleQueue[Runner | None] = queue.SimpleQueue()
        for runner in runners:
            self._free.put(runner)

    def __len__(self) -> int:
        return max(len(self._runners), 1)

    def submit(self, request: Message) -> "Future[Message]":
        return in_background(lambda: self._ask_any(request))

    def ask_all(self, request: Message) -> Message:
        """Ask every runner, while none is busy. Returns a failure if there is one, or any reply."""
        asked = [in_background(self._ask, runner, request) for runner in list(self._runners)]
        replies = [reply for future in asked if (reply := future.result())]
        if not replies:
            raise self._all_lost()
        return max(replies, key=lambda reply: reply.failure)

    def close(self) -> None:
        for runner in list(self._runners):
            runner.close()

    def _ask_any(self, request: Message) -> Message:
        while runner := self._free.get():
            if runner in self._runners and (reply := self._ask(runner, request)):
                self._free.put(runner)
                return reply
        self._free.put(None)
        raise self._all_lost()

    def _ask(self, runner: Runner, request: Message) -> Message | None:
        try:
            return runner.ask(request)
        except Lost as error:
            self._runners.remove(runner)
            runner.close()
            if not self._runners:
                self._free.put(None)  # For those who wait.
            else:
                warnings.warn(f"tuning goes on without a server: {error}", RuntimeWarning, 1)
            return None

    def _all_lost(self) -> Error:
        return Error("every server has been lost; the finished trials are kept, so run it again")


def in_background(function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
    """Call it in a daemon thread. An executor's would keep the process alive if the call hung."""

    def run(future: "Future[Any]") -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
            del future  # A cycle through the traceback would keep an RPC session open.

    future: Future[Any] = Future()
    threading.Thread(target=run, args=[future], daemon=True).start()
    return future
