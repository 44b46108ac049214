"""What the rules know about a GPU, and the choices that only a timing can settle."""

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
    name: str = "default"
    #: In a block; a power of two from 64 to 512.
    threads: int = 256
    #: The packets that a thread asks for before it waits for the first.
    in_flight: int = 4
    #: A reduction with few results is split until it has about this many blocks.
    blocks: int = 4 * MULTIPROCESSORS
    #: The threads that lie side by side in an outer reduction.
    columns: int = 16
    #: The most that a block may sweep several times in one launch, counting on the caches.
    cached_bytes: int = 128 << 10
    #: The most points of small steps that a block does in one launch, to save further launches.
    merged_points: int = 16 << 10
    #: A table gets a launch of its own if it saves more instructions than this, over all threads.
    launch_instructions: int = 50_000_000
    exp: int = 0


DEFAULT = Config()

#: What tuning may try. `plan.choices` names the fields that each rule reads.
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
