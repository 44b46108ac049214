"""The host side of a CUDA kernel, as data: what to launch, and on which buffers."""

import itertools
from dataclasses import dataclass

WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Launch:
    """One `__global__` function. It takes a pointer to each of `buffers`, then the `numbers`.

    Buffers are numbered through the inputs, then the outputs, then the workspaces.
    """

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    buffers: tuple[int, ...]
    #: The 0-d inputs among them. Each is also passed by value, which counts if its pointer is null.
    numbers: tuple[int, ...] = ()
    #: Whether it waits by itself for the stream's earlier work, and so may be started before that
    #: has ended (CUDA's programmatic dependent launch).
    waits: bool = False


@dataclass(frozen=True)
class Program:
    """Launches that run in order on one stream."""

    launches: tuple[Launch, ...]
    #: What the address of each input, and then of each output, must be a multiple of.
    alignments: tuple[int, ...]
    #: The size in bytes of each temporary. They come uninitialised, and aligned to 256 bytes.
    workspaces: tuple[int, ...]

    def workspace_layout(self) -> tuple[list[int], int]:
        """The offset of each temporary in one allocation, and the size of that."""
        padded = (size + -size % WORKSPACE_ALIGNMENT for size in self.workspaces)
        *offsets, size = itertools.accumulate(padded, initial=0)
        return offsets, size
