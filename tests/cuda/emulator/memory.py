"""The emulated device's memory, as NumPy arrays."""

import ctypes
import functools
import weakref
from typing import NamedTuple

import numpy as np

from tests.cuda.emulator import build


class Work(NamedTuple):
    """Something that was put on a stream: a "launch" or a "memset"."""

    kind: str
    device: int
    stream: int


@functools.cache
def _library():
    library = ctypes.CDLL(str(build.device_library()))
    span = [ctypes.c_void_p, ctypes.c_size_t]
    for name, result, parameters in [
        ("allocate", ctypes.c_void_p, [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]),
        ("release", None, [ctypes.c_void_p]),
        ("mark_written", ctypes.c_bool, span),
        ("is_written", ctypes.c_bool, span),
        ("trust_host_memory", None, [ctypes.c_bool]),
        ("take_activity", ctypes.c_char_p, []),
    ]:
        function = getattr(library, f"emulator_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def allocate(size, alignment=256, device=0):
    """Uninitialised bytes, aligned as asked and no better, which last as long as any view."""
    address = _library().emulator_allocate(size, alignment, device)
    owner = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(owner, _library().emulator_release, address)
    return np.frombuffer(owner, np.uint8)


def write(view, values):
    """Assign to a view of device memory. Kernels may then read those elements, and no others."""
    view[...] = values
    for start, size in _runs(view):
        assert _library().emulator_mark_written(start, size), "not a view of device memory"


def is_written(view):
    return all(_library().emulator_is_written(start, size) for start, size in _runs(view))


def trust_host_memory(trusted):
    """Whether kernels may use the host's own memory, where only their alignment is checked."""
    _library().emulator_trust_host_memory(trusted)


def take_activity():
    """The work that has been put on streams since the last call."""
    lines = map(str.split, _library().emulator_take_activity().decode().splitlines())
    return [Work(kind, int(device), int(stream)) for kind, device, stream in lines]


def _runs(view):
    """The address and size of each stretch of memory that a view covers."""
    if view.size == 0:
        return []
    low, high = np.lib.array_utils.byte_bounds(view)
    if high - low == view.nbytes:
        return [(low, view.nbytes)]
    offsets = np.tensordot(view.strides, np.indices(view.shape), 1).ravel()
    return [(view.ctypes.data + int(offset), view.itemsize) for offset in offsets]
