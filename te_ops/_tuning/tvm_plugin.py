"""The entry point in the group `tvm.backends`, which `import tvm` calls.

It is how TVM's own RPC server gets the relay. Every process that imports tvm runs it, so the relay
itself is imported only when a client calls it.
"""

import tvm_ffi

#: Clients and servers of different releases meet, so this name does not change.
RELAY = "te_ops.tuning.ask"


def register() -> None:
    tvm_ffi.register_global_func(RELAY, _relay, override=True)


def _relay(request: bytes) -> bytes:
    from te_ops._tuning.rpc_server import relay

    return relay(request)
