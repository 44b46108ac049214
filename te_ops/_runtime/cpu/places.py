"""Finds the CPUs that the process may use when OpenMP has pinned its main thread.

With OMP_PROC_BIND, OpenMP binds the main thread to the first of its places, and every thread that
starts from there inherits that mask. The process may still use all of the places.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# GNU's, LLVM's or Intel's. A wheel's own copy has a hash in its name.
_RUNTIME = re.compile(rb" (/.*/lib(?:gomp|omp|iomp5)[-.][^/\n]*)$", re.MULTILINE)


def unbound_cpus() -> frozenset[int]:
    """The CPUs of all the places, if this thread is bound to the first. Otherwise none."""
    if not any(map(os.environ.get, _VARIABLES)):
        return frozenset()
    bound = (p for p in map(_places, _runtimes()) if p and p[0] == os.sched_getaffinity(0))
    return frozenset(cpu for places in bound for place in places for cpu in place)


def unbind(thread: int, cpus: frozenset[int]) -> None:
    """Give a thread or process that we started, and that inherited a place, `unbound_cpus`."""
    if cpus:
        with contextlib.suppress(OSError):  # It may have ended already.
            os.sched_setaffinity(thread, cpus)


def _runtimes() -> Iterator[ctypes.CDLL]:
    """Those that are loaded, by PyTorch, scikit-learn or anything else."""
    with contextlib.suppress(OSError):
        for path in set(_RUNTIME.findall(Path("/proc/self/maps").read_bytes())):
            with contextlib.suppress(OSError):
                yield ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)


def _places(runtime: ctypes.CDLL) -> list[set[int]]:
    if not hasattr(runtime, "omp_get_num_places"):  # Before OpenMP 4.5.
        return []
    places = []
    for place in range(runtime.omp_get_num_places()):
        cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places
