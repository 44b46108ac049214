"""The C files of a CPU kernel: its own object file, and a function that checks and calls it."""

import hashlib

from te_ops._codegen.cpu import objects
from te_ops._export import interface
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.cpu import host
from te_ops._runtime.lock import LOCK


def files(saved: Artifact, name: str) -> dict[str, bytes]:
    needs, arrays = saved.requirements, interface.parameters(saved)
    # With it, several kernels link into one program, and a stale C file fails to link.
    prefix = f"te_ops_{hashlib.sha256(name.encode() + saved.objects[0]).hexdigest()[:12]}_"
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
        "kernel.o": _object_code(saved, prefix),
    }


def _object_code(saved: Artifact, prefix: str) -> bytes:
    """The kernel's machine code, with `prefix` on the functions that every kernel defines.

    TVM exposes no way to rename a symbol of an LLVM module, so the names change in the saved IR.
    That is optimised already, and LLVM makes the same instructions of it as before.
    """

    def renamed(line: str) -> str:
        if line.startswith("@"):  # A constant, whose text may be the user's.
            return line
        line = line.replace("@te_ops_stage", f"@{prefix}stage")
        return line.replace("@te_ops_kernel(", f"@{prefix}kernel(")

    with LOCK:
        return objects.assemble("\n".join(map(renamed, saved.source().split("\n"))))
