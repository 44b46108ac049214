"""One contender in a process of its own: its first step, and its peak memory. For Linux and glibc.

Nothing here imports te-ops, whose import belongs on the clock.
"""

import contextlib
import ctypes
import gc
import resource
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.models.step import Step

_M_MMAP_THRESHOLD, _THRESHOLD = -3, 64 << 10


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("heap", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 5),
    )


def measure(contender: str, model: Any, batch: Any, memory: bool) -> dict[str, Any]:
    libc = ctypes.CDLL(None)
    if memory:
        # Each large block gets a mapping of its own, so the resident size follows what is in use.
        libc.mallopt(_M_MMAP_THRESHOLD, _THRESHOLD)
        mapped = _mapped_bytes(libc)

    cpu, start = _cpu_seconds(), time.perf_counter()
    step = Step(contender, model, batch)
    step()
    result: dict[str, Any] = {
        "start": {"seconds": time.perf_counter() - start, "cpu_seconds": _cpu_seconds() - cpu}
    }
    if memory:
        step()
        model.zero_grad()
        kept = _mapped_bytes(libc) - mapped
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        resting = _status_bytes("VmRSS")
        step()
        peak = _status_bytes("VmHWM")
        result["memory"] = {
            "peak_bytes": max(kept, 0) + peak - resting,
            "kept_bytes": kept,
            "process_bytes": peak,
        }
    return result


def _mapped_bytes(libc: Any) -> int:
    gc.collect()
    libc.mallinfo2.restype = _Mallinfo
    return int(libc.mallinfo2().mapped_bytes)


def _status_bytes(field: str) -> int:
    rows = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(rows[field].split()[0]) << 10


def _cpu_seconds() -> float:
    """Of this process and all that it started, whether they have ended or not."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4])
    return seconds
