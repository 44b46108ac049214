"""The rule for several nests in one launch: each block takes its own slices through all of them.

That pays in two cases. Passes over the same data, as in softmax, find it in cache the second time.
And small steps, as from batch norm's partial sums to its scale and shift, save their launches.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from te_ops._fusion import blocks
from te_ops._fusion.blocks import Chain, own_stride
from te_ops._fusion.reasons import in_bytes
from te_ops._ir.expr import NO_SHIFT, TRUE, Buffer
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import LOOKAHEAD, Nest, Stage
from te_ops._ir.remarks import decline
from te_ops._symbolic.size import are_constant, divides, floor_divide, hint
from te_ops.schedules.cuda.config import MULTIPROCESSORS, PACKET_BYTES, Config
from te_ops.schedules.cuda.inner import InnerReduction
from te_ops.schedules.cuda.nests import NestRule, schedule_nest
from te_ops.schedules.cuda.outer import OuterReduction
from te_ops.schedules.cuda.sizes import ample, ceil_div, expected
from te_ops.schedules.cuda.thread import Thread, below

_BLOCK = -3
# A block aims at this many bytes, in contiguous runs of at least a cache line.
_BLOCK_BYTES = 32 << 10
_RUN_BYTES = 128
# Less than this takes less time than a launch, on however few multiprocessors.
_SMALL_BYTES = 1 << 20
# Eight float32 channels fill the 32 bytes that memory is read in.
_SMALL_SLICES = 8
# A nest that would keep more blocks busy is better off with the access pattern of its own launch.
_SMALL_BLOCKS = 4


@dataclass(frozen=True)
class Fused:
    """A block takes `per_block` of the slices; the last may get fewer.

    If their number is known only at run time, each that is left over gets a block of its own.
    """

    #: The nests in order, each with the axis that it is sliced along. The first block does all of
    #: one that has None.
    members: Mapping[Nest, Axis | None]
    slices: int
    per_block: int
    config: Config

    @property
    def tasks(self) -> int:
        whole, rest = divmod(self.slices, self.per_block)
        return whole + (min(rest, 1) if are_constant(rest) else rest)

    @property
    def _block(self) -> Index:
        return Index.of(Axis(_BLOCK, self.tasks))

    def describe(self) -> str:
        rules = self._rules(self.per_block, self._block * self.per_block)
        if len(rules) == 1:
            return rules[0].describe()
        lines = "".join(f"\n  - {rule.describe()}" for rule in rules)
        return f"in one launch, {self.per_block} of {self.slices} slice(s) to a block{lines}"

    def emit(self, thread: Thread) -> None:
        whole, rest = divmod(self.slices, self.per_block)
        with thread.blocks(self.tasks, self.config.threads) as task:
            thread.define(Axis(_BLOCK, self.tasks), task)
            first = self._block * self.per_block
            with thread.when(below(task, whole) if rest != 0 else TRUE):
                self._emit_slices(thread, task, self.per_block, first)
            if rest != 0:
                if not are_constant(rest):
                    rest, first = 1, self._block + whole * (self.per_block - 1)
                with thread.when(~below(task, whole)):
                    self._emit_slices(thread, task, rest, first)

    def _emit_slices(self, thread: Thread, task: Index, count: int, first: Index) -> None:
        pairs = zip(self._rules(count, first), self.members.values(), strict=True)
        for position, (rule, axis) in enumerate(pairs):
            if position:
                thread.barrier()
            with thread.when(TRUE if axis else below(task, 1)):
                rule.emit(thread)

    def may_overwrite(self, output: Buffer, source: Buffer) -> bool:
        """False if one block could write an element that another has yet to read."""
        written: set[Hashable] = set()
        read: set[Hashable] = set()
        for nest, axis in self.members.items():
            written |= {self._partition(w.offset, axis) for w in nest.writes if output in w.buffers}
            for load in nest.loads:
                if load.attr is source:
                    read.add(
                        self._partition(load.index, axis) if load.args[1] is NO_SHIFT else None
                    )
        return self.tasks == 1 or not written or read <= written

    def _partition(self, offset: Index, axis: Axis | None) -> Hashable:
        """A key that is equal for two accesses only if each slice touches the same elements."""
        return (axis and own_stride(offset, axis, self.slices)) or (offset, axis)

    def extended(self, stages: Sequence[Stage]) -> tuple["Fused", list[Stage]]:
        """This launch with the following small nests that can join, and the stages left."""
        fused = self
        for stage in stages[:LOOKAHEAD]:
            if (
                not isinstance(stage, Nest)
                or expected(stage.size) > self.config.merged_points * _SMALL_BLOCKS
            ):
                break
            larger = fused._joined(stage)
            if isinstance(larger, str):
                decline("launch merging", stage, larger)
                break
            fused = larger
        return fused, list(stages[len(fused.members) - len(self.members) :])

    def _joined(self, nest: Nest) -> "Fused | str":
        """This launch with a small nest at its end, or the reason why the nest cannot join."""
        most = self.config.merged_points * ceil_div(expected(self.slices), self.per_block)
        if (size := expected(nest.size)) > most:
            return f"it has {size} points, and the previous launch's blocks may take {most}"
        made = self._written_strides()
        is_apart = nest.size == 1 and not made.keys() & nest.reads
        for axis in [None] if self.slices == 1 or is_apart else nest.kept:
            if axis is None or (
                divides(self.slices, axis.extent) and self._reads_own_slices(nest, axis, made)
            ):
                members = {**self.members, nest: axis}
                return Fused(members, self.slices, self.per_block, self.config)
        splits = any(divides(self.slices, axis.extent) for axis in nest.kept)
        if not made.keys() & nest.reads or (nest.kept and not splits):
            return f"no axis of its results splits into the previous launch's {self.slices} slices"
        return "a block would need results from other blocks of the previous launch"

    def _reads_own_slices(self, nest: Nest, axis: Axis, made: Mapping[Buffer, int | None]) -> bool:
        """Whether each slice of the nest reads only what the same slice has made."""
        return all(
            load.args[1] is NO_SHIFT
            and made[load.attr] is not None
            and made[load.attr] == own_stride(load.index, axis, self.slices)
            for load in nest.loads
            if load.attr in made
        )

    def _written_strides(self) -> dict[Buffer, int | None]:
        return {
            buffer: axis and own_stride(write.offset, axis, self.slices)
            for nest, axis in self.members.items()
            for write in nest.writes
            for buffer in write.buffers
        }

    def _rules(self, count: int, first: Index) -> list[NestRule]:
        """The members' rules for `count` slices, from the slice `first` on."""
        rules = []
        for nest, axis in self.members.items():
            if axis:
                per_slice = floor_divide(axis.extent, self.slices)
                nest = blocks.restrict(nest, axis, first * per_slice, count * per_slice)
            rules.append(schedule_nest(nest, self.config, 1)[0])
        return rules


