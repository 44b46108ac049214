"""A kernel that reports which thread ran each chunk of its parallel loop."""

import functools
import tempfile
from pathlib import Path

import numpy as np

import te_ops
from te_ops import _libraries
from te_ops._runtime import artifact
from te_ops._runtime.cpu import loader
from te_ops._runtime.cpu.executable import CpuExecutable

MAX_CHUNKS = 256

# Takes a chunk that is to fail (or -1), and returns each chunk's thread id. Chunks sleep, so that
# every thread that is willing gets one however busy the machine is. It also fails if it finds
# flush-to-zero set: in a chunk, or before or after the loop.
_SOURCE = """
@__TVMBackendParallelLaunch = linkonce global ptr null
@kind = private constant [11 x i8] c"IndexError\\00"
@message = private constant [15 x i8] c"a chunk failed\\00"
@flushed = private constant [14 x i8] c"flush-to-zero\\00"
@tiny = internal global i32 2
declare i32 @gettid()
declare i32 @usleep(i32)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

define i32 @te_ops_kernel(ptr %arrays) {
  %before = call i32 @check_mode()
  %launch = load ptr, ptr @__TVMBackendParallelLaunch
  %loop = call i32 %launch(ptr @body, ptr %arrays, i32 0)
  %after = call i32 @check_mode()
  %around = or i32 %before, %after
  %status = or i32 %loop, %around
  ret i32 %status
}

define internal i32 @check_mode() {
  %denormal = load volatile float, ptr @tiny
  %half = fmul float %denormal, 0.5
  %bits = bitcast float %half to i32
  %kept = icmp eq i32 %bits, 1
  br i1 %kept, label %succeed, label %fail
fail:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @kind, ptr @flushed)
  ret i32 -1
succeed:
  ret i32 0
}

define internal i32 @body(i32 %chunk, ptr %shares, ptr %arrays) {
  %pair = load [2 x ptr], ptr %arrays
  %input = extractvalue [2 x ptr] %pair, 0
  %output = extractvalue [2 x ptr] %pair, 1
  call i32 @usleep(i32 10000)
  %thread = call i32 @gettid()
  %slot = getelementptr i32, ptr %output, i32 %chunk
  store i32 %thread, ptr %slot
  %failing = load i32, ptr %input
  %fails = icmp eq i32 %failing, %chunk
  br i1 %fails, label %fail, label %succeed
fail:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @kind, ptr @message)
  ret i32 -1
succeed:
  %status = call i32 @check_mode()
  ret i32 %status
}
"""


@functools.cache
def build(triple=None):
    tvm = _libraries.import_compiler()
    from te_ops._codegen.cpu.glue import glue

    triple = triple or tvm.target.codegen.llvm_get_system_triple()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.ll").write_text(f'target triple = "{triple}"\n{_SOURCE}')
        tvm.runtime.load_module(f"{folder}/probe.ll").write_to_file(f"{folder}/probe.o")
        objects = (Path(folder, "probe.o").read_bytes(), glue(triple))
    inputs, outputs = (te_ops.Spec((), "int32"),), (te_ops.Spec((MAX_CHUNKS,), "int32"),)
    signature = artifact.Signature("probe", "", ("failing",), inputs, ("out",), outputs, "array")
    versions = {name: _libraries.version(name) for name in _libraries.TVM}
    needs = artifact.Requirements("cpu", triple, (), loader.ABI, versions, ())
    built = artifact.Artifact(signature, needs, frozenset(), "", b"", objects)
    return te_ops.Kernel(CpuExecutable(built))


def chunk_threads(kernel):
    """The id of the thread that ran each chunk."""
    threads = kernel(-1, out=np.zeros(MAX_CHUNKS, np.int32))
    return threads[threads != 0].tolist()
