"""A caching allocator: keeps the memory of large NumPy outputs for the next of the same size.

malloc hands such blocks back to the system, which then clears them again page by page. That takes
as long as a kernel does.
"""

import contextlib
import mmap
import weakref

import numpy as np

#: glibc reuses smaller blocks by itself. Elsewhere than Linux nothing is kept.
SMALLEST = 32 << 20 if hasattr(mmap, "MADV_HUGEPAGE") else float("inf")
MOST_KEPT = 512 << 20

# Oldest first. A finaliser may run at any moment, so this has no lock: each change is atomic.
_spare: list[mmap.mmap] = []


def memory(size: int) -> np.ndarray:
    """Bytes that start on a page. They are spare again once the last view of them is gone."""
    block = _take(size) or _map(size)
    owner = np.frombuffer(block, np.uint8)
    weakref.finalize(owner, _keep, block).atexit = False
    return owner


def release() -> None:
    """Give the spare blocks back to the system."""
    _spare.clear()


def _take(size: int) -> mmap.mmap | None:
    for block in _spare[::-1]:
        if len(block) == size:
            with contextlib.suppress(ValueError):  # Another thread was quicker.
                _spare.remove(block)
                return block
    return None


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        if _spare:  # They count against a limit on the address space.
            release()
            return _map(size)
        raise MemoryError(f"cannot allocate an output of {size} bytes") from error
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep(block: mmap.mmap) -> None:
    # MADV_FREE would let the system take the pages back, but once a fork has split the huge pages
    # it doubles the time of the next kernel.
    _spare.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _spare[:])) > MOST_KEPT:
            del _spare[0]
