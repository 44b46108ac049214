"""The stages of a lowered graph: loop nests, and externs for what a nest cannot express."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Axis, Index
from te_ops._ir.printable import Printable
from te_ops._ir.reducer import Reducer
from te_ops._symbolic.size import hint


@dataclass(frozen=True, repr=False)
class Write(Printable):
    """`buffers[i][offset] = values[i]`, first reduced over the nest's reduced axes if need be."""

    buffers: tuple[Buffer, ...]
    offset: Index
    values: tuple[Node, ...]
    reducer: Reducer | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Nest(Printable):
    """A perfect loop nest over `axes`, outermost first. Its writes do not read one another."""

    axes: tuple[Axis, ...]
    writes: tuple[Write, ...]
    reduced: frozenset[Axis] = frozenset()

    @cached_property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @cached_property
    def size_hint(self) -> int:
        return hint(self.size)

    @property
    def kept(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.reduced)

    @property
    def values(self) -> list[Node]:
        return [value for write in self.writes for value in write.values]

    @cached_property
    def nodes(self) -> list[Node]:
        return expr.walk(self.values)

    @cached_property
    def loads(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "load"]

    @property
    def indices(self) -> list[Index]:
        return [node.index for node in self.nodes if node.index.terms] + [
            write.offset for write in self.writes
        ]

    @cached_property
    def reads(self) -> dict[Buffer, int]:
        """The bytes read from each buffer, counting an element once. Like `written`, a hint."""
        total: dict[Buffer, int] = {}
        for load in self.loads:
            touched = total.get(load.attr, 0) + hint(self.points(load.axes)) * load.attr.itemsize
            total[load.attr] = min(touched, hint(load.attr.nbytes))
        return total

    @cached_property
    def written(self) -> dict[Buffer, int]:
        return {
            b: hint(self.points(w.offset.axes)) * b.itemsize for w in self.writes for b in w.buffers
        }

    @property
    def traffic(self) -> int:
        return sum(self.reads.values()) + sum(self.written.values())

    @cached_property
    def streams(self) -> list[tuple[Buffer, Index]]:
        """The loads, then the stores, that move with every axis: the ones that cost bandwidth."""
        accesses = [(load.attr, load.index) for load in self.loads]
        accesses += [(buffer, write.offset) for write in self.writes for buffer in write.buffers]
        return [(b, offset) for b, offset in accesses if offset.axes.issuperset(self.axes)]

    def points(self, axes: frozenset[Axis]) -> int:
        """How many points of this nest differ along the given axes."""
        return math.prod(axis.extent for axis in self.axes if axis in axes)

    def map_values(self, change: Callable[[list[Node]], list[Node]]) -> Nest:
        changed = iter(change(self.values))
        writes = (replace(w, values=tuple(next(changed) for _ in w.values)) for w in self.writes)
        return replace(self, writes=tuple(writes))

    def reindexed(self, axes: Sequence[Axis], mapping: Mapping[Axis, Index]) -> Nest:
        """The same work over new axes; `mapping` gives each old axis in terms of them."""
        moved = self.map_values(lambda values: expr.reindex(values, mapping))
        writes = tuple(replace(w, offset=w.offset.substitute(mapping)) for w in moved.writes)
        reduced = frozenset(new for old in self.reduced for new in mapping[old].axes)
        reduced = reduced.intersection(axes)
        if not reduced:
            # A reduction of a single term is that term.
            writes = tuple(
                Write((buffer,), write.offset, (expr.cast(value, buffer.dtype),))
                for write in writes
                for buffer, value in zip(write.buffers, write.values, strict=True)
            )
        return Nest(tuple(axes), writes, reduced)


@dataclass(frozen=True, eq=False, repr=False)
class Extern(Printable):
    """A stage that is not a loop nest. It takes whole arrays in C order, and is never fused."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]

    @property
    def reads(self) -> dict[Buffer, int]:
        return {buffer: hint(buffer.nbytes) for buffer in self.inputs}

    @property
    def written(self) -> dict[Buffer, int]:
        return {buffer: hint(buffer.nbytes) for buffer in self.outputs}

    @property
    def size(self) -> int:
        return max((buffer.size for buffer in self.inputs + self.outputs), key=hint)

    @property
    def size_hint(self) -> int:
        return hint(self.size)


@dataclass(frozen=True, eq=False, repr=False)
class SelectLargest(Extern):
    """`(x) -> (values, positions)`: the `count` largest of each row of `width` elements."""

    width: int
    count: int
    by_rank: bool


@dataclass(frozen=True, eq=False, repr=False)
class ScatterRows(Extern):
    """`(values, positions) -> (rows)`: rows of `width` zeros with `count` values put in each."""

    width: int
    count: int


@dataclass(frozen=True, eq=False, repr=False)
class Opaque(Extern):
    """A TE stage that only TVM's own lowering understands."""

    function: Any
    reason: str


Stage = Nest | Extern

#: How many stages ahead a compiler pass looks for one to fuse with. It keeps the time linear.
LOOKAHEAD = 64
