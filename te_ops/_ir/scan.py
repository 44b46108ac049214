"""Scans: loop nests that carry a running value along one axis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.index import Axis
from te_ops._ir.nest import Extern, Nest
from te_ops._ir.reducer import Reducer, named, operands


def prefix(kind: str, terms: list[Node]) -> Node:
    """The terms at all steps up to this one, combined: see `_frontend/scans.py` for the kinds."""
    return expr.node("prefix", terms[0].dtype, terms, kind)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Extern):
    """An elementwise nest whose values use one `prefix` node, which runs along `axis`.

    So the work that feeds the scan is in that node's operands, and the work that follows is in its
    users. It is an extern to the compiler passes, since they may not split or share that axis.
    """

    nest: Nest
    axis: Axis
    reverse: bool

    @staticmethod
    def of(nest: Nest, axis: Axis, *, reverse: bool) -> Scan:
        return Scan(tuple(nest.reads), tuple(nest.written), nest, axis, reverse)

    def with_nest(self, nest: Nest, axis: Axis | None = None) -> Scan:
        return Scan.of(nest, axis or self.axis, reverse=self.reverse)

    @property
    def size(self) -> int:
        return self.nest.size

    @property
    def reads(self) -> dict[Buffer, int]:
        return super().reads | self.nest.reads

    @cached_property
    def prefix(self) -> Node:
        return next(node for node in self.nest.nodes if node.op == "prefix")

    @cached_property
    def reducer(self) -> Reducer:
        """Combines an earlier stretch with a later one. The prefix is its last value."""
        kind, dtype = self.prefix.attr, self.prefix.dtype
        if kind != "affine":
            return named(kind, dtype)
        # Unlike a reduction's, it does not commute.
        (a, b), (c, d) = operands([dtype, dtype])
        return Reducer(kind, (expr.const(1, dtype), expr.const(0, dtype)), (a * c, b * c + d))

    @cached_property
    def term_buffers(self) -> tuple[Buffer, ...]:
        """What the prefix itself reads."""
        return tuple(dict.fromkeys(n.attr for n in expr.walk([self.prefix]) if n.op == "load"))

    def given(self, value: Node) -> Nest:
        """The work that follows the scan, on this value of the prefix."""
        return self.nest.map_values(lambda values: expr.replace(values, {self.prefix: value}))

    def also_reading(self, buffer: Buffer) -> Scan:
        return replace(self, inputs=(*self.inputs, buffer))
