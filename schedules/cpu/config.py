"""The tunable parameters of the CPU rules. Any combination gives a correct kernel."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Config:
    """None leaves a choice to the rule. Tuning records store the fields' names."""

    #: The vectors in a tile, which is the unroll factor of the innermost loop.
    vectors: int | None = None
    #: The vectors of a tile whose instructions are interleaved, to hide their latency.
    together: int = 4
    #: The software prefetch distance, in bytes.
    prefetch: int | None = None
    #: The unroll-and-jam factor of a nest's outermost loop.
    jam: int | None = None
    #: Whether outputs take non-temporal stores, on the CPUs where those can pay.
    bypass: bool | None = None
    #: Whether to run on several threads.
    parallel: bool | None = None
    #: The most tasks that a parallel loop is cut into.
    tasks: int = 256
    #: The contiguous bytes that an outer reduction reads before it moves to the next row.
    stretch: int = 64 << 10
    #: The bytes of a block in cache blocking; 0 turns cache blocking off.
    block: int = 64 << 10
    #: Whether the work on one block prefetches the next block.
    overlap: bool = True
    #: The contiguous bytes of each array in a block. It takes the place of `block`, and lifts the
    #: rule's limits on the number and the size of the blocks.
    block_run: int | None = None
    #: A value of this many operations is kept for the later nests of a block.
    keep: int = 16
    #: Whether a nest's reductions and elementwise results are taken apart into several nests.
    fission: bool = False
    #: Whether a nest's loop-invariant work goes into tables.
    hoist: bool = True


DEFAULT = Config()

#: What tuning may try. A rule's `CHOICES` name the fields that it reads.
OPTIONS: dict[str, tuple[Any, ...]] = {
    "vectors": (None, 1, 2, 4, 8),
    "together": (1, 2, 4),
    "jam": (None, 1, 2, 4),
    "bypass": (None, False, True),
    "overlap": (False, True),
    "prefetch": (None, 0, 256, 512, 1024, 2048, 4096),
    "parallel": (None, False, True),
    "tasks": (4, 16, 64, 256, 1024),
    "stretch": (4 << 10, 16 << 10, 64 << 10, 256 << 10),
    "block": (0, 16 << 10, 64 << 10, 256 << 10, 1 << 20),
    "block_run": (None, 256, 1 << 10, 4 << 10, 16 << 10),
    "keep": (6, 16),
    "fission": (False, True),
    "hoist": (False, True),
}
