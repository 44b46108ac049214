"""The few calls to NVIDIA's driver that a launch needs. None of them waits for the GPU."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from te_ops._errors import Error, Unsupported

LIBRARY = "libcuda.so.1"

# Each returns a CUresult. Where cuda.h renames a function to its _v2, so does this table.
_PARAMETERS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuMemsetD32Async": [c_uint64, c_uint, c_size_t, c_void_p],
}
_COMPUTE_CAPABILITY = (75, 76)  # the attributes for its major and minor numbers


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig, for cuLaunchKernelEx. That has no row above, as conversions take time."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


#: A CUlaunchAttribute that sets PROGRAMMATIC_STREAM_SERIALIZATION to 1.
_MAY_START_EARLY = (c_uint64 * 9)(6, 1)


class Driver:
    """An initialised libcuda."""

    def __init__(self, path: str) -> None:
        try:
            self.api = ctypes.CDLL(path)
        except OSError as error:
            raise Unsupported(
                f"running on CUDA needs an NVIDIA GPU and its driver, and {path} did not load: "
                "install the driver from nvidia.com/drivers (in a container, pass `--gpus all`)"
            ) from error
        for name, parameters in _PARAMETERS.items():
            getattr(self.api, name).argtypes = parameters
        if result := self.api.cuInit(0):
            raise Unsupported(
                f"the NVIDIA driver has no GPU to offer ({self.describe(result)}): check "
                "`nvidia-smi` and CUDA_VISIBLE_DEVICES, and do not fork after CUDA has started"
            )
        version = self.query("cuDriverGetVersion", c_int)
        #: The newest CUDA that it runs.
        self.version = (version // 1000, version % 1000 // 10)
        if self.version < (11, 8):  # It has no cuLaunchKernelEx.
            raise Unsupported(
                "te-ops needs an NVIDIA driver for CUDA 11.8 or later, "
                "and this one runs {}.{}: update it".format(*self.version)
            )

    def call(self, name: str, *arguments: Any) -> None:
        if result := getattr(self.api, name)(*arguments):
            raise self.failure(name, result)

    def query(self, name: str, kind: Any, *arguments: Any) -> Any:
        """Call a function that answers through its first parameter."""
        answer = kind()
        self.call(name, byref(answer), *arguments)
        return answer.value

    def failure(self, name: str, result: int) -> Error:
        return Error(f"{name} failed with {self.describe(result)}")

    def describe(self, result: int) -> str:
        name, text = c_char_p(), c_char_p()
        self.api.cuGetErrorName(result, byref(name))
        self.api.cuGetErrorString(result, byref(text))
        return b": ".join(filter(None, (name.value, text.value))).decode() or f"error {result}"


class Device:
    """One GPU. Kernels live in its primary context, as PyTorch's and CuPy's do."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.index = driver, index
        self._handle = driver.query("cuDeviceGet", c_int, index)
        major, minor = (
            driver.query("cuDeviceGetAttribute", c_int, attribute, self._handle)
            for attribute in _COMPUTE_CAPABILITY
        )
        self.arch = f"sm_{major}{minor}"
        # Older drivers cannot capture such a launch in a graph.
        self._starts_early = major >= 9 and driver.version >= (12, 3)

    @functools.cached_property
    def context(self) -> int:
        """Made on first use, since a context takes hundreds of megabytes."""
        return self.driver.query("cuDevicePrimaryCtxRetain", c_void_p, self._handle)

    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self.driver.call("cuDeviceGetName", text, len(text), self._handle)
        return text.value.decode()

    def load(self, cubin: bytes, kernels: Sequence[str]) -> list[c_void_p]:
        """These functions of a cubin. It is never unloaded: a stream or a graph may refer to it."""
        query = self.driver.query
        with self.made_current():
            module = query("cuModuleLoadData", c_void_p, cubin)
            found = [query("cuModuleGetFunction", c_void_p, module, k.encode()) for k in kernels]
        return list(map(c_void_p, found))

    def configure(self, grid: Sequence[int], block: Sequence[int], *, waits: bool) -> LaunchConfig:
        config = LaunchConfig(tuple(grid), tuple(block))
        if waits and self._starts_early:
            config.attributes, config.attribute_count = ctypes.addressof(_MAY_START_EARLY), 1
        return config

    def retry_launch(self, arguments: Sequence[Any], result: int) -> None:
        """The driver refuses a launch in another context. That is rare, so nobody asks first."""
        if self.is_current():
            raise self.driver.failure("cuLaunchKernelEx", result)
        with self.made_current():
            self.driver.call("cuLaunchKernelEx", *arguments)

    def is_current(self) -> bool:
        return self.driver.query("cuCtxGetCurrent", c_void_p) == self.context

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.driver.query("cuCtxPopCurrent_v2", c_void_p)


def load() -> Driver:
    return _driver(LIBRARY)


def device(index: int) -> Device:
    return _device(load(), index)


def present_device() -> Device | None:
    """This thread's current GPU, else the first. None if there is no driver or no GPU."""
    try:
        query = load().query
        return device(query("cuCtxGetDevice", c_int) if query("cuCtxGetCurrent", c_void_p) else 0)
    except Error:
        return None


def find_device(arch: str | None) -> Device | None:
    """This thread's GPU if it has that architecture, else the first that has."""
    gpu, index = present_device(), 0
    with contextlib.suppress(Error):  # There are no more.
        while gpu and gpu.arch != arch:
            gpu, index = device(index), index + 1
        return gpu
    return None


_driver = functools.cache(Driver)
_device = functools.cache(Device)
