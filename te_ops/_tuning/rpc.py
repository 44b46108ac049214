"""The client's side of measuring on other machines, through TVM's RPC tracker and servers."""

import concurrent.futures
import socket
import time
import warnings
from collections.abc import Callable
from typing import Any

from tvm import rpc

from te_ops._errors import Error
from te_ops._runtime.target import Target
from te_ops._tuning.process import Message
from te_ops._tuning.runners import Lost, in_background, tracker_address
from te_ops._tuning.tvm_plugin import RELAY
from te_ops._version import VERSION

# For a free server, and for an answer beyond the request's own limit.
_WAIT_SECONDS = 60


class RpcRunner:
    """A runner on another machine: a session with one server, held until it is closed."""

    def __init__(self, session: Any, target: Target) -> None:
        self._function = _within(_WAIT_SECONDS, _relay_of, session)
        header = {"do": "open", "limit": _WAIT_SECONDS, "version": VERSION}
        reply = self.ask(Message(header | {"kind": target.device, "options": target.options}))
        if reply.failure:
            raise Lost(reply.failure)
        self.device: str = reply.header["device"]
        self.target = Target(target.device, reply.header["options"])

    def ask(self, request: Message) -> Message:
        limit = request.header["limit"] + _WAIT_SECONDS
        return Message.unpack(bytes(_within(limit, self._function, request.pack())))

    def close(self) -> None:
        self._function = None  # The last reference ends the session.


def _relay_of(session: Any) -> Any:
    try:
        return session.get_function(RELAY)
    except AttributeError:  # How TVM says that there is no such function.
        raise Lost(
            f"it has not loaded te-ops {VERSION}; install that in the server's Python and restart "
            "the server, or run `te-ops tuning serve` in its place"
        ) from None


def connect(tracker: str, key: str, target: Target) -> list[RpcRunner]:
    """A runner for each free server of the key that has the same device as the first."""
    address, servers, reason = tracker_address(tracker), [], "none is free"
    try:
        # TVM would try again for a minute.
        socket.create_connection(address, _WAIT_SECONDS).close()
        session = _within(_WAIT_SECONDS, rpc.connect_tracker, *address)
        free = _wait_for_free(session, key)
    except (OSError, Lost) as error:
        raise Error(f"no RPC tracker answers at {tracker}: {error}") from None
    for _ in range(free):
        try:
            server = RpcRunner(_within(_WAIT_SECONDS, session.request, key), target)
        except Lost as error:
            reason = str(error)
            warnings.warn(f"tuning goes on without a server: {error}", RuntimeWarning, 1)
        else:
            servers.append(server)
    session.close()
    if not servers:
        raise Error(f"the tracker at {tracker} has no server for the key {key!r}: {reason}")
    if others := {server.device for server in servers} - {servers[0].device}:
        message = f"tuning for {servers[0].device}, and not for {' or '.join(sorted(others))}"
        warnings.warn(f"{message}: give each kind of server its own key", RuntimeWarning, 1)
    return [server for server in servers if server.device == servers[0].device]


def _wait_for_free(session: Any, key: str) -> int:
    """The number of free servers. One that has just ended a session takes a moment to return."""
    start = time.monotonic()
    while True:
        summary = _within(_WAIT_SECONDS, session.summary)
        known = sum(server["key"] == f"server:{key}" for server in summary["server_info"])
        free = summary["queue_info"].get(key, {}).get("free", 0)
        if free >= known or time.monotonic() - start > (1 if free else _WAIT_SECONDS):
            return free
        time.sleep(0.05)


def _within(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call with a time limit. TVM has none, and a machine that loses power closes no socket."""
    try:
        return in_background(function, *arguments).result(seconds)
    except concurrent.futures.TimeoutError:
        raise Lost(f"no answer in {seconds:.0f} s") from None
    except Exception as error:
        raise Lost(str(error).strip().splitlines()[-1] if str(error) else repr(error)) from None
