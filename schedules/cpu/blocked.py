"""The cache-blocking rule: several passes over the same data run on one block at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

from tvm import tirx

from te_ops._fusion import blocks
from te_ops._fusion.blocks import Chain
from te_ops._fusion.partials import with_partials
from te_ops._fusion.reasons import in_bytes
from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Stage
from te_ops._symbolic import size as sizes
from te_ops._symbolic.size import Size, are_constant, ceil_div, divides, hint
from te_ops.schedules.builder import as_integer, integer, pointer
from te_ops.schedules.cpu import nest_rule, reuse
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.cache_policy import CachePolicy
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.machine import CACHE_BYTES, CACHE_LINE, CORES, PARTIAL_SHARE, Machine
from te_ops.schedules.cpu.nest_rule import pieces
from te_ops.schedules.cpu.nests import schedule_nest
from te_ops.schedules.cpu.stack import aligned_address
from te_ops.schedules.step import Schedule, Step

_RULE = "cache blocking"
_BLOCK = -3
# A block that a core's share of the caches cannot hold costs no more than whole passes would,
# unless it is also prefetched.
_MAX_BLOCK_BYTES, _MAX_OVERLAP_BYTES = 8 << 20, 2 << 20
# Shorter contiguous runs do not reach full bandwidth.
_MIN_RUN_BYTES = 4 << 10
# This few blocks will do in two cases: with partial results, which limit the tasks of separate
# passes too, and past the cache, where this many cores fill the memory bus.
_FEWEST_BLOCKS = CORES // 4


@dataclass(frozen=True)
class _Body:
    """The work on one block, and the buffers in which its nests keep values for later ones."""

    schedules: list[Schedule]
    kept: list[Buffer]
    why_not_kept: str | None

    def emit(self, builder: Builder, room: Any = None) -> None:
        """The kept values lie one after another at `room`, or else each on the stack."""
        for i, buffer in enumerate(self.kept):
            if room is None:
                address = aligned_address(builder, buffer.nbytes)
            else:
                address = tirx.handle_add_byte_offset(room, builder.size(_room(self.kept[:i])))
            builder.declare(buffer, address, "kept")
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
        count = hint(self.block.extent)
        return f"in cache, {count} block(s) of {self.block_bytes} bytes{kept}{lines}"

    def emit(self, builder: Builder) -> None:
        with builder.loop(self.block.extent, parallel=True, axis=self.block) as block:
            whole_blocks = self.block.extent - bool(self.short)
            with builder.when(block * -1 + (whole_blocks - 1)):
                self.whole.emit(builder)
            if self.short:
                with builder.when(block - whole_blocks):
                    self.short.emit(builder)


@dataclass(frozen=True)
class RunTimeBlocked(Blocked):
    """The number or the size of the blocks depends on run-time extents. One body does them all."""

    #: The slices in all, in a whole block, and in the block at hand.
    total: int
    most: int
    slices: int
    work: int

    @cached_property
    def room(self) -> int:
        """The most bytes that a block's kept values take."""
        return sizes.largest(_room(self.whole.kept))

    @cached_property
    def _spills(self) -> int:
        """1 in a call where the kept values are too many for the stack, and 0 in any other."""
        return sizes.minimum(1, self.room // (reuse.MAX_BYTES + 1))

    @cached_property
    def spill(self) -> Buffer | None:
        """Room in the workspace for each task's kept values, in such a call."""
        return Buffer("uint8", self._spills * self.room * self.tasks) if self._spills != 0 else None

    @cached_property
    def _share(self) -> int:
        """The blocks of a task. Tasks that spill are few, to bound the workspace."""
        return sizes.count(self._spills * pieces(self.block.extent, CORES))

    @property
    def tasks(self) -> int:
        return pieces(self.block.extent, self._share)

    def emit(self, builder: Builder) -> None:
        with builder.tasks(self.tasks, self.work) as task:
            room, first = self._address_of_room(builder, task), task * self._share
            left = first * -1 + self.block.extent
            with builder.loop(self._share, limit=left) as i, builder.scope():
                block = builder.define(self.block, builder.index(first + i))
                if isinstance(self.slices, Size) and sizes.varies(self.slices):
                    rest = builder.index(block * -self.most + self.total)
                    builder.set_extent(self.slices, tirx.Min(builder.size(self.most), rest))
                self.whole.emit(builder, room)

    def _address_of_room(self, builder: Builder, task: Index) -> Any:
        if not self.whole.kept:
            return None
        stack = aligned_address(builder, self.room if are_constant(self.room) else reuse.MAX_BYTES)
        if not self.spill:
            return stack
        fits = tirx.LE(builder.size(self.room), integer(reuse.MAX_BYTES))
        places = stack, builder.address(self.spill, task * self.room)
        return pointer(builder.bind(tirx.Select(fits, *map(as_integer, places))), "uint8")


def _room(buffers: Sequence[Buffer]) -> int:
    return sum(ceil_div(buffer.nbytes, CACHE_LINE) * CACHE_LINE for buffer in buffers)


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
        aim = partial(_slices_per_block, block_bytes=config.block)
        if config.block_run:
            aim = partial(_slices_for_runs, run_bytes=config.block_run)
        return blocks.best_chain(_RULE, stages, aim, coalescing=True)
    blocks.decline_chain(_RULE, stages, reason)
    return None


def apply(chain: Chain, slices: int, machine: Machine, config: Config) -> tuple[Step, list[Nest]]:
    """The blocked step, and the nests that combine the partial results of its blocks."""
    block = Axis(_BLOCK, pieces(chain.slices, slices))

    members, finishes = {}, []
    for nest, axis in chain.members.items():
        if axis in nest.reduced:
            nest, finish = with_partials(nest, block)
            finishes.append(finish)
        members[nest] = axis

    policy = CachePolicy.of(list(members), machine, config)
    block_bytes = hint(slices) * chain.slice_bytes
    overlap = config.overlap and block_bytes <= _MAX_OVERLAP_BYTES

    def body(count: int) -> _Body:
        nests = []
        for nest, axis in members.items():
            per_slice = axis.extent // chain.slices
            start = Index.of(block) * (slices * per_slice)
            nests.append(blocks.restrict(nest, axis, start, count * per_slice))
        nests, kept, why_not_kept = reuse.keep_costly(nests, config.keep)
        # Memory would idle during the passes that find their data in the cache.
        longest = max(reversed(nests), key=nest_rule.cost)
        steps = []
        for nest in nests:
            next_block = block if overlap and nest is longest else None
            its_policy = replace(policy, cached=frozenset(kept), next_block=next_block)
            steps += schedule_nest(nest, machine, config, parallel=False, policy=its_policy)
        return _Body([step.schedule for step in steps], kept, why_not_kept)

    strides = blocks.own_strides(chain)
    if are_constant(chain.passes[0].size):
        rest = chain.slices % slices
        rule = Blocked(block, body(slices), body(rest) if rest else None, block_bytes)
        return Step(tuple(members), rule, slice_strides=strides), finishes
    count = slices if divides(slices, chain.slices) else sizes.varying("slices", slices)
    work = sum(map(nest_rule.work, chain.passes))
    rule = RunTimeBlocked(block, body(count), None, block_bytes, chain.slices, slices, count, work)
    scratch = (rule.spill,) if rule.spill else ()
    return Step(tuple(members), rule, scratch=scratch, slice_strides=strides), finishes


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
    total = hint(chain.slices)
    most = min(fitting, total, max(total // CORES, block_bytes // chain.slice_bytes))
    if least > most and (for_partials > for_runs or total * chain.slice_bytes > CACHE_BYTES):
        most = min(fitting, total // _FEWEST_BLOCKS)
    if least > most:
        need = f"a block needs {least} slice(s) to outweigh its partial results"
        if for_runs >= for_partials:
            need = (
                f"a slice has contiguous runs of {in_bytes(chain.run_bytes)},"
                f" so a block needs {least} slice(s) to stream"
            )
        if least > total:
            return f"{need}, and there are only {total}"
        if least > fitting:
            return f"{need}; they take {in_bytes(least * chain.slice_bytes)}, and {limit}"
        return f"its {total} slices make {total // least} block(s), too few for {CORES} cores"
    if not are_constant(chain.exact_slice_bytes):
        # The same aim, at the extents of each call.
        to_stream = pieces(_MIN_RUN_BYTES, sizes.count(chain.exact_run_bytes))
        to_fill = sizes.count(block_bytes // chain.exact_slice_bytes)
        aim = sizes.maximum(sizes.maximum(to_stream, math.ceil(for_partials)), to_fill)
        return pieces(chain.slices, pieces(chain.slices, sizes.count(aim)))
    aim = min(max(block_bytes // chain.slice_bytes, least), most)
    # An even split needs no second copy of the code.
    near = range(max(least, aim // 2), min(most, 2 * aim) + 1)
    even = [n for n in near if divides(n, chain.slices)]
    return min(even, key=lambda n: abs(n - aim), default=aim)


def _slices_for_runs(chain: Chain, run_bytes: int) -> int | str:
    """Blocks with runs of this length, however few or large: only a timing shows that they pay."""
    if not chain.run_bytes:
        return "a slice is not a contiguous run of every array"
    for_partials = math.ceil(blocks.partial_bytes(chain) / PARTIAL_SHARE / chain.slice_bytes)
    to_stream = pieces(run_bytes, sizes.count(chain.exact_run_bytes))
    aim = sizes.maximum(to_stream, for_partials)
    if hint(aim) >= hint(chain.slices):
        return f"the configuration has block_run={run_bytes}, which leaves one block"
    return pieces(chain.slices, pieces(chain.slices, sizes.count(aim)))
