"""A CPU kernel as LLVM IR that TVM's runtime can call on tensors, with no need of te-ops.

It is made from the kernel's optimised IR, so no pass of TVM's or of LLVM's changes the arithmetic.
"""

import hashlib
import re
from pathlib import Path
from string import Template

import tvm_ffi

from te_ops._codegen.cpu.llvm_target import architecture
from te_ops._runtime.artifact import Artifact, Family, Signature
from te_ops._spec import ITEMSIZE, Spec, dense_strides, memory_shape, symbols_of
from te_ops._symbolic.calls import as_calls
from te_ops._symbolic.size import as_symbol

_EXPORTED = re.compile(r"^define (?:(?:weak )?dllexport |(?=i32 @__tvm_ffi_))", re.MULTILINE)
_LOAD_LAUNCHER = "load ptr, ptr @__TVMBackendParallelLaunch"
_PREDICATES = {">=": "sge", "==": "eq", "!=": "ne"}
_FALL_BACK = "  %other = call i32 @fall_back(ptr %args, i32 %given, ptr %result)\n  ret i32 %other"


def packed_functions(family: Family) -> list[tuple[str, str]]:
    """For each variant, the name of a function and the module that defines it.

    A function takes those that come after it, then the inputs, and then the outputs.
    """
    last = len(family.variants) - 1
    return [_packed(v, family.signature, last - i) for i, v in enumerate(family.variants)]


def _packed(kernel: Artifact, whole: Signature, fallbacks: int) -> tuple[str, str]:
    # A variant's own spec has lost the order of the axes that it fixes at 0 or 1.
    pairs = zip(kernel.signature.arrays(), whole.arrays(), strict=True)
    arrays = [Spec([own.shape[a] for a in spec.order], own.dtype) for (_, own), (_, spec) in pairs]
    source = kernel.source()
    identity = f"{whole}\n{kernel.signature}\n{kernel.domain.limits()}\n{fallbacks}\n{source}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    name = "_".join(["te_ops", *re.findall(r"[A-Za-z0-9]+", whole.op), digest])

    checks = _Checks(kernel, arrays)
    entry = Template(_read("packed.ll.in")).substitute(
        name=name,
        texts="\n".join(_text(*named) for named in _messages(whole, len(arrays)).items()),
        fallbacks=fallbacks,
        count=fallbacks + len(arrays),
        slots=len(arrays) + 1,
        extents=len(checks.extents),
        rank=max(len(spec.shape) for spec in arrays),
        checks="\n".join(f"  {line}" for line in checks.lines),
        complaint=checks.complaint,
        miss=_FALL_BACK if fallbacks else "  br label %refuse",
        complaints="" if fallbacks else f", [ {checks.complaint}, %miss ]",
    )
    mode = f"mode_{architecture(kernel.requirements.triple)}.ll"
    files = ["entry.ll", "mode.ll", mode, "packed_checks.ll", "packed_fallback.ll"]
    if _LOAD_LAUNCHER in source:
        source = source.replace(_LOAD_LAUNCHER, "load ptr, ptr @launcher")
        files.append("packed_launch.ll")
    glue = "".join(map(_read, files)).replace("declare i32 @te_ops_kernel(ptr)", "")
    # Every kernel has the same symbols, and a program may link several.
    return name, _EXPORTED.sub("define internal ", source + glue) + entry


def _messages(signature: Signature, count: int) -> dict[str, str]:
    """Only the last variant reports a miss, and it cannot tell which of the others came closest."""
    inputs = [spec for spec in signature.inputs if spec]
    listed = ", ".join(str(_as_stored(spec)) for spec in inputs)
    unfit = (
        f"the inputs must be contiguous, aligned {listed} on the CPU, of extents that it accepts"
    )
    complaints = [
        f"`{label}` must be a contiguous, aligned {_as_stored(spec)} on the CPU"
        for label, spec in signature.arrays()
    ]
    messages = {"miscount": f"expected {count} tensors, outputs included", "unfit": unfit}
    for i, complaint in enumerate(complaints):
        messages[f"complaint{i}"] = unfit if symbols_of(inputs) else complaint
    return {"error_kind": "ValueError"} | {n: f"{signature.op}: {m}" for n, m in messages.items()}


