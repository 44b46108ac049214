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
# A step that moves more finds little of its input in cache.
_CACHED_BYTES = CACHE_BYTES // 2
# Large arrays start at the same place in a page, so their streams meet in the sets of the
# first-level cache. More than these evict one another's lines before they are used.
_MOST_L1_STREAMS = 2
# With run-time extents, a step is made for calls of up to this many times its hints' size.
# Non-temporal stores take too long to compile to be there for any call.
_HINT_REACH = 4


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
    #: Whether the step moves so much that its reads come from memory.
    is_large: bool = False
    #: Whether prefetches stop at the second-level cache. `resolved` chooses that too.
    stops_at_l2: bool = False

    @staticmethod
    def of(nests: Sequence[Stage], machine: Machine, config: Config) -> "CachePolicy":
        """The policy for nests that run as one step."""
        policy = CachePolicy(config.prefetch, frozenset(), is_large=_reach(nests) > _CACHED_BYTES)
        if why_ordinary_stores(nests, machine, config):
            return policy
        written = frozenset(buffer for nest in nests for buffer in nest.written)
        outputs, size = written.difference(*(nest.reads for nest in nests)), nests[0].size
        if config.bypass or are_constant(size):
            return replace(policy, nontemporal=outputs)
        excess = size - CACHE_BYTES * hint(size) // moved_bytes(nests) - 1
        return replace(policy, nontemporal=outputs, excess=excess)

    def resolved(self, nest: Nest, longest: int, *, hops: bool = False) -> "CachePolicy":
        """The final policy, for tasks that each take at most `longest` consecutive points.

        A task that `hops` then goes on far from where it was.
        """

        def run_bytes(buffer: Buffer, offset: Index) -> int:
            dense = nest.points(frozenset(dense_axes(nest, offset)))
            return min(longest, hint(dense)) * buffer.itemsize

        plain = [(w.buffers[0], w.offset) for w in nest.writes if not w.reducer]
        long = {buffer for buffer, offset in plain if run_bytes(buffer, offset) >= MIN_RUN_BYTES}
        nontemporal = self.nontemporal & long
        fetched = sum(buffer not in nontemporal | self.cached for buffer, _ in nest.streams)
        final = replace(
            self, nontemporal=nontemporal, stops_at_l2=self.is_large and fetched > _MOST_L1_STREAMS
        )
        return replace(final, prefetch=final._distance(nest, hops=hops))

    def _distance(self, nest: Nest, *, hops: bool) -> int:
        if self.prefetch is not None:
            return self.prefetch
        if all(hint(buffer.nbytes) < _PREFETCH_FROM_BYTES for buffer, _ in nest.streams):
            return 0
        is_sequential = not hops and all(
            dense_axes(nest, at) == nest.axes for _, at in nest.streams
        )
        if is_sequential and not self.is_large:
            return 0  # The CPU's own prefetcher keeps up with its caches, and ours disturbs it.
        if self.stops_at_l2 or len(nest.streams) <= 2:
            return 2048
        # The streams share the core's few line fill buffers.
        return 1024 if len(nest.streams) == 3 else 512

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


def _reach(nests: Sequence[Stage]) -> int:
    return moved_bytes(nests) * (1 if are_constant(nests[0].size) else _HINT_REACH)


def why_ordinary_stores(nests: Sequence[Stage], machine: Machine, config: Config) -> str | None:
    """Why nests that run as one step take no non-temporal stores; None if it may."""
    if not machine.nontemporal:
        return "they are not known to pay on this CPU"
    if config.bypass is not None:
        return None if config.bypass else "the configuration has bypass=False"
    if _reach(nests) > CACHE_BYTES:
        return None
    moved = moved_bytes(nests)
    return f"the step moves {in_bytes(moved)}, and up to {in_bytes(CACHE_BYTES)} may stay in cache"


def dense_axes(nest: Nest, offset: Index) -> tuple[Axis, ...]:
    """The innermost axes over which an access is contiguous."""
    length = 1
    for i in reversed(range(len(nest.axes))):
        if offset.coefficient(nest.axes[i]) != length:
            return nest.axes[i + 1 :]
        length *= nest.axes[i].extent
    return nest.axes
