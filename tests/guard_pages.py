"""Arrays next to pages that cannot be touched, so that one element too many is a crash."""

import ctypes
import mmap

import numpy as np

from te_ops._runtime.arguments import read
from te_ops._spec import byte_size, dense_strides, numpy_dtype

_NO_ACCESS = 0
_VECTOR_BYTES = 64
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(array, *, at_end):
    """A copy of a dense array, in its memory order."""
    copy = fenced_bytes(read("array", np.asarray(array)).spec, 0, at_end=at_end)
    copy[...] = array
    return copy


def fenced_bytes(spec, fill, *, at_end):
    """An array of bytes `fill`, with such a page right before its first or after its last byte."""
    page, size = mmap.PAGESIZE, byte_size(spec)
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), "uint8")
    memory[:] = fill
    for start in (0, page + room):
        assert _mprotect(memory.ctypes.data + start, page, _NO_ACCESS) == 0
    return _array_at(memory, page + (room - size) * at_end, spec)


class MiddleRow:
    """An array with rows of random bytes on both sides of it, in one buffer."""

    def __init__(self, spec):
        size = byte_size(spec)
        # Enough rows to take a whole stray vector.
        self._side = size * -(-_VECTOR_BYTES // size) if size else _VECTOR_BYTES
        self._before = np.random.default_rng(0).integers(
            256, size=2 * self._side + size, dtype="u1"
        )
        self._memory = self._before.copy()
        self.array = _array_at(self._memory, self._side, spec)

    def has_whole_neighbours(self):
        same = self._memory == self._before
        return same[: self._side].all() and same[-self._side :].all()


def _array_at(memory, offset, spec):
    dtype = numpy_dtype(spec.dtype)
    strides = [step * dtype.itemsize for step in dense_strides(spec.shape, spec.order)]
    return np.ndarray(spec.shape, dtype, memory, offset, strides)
