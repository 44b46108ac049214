"""What a measurement depends on besides the code: the hardware, the versions and the allocator."""

import ctypes
import functools
import importlib.metadata
import os
import platform
import time
from pathlib import Path
from typing import Any

from te_ops._runtime.cpu import host, threads

_CPU_TIMES = Path("/proc/stat")
_CPUS = Path("/sys/devices/system/cpu")
#: Stands in where the system does not say how large its cache is.
_ASSUMED_CACHE = 64 << 20
_PACKAGES = ("te-ops", "apache-tvm", "apache-tvm-ffi", "numpy", "torch", "jax")
# glibc's mallopt parameters.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


@functools.cache
def cache_bytes() -> int:
    """The size of the last-level cache, over all sockets and dies."""
    levels: dict[int, dict[str, int]] = {}
    for cache in _CPUS.glob("cpu[0-9]*/cache/index*"):
        try:
            level, size, sharers = (
                (cache / name).read_text().strip() for name in ("level", "size", "shared_cpu_list")
            )
            levels.setdefault(int(level), {})[sharers] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sum(levels[max(levels)].values()) if levels else _ASSUMED_CACHE


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str]:
    found = {package: installed_version(package) for package in _PACKAGES}
    return {"python": platform.python_version()} | {k: v for k, v in found.items() if v}


def describe() -> dict[str, Any]:
    return {
        "cpu": host.describe(),
        "threads": threads.count(),
        "cache_bytes": cache_bytes(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def others_cpu_seconds() -> float:
    """The CPU time that other processes have had on our CPUs so far. Always 0 off Linux."""
    if not _CPU_TIMES.exists():
        return 0.0
    ours = {f"cpu{number}" for number in host.allowed_cpus()}
    rows = (line.split() for line in _CPU_TIMES.read_text().splitlines())
    # The user, nice and system columns.
    ticks = sum(sum(map(int, row[1:4])) for row in rows if row and row[0] in ours)
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def keep_freed_memory() -> bool:
    """Make malloc reuse large blocks for the rest of the process. Returns whether it could.

    By default each large output is mapped afresh, and its page faults cost more than the kernel.
    This is `MALLOC_MMAP_MAX_=0` with trimming off. One arena, because glibc still maps the large
    blocks of any other, and XLA allocates on its own threads.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)
    return all(mallopt(parameter, value) for parameter, value in settings)
