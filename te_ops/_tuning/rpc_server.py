"""The server's side of measuring over RPC: the relay, and `te-ops tuning serve`.

The relay is the one function that clients call. It passes each request to a worker process, since
TVM's server stops listening if a candidate crashes the session itself.
"""

import json
import time
from typing import Any

from tvm.rpc.server import PopenRPCServerState

from te_ops._codegen.cpu.llvm_target import host_options
from te_ops._errors import BadValue, Error
from te_ops._runtime.devices import parse_target
from te_ops._runtime.target import Target
from te_ops._tuning import tvm_plugin
from te_ops._tuning.process import Message
from te_ops._tuning.runners import LocalRunner, check_key, tracker_address
from te_ops._version import VERSION

_PORTS = 100
_EVERY_INTERFACE = ("0.0.0.0", "::")


class _Relay:
    """Passes requests to a runner. Each session is a new process, and so starts with none."""

    def __init__(self) -> None:
        self._runner: LocalRunner | None = None

    def __call__(self, data: bytes) -> bytes:
        request = Message.unpack(bytes(data))
        if request.header["do"] != "open":
            assert self._runner
            return self._runner.ask(request).pack()
        try:
            return Message(self._open(request.header)).pack()
        except Error as error:
            return Message({"failure": str(error)}).pack()

    def _open(self, header: dict[str, Any]) -> dict[str, Any]:
        if header["version"] != VERSION:
            raise Error(f"it has te-ops {VERSION}, and needs {header['version']}")
        is_cuda = header["kind"] == "cuda"
        target = parse_target("cuda") if is_cuda else Target("cpu", header["options"])
        self._runner = LocalRunner(target)
        options = target.options or json.dumps(host_options(), sort_keys=True)
        return {"device": self._runner.device, "options": options}


relay = _Relay()


def serve(tracker: str, key: str, host: str, port: int) -> None:
    """Run an RPC server, on the first free port from `port`, until the process is stopped."""
    address = tracker_address(tracker)
    check_key(key)
    if not host.strip():  # To a socket, that is every interface.
        raise BadValue("`host` must be the address to listen on, got nothing")
    # The tracker would tell clients the address that we reach it from, which may be another.
    announced = None if host in _EVERY_INTERFACE else host
    options = {"tracker_addr": address, "key": key, "custom_addr": announced, "silent": True}
    tvm_plugin.register()  # TVM has not, if te-ops is not installed or autoloading is off.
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
