"""The C files of a CPU kernel: its own machine code, and a function that checks and calls it."""

import hashlib
from collections.abc import Iterator

from te_ops._codegen.cpu import objects
from te_ops._export.archive import archive
from te_ops._export.interface import Interface
from te_ops._runtime.artifact import Artifact, Family
from te_ops._runtime.cpu import host
from te_ops._runtime.lock import LOCK
from te_ops._spec import symbols_of


def files(family: Family, name: str) -> dict[str, bytes]:
    needs, function = family.requirements, Interface(family, name)
    variants = {
        _prefix(f"{name} {i}", variant): variant for i, variant in enumerate(family.variants)
    }
    code = {
        f"{prefix}kernel": _object_code(variant, prefix) for prefix, variant in variants.items()
    }
    suffix = "kernel.a" if function.extents else "kernel.o"
    known = host.FEATURES[host.architecture(needs.triple.partition("-")[0])]
    flags = filter(None, (known[feature] for feature in needs.features))
    libraries = " ".join(f"-l{library}" for library in (*needs.libraries, "tvm_runtime", "tvm_ffi"))
    if needs.libraries:
        # They are reached by a function's name at run time, so the linker sees no need for them.
        libraries = f"-Wl,--no-as-needed {libraries}"
    return {
        "h": function.header(
            f"For {needs.triple}. Link {name}.c and {name}.{suffix} with {libraries} -lm"
        ),
        "c": function.definition(
            "cpu.c.in",
            (_run(function, *variant) for variant in zip(code, family.variants, strict=True)),
            code=f"{name}.{suffix}",
            symbols=", ".join(code),
            flags="".join(f'"{flag}", ' for flag in flags),
        ),
        suffix: archive(code) if function.extents else next(iter(code.values())),
    }


def _prefix(name: str, variant: Artifact) -> str:
    """With it, several kernels link into one program, and a stale C file fails to link."""
    return f"te_ops_{hashlib.sha256(name.encode() + variant.objects[0]).hexdigest()[:12]}_"


def _run(function: Interface, symbol: str, variant: Artifact) -> Iterator[str]:
    addresses = [f"(void *){array.name}" for array in function.arrays]
    if extents := [function.extents[s.name] for s in symbols_of(variant.signature.inputs)]:
        yield f"int64_t table[] = {{{', '.join(extents)}}};"
        addresses.insert(sum(not array.is_written for array in function.arrays), "table")
    yield f"void *arrays[] = {{{', '.join(addresses)}}};"
    yield f"status = run_kernel({symbol}, arrays);"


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
