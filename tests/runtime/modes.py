"""Sets a thread's floating-point mode, as PyTorch or a library built with -ffast-math does."""

import contextlib
import ctypes
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

from te_ops import _libraries
from te_ops._runtime.cpu import threads
from tests.runtime import probe

FLUSH, UPWARD = range(2)
#: The word of glibc's fenv_t that holds MXCSR or FPCR, and its bits for each mode.
_LAYOUTS = {"x86_64": (7, (0x8040, 0x4000)), "aarch64": (0, (1 << 24, 1 << 22))}


@contextlib.contextmanager
def set_to(mode):
    libm, (word, bits) = ctypes.CDLL("libm.so.6"), _LAYOUTS[platform.machine()]
    before = (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    changed = type(before)(*before)
    changed[word] |= bits[mode]
    libm.fesetenv(changed)
    try:
        assert is_flushing() == (mode == FLUSH)
        yield
        assert is_flushing() == (mode == FLUSH), "the thread has lost its mode"
    finally:
        libm.fesetenv(before)


def is_flushing():
    return not (denormals(1) * np.float32(2)).view("i4").any()


def denormals(count):
    """Their bits count from 1, so doubling one doubles its bits."""
    return np.arange(1, count + 1, dtype="i4").view("f4")


def check_new_workers(kernel):
    """The probe starts a worker with flush-to-zero, and runs with and without it in the caller."""
    count = threads.refresh().workers + 2
    with mock.patch.dict(os.environ, TE_OPS_NUM_THREADS=str(count)):
        threads.refresh()
        with set_to(FLUSH):
            assert len(set(probe.chunk_threads(kernel))) == count
        assert len(set(probe.chunk_threads(kernel))) == count
        assert not is_flushing()
    threads.refresh()


def beside_tvms_flushing_threads(function, *arguments):
    """Calls it on a new thread, since TVM starts a pool for each."""
    start_pool = _libraries.import_ffi().get_global_func("runtime.NumThreads")

    def call():
        with set_to(FLUSH):
            assert start_pool() == 2
            return function(*arguments)

    with mock.patch.dict(os.environ, TVM_NUM_THREADS="2"), ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()
