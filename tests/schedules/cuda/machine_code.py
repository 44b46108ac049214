"""Compiles CUDA C++ with NVIDIA's nvcc, and reads what it made of each kernel."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from te_ops._runtime.cuda import compiler

_DEFINITION = re.compile(r'^extern "C" __global__ .*?^}$', re.MULTILINE | re.DOTALL)
_NAME = re.compile(r"\w+(?=\([^()]*\) \{$)", re.MULTILINE)
_USAGE = re.compile(
    r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores,"
    r" (\d+) bytes spill loads\s+ptxas info\s*: Used (\d+) registers"
)
_SIXTEEN_BYTES = r"\.global\.(?:\w+\.)*?(?:v4\.[fbsu]32|v2\.[fbsu]64)\b"
_EIGHT_BYTES = r"\.global\.(?:\w+\.)*?v2\.[fbsu]32\b"
_PACKETS = {16: _SIXTEEN_BYTES, 8: f"(?:{_SIXTEEN_BYTES}|{_EIGHT_BYTES})"}
# ptxas may fuse a multiply and an add unless they name their rounding.
_INEXACT = re.compile(
    r"\b(?:(?:fma|mad)\.\S*f\d\d|\w+\.(?:approx|full)\S*|\S*\.ftz\S*|(?:add|sub|mul)\.f(?:32|64))"
)


def find_nvcc():
    return next(compiler.Nvcc.installed(), None)


@dataclass(frozen=True)
class MachineCode:
    ptx: str
    stack_bytes: int
    spilled_bytes: int
    registers: int

    @property
    def uses_local_memory(self):
        return self.stack_bytes > 0 or ".local" in self.ptx

    def accesses(self, kind, least_bytes=16):
        """How many of its "ld" or "st" instructions move so many bytes."""
        return len(re.findall(rf"\b{kind}{_PACKETS[least_bytes]}", self.ptx))

    @property
    def inexact_instructions(self):
        return sorted(set(_INEXACT.findall(self.ptx)))

    @property
    def float_atomics(self):
        return re.findall(r"\b(?:atom|red)\.\S*f\d\d", self.ptx)


def compile_together(sources, arch, options=compiler.OPTIONS):
    """For each source, its kernels in order. The sources must have the same text before the first.

    Starting nvcc takes longer than a kernel does, so they share one run, and equal ones one name.
    """
    names, kernels = {}, []
    for source in sources:
        unnamed = [_NAME.sub("@", text, count=1) for text in _DEFINITION.findall(source)]
        kernels.append([names.setdefault(text, f"kernel{len(names)}") for text in unnamed])
    (prelude,) = {re.split(r'^(?://.*\n)?extern "C"', s, flags=re.MULTILINE)[0] for s in sources}
    whole = "\n".join([prelude, *(text.replace("@", name) for text, name in names.items())])
    compiled = _compile(whole, arch, options)
    return [[compiled[name] for name in its_names] for its_names in kernels]


def _compile(source, arch, options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "all.cu").write_text(source)
        command = [find_nvcc().path, "--cubin", f"-arch={arch}", "--keep", "-Xptxas=-v", *options]
        done = subprocess.run([*command, "all.cu"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        ptx = Path(folder, "all.ptx").read_text()
    entries = dict(re.findall(r"\.entry (\w+)\((.*?)^}", ptx, re.MULTILINE | re.DOTALL))
    return {
        name: MachineCode(entries[name], int(stack), int(stores) + int(loads), int(registers))
        for name, stack, stores, loads, registers in _USAGE.findall(done.stderr)
        if name in entries
    }
