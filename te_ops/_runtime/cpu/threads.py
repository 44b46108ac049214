"""The settings of launch.ll's thread pool: how many threads, and whether ours or PyTorch's."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable

from te_ops._errors import BadValue
from te_ops._runtime.cpu import host, places
from te_ops._runtime.lock import LOCK
from te_ops._torch_internals import EXTENSION_MODULE

_MAX_THREADS = 4096
_OMP_PAUSE_SOFT = 1
_ATTRIBUTES_BYTES = 128  # more than a pthread_attr_t has


class Pool(ctypes.Structure):
    """`%Pool` in launch.ll. Python sets the first four fields, and the launcher keeps the rest."""

    _fields_ = (
        ("threads", ctypes.c_int32),
        ("smallest_team", ctypes.c_int32),  # of PyTorch's, that is worth using
        ("omp_team_size", ctypes.c_void_p),
        ("omp_parallel", ctypes.c_void_p),
        ("serve", ctypes.c_void_p),  # what a worker runs
        ("job", ctypes.c_void_p),  # the loop that workers may join
        ("taken", ctypes.c_int32),  # whether some caller has the workers
        ("workers", ctypes.c_int32),
        ("joined", ctypes.c_int32),  # workers that may be looking at the job
        ("posts", ctypes.c_int32),  # jobs so far
        ("mutex", ctypes.c_int64 * 16),
        ("posted", ctypes.c_int64 * 16),  # the condition that idle workers sleep on
    )


class Numbering(ctypes.Structure):
    """The functions that tell homes.ll which thread it runs on. Either may be null."""

    _fields_ = (("in_team", ctypes.c_void_p), ("in_pool", ctypes.c_void_p))


_looked_for_openmp = False


def count() -> int:
    """The most threads that a kernel runs on."""
    return _requested() or _requested_of_openmp() or host.usable_cpus()


def pool() -> str:
    """Whose threads a parallel loop started from this thread would run on."""
    state = refresh()
    if state.threads == 1:
        return "the calling thread"
    team_size = ctypes.CFUNCTYPE(ctypes.c_int)
    if state.omp_parallel and team_size(state.omp_team_size)() >= state.smallest_team:
        return "PyTorch's OpenMP pool"
    return "te-ops' own pool"


def refresh() -> Pool:
    """Bring the settings up to date with the environment, the affinity mask and the quota."""
    with LOCK:
        state, threads = _state(), count()
        # By default PyTorch has a thread per core where we count two, which fills the memory bus.
        state.smallest_team = _requested() or max(2, threads // 2)
        worker_attributes().value = _attributes_for(places.unbound_cpus())
        state.threads = threads
        notice_torch()
        return state


@functools.cache
def worker_attributes() -> ctypes.c_void_p:
    """Points to the pthread_attr_t that launch.ll starts a worker with, or is null."""
    return ctypes.c_void_p.from_address(_allocate(ctypes.sizeof(ctypes.c_void_p)))


@functools.cache
def numbering() -> Numbering:
    functions = Numbering.from_address(_allocate(ctypes.sizeof(Numbering)))
    # Our workers have no numbers, and it is the CPU that has the cache.
    functions.in_pool = ctypes.cast(getattr(ctypes.CDLL(None), "sched_getcpu", 0), ctypes.c_void_p)
    return functions


def notice_torch() -> None:
    """Move to PyTorch's threads once it is loaded: they spin after its ops and would fight ours."""
    global _looked_for_openmp
    path = not _looked_for_openmp and getattr(sys.modules.get(EXTENSION_MODULE), "__file__", None)
    if not path:
        return
    _looked_for_openmp = True
    if host.was_forked():
        return  # OpenMP would wait for ever for threads that only the parent has.
    # A lookup through PyTorch's own library finds its OpenMP, of several that may be loaded.
    torch = ctypes.CDLL(path)
    if hasattr(torch, "GOMP_parallel"):
        numbering().in_team = ctypes.cast(torch.omp_get_thread_num, ctypes.c_void_p)
        _state().omp_team_size = ctypes.cast(torch.omp_get_max_threads, ctypes.c_void_p)
        _state().omp_parallel = ctypes.cast(torch.GOMP_parallel, ctypes.c_void_p)
    if hasattr(torch, "omp_pause_resource_all"):
        # We may be the first to start the team, and PyTorch would then hang in a forked child.
        os.register_at_fork(before=functools.partial(_end_team, torch.omp_pause_resource_all))


def _end_team(pause: Callable[[int], int]) -> None:
    """OpenMP starts its threads again when it next needs them."""
    if _state().omp_parallel:
        pause(_OMP_PAUSE_SOFT)


def _requested() -> int | None:
    text = os.environ.get("TE_OPS_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= _MAX_THREADS):
        raise BadValue(f"TE_OPS_NUM_THREADS must be from 1 to {_MAX_THREADS}, got {text!r}")
    return int(text) if text else None


def _requested_of_openmp() -> int | None:
    """A list goes on with the counts for nested loops. A bad value is OpenMP's to complain of."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(text), _MAX_THREADS) if text.isdecimal() else None


@functools.cache
def _attributes_for(cpus: frozenset[int]) -> int | None:
    """Those of a worker on `cpus`. With none, it inherits the mask of the thread that starts it."""
    if not cpus:
        return None
    libc, attributes = ctypes.CDLL(None), ctypes.c_void_p(_allocate(_ATTRIBUTES_BYTES))
    mask = sum(1 << cpu for cpu in cpus).to_bytes(8 * (max(cpus) // 64 + 1), "little")
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setaffinity_np(attributes, ctypes.c_size_t(len(mask)), mask)
    return attributes.value


def _allocate(size: int) -> int:
    """Zeros that are never freed, since the workers outlive the interpreter."""
    calloc = ctypes.CDLL(None).calloc
    calloc.argtypes, calloc.restype = (ctypes.c_size_t, ctypes.c_size_t), ctypes.c_void_p
    return int(calloc(1, size))


@functools.cache
def _state() -> Pool:
    state = Pool.from_address(_allocate(ctypes.sizeof(Pool)))
    _start_afresh(state)
    return state


def _start_afresh(state: Pool) -> None:
    libc = ctypes.CDLL(None)
    state.job = None
    state.taken = state.workers = state.joined = 0
    libc.pthread_mutex_init(state.mutex, None)
    libc.pthread_cond_init(state.posted, None)


def _after_fork() -> None:
    """A child has none of its parent's threads. It starts its own when a loop needs them."""
    global _looked_for_openmp
    _looked_for_openmp = True
    if _state.cache_info().currsize:
        _state().omp_parallel = None
        _start_afresh(_state())


os.register_at_fork(after_in_child=_after_fork)
