"""Measures on other machines, through TVM's RPC tracker and servers.

A session gets one more function, the relay, which passes a message to a worker beside it. TVM's
server stops listening when a session crashes, so no candidate runs in the session itself.
"""

import concurrent.futures
import contextlib
import json
import socket
import time
import warnings
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import rpc, tirx
from tvm.rpc.server import PopenRPCServerState

from te_ops._codegen.cpu.llvm_target import host_options
from te_ops._errors import BadValue, Error
from te_ops._runtime.devices import parse_target
from te_ops._runtime.lock import LOCK
from te_ops._runtime.target import Target
from te_ops._tuning.process import Message
from te_ops._tuning.workers import Lost, Worker, check_key, in_background, tracker_address
from te_ops._version import VERSION

_RELAY = "te_ops._tuning.ask"
_ADD_RELAY = "import te_ops._tuning.rpc as rpc; rpc.add_relay()"
# For a free server, and for an answer beyond the request's own limit.
_WAIT_SECONDS = 60
_PORTS = 100
_EVERY_INTERFACE = ("0.0.0.0", "::")


class Server:
    """A session with one server, held until it is closed."""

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
    with contextlib.suppress(AttributeError):  # How TVM says that there is no such function.
        return session.get_function(_RELAY)
    with contextlib.suppress(AttributeError):
        _run_python(session, _ADD_RELAY)
        return session.get_function(_RELAY)
    raise Lost(f"it cannot import te-ops {VERSION}; install that in the server's Python")


def _run_python(session: Any, code: str) -> None:
    """A stock server runs only compiled modules, so it gets one that calls its interpreter."""
    lock = tirx.Var("lock", "int32")
    calls = [
        tirx.Bind(lock, tirx.call_extern("int32", "PyGILState_Ensure")),
        tirx.Evaluate(tirx.call_extern("int32", "PyRun_SimpleString", code)),
        tirx.Evaluate(tirx.call_extern("void", "PyGILState_Release", lock)),
    ]
    function = tirx.PrimFunc([], tirx.SeqStmt(calls)).with_attr("global_symbol", "run")
    triple = session.get_function("tvm.codegen.llvm.GetDefaultTargetTriple")()
    with LOCK:
        module = tirx.build(function, {"kind": "llvm", "mtriple": str(triple)})
    # As LLVM IR, it needs no linker on either machine.
    session.upload(bytearray(module.inspect_source("ll").encode()), "run.ll")
    session.load_module("run.ll")["run"]()


def connect(tracker: str, key: str, target: Target) -> list[Server]:
    """Every free server of the key that has the same device as the first."""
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
            server = Server(_within(_WAIT_SECONDS, session.request, key), target)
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
    """One that has just ended a session takes a moment to come back."""
    start = time.monotonic()
    while True:
        summary = _within(_WAIT_SECONDS, session.summary)
        known = sum(server["key"] == f"server:{key}" for server in summary["server_info"])
        free = summary["queue_info"].get(key, {}).get("free", 0)
        if free >= known or time.monotonic() - start > (1 if free else _WAIT_SECONDS):
            return free
        time.sleep(0.05)


def _within(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """TVM's calls have no time limit, and a machine that loses power closes no socket."""
    try:
        return in_background(function, *arguments).result(seconds)
    except concurrent.futures.TimeoutError:
        raise Lost(f"no answer in {seconds:.0f} s") from None
    except Exception as error:
        raise Lost(str(error).strip().splitlines()[-1] if str(error) else repr(error)) from None


class _Relay:
    """The server's side. Each session is a fork, and so starts with no worker."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def __call__(self, data: bytes) -> bytes:
        request = Message.unpack(bytes(data))
        if request.header["do"] != "open":
            assert self._worker
            return self._worker.ask(request).pack()
        try:
            return Message(self._open(request.header)).pack()
        except Error as error:
            return Message({"failure": str(error)}).pack()

    def _open(self, header: dict[str, Any]) -> dict[str, Any]:
        if header["version"] != VERSION:
            raise Error(f"it has te-ops {VERSION}, and needs {header['version']}")
        is_cuda = header["kind"] == "cuda"
        target = parse_target("cuda") if is_cuda else Target("cpu", header["options"])
        self._worker = Worker(target)
        options = target.options or json.dumps(host_options(), sort_keys=True)
        return {"device": self._worker.device, "options": options}


def add_relay() -> None:
    tvm_ffi.register_global_func(_RELAY, _Relay().__call__, override=True)


def serve(tracker: str, key: str, host: str, port: int) -> None:
    """Offer this machine until the process is stopped. It takes the first free port from `port`."""
    address = tracker_address(tracker)
    check_key(key)
    if not host.strip():  # To a socket, that is every interface.
        raise BadValue("`host` must be the address to listen on, got nothing")
    # The tracker would tell clients the address that we reach it from, which may be another.
    announced = None if host in _EVERY_INTERFACE else host
    options = {"tracker_addr": address, "key": key, "custom_addr": announced, "silent": True}
    add_relay()
    while True:
        try:
            # `rpc.Server` would put this in a second process, which outlives a killed first.
            server = PopenRPCServerState(host, port, port + _PORTS, **options)
        except (OSError, ValueError, OverflowError) as error:
            raise Error(f"cannot serve on {host}:{port}: {error}") from None
        print(f"Serving as {key!r} on {host}:{server.port}, for {tracker}", flush=True)
        server.thread.join()  # It ends if a session breaks, or the tracker stays away.
        server.sock.close()
        time.sleep(1)
