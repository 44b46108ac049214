"""The tables with which entry.ll checks a call's arrays on the fast path, in place of Python."""

import ctypes
import functools
import struct
import sys
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

from te_ops._dtypes import DTYPES
from te_ops._runtime.arrays import address
from te_ops._spec import ITEMSIZE, Spec, byte_size, dense_strides

_HEADER = object.__basicsize__
_WRITEABLE = 0x400


class Slot(NamedTuple):
    """An array that a check expects: an input, a fresh output, or one that came in `out=`.

    The last must be apart from the inputs, but may be one of those at the indices `may_be`.
    """

    spec: Spec
    dtype: np.dtype
    role: Literal["input", "fresh", "given"]
    may_be: Collection[int] = ()
    #: The extent and the stride of each axis, if the array is not the spec but spans its memory.
    axes: Sequence[tuple[int, int]] | None = None


class CallCheck:
    """`%Plan` in entry.ll, at `address` for as long as this object lives.

    The kernel's own arrays come first. Any slots after them are only checked.
    """

    def __init__(self, slots: Sequence[Slot], *, for_numpy: bool) -> None:
        self._tables: list[np.ndarray] = []
        expected = [self._expected(slot, for_numpy) for slot in slots]
        pairs = [
            (i, j, byte_size(slot.spec), byte_size(other.spec), _may_coincide(slot, other, j))
            for i, slot in enumerate(slots)
            for j, other in enumerate(slots[:i])
            if slot.role == "given" and other.role != "fresh"
        ]
        tables = (len(expected), self._table(expected), len(pairs), self._table(pairs))
        self.address = self._table((*tables, id(np.ndarray), _HEADER, tuple.__basicsize__))

    def _expected(self, slot: Slot, for_numpy: bool) -> tuple[int, ...]:
        spec, itemsize = slot.spec, slot.dtype.itemsize
        dtype = _dtype_word(slot.dtype) if for_numpy else _dlpack_dtype(spec.dtype)
        flags = _WRITEABLE if for_numpy and slot.role == "given" else 0
        unit = itemsize if for_numpy else 1
        dense = zip(spec.shape, dense_strides(spec.shape, spec.order), strict=True)
        axes = [(n, step * unit) for n, step in (dense if slot.axes is None else slot.axes)]
        return dtype, flags, itemsize - 1, len(axes), self._table(axes)

    def _table(self, rows: Sequence[object]) -> int:
        self._tables.append(np.array(rows, np.int64))
        return address(self._tables[-1])


def _may_coincide(slot: Slot, other: Slot, index: int) -> bool:
    first, second = ((s.spec.shape, s.spec.order, s.dtype.itemsize) for s in (slot, other))
    return index in slot.may_be and first == second


def _dlpack_dtype(dtype: str) -> int:
    code = DTYPES[dtype].dlpack_code
    return int.from_bytes(struct.pack("BBH", code, 8 * ITEMSIZE[dtype], 1), sys.byteorder)


def _dtype_word(dtype: np.dtype) -> int:
    return _peek(id(dtype) + _HEADER + 8, "q")[0]


def _peek(at: int, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, ctypes.string_at(at, struct.calcsize(layout)))


@functools.cache
def can_read_ndarrays() -> bool:
    """Whether tuples, arrays and dtypes lie in memory as entry.ll takes them to."""
    if sys.implementation.name != "cpython" or struct.calcsize("P") != 8:
        return False
    probe = np.zeros((2, 3, 5), np.int16).transpose(1, 0, 2)
    holder = (None, probe)
    # Nothing is followed until the fields around it have proved to be in their places.
    kind, data, rank, extents, strides, base, dtype, flags = _peek(
        id(probe) + _HEADER - 8, "PPiPPPPi"
    )
    return (
        _peek(id(holder) + _HEADER, "q") == (2,)
        and _peek(id(holder) + tuple.__basicsize__, "PP") == (id(None), id(probe))
        and (kind, data, rank) == (id(np.ndarray), address(probe), 3)
        and (base, dtype, flags) == (id(probe.base), id(probe.dtype), probe.flags.num)
        and (_peek(extents, "3q"), _peek(strides, "3q")) == (probe.shape, probe.strides)
        and _peek(dtype + _HEADER + 8, "BBBxi") == (*b"ih=", probe.dtype.num)
    )