def match_passes(stages: Sequence[Stage], config: Config) -> tuple[Chain, Fused] | None:
    """The longest chain of passes from the first stage whose slices fit the caches."""
    found = blocks.best_chain("cache blocking", stages, lambda c: _slices_per_block(c, config))
    if not found:
        return None
    chain, per_block = found
    return chain, Fused(chain.members, chain.slices, per_block, config)


def _slices_per_block(chain: Chain, config: Config) -> int | str:
    """A block must fit the caches, coalesce and leave the GPU full; or why none does."""
    if not chain.run_bytes:
        return "a slice is not a contiguous run of every array"
    if any(axis in nest.reduced for nest, axis in chain.members.items()):
        return "a reduction runs across the slices, and blocks cannot combine their results"
    slices, points = hint(chain.slices), floor_divide(chain.passes[0].size, chain.slices)
    if expected(points) > hint(points):
        return "a slice may be far larger than the caches"
    # Each block's runs must fill a cache line, and start on a packet's boundary.
    multiple = PACKET_BYTES // math.gcd(PACKET_BYTES, chain.run_bytes)
    least = multiple * ceil_div(_RUN_BYTES, multiple * chain.run_bytes)
    most = min(config.cached_bytes // chain.slice_bytes, slices)
    need = f"a slice takes {in_bytes(chain.slice_bytes)}"
    if least > 1:
        need += f" in runs of {in_bytes(chain.run_bytes)}, so a block needs {least} to coalesce"
    if least > slices:
        return f"{need}, and there are only {slices}"
    if least > most:
        total = f"; they take {in_bytes(least * chain.slice_bytes)}" if least > 1 else ""
        return f"{need}{total}, and a block may take {in_bytes(config.cached_bytes)}"
    if slices * chain.slice_bytes > _SMALL_BYTES:
        most = min(most, slices // MULTIPROCESSORS)
    if least > most:
        return (
            f"its {slices} slices make {slices // least} block(s),"
            f" too few for {MULTIPROCESSORS} multiprocessors"
        )
    counts = range(least, most + 1, multiple)
    aim = min(_BLOCK_BYTES // chain.slice_bytes, ample(chain.slices) // (2 * MULTIPROCESSORS))
    # An even split needs no second copy of the code.
    even = [n for n in counts if slices % n == 0 and aim <= 2 * n <= 4 * max(aim, least)]
    return min(even or counts, key=lambda n: abs(n - aim))


def start_small(nest: Nest, config: Config) -> Fused:
    """A launch of one small nest, sliced by its results unless one block can do it all."""
    # Results that may be many more than the hint says need blocks that grow with them.
    growing = [axis for axis in nest.kept if not are_constant(axis.extent)]
    if not nest.kept or (nest.size_hint <= config.merged_points // 4 and not growing):
        return Fused({nest: None}, 1, 1, config)
    axis = max(growing or nest.kept, key=lambda axis: hint(axis.extent))
    tasks = min(config.blocks, ceil_div(nest.size_hint, config.threads))
    step = min((abs(hint(offset.coefficient(axis))) for _, offset in nest.streams), default=1)
    together = ceil_div(_SMALL_SLICES, step or 1)
    per_block = together * ceil_div(hint(axis.extent), together * tasks)
    return _sliced(nest, axis, per_block, config)


def start_with(rule: InnerReduction | OuterReduction, config: Config) -> Fused:
    """A launch of a reduction with one kept axis, in the blocks that it would have alone."""
    (axis,) = rule.nest.kept
    return _sliced(rule.nest, axis, rule.results_per_block, config)


def _sliced(nest: Nest, axis: Axis, per_block: int, config: Config) -> Fused:
    per_block = min(axis.extent, per_block) if are_constant(axis.extent) else per_block
    return Fused({nest: axis}, axis.extent, per_block, config)
