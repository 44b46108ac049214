"""The cache-blocking rule: several passes over the same data run on one block at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from te_ops._fusion import blocks
from te_ops._fusion.blocks import Chain
from te_ops._fusion.reasons import in_bytes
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

_RULE = "cache blocking"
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
    why_not_kept: str | None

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


def match(stages: Sequence[Stage], config: Config) -> tuple[Chain, int] | None:
    """A chain that starts at the first stage and is worth blocking, and the slices in a block."""
    first = stages[0]
    if not isinstance(first, Nest):
        return None
    if not config.block:
        reason = "the configuration has block=0"
    elif serial := nest_rule.why_serial(first, config):
        reason = f"only work for several threads is blocked: {serial}"
    else:
        return blocks.best_chain(_RULE, stages, lambda c: _slices_per_block(c, config.block))
    blocks.decline_chain(_RULE, stages, reason)
    return None


def apply(chain: Chain, slices: int, machine: Machine, config: Config) -> tuple[Step, list[Nest]]:
    """The blocked step, and the nests that combine the partial results of its blocks."""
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
        nests, kept, why_not_kept = keep_costly(nests)
        # Memory would idle during the passes that find their data in the cache.
        longest = max(reversed(nests), key=nest_rule.cost)
        steps = []
        for nest in nests:
            next_block = block if overlap and nest is longest else None
            its_policy = replace(policy, cached=frozenset(kept), next_block=next_block)
            steps += schedule_nest(nest, machine, config, parallel=False, policy=its_policy)
        return _Body([step.schedule for step in steps], kept, why_not_kept)

    rest = chain.slices % slices
    rule = Blocked(block, body(slices), body(rest) if rest else None, slices * chain.slice_bytes)
    return Step(tuple(members), rule), finishes


def _slices_per_block(chain: Chain, block_bytes: int) -> int | str:
    """A block must fit the cache, stream well and leave work for every core; or why none does."""
    if not chain.run_bytes:
        return "a slice is not a contiguous run of every array"
    fitting = _MAX_BLOCK_BYTES // chain.slice_bytes
    limit = f"a block may take {in_bytes(_MAX_BLOCK_BYTES)}"
    if not fitting:
        return f"a slice takes {in_bytes(chain.slice_bytes)}, and {limit}"
    for_runs = _MIN_RUN_BYTES / chain.run_bytes
    for_partials = blocks.partial_bytes(chain) / PARTIAL_SHARE / chain.slice_bytes
    least = math.ceil(max(for_runs, for_partials))
    most = min(fitting, chain.slices, max(chain.slices // CORES, block_bytes // chain.slice_bytes))
    if least > most:
        need = f"a block needs {least} slice(s) to outweigh its partial results"
        if for_runs >= for_partials:
            need = (
                f"a slice has contiguous runs of {in_bytes(chain.run_bytes)},"
                f" so a block needs {least} slice(s) to stream"
            )
        if least > chain.slices:
            return f"{need}, and there are only {chain.slices}"
        if least > fitting:
            return f"{need}; they take {in_bytes(least * chain.slice_bytes)}, and {limit}"
        count = chain.slices // least
        return f"its {chain.slices} slices make {count} block(s), too few for {CORES} cores"
    aim = min(max(block_bytes // chain.slice_bytes, least), most)
    # An even split needs no second copy of the code.
    even = [n for n in range(max(least, aim // 2), min(most, 2 * aim) + 1) if chain.slices % n == 0]
    return min(even, key=lambda n: abs(n - aim), default=aim)
