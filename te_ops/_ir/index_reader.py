"""Recognises the TE expressions that are exact integer arithmetic on a stage's axes."""

from typing import Any

import numpy as np
from tvm import ir, tirx

from te_ops._frontend.extents import size_of
from te_ops._ir.index import Index
from te_ops._symbolic.size import assume_nonnegative, is_nonnegative, maximum, minimum

BINARY = {
    tirx.Add: "add",
    tirx.Sub: "sub",
    tirx.Mul: "mul",
    tirx.Div: "div",
    tirx.Mod: "mod",
    tirx.FloorDiv: "floordiv",
    tirx.FloorMod: "floormod",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.LShift: "shl",
    tirx.RShift: "shr",
    tirx.BitwiseXor: "xor",
}
_DIVISIONS = ("floordiv", "floormod", "div", "mod")


class IndexReader:
    #: The dtypes of the expressions that may be indices.
    dtypes: tuple[str, ...] = ("int32", "int64")

    def __init__(self) -> None:
        self.axes: dict[Any, Index] = {}
        #: Indices that are never negative, as the remainders read so far have shown.
        self.facts: list[Index] = []
        self._known: dict[Any, Index | None] = {}

    def read(self, root: Any) -> Index | None:
        """The expression as an index, if it is one. Operands go first, so nothing recurses far."""
        if not self._is_integer(root):
            return None
        stack = [root]
        while stack:
            e = stack[-1]
            if e in self._known:
                stack.pop()
            elif unread := [o for o in _operands(e) if self._is_unread(o)]:
                stack += reversed(unread)
            else:
                self._known[e] = self.combine(e)
        return self._known[root]

    def quotient(self, dividend: Index, divisor: int) -> Index:
        """Rounded down, for a positive divisor."""
        return dividend // divisor

    def remainder(self, dividend: Index, divisor: int) -> Index:
        remainder = dividend % divisor
        self.facts += [remainder, remainder * -1 + (divisor - 1)]
        return remainder

    def _is_integer(self, e: Any) -> bool:
        return str(e.ty.dtype) in self.dtypes

    def _is_unread(self, e: Any) -> bool:
        return self._is_integer(e) and e not in self._known

    def combine(self, e: Any) -> Index | None:
        """One node, whose operands have been read."""
        kind = type(e)
        if kind is tirx.IntImm:
            return Index((), e.value)
        if kind is ir.Var:
            return self.axes.get(e) if (size := size_of(e)) is None else Index((), size)
        if kind is tirx.Select:
            return self._read_rounding_up(e)
        if kind is tirx.Cast:
            inner = self.read(e.value)
            return inner if inner and self._fits(inner, str(e.ty.dtype)) else None
        if kind not in BINARY or not (a := self.read(e.a)) or not (b := self.read(e.b)):
            return None
        op = BINARY[kind]
        if op in ("add", "sub"):
            return a + b if op == "add" else a - b
        if op == "mul" and not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
        if op in ("min", "max"):
            low, high = (a - b).bounds
            if (is_larger := is_nonnegative(low)) or is_nonnegative(-high):
                return a if is_larger == (op == "max") else b
            if not (a.terms or b.terms):
                return Index((), (maximum if op == "max" else minimum)(a.constant, b.constant))
            return None
        if op not in _DIVISIONS or b.terms or not assume_nonnegative(b.constant - 1):
            return None
        if op in ("div", "mod") and not is_nonnegative(a.lower_bound(self.facts)):
            return None  # These round towards zero.
        return (self.quotient if op.endswith("div") else self.remainder)(a, b.constant)

    def _fits(self, index: Index, dtype: str) -> bool:
        """Whether a cast to this dtype keeps every value of the index."""
        if dtype == "int64":
            return True
        limits = np.iinfo(dtype)
        margins = index - limits.min, index * -1 + limits.max
        return all(
            is_nonnegative(margin.bounds[0]) or assume_nonnegative(margin.lower_bound(self.facts))
            for margin in margins
        )

    def _read_rounding_up(self, e: Any) -> Index | None:
        """TOPI's adaptive pools write `ceil(a / n)` as `a // n if a % n == 0 else a // n + 1`."""
        test, then, otherwise = e.condition, self.read(e.true_value), self.read(e.false_value)
        if type(test) is tirx.IntImm:
            return then if test.value else otherwise
        if type(test) is not tirx.EQ or type(test.a) is not tirx.FloorMod:
            return None
        a, n = self.read(test.a.a), self.read(test.a.b)
        if not a or not n or n.terms or n.constant <= 0 or self.read(test.b) != Index():
            return None
        floor = self.quotient(a, n.constant)
        if (then, otherwise) != (floor, floor + 1):
            return None
        return self.quotient(a + (n.constant - 1), n.constant)


def _operands(e: Any) -> tuple[Any, ...]:
    if type(e) is tirx.Select:
        return e.true_value, e.false_value
    return (e.a, e.b) if type(e) in BINARY else (e.value,) if type(e) is tirx.Cast else ()
