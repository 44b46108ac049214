"""A running upper bound on the disk cache's size, so that a write need not list the folder.

It is one file: a header with the size that the last count found, then a byte for each `_UNIT`
written since. Appends need no lock, and the file's length is their sum.

A writer adds its entry after it has published it, and a count starts a new file before it lists
the folder. So every entry is in the listing, or in the new file, or in both.
"""

import contextlib
import math
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path

from te_ops._runtime import files

NAME = ".te-ops-tally"

_HEADER = struct.Struct("<Qd")  # the bytes counted, and the time until which that is believed
_UNIT = 256
#: The next count finds what the tally missed: entries that were copied in, or of a killed writer.
_BELIEVED_SECONDS = 24 * 3600
#: So long do other processes leave the count to the one that began it, which may have been killed.
_COUNTING_SECONDS = 300


def add(folder: Path, size: int) -> float:
    """Add an entry that has been published. Returns the bound, or infinity if there is none."""
    flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    growth = bytes(math.ceil(size / _UNIT))
    with contextlib.suppress(OSError, struct.error), contextlib.ExitStack() as stack:
        descriptor = os.open(folder / NAME, flags)
        stack.callback(os.close, descriptor)
        written = os.write(descriptor, growth)
        counted, expiry = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))
        # Another machine's clock may be ahead, but not by as much as damage would make it.
        if written == len(growth) and 0 < expiry - time.time() < 2 * _BELIEVED_SECONDS:
            return int(counted) + _growth(descriptor)
    return math.inf


def restart(folder: Path, count: Callable[[], int]) -> int:
    """Start from what `count` finds. Returns that, with what other processes wrote meanwhile."""
    with contextlib.ExitStack() as stack:
        try:
            with files.replacing(folder / NAME, mode=0o664) as file:
                file.write(_HEADER.pack(0, time.time() + _COUNTING_SECONDS))
                descriptor = os.dup(file.fileno())
                stack.callback(os.close, descriptor)
        except OSError:  # A full disk is no reason to leave the folder over its cap.
            remove(folder)
            return count()
        counted = count()
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, _HEADER.pack(counted, time.time() + _BELIEVED_SECONDS), 0)
            return counted + _growth(descriptor)
        return counted


def remove(folder: Path) -> None:
    files.remove(folder / NAME)


def _growth(descriptor: int) -> int:
    return (os.fstat(descriptor).st_size - _HEADER.size) * _UNIT
