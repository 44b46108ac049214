"""What an op costs besides its kernel's time: compiling, calling, starting up and memory."""

import ctypes
import functools
import re
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from te_ops._bench import op_cases
from te_ops._bench.op_cases import OpCase
from te_ops._runtime.cpu import recycle
from te_ops.ops._core.record import RECORDS, Record, as_arrays

_TINY_SIZE = (2, 2, 2, 8)
_THIS_PROCESS = Path("/proc/self")


def usual_case(record: Record) -> OpCase:
    return op_cases.usual([op_cases.from_workload(record, w) for w in record.workloads])


def tiny_case(record: Record) -> OpCase:
    return op_cases.from_workload(record, replace(record.workloads[0], size=_TINY_SIZE))


def compile_seconds(op_case: OpCase) -> float:
    """The time to trace, compile and store. The caller makes sure that the caches are cold."""
    start = time.perf_counter()
    op_case.compile()
    return time.perf_counter() - start


def call_seconds(op_case: OpCase, convert: Callable[[np.ndarray], Any] = np.asarray) -> float:
    """The time of one warm direct call, the allocation of its outputs included."""
    case = op_case.make(False)
    inputs = [convert(x) if isinstance(x, np.ndarray) else x for x in case.inputs]
    call = functools.partial(op_case.op, *inputs, **case.attributes)
    call()
    calls = 200
    return float(np.median(timeit.repeat(call, number=calls, repeat=9))) / calls


def peak_memory_ratio(op_case: OpCase) -> float:
    """The most memory held during a first call, over that of its inputs and outputs. Linux only."""
    # The first call in a process loads the linker, which belongs to no op.
    RECORDS["relu"].op(np.zeros(1, np.float32))
    op_case.compile()
    case = op_case.make(False)
    # Memory that has been kept could hold an output or a temporary without raising the peak.
    recycle.release()
    ctypes.CDLL(None).malloc_trim(0)
    (_THIS_PROCESS / "clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    outputs = op_case.op(*case.inputs, **case.attributes)
    grown = _resident("VmHWM") - before
    given, returned = _bytes(case.inputs), _bytes(outputs)
    return (given + grown) / (given + returned)


def _resident(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", (_THIS_PROCESS / "status").read_text())
    return int(kilobytes) << 10


def _bytes(values: Any) -> int:
    return sum(array.nbytes for array in as_arrays(values) if array is not None)


def fresh_process_imports_tvm(names: Sequence[str]) -> bool:
    """Whether a new process, on this one's cache, imports tvm to call these ops on tiny arrays."""
    command = [sys.executable, __file__, *names]
    answer = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return {"True": True, "False": False}[answer.stdout.strip()]


def _call_and_tell(names: Sequence[str]) -> None:
    for name in names:
        case = tiny_case(RECORDS[name]).make(False)
        RECORDS[name].op(*case.inputs, **case.attributes)
    print("tvm" in sys.modules)


if __name__ == "__main__":
    _call_and_tell(sys.argv[1:])
