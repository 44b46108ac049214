"""A CPU and a GPU as a worker uses them: plain bytes in memory, kernels, and a clock."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from te_ops._runtime import arrays
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.cpu import allocate, loader
from te_ops._runtime.cpu.device import tuning_name
from te_ops._runtime.cuda import driver
from te_ops._runtime.cuda.device import gpu_name
from te_ops._runtime.cuda.executable import CudaExecutable
from te_ops._runtime.domain import Extents
from te_ops._runtime.target import Target
from te_ops._spec import Spec, symbols_of

#: Runs a kernel once, and returns the seconds that it took.
Run = Callable[[], float]

_L2_CACHE_SIZE = 38  # The driver's attribute.
# A memset of this many times the cache outlasts the host's work on one launch.
_FLUSHED_CACHES = 2


class Cpu:
    def __init__(self, options: str | None) -> None:
        self.name = tuning_name(Target("cpu", options))

    def allocate(self, size: int) -> np.ndarray:
        return allocate.numpy_allocator(Spec((size,), "uint8"))()

    def address(self, memory: np.ndarray) -> int:
        return arrays.address(memory)

    def write(self, memory: np.ndarray, content: np.ndarray) -> None:
        memory[:] = content

    def read(self, memory: np.ndarray) -> np.ndarray:
        return memory

    def link(self, artifact: Artifact, addresses: Sequence[int], extents: Extents) -> Run:
        kernel, inputs = loader.link(artifact).run_addresses, artifact.signature.inputs
        table = np.array([extents[symbol.name] for symbol in symbols_of(inputs)], np.int64)
        count = sum(spec is not None for spec in inputs)

        def run() -> float:
            # The table of run-time extents is the kernel's last input.
            tables = [arrays.address(table)] if table.size else []
            arguments = *addresses[:count], *tables, *addresses[count:]
            start = time.perf_counter()
            kernel(*arguments)
            return time.perf_counter() - start

        return run

    def seconds_held_up(self) -> float:
        """How long this process's threads have waited for a CPU so far, if Linux says."""
        nanoseconds = 0
        for path in Path("/proc/self/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                nanoseconds += int(path.read_text().split()[1])
        return nanoseconds / 1e9


class Gpu:
    """Through the driver alone, so that a worker needs neither PyTorch nor CuPy."""

    def __init__(self, index: int) -> None:
        self._gpu = driver.device(index)
        self._call, self._query = self._gpu.driver.call, self._gpu.driver.query
        self.name = gpu_name(self._gpu)
        self._call("cuCtxPushCurrent_v2", self._gpu.context)
        self._events = [c_void_p(self._query("cuEventCreate", c_void_p, 0)) for _ in range(2)]
        handle = self._query("cuDeviceGet", c_int, index)
        cache_bytes = self._query("cuDeviceGetAttribute", c_int, _L2_CACHE_SIZE, handle)
        self._flushed = self.allocate(_FLUSHED_CACHES * cache_bytes)

    def allocate(self, size: int) -> "_DeviceMemory":
        return _DeviceMemory(self._gpu.driver, size)

    def address(self, memory: "_DeviceMemory") -> int:
        return memory.address

    def write(self, memory: "_DeviceMemory", content: np.ndarray) -> None:
        source = c_void_p(arrays.address(content))
        self._call("cuMemcpyHtoD_v2", c_uint64(memory.address), source, c_size_t(memory.size))

    def read(self, memory: "_DeviceMemory") -> np.ndarray:
        content = np.empty(memory.size, np.uint8)
        target = c_void_p(arrays.address(content))
        self._call("cuMemcpyDtoH_v2", target, c_uint64(memory.address), c_size_t(memory.size))
        return content

    def link(self, artifact: Artifact, addresses: Sequence[int], extents: Extents) -> Run:
        executable = CudaExecutable(artifact).at(extents)
        launch = executable.launcher(self._gpu.index)
        workspace, numbers = self.allocate(launch.workspace_bytes), [b""] * len(executable.scalars)
        start, end = self._events

        def run() -> float:
            # The host queues the launches while the memsets run, so the events time the GPU alone.
            for _ in executable.program.launches:
                self._call("cuMemsetD32Async", self._flushed.address, 0, self._flushed.size // 4, 0)
            self._call("cuEventRecord", start, None)
            launch(0, workspace.address, *addresses, *numbers)
            self._call("cuEventRecord", end, None)
            self._call("cuEventSynchronize", end)
            return self._query("cuEventElapsedTime", c_float, start, end) / 1e3

        return run

    def seconds_held_up(self) -> float:
        return 0  # The events do not time the host.


class _DeviceMemory:
    address = 0

    def __init__(self, owner: Any, size: int) -> None:
        self._api, self.size = owner.api, size
        self.address = owner.query("cuMemAlloc_v2", c_uint64, c_size_t(max(size, 1)))

    def __del__(self) -> None:
        if self.address:
            self._api.cuMemFree_v2(c_uint64(self.address))


def take_turn(run: Run, seconds: float) -> float:
    """The median time of the calls that fit in `seconds`, after one that warms the caches."""
    # Events resolve about half a microsecond, and a kernel may launch nothing.
    taken, deadline = [max(run(), 1e-7)], time.perf_counter() + seconds
    if taken[0] < 10 * seconds:  # A long call would not notice cold caches or sleeping threads.
        taken.clear()
        while not taken or time.perf_counter() < deadline:
            taken.append(max(run(), 1e-7))
    return statistics.median(taken)
