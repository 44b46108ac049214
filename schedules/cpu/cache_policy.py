"""Decides how a nest uses the caches: what it prefetches, and which stores are non-temporal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from te_ops._fusion.reasons import in_bytes
from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Stage
from te_ops._symbolic.size import are_constant, hint
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CACHE_BYTES, Machine
from te_ops.schedules.cpu.nontemporal import MIN_RUN_BYTES

_PREFETCH_FROM_BYTES = 1 << 20
# Non-temporal stores take long to compile, so they are there only for hints this near to paying.
_NONTEMPORAL_RANGE = 4


@dataclass(frozen=True)
class CachePolicy:
    #: The prefetch distance, in bytes. None until `resolved` has chosen it.
    prefetch: int | None
    #: The outputs that take non-temporal stores.
    nontemporal: frozenset[Buffer]
    #: The arrays that are in cache already, and need no prefetch.
    cached: frozenset[Buffer] = frozenset()
    #: The axis that counts blocks, if this nest prefetches the next one while it works.
    next_block: Axis | None = None
    #: Stores are non-temporal in the calls where this is at least 0, since they move so much.
    excess: int = 0

    @staticmethod
    def of(nests: Sequence[Stage], machine: Machine, config: Config) -> "CachePolicy":
        """The policy for nests that run as one step."""
        if why_ordinary_stores(nests, machine, config):
            return CachePolicy(config.prefetch, frozenset())
        written = frozenset(buffer for nest in nests for buffer in nest.written)
        outputs, size = written.difference(*(nest.reads for nest in nests)), nests[0].size
        if config.bypass or are_constant(size):
            return CachePolicy(config.prefetch, outputs)
        excess = size - CACHE_BYTES * hint(size) // moved_bytes(nests) - 1
        return CachePolicy(config.prefetch, outputs, excess=excess)

    def resolved(self, nest: Nest, longest: int) -> "CachePolicy":
        """The final policy, for tasks that each take at most `longest` consecutive points."""

        def run_bytes(buffer: Buffer, offset: Index) -> int:
            dense = nest.points(frozenset(dense_axes(nest, offset)))
            return min(longest, hint(dense)) * buffer.itemsize

        plain = [(w.buffers[0], w.offset) for w in nest.writes if not w.reducer]
        long = {buffer for buffer, offset in plain if run_bytes(buffer, offset) >= MIN_RUN_BYTES}
        prefetch = _distance(nest) if self.prefetch is None else self.prefetch
        return replace(self, prefetch=prefetch, nontemporal=self.nontemporal & long)

    def describe(self) -> str:
        notes = {
            "non-temporal stores" + " in large calls" * (self.excess != 0): self.nontemporal,
            "fetches the next block": self.next_block,
        }
        return "".join(f", {note}" for note, holds in notes.items() if holds)


def moved_bytes(nests: Sequence[Stage]) -> int:
    """What nests that run as one step read and write, counting each array once."""
    read = {buffer: n for nest in nests for buffer, n in nest.reads.items()}
    written = {buffer: n for nest in nests for buffer, n in nest.written.items()}
    return sum((read | written).values())


def why_ordinary_stores(nests: Sequence[Stage], machine: Machine, config: Config) -> str | None:
    """Why nests that run as one step take no non-temporal stores; None if it may."""
    if not machine.nontemporal:
        return "they are not known to pay on this CPU"
    if config.bypass is not None:
        return None if config.bypass else "the configuration has bypass=False"
    moved = moved_bytes(nests)
    if moved * (1 if are_constant(nests[0].size) else _NONTEMPORAL_RANGE) > CACHE_BYTES:
        return None
    return f"the step moves {in_bytes(moved)}, and up to {in_bytes(CACHE_BYTES)} may stay in cache"


def dense_axes(nest: Nest, offset: Index) -> tuple[Axis, ...]:
    """The innermost axes over which an access is contiguous."""
    length = 1
    for i in reversed(range(len(nest.axes))):
        if offset.coefficient(nest.axes[i]) != length:
            return nest.axes[i + 1 :]
        length *= nest.axes[i].extent
    return nest.axes


def _distance(nest: Nest) -> int:
    if all(hint(buffer.nbytes) < _PREFETCH_FROM_BYTES for buffer, _ in nest.streams):
        return 0
    # The streams share the core's few line fill buffers.
    return 2048 if len(nest.streams) <= 2 else 1024 if len(nest.streams) == 3 else 512
