"""The cache-blocking rule: several passes over the same data run on one block at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from te_ops._fusion import blocks
from te_ops._fusion.blocks import Chain
from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Stage
from te_ops.schedules.cpu import nest_rule
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CORES, PARTIAL_SHARE, Machine
from te_ops.schedules.cpu.nests import schedule_nest
from te_ops.schedules.cpu.reuse import keep_costly
from te_ops.schedules.cpu.stack import aligned_address
from te_ops.schedules.step import Schedule, Step

_BLOCK = -3
# A block that a core's share of the caches cannot hold costs no more than whole passes would,
# unless it is also prefetched.
_MAX_BLOCK_BYTES, _MAX_OVERLAP_BYTES = 8 << 20, 2 << 20
# Shorter contiguous runs do not reach full bandwidth.
_MIN_RUN_BYTES = 4 << 10


@dataclass(frozen=True)
class _Body:
    """The work on one block, and the buffers in which its nests keep values for later ones."""

    schedules: list[Schedule]
    kept: list[Buffer]

    def emit(self, builder: Builder) -> None:
        for buffer in self.kept:
            builder.declare(buffer, aligned_address(builder, buffer.nbytes), "kept")
        for schedule in self.schedules:
            schedule.emit(builder)


@dataclass(frozen=True)
class Blocked:
    """Each task runs all the nests on one block. The last block may be short."""

    CHOICES: ClassVar = ("vectors", "together", "jam", "prefetch", "bypass", "block", "overlap")

    block: Axis
    whole: _Body
    short: _Body | None
    block_bytes: int

    @property
    def tasks(self) -> int:
        return self.block.extent

    def describe(self) -> str:
        lines = "".join(f"\n  - {schedule.describe()}" for schedule in self.whole.schedules)
        kept = f", keeping {len(self.whole.kept)} value(s)" if self.whole.kept else ""
        return f"in cache, {self.block.extent} block(s) of {self.block_bytes} bytes{kept}{lines}"

    def emit(self, builder: Builder) -> None:
        with builder.loop(self.block.extent, parallel=True, axis=self.block) as block:
            whole_blocks = self.block.extent - bool(self.short)
            with builder.when(block * -1 + (whole_blocks - 1)):
                self.whole.emit(builder)
            if self.short:
                with builder.when(block - whole_blocks):
                    self.short.emit(builder)


def match(
    stages: Sequence[Stage], machine: Machine, config: Config
) -> tuple[list[Stage], Step, list[Stage]] | None:
    """The stages to run first, a blocked step that includes the first stage, and the rest."""
    first = stages[0]
    if (
        not isinstance(first, Nest)
        or not config.block
        or not nest_rule.is_worth_threads(first, config)
    ):
        return None
    chains = blocks.chains(stages)
    sized = [(chain, n) for chain in chains if (n := _slices_per_block(chain, config.block))]
    if not sized:
        return None
    chain, slices = max(sized, key=lambda option: len(option[0].passes))
    block = Axis(_BLOCK, math.ceil(chain.slices / slices))

    members, finishes = {}, []
    for nest, axis in chain.members.items():
        if axis in nest.reduced:
            nest, finish = blocks.with_partials(nest, block)
            finishes.append(finish)
        members[nest] = axis

    policy = CachePolicy.of(list(members), machine, config)
    overlap = config.overlap and slices * chain.slice_bytes <= _MAX_OVERLAP_BYTES

    def body(count: int) -> _Body:
        nests = []
        for nest, axis in members.items():
            per_slice = axis.extent // chain.slices
            start = Index.of(block) * (slices * per_slice)
            nests.append(blocks.restrict(nest, axis, start, count * per_slice))
        nests, kept = keep_costly(nests)
        # Memory would idle during the passes that find their data in the cache.
        longest = max(reversed(nests), key=nest_rule.cost)
        steps = []
        for nest in nests:
            next_block = block if overlap and nest is longest else None
            its_policy = replace(policy, cached=frozenset(kept), next_block=next_block)
            steps += schedule_nest(nest, machine, config, parallel=False, policy=its_policy)
        return _Body([step.schedule for step in steps], kept)

    rest = chain.slices % slices
    rule = Blocked(block, body(slices), body(rest) if rest else None, slices * chain.slice_bytes)
    return chain.before, Step(tuple(members), rule), [*finishes, *chain.after]


def _slices_per_block(chain: Chain, block_bytes: int) -> int | None:
    """None if no block both fits the cache and streams well, with blocks enough for every core."""
    if not chain.run_bytes:
        return None
    for_partials = blocks.partial_bytes(chain) / PARTIAL_SHARE / chain.slice_bytes
    least = math.ceil(max(_MIN_RUN_BYTES / chain.run_bytes, for_partials))
    most = min(_MAX_BLOCK_BYTES // chain.slice_bytes, chain.slices)
    most = min(most, max(chain.slices // CORES, block_bytes // chain.slice_bytes))
    if least > most:
        return None
    aim = min(max(block_bytes // chain.slice_bytes, least), most)
    # An even split needs no second copy of the code.
    even = [n for n in range(max(least, aim // 2), min(most, 2 * aim) + 1) if chain.slices % n == 0]
    return min(even, key=lambda n: abs(n - aim), default=aim)
