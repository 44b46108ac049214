"""The C files of a CPU kernel: its own object file, and a function that checks and calls it."""

import base64
import hashlib
import re

from te_ops._export import interface
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.cpu import host

_GLOBAL_SYMBOL = re.compile(rb"te_ops_(?=(kernel|stage\d+)\0)")


def files(saved: Artifact, name: str) -> dict[str, bytes]:
    needs, arrays = saved.requirements, interface.parameters(saved)
    prefix, object_code = _with_own_symbols(saved.objects[0], name)
    known = host.FEATURES[host.architecture(needs.triple.partition("-")[0])]
    flags = filter(None, (known[feature] for feature in needs.features))
    libraries = " ".join(f"-l{library}" for library in (*needs.libraries, "tvm_runtime", "tvm_ffi"))
    if needs.libraries:
        # They are reached by a function's name at run time, so the linker sees no need for them.
        libraries = f"-Wl,--no-as-needed {libraries}"
    return {
        "h": interface.header(
            saved,
            name,
            [(array.declaration(), array.remark()) for array in arrays],
            needs=f"For {needs.triple}. Link {name}.c and {name}.kernel.o with {libraries} -lm",
        ),
        "c": interface.definition(
            "cpu.c.in",
            name,
            arrays,
            symbol=f"{prefix}kernel",
            flags="".join(f'"{flag}", ' for flag in flags),
            addresses=", ".join(f"(void *){array.name}" for array in arrays),
        ),
        "kernel.o": object_code,
    }


def _with_own_symbols(object_code: bytes, name: str) -> tuple[str, bytes]:
    """Every kernel defines `te_ops_kernel`, so give this one a prefix of its own.

    Several then link into one program, and a stale C file fails to link with a new object. The
    prefix keeps its length, so nothing in the file moves.
    """
    digest = hashlib.sha256(name.encode() + object_code).digest()
    prefix = b"t" + base64.b32encode(digest)[: len("te_ops_") - 1]
    return prefix.decode(), _GLOBAL_SYMBOL.sub(prefix, object_code)
