"""Turns the code that a rule has emitted into a TIR function, and that into CUDA C++."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from typing import Any

import tvm
from tvm import ir, tirx

from te_ops._errors import Unsupported
from te_ops._ir.expr import Buffer
from te_ops.schedules.builder import sequence
from te_ops.schedules.cuda.thread import Thread

_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"


def prelude() -> str:
    return resources.files("te_ops.schedules.cuda").joinpath("prelude.cuh").read_text()


def function_of(thread: Thread, parameters: Sequence[Buffer], *further: Any) -> Any:
    arrays = thread.arrays
    pointers = [arrays.pointers[buffer] for buffer in parameters]
    numbers = [arrays.numbers[buffer] for buffer in parameters if buffer in arrays.numbers]
    body = sequence([*arrays.declarations(), thread.body()])
    return tirx.PrimFunc([*pointers, *numbers, *thread.sizes.values(), *further], body)


def print_function(function: Any, name: str, arch: str) -> str:
    """The function's definition, without TVM's headers.

    It is already in the form that the code generator takes. TVM's lowering passes are kept away
    from it, because their simplifier changes floating-point results.
    """
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    attributes = {
        "global_symbol": name,
        "target": target,
        "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH),
    }
    module = tvm.IRModule({name: function.with_attr(attributes)})
    try:
        with _source_only():
            source = tvm.get_global_func("target.build.cuda")(module, target).inspect_source()
    except RuntimeError as error:
        if not (unknown := re.search(r'Unresolved call .*?name="([\w.]+)"', str(error))):
            raise
        raise Unsupported(f"it uses {unknown[1]}, which TVM cannot write in CUDA") from error
    return source[source.rindex('extern "C" __global__') :]


@contextmanager
def _source_only() -> Iterator[None]:
    """Where there is a driver, TVM would otherwise run a CUDA compiler on what it has printed."""
    before = os.environ.get(_SOURCE_ONLY)
    os.environ[_SOURCE_ONLY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SOURCE_ONLY]
        else:
            os.environ[_SOURCE_ONLY] = before
