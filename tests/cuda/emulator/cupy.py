"""Stands in for CuPy on the emulated device: the few names that te-ops uses, with CuPy's meaning.

A test puts this module in `sys.modules` as "cupy".
"""

import threading
from types import SimpleNamespace

import numpy as np

from tests.cuda.emulator import memory


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_current = _Current()


class Device:
    def __init__(self, device):
        self.id = device

    def __enter__(self):
        self._previous, _current.device = _current.device, self.id

    def __exit__(self, *exception):
        _current.device = self._previous


class Stream:
    """Belongs to the device that is current when it is made."""

    def __init__(self):
        self.ptr, self._device, self.capturing = id(self), _current.device, False

    def is_capturing(self):
        return self.capturing

    def __enter__(self):
        _current.streams[self._device] = self
        return self

    def __exit__(self, *exception):
        del _current.streams[self._device]


def get_current_stream(device_id=-1):
    device = _current.device if device_id == -1 else device_id
    return _current.streams.get(device, SimpleNamespace(ptr=0))


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=get_current_stream,
    get_device_id=lambda: _current.device,
)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        if memptr is None:
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            memptr = SimpleNamespace(
                bytes=memory.allocate(size, device=_current.device), device_id=_current.device
            )
        self._view, self._memory = np.ndarray(shape, dtype, memptr.bytes, 0, strides), memptr

    shape = property(lambda self: self._view.shape)
    strides = property(lambda self: self._view.strides)
    dtype = property(lambda self: self._view.dtype)

    @property
    def data(self):
        pointer = self._view.ctypes.data if self._view.size else 0
        return SimpleNamespace(**vars(self._memory) | {"ptr": pointer})

    def __dlpack_device__(self):
        return 2, self._memory.device_id

    def __dlpack__(self, **options):
        raise NotImplementedError("CuPy's export cannot describe negative strides")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a CuPy array does not convert to NumPy implicitly")

    def __getitem__(self, index):
        return self._viewing(self._view[index])

    def reshape(self, shape):
        return self._viewing(self._view.reshape(shape, copy=False))

    def transpose(self, axes):
        return self._viewing(self._view.transpose(axes))

    def get(self):
        assert memory.is_written(self._view), "part of the array was never written"
        return self._view.copy(order="K")

    def _viewing(self, view):
        array = object.__new__(ndarray)
        array._view, array._memory = view, self._memory
        return array


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(values):
    array = empty(values.shape, values.dtype)
    memory.write(array._view, values)
    return array


def copyto(dst, src):
    assert dst._memory.device_id == src._memory.device_id == _current.device
    memory.write(dst._view, src.get())
