"""A CPU kernel as LLVM IR that TVM's runtime can call on tensors, with no need of te-ops.

It is made from the kernel's optimised IR, so no pass of TVM's or of LLVM's changes the arithmetic.
"""

import hashlib
import re
from pathlib import Path
from string import Template

import tvm_ffi

from te_ops._codegen.cpu.llvm_target import architecture
from te_ops._errors import Unsupported
from te_ops._runtime.artifact import Artifact
from te_ops._spec import ITEMSIZE, Spec, dense_strides, memory_shape, symbols_of

_EXPORTED = re.compile(r"^define (?:(?:weak )?dllexport |(?=i32 @__tvm_ffi_))", re.MULTILINE)
_LOAD_LAUNCHER = "load ptr, ptr @__TVMBackendParallelLaunch"


def packed_function(kernel: Artifact) -> tuple[str, str]:
    """The name of a function on the inputs and then the outputs, and the module that defines it."""
    signature, source, arrays = kernel.signature, kernel.source(), kernel.signature.arrays()
    if symbols_of(signature.inputs):
        raise Unsupported("Relax can call only kernels for fixed shapes; compile one for these")
    digest = hashlib.sha256(f"{signature}\n{source}".encode()).hexdigest()[:12]
    name = "_".join(["te_ops", *re.findall(r"[A-Za-z0-9]+", signature.op), digest])

    tables = [
        _text("error_kind", "ValueError"),
        _text("miscount", f"{signature.op}: expected {len(arrays)} tensors, outputs included"),
    ]
    parameters = []
    for i, (label, spec) in enumerate(arrays):
        wanted = Spec(memory_shape(spec), spec.dtype)
        complaint = f"`{label}` must be a contiguous, aligned {wanted} on the CPU"
        tables += [_text(f"complaint{i}", f"{signature.op}: {complaint}"), *_expected(i, wanted)]
        expected = "null" if 0 in spec.shape else f"@expected{i}"
        parameters.append(f"%Parameter {{ ptr {expected}, ptr @complaint{i} }}")
    entry = Template(_read("packed.ll.in")).substitute(
        name=name, count=len(arrays), tables="\n".join(tables), parameters=", ".join(parameters)
    )
    files = "entry.ll", "mode.ll", f"mode_{architecture(kernel.requirements.triple)}.ll"
    glue = "".join(map(_read, files)).replace("declare i32 @te_ops_kernel(ptr)", "")
    if _LOAD_LAUNCHER in source:
        source = source.replace(_LOAD_LAUNCHER, "load ptr, ptr @launcher") + _read(
            "packed_launch.ll"
        )
    # Every kernel has the same symbols, and a program may link several.
    return name, _EXPORTED.sub("define internal ", source + glue) + entry


def _expected(number: int, spec: Spec) -> list[str]:
    """An `%Expected` of entry.ll, and its axes."""
    dtype, rank = tvm_ffi.dtype(spec.dtype), len(spec.shape)
    steps = zip(spec.shape, dense_strides(spec.shape, spec.order), strict=True)
    axes = ", ".join(f"%Axis {{ i64 {extent}, i64 {stride} }}" for extent, stride in steps)
    code = dtype.type_code | dtype.bits << 8 | dtype.lanes << 16
    fields = f"i64 {code}, i64 0, i64 {ITEMSIZE[spec.dtype] - 1}, i64 {rank}, ptr @axes{number}"
    return [
        f"@axes{number} = private constant [{rank} x %Axis] [{axes}]",
        f"@expected{number} = private constant %Expected {{ {fields} }}",
    ]


def _text(name: str, text: str) -> str:
    data = text.encode() + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}"'


def _read(file: str) -> str:
    return Path(__file__).with_name(file).read_text()
