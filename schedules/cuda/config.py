"""What the rules assume about a GPU, and their tunable parameters."""

from dataclasses import dataclass

WARP = 32
#: An H100's. The split never depends on the GPU present, so a sum has the same bits on all.
MULTIPROCESSORS = 132
#: The most that one thread moves with one instruction.
PACKET_BYTES = 16
#: The shared memory that a kernel may declare.
SHARED_BYTES = 48 << 10


@dataclass(frozen=True)
class Config:
    """Any combination gives a correct kernel. Tuning records store the fields' names."""

    name: str = "default"
    #: The threads in a block: a power of two from 64 to 512.
    threads: int = 256
    #: The vectorised loads that a thread issues before it waits for the first.
    in_flight: int = 4
    #: A reduction with few results is split until it has about this many blocks.
    blocks: int = 4 * MULTIPROCESSORS
    #: The threads of a block along the kept axis of an outer reduction.
    columns: int = 16
    #: The most bytes that a block may read in several passes of one launch, relying on the caches.
    cached_bytes: int = 128 << 10
    #: The most points of small steps that a block does in one launch, to save further launches.
    merged_points: int = 16 << 10
    #: A table gets a launch of its own if it saves more instructions than this, over all threads.
    launch_instructions: int = 50_000_000


DEFAULT = Config()

#: What tuning may try. `scheduler.tunable_fields` names the fields that each rule reads.
OPTIONS: dict[str, tuple[int, ...]] = {
    "threads": (64, 128, 256, 512),
    "in_flight": (2, 4, 8),
    "blocks": tuple(n * MULTIPROCESSORS for n in (1, 2, 4, 8, 16)),
    "columns": (8, 16, 32, 64),
    "cached_bytes": (0, 32 << 10, 128 << 10, 512 << 10),
    "merged_points": (0, 4 << 10, 16 << 10, 64 << 10),
    "launch_instructions": (0, 50_000_000, 5_000_000_000),
}

#: What the timing kit tries.
CONFIGS = {
    config.name: config
    for config in (
        DEFAULT,
        Config("deep", in_flight=8, blocks=2 * MULTIPROCESSORS, columns=8),
        Config("shallow", threads=128, in_flight=2, blocks=16 * MULTIPROCESSORS),
        Config("wide", threads=512, blocks=2 * MULTIPROCESSORS, columns=32, cached_bytes=512 << 10),
        Config("unfused", cached_bytes=0, merged_points=0, launch_instructions=0),
    )
}
