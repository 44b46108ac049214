"""Finds the largest entries of a contiguous range by radix selection, with one block.

Values become unsigned keys in the same order. Counting the keys by their first byte shows which
byte the k-th largest has, counting those by their second shows its second, and so on. A last pass
collects the entries above that threshold, and the first of those on it, in the order of their
positions. The counts are integers, so their atomic additions give the same result in any order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from te_ops._dtypes import DTYPES, SIGNED
from te_ops._ir import expr
from te_ops._ir.expr import TRUE, Buffer, Node
from te_ops._ir.index import Index
from te_ops._spec import ITEMSIZE, is_float
from te_ops.schedules.cuda import scans
from te_ops.schedules.cuda.config import WARP
from te_ops.schedules.cuda.thread import Store, Thread, Variable, below

_BINS = 256


class Entry(NamedTuple):
    position: Index
    value: Node
    exists: Node


def key_dtype(dtype: str) -> str:
    return "uint64" if ITEMSIZE[dtype] == 8 else "uint32"


def _rank_key(value: Node) -> Node:
    """An unsigned integer of the value's width and order, with NaN on top and the zeros alike."""
    dtype, sign = key_dtype(value.dtype), 1 << (8 * ITEMSIZE[value.dtype] - 1)
    if not is_float(value.dtype):
        return expr.cast(value, dtype) + (sign if value.dtype in SIGNED else 0)
    bits = expr.cast(expr.bitcast(value, DTYPES[value.dtype].unsigned), dtype)
    size = bits & (sign - 1)
    number = expr.select(bits < sign, size + sign, expr.const(sign, dtype) - size)
    return expr.select(size <= DTYPES[value.dtype].infinity_bits, number, 2 * sign - 1)


@dataclass(frozen=True)
class _Threshold:
    """Wanted are the keys above `prefix` under the mask, and the first `ties` that equal it."""

    prefix: Node
    mask: Node
    ties: Node


@dataclass(frozen=True)
class Search:
    """Emits a block's passes. In each iteration, a thread takes some neighbouring entries."""

    thread: Thread
    dtype: str
    iterations: int
    entries_at: Callable[[Index], list[Entry]]

    def find_threshold(self, count: int) -> _Threshold:
        thread, dtype = self.thread, key_dtype(self.dtype)
        prefix, mask = (Variable(thread, expr.const(0, dtype)) for _ in range(2))
        shift = Variable(thread, expr.const(8 * ITEMSIZE[self.dtype] - 8, dtype))
        ties = Variable(thread, expr.const(count, "int32"))
        again = Variable(thread, TRUE)
        with thread.repeat(again):
            so_far, low_bit = _Threshold(prefix.get(), mask.get(), ties.get()), shift.get()
            byte, above, equal = self._find_byte(self._count_bytes(so_far, low_bit), so_far.ties)
            prefix.set(so_far.prefix | (expr.cast(byte, dtype) << low_bit))
            mask.set(so_far.mask | (expr.const(_BINS - 1, dtype) << low_bit))
            ties.set(so_far.ties - above)
            shift.set(low_bit - 8)
            # If every key with this prefix is wanted, its further bytes do not matter.
            again.set((low_bit > 0) & (so_far.ties - above < equal))
        return _Threshold(prefix.get(), mask.get(), ties.get())

    def collect(self, threshold: _Threshold, keys: Buffer, positions: Buffer, start: Index) -> None:
        thread = self.thread
        above_so_far, equal_so_far = (Variable(thread, expr.const(0, "int32")) for _ in range(2))
        with self._loop_over_entries() as entries:
            # One scan serves two counts, in the halves of a word.
            marks = []
            for _, key, exists in entries:
                leading = key & threshold.mask
                is_above = expr.cast(exists & (leading > threshold.prefix), "uint32")
                is_equal = expr.cast(exists & leading.equals(threshold.prefix), "uint32")
                marks.append(is_above << 16 | is_equal)
            mine = reduce(Node.__add__, marks)
            before, total = scans.before_in_block(thread, mine)
            above, equal = above_so_far.get(), equal_so_far.get()
            with thread.when(mine > 0):
                for (position, key, _), mark in zip(entries, marks, strict=True):
                    ties = equal + _low(before)
                    slot = above + _high(before) + expr.apply("min", ties, threshold.ties)
                    wanted = (mark > 1) | (mark.equals(1) & (ties < threshold.ties))
                    pairs = (keys, key), (positions, expr.index_value(position))
                    thread.store([Store(b, start, value, wanted, slot) for b, value in pairs])
                    before += mark
            above_so_far.set(above + _high(total))
            equal_so_far.set(equal + _low(total))

    @contextmanager
    def _loop_over_entries(self) -> Iterator[list[Entry]]:
        """A loop in which the thread gets its entries, with keys for values."""
        with self.thread.loop(self.iterations) as iteration:
            entries = self.entries_at(iteration)
            keys = self.thread.compute([_rank_key(entry.value) for entry in entries])
            yield [entry._replace(value=key) for entry, key in zip(entries, keys, strict=True)]

    def _count_bytes(self, so_far: _Threshold, low_bit: Node) -> Buffer:
        """Among the keys with the prefix, how many have each value of the next byte."""
        thread = self.thread
        counts = thread.arrays.shared("int32", _BINS, slot=0)
        bins = [thread.number + first for first in range(0, _BINS, thread.threads)]
        thread.barrier()
        thread.store([Store(counts, at, expr.const(0, "int32"), below(at, _BINS)) for at in bins])
        thread.barrier()
        with self._loop_over_entries() as entries:
            for _, key, exists in entries:
                with thread.when(exists & (key & so_far.mask).equals(so_far.prefix)):
                    byte = expr.cast((key >> low_bit) & (_BINS - 1), "int32")
                    thread.atomic("atomicAdd", counts, byte, expr.const(1, "int32"))
        thread.barrier()
        return counts

    def _find_byte(self, counts: Buffer, rank: Node) -> tuple[Node, Node, Node]:
        """The byte of the key with this rank, and how many keys are above it and on it.

        Each warp works this out for itself, with the highest bins in its first lane.
        """
        thread, per_lane = self.thread, _BINS // WARP
        _, lane = thread.divide(thread.number, WARP)
        bins = [lane * -per_lane + (_BINS - 1 - i) for i in range(per_lane)]
        sizes = thread.read([expr.load(counts, at) for at in bins])
        above = scans.before_in_warp(thread, reduce(Node.__add__, sizes))
        found = [expr.const(0, "int32")] * 3
        for at, size in zip(bins, sizes, strict=True):
            here = (above < rank) & (rank <= above + size)
            answer = expr.cast(expr.index_value(at), "int32"), above, size
            found = [expr.select(here, *pair) for pair in zip(answer, found, strict=True)]
            above += size
        byte, above, equal = (scans.warp_sum(thread, value) for value in found)
        return byte, above, equal


def _high(marks: Node) -> Node:
    return expr.cast(marks >> 16, "int32")


def _low(marks: Node) -> Node:
    return expr.cast(marks & 0xFFFF, "int32")
