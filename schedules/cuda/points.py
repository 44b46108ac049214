"""The points of a nest that one thread works on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

from te_ops._ir import expr
from te_ops._ir.expr import TRUE, Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import hint
from te_ops.schedules.builder import digits
from te_ops.schedules.cuda.config import PACKET_BYTES, Config
from te_ops.schedules.cuda.sizes import ample, common_factor
from te_ops.schedules.cuda.thread import Store, Thread, below

# Unrolling stops at about this many operations in a thread, to spare registers and the compiler.
_MAX_OPERATIONS = 1500


@dataclass(frozen=True)
class Point:
    """A value for some axes. Threads come in whole blocks, so a point may lie outside its nest.

    Each guard says when one axis is in range. A load waits only for the guards of its own axes, so
    points that share a channel share its loads too. A guard of no axis holds back every load.
    """

    coordinates: Mapping[Axis, Index] = field(default_factory=dict)
    guards: tuple[tuple[Axis | None, Node], ...] = ()

    @staticmethod
    def numbered(axes: Sequence[Axis], number: Index, inside: Node) -> "Point":
        """The point with this number, the last axis fastest. Only the first can overflow."""
        coordinates = dict(zip(axes, digits(number, [axis.extent for axis in axes]), strict=True))
        return Point(coordinates, ((axes[0] if axes else None, inside),))

    @staticmethod
    def counted(thread: Thread, axes: Sequence[Axis], number: Index) -> "Point":
        """Like `numbered`, but it adds the range guard and emits the divisions now."""
        inside, coordinates = below(number, math.prod(axis.extent for axis in axes)), {}
        for axis in reversed(axes[1:]):
            number, coordinates[axis] = thread.divide(number, axis.extent)
        first = Point.numbered(axes[:1], number, inside)
        return first | Point(coordinates)

    def __or__(self, other: "Point") -> "Point":
        return Point({**self.coordinates, **other.coordinates}, self.guards + other.guards)

    @cached_property
    def inside(self) -> Node:
        return reduce(Node.__and__, (guard for _, guard in self.guards), TRUE)

    def offset(self, index: Index) -> Index:
        return index.substitute(self.coordinates)

    def values(self, values: Sequence[Node]) -> list[Node]:
        """The expressions at this point. Outside the nest they are arbitrary, but safe."""

        def move(old: Node, args: list[Node]) -> Node:
            match old.op:
                case "load":
                    guards = (g for axis, g in self.guards if axis is None or axis in old.axes)
                    mask = reduce(Node.__and__, guards, args[0])
                    return expr.load(old.attr, self.offset(old.index), mask, args[1])
                case "index":
                    return expr.index_value(self.offset(old.index))
                case "nonneg":
                    return _nonneg(self.offset(old.index))
            return expr.with_args(old, args)

        return expr.rewrite(values, move)

    def stores(self, nest: Nest) -> list[Store]:
        """The nest's elementwise results."""
        writes = [write for write in nest.writes if not write.reducer]
        values = self.values([write.values[0] for write in writes])
        return [
            Store(write.buffers[0], self.offset(write.offset), value, self.inside)
            for write, value in zip(writes, values, strict=True)
        ]


def _nonneg(index: Index) -> Node:
    """`4i + 1 ≥ 0` and `4i + 2 ≥ 0` are both `i ≥ 0`; lanes with one mask can share a packet."""
    strides = [c for _, c in index.terms]
    return expr.nonneg(index // common_factor(math.gcd(*map(hint, strides)) or 1, *strides))


def packet_width(nest: Nest, config: Config) -> int:
    """The points in a packet: 16 bytes of each large input, and at most 32 of any array."""
    if ample(nest.size) <= config.threads:
        return 1
    fastest = nest.axes[-1]
    accesses = nest.streams or [(load.attr, load.index) for load in nest.loads]
    dense = [buffer for buffer, offset in accesses if offset.coefficient(fastest) in (1, -1)]
    if not dense:
        return 1
    narrowest = min(b.itemsize for b in [b for b in dense if b in nest.reads] or dense)
    return min(PACKET_BYTES // narrowest, 2 * PACKET_BYTES // max(b.itemsize for b in dense))


def unrolling(nest: Nest, width: int, in_flight: int) -> int:
    """How many packets of each array a thread handles at a time: a power of two."""
    loaded = sum(buffer in nest.reads for buffer, _ in nest.streams)
    wanted = max(2, in_flight // max(loaded, 1))
    return floor_power(min(wanted, _MAX_OPERATIONS // (width * len(nest.nodes))))


def floor_power(number: int) -> int:
    """The largest power of two up to the number, and at least 1."""
    return 1 << max(number.bit_length() - 1, 0)


def ceil_power(number: int) -> int:
    return 1 << (number - 1).bit_length()