class _Checks:
    """Straight-line code that reads the extents, checks all tensors and gathers their addresses."""

    def __init__(self, kernel: Artifact, arrays: list[Spec]) -> None:
        self.lines: list[str] = []
        #: The message for the first check that fails, or null.
        self.complaint = "null"
        self.extents: dict[str, str] = {}
        inputs = sum(map(bool, kernel.signature.inputs))
        for index, spec in enumerate(arrays[:inputs]):
            for axis, symbol in enumerate(map(as_symbol, spec.shape)):
                if symbol and symbol.name not in self.extents:
                    self.extents[symbol.name] = self._length(index, axis)
        for size, relation in kernel.domain.all_conditions():
            test = f"icmp {_PREDICATES[relation]} i64 {self._size(size)}, 0"
            self._require(test, "@unfit")
        for i, symbol in enumerate(symbols_of(kernel.signature.inputs)):
            self._store("i64", self.extents[symbol.name], "%table", i)
        if self.extents:
            self._store("ptr", "%table", "%addresses", inputs)
        for index, spec in enumerate(arrays):
            self._check(index, spec, slot=index + (bool(self.extents) and index >= inputs))

    def _check(self, index: int, spec: Spec, slot: int) -> None:
        complaint = f"@complaint{index}"
        if 0 in spec.shape:  # It is never read, so only its lengths count.
            self._store("ptr", "null", "%addresses", slot)
            for axis, n in enumerate(spec.shape):
                self._require(
                    f"icmp eq i64 {self._length(index, axis)}, {self._size(n)}", complaint
                )
            return
        axes = zip(spec.shape, dense_strides(spec.shape, spec.order), strict=True)
        for i, n in enumerate(n for axis in axes for n in axis):
            self._store("i64", self._size(n), "%axes", i)
        dtype = tvm_ffi.dtype(spec.dtype)
        code = dtype.type_code | dtype.bits << 8 | dtype.lanes << 16
        address = self._value(f"getelementptr ptr, ptr %addresses, i64 {slot}")
        expected = f"i64 {code}, i64 {ITEMSIZE[spec.dtype] - 1}, i64 {len(spec.shape)}, ptr %axes"
        self._require(
            f"call i1 @check.fits(ptr %tensors, i64 {index}, ptr {address}, {expected})", complaint
        )

    def _require(self, test: str, complaint: str) -> None:
        own = self._value(f"select i1 {self._value(test)}, ptr null, ptr {complaint}")
        is_first = self._value(f"icmp eq ptr {self.complaint}, null")
        self.complaint = self._value(f"select i1 {is_first}, ptr {own}, ptr {self.complaint}")

    def _length(self, index: int, axis: int) -> str:
        return self._value(f"call i64 @check.length(ptr %tensors, i64 {index}, i32 {axis})")

    def _size(self, size: int) -> str | int:
        def call(function: str, left: str | int, right: str | int) -> str:
            return self._value(f"call i64 @check.{function}(i64 {left}, i64 {right})")

        return as_calls(size, self.extents, call)

    def _store(self, kind: str, value: str | int, array: str, index: int) -> None:
        address = self._value(f"getelementptr {kind}, ptr {array}, i64 {index}")
        self.lines.append(f"store {kind} {value}, ptr {address}")

    def _value(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name


def _as_stored(spec: Spec) -> Spec:
    return Spec(memory_shape(spec), spec.dtype)


def _text(name: str, text: str) -> str:
    data = text.encode() + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}"'


def _read(file: str) -> str:
    return Path(__file__).with_name(file).read_text()
