"""A GPU as the benchmark uses it, through PyTorch: its arrays, its clock and its roofline."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from te_ops._bench.peers import from_torch, to_torch
from te_ops._bench.timing import ROUNDS, quartiles, rotations
from te_ops._errors import Unsupported
from te_ops._frontend.results import flatten
from te_ops._jit.kernel import Kernel
from te_ops._runtime.cuda import compiler, driver

TimedFunction = Callable[[], object]

#: The copy that is the roofline reads this many times the L2 cache, and writes as much.
_COPY_CACHES = 10
#: A turn repeats a call for about this long on the device, within these counts.
_TURN_SECONDS = 0.003
_FEWEST_CALLS, _MOST_CALLS = 2, 20
#: Bounds the head start of a call that waits for the device, which no head start can help.
_MOST_HOLDING_COPIES = 100


class Gpu:
    """PyTorch's current device. Making one says what is missing, if anything is."""

    def __init__(self) -> None:
        self._driver = driver.load()
        self._torch = _import_torch()
        self._device = driver.device(self._torch.cuda.current_device())
        self._compiler = compiler.find(self._driver.version[0], self._device.arch)
        self._properties = self._torch.cuda.get_device_properties(self._device.index)
        self.cache_bytes: int = self._properties.L2_cache_size
        #: The tests' stand-in for the driver, whose clock means nothing.
        self.is_emulated = "emulated" in self._device.name().lower()

    def describe(self) -> dict[str, Any]:
        return {
            "gpu": self._device.name(),
            "emulated": self.is_emulated,
            "architecture": self._device.arch,
            "multiprocessors": self._properties.multi_processor_count,
            "memory_bytes": self._properties.total_memory,
            "cache_bytes": self.cache_bytes,
            "driver_cuda": "{}.{}".format(*self._driver.version),
            "compiler": compiler.describe(self._compiler),
            "cudnn": self._torch.backends.cudnn.version(),
        }

    def precompile(self, kernel: Kernel) -> None:
        """Put the kernel's cubin in the cache, which takes no use of the GPU."""
        compiler.compile_cubin(kernel.source(), self._device.arch, self._driver.version[0])

    def put(self, value: Any) -> Any:
        """An array's copy on the device. A number or None stays as it is."""
        if not isinstance(value, np.ndarray):
            return value
        return to_torch(value).cuda(self._device.index)

    def get(self, outputs: Any) -> tuple[np.ndarray | None, ...]:
        return tuple(None if output is None else from_torch(output) for output in flatten(outputs))

    @contextlib.contextmanager
    def in_use(self, *, alone: bool = False) -> Iterator[None]:
        """Encloses all work on the device, so that a subclass can lock a GPU that is shared."""
        yield
        self._torch.cuda.synchronize()

    @functools.cached_property
    def _copied(self) -> tuple[Any, Any]:
        block = np.random.default_rng(0).random(self.cache_bytes // 4, np.float32)
        source = self.put(block).repeat(_COPY_CACHES)
        return source, source.clone()

    def copy(self) -> None:
        """The roofline: a device-to-device copy, which reads and writes `copy_bytes` in all."""
        source, target = self._copied
        target.copy_(source)

    @property
    def copy_bytes(self) -> int:
        return 2 * _COPY_CACHES * (self.cache_bytes // 4 * 4)

    def interleave(
        self, calls: Mapping[str, TimedFunction], rounds: int = ROUNDS
    ) -> dict[str, Any]:
        """Each call's seconds on the device, and `host_seconds` that it takes to launch.

        An emulated device goes through the same motions, and yields no figures.
        """
        self.copy()
        copy_seconds, _ = self._turn(self.copy, _FEWEST_CALLS, holding_copies=1)
        latest = {name: self._turn(call, 1, holding_copies=1) for name, call in calls.items()}
        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
        for name in rotations(list(calls), rounds):
            on_device, on_host = latest[name]
            count = min(max(round(_TURN_SECONDS / on_device), _FEWEST_CALLS), _MOST_CALLS)
            head_start = math.ceil(2 * (count + 1) * on_host / copy_seconds)
            latest[name] = self._turn(calls[name], count, min(head_start, _MOST_HOLDING_COPIES))
            turns[name].append(latest[name])
        if self.is_emulated:
            return {}
        return {
            name: quartiles([on_device for on_device, _ in taken])
            | {"host_seconds": statistics.median(on_host for _, on_host in taken)}
            for name, taken in turns.items()
        }

    def _turn(self, call: TimedFunction, count: int, holding_copies: int) -> tuple[float, float]:
        """The seconds of a call on the device and on the host, as the mean of `count` in a row.

        Copies keep the device busy while the host queues the calls, so that the events time the
        kernels and not Python. Unlike a CUDA graph, that works for any call.
        """
        start, end = (self._torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(holding_copies):
            self.copy()
        call()  # It displaces the copies' writes from the cache, which would bill the first call.
        start.record()
        began = time.perf_counter()
        for _ in range(count):
            call()
        on_host = time.perf_counter() - began
        end.record()
        end.synchronize()
        # Events resolve about half a microsecond, and a call may launch nothing.
        return max(start.elapsed_time(end) / 1e3, 5e-7) / count, on_host / count


def _import_torch() -> Any:
    advice = "install a CUDA build of PyTorch that suits the driver (pytorch.org)"
    try:
        import torch
    except ImportError as error:
        raise Unsupported(f"running on CUDA here takes PyTorch's arrays: {advice}") from error
    if not torch.cuda.is_available():
        raise Unsupported(f"PyTorch {torch.__version__} cannot use the GPU: {advice}")
    return torch
