"""The host side of a CUDA kernel, as data: what to launch, and on which buffers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Launch:
    """One `__global__` function. It takes pointers to `buffers`, then `numbers`, then `sizes`.

    Buffers are numbered through the inputs, then the outputs, then the workspaces. At run-time
    extents that another launch serves, its grid has no blocks and it is skipped.
    """

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, int, int]
    buffers: tuple[int, ...]
    #: The 0-d inputs among them. Each is also passed by value, which counts if its pointer is null.
    numbers: tuple[int, ...] = ()
    #: Whether it waits by itself for the stream's earlier work, and so may be started before that
    #: has ended (CUDA's programmatic dependent launch).
    waits: bool = False
    #: Run-time extents and formulas of them, each passed as an int64.
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Program:
    """Launches that run in order on one stream. Grids and workspaces may be run-time sizes."""

    launches: tuple[Launch, ...]
    #: What the address of each input, and then of each output, must be a multiple of.
    alignments: tuple[int, ...]
    #: The size in bytes of each temporary. They come uninitialised, and aligned to 256 bytes.
    workspaces: tuple[int, ...]

    def map_sizes(self, change: Callable[[Any], Any]) -> "Program":
        """The program with a function applied to all that may depend on run-time extents."""
        launches = tuple(
            replace(one, grid=tuple(map(change, one.grid)), sizes=tuple(map(change, one.sizes)))
            for one in self.launches
        )
        return Program(launches, self.alignments, tuple(map(change, self.workspaces)))

    def workspace_layout(self) -> tuple[list[int], int]:
        """The offset of each temporary in one allocation, and the size of that."""
        padded = (size + -size % WORKSPACE_ALIGNMENT for size in self.workspaces)
        *offsets, size = itertools.accumulate(padded, initial=0)
        return offsets, size
