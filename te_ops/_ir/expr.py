"""Scalar expressions, as a DAG in which equal expressions are the same object.

TVM's simplifier treats floats as reals and its visitors revisit shared nodes, so the maths is
kept in this form from tracing until code generation. Nothing here folds a float.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from te_ops._dtypes import FLOAT8
from te_ops._ir.index import Axis, Index
from te_ops._ir.printable import Printable
from te_ops._spec import ITEMSIZE, is_float, numpy_dtype
from te_ops._symbolic.size import is_nonnegative


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat array: an argument of the kernel, or a part of its workspace."""

    dtype: str
    size: int

    def __str__(self) -> str:
        # A subclass is a special kind of store, such as CUDA's Trap.
        return f"{self.dtype}[{self.size}]" if type(self) is Buffer else type(self).__name__

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


class Node(Printable):
    """One scalar operation. Make nodes with the functions below, and compare them with `is`.

    Besides arithmetic, `op` is one of:

    - `const`: `attr` is the number.
    - `param`: operand number `attr` of a reducer.
    - `prefix`: in a `Scan`, its operands combined over the steps so far. `attr` says how.
    - `index`: the value of `index`.
    - `nonneg`: whether `index` is at least 0.
    - `random`: the uniform number that `args` pick: a seed, a stream and a position.
    - `load`: element `index + args[1]` of the buffer `attr`. `args[0]` is its mask: where
      that is false the element may not exist, and the value is arbitrary.
    """

    __slots__ = ("__weakref__", "args", "attr", "axes", "depth", "dtype", "index", "op")

    def __init__(
        self, op: str, dtype: str, args: tuple[Node, ...], attr: Any, index: Index
    ) -> None:
        self.op, self.dtype, self.args, self.attr, self.index = op, dtype, args, attr, index
        axes, depth = index.axes, 0
        for arg in args:
            axes, depth = axes | arg.axes, max(depth, arg.depth)
        self.axes: frozenset[Axis] = axes
        self.depth: int = 1 + depth

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply("sub", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply("div", self, other)

    def __lshift__(self, other: Node | int) -> Node:
        return apply("shl", self, other)

    def __rshift__(self, other: Node | int) -> Node:
        return apply("shr", self, other)

    def __xor__(self, other: Node | int) -> Node:
        return apply("xor", self, other)

    def __lt__(self, other: Node | float) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Node | float) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Node | float) -> Node:
        return _like(other, self) < self

    def __ge__(self, other: Node | float) -> Node:
        return _like(other, self) <= self

    def equals(self, other: Node | float) -> Node:
        return apply("eq", self, other)

    def __and__(self, other: Node | int) -> Node:
        if self is TRUE or other is FALSE:
            return _like(other, self)
        return self if other is TRUE or self is FALSE else apply("and", self, other)

    def __or__(self, other: Node | int) -> Node:
        if self is FALSE or other is TRUE:
            return _like(other, self)
        return self if other is FALSE or self is TRUE else apply("or", self, other)

    def __invert__(self) -> Node:
        if self is TRUE or self is FALSE:
            return const(self is FALSE, "bool")
        if self.op == "nonneg":
            return nonneg(self.index * -1 - 1)
        return self.args[0] if self.op == "not" else apply("not", self)


_NODES: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_NO_INDEX = Index()
COMPARISONS = {"lt", "le", "eq"}


def node(
    op: str, dtype: str, args: Sequence[Node] = (), attr: Any = None, index: Index = _NO_INDEX
) -> Node:
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, dtype, repr(attr) if op == "const" else attr, index, *map(id, args))
    return _NODES.get(key) or _NODES.setdefault(key, Node(op, dtype, tuple(args), attr, index))


def const(value: float, dtype: str) -> Node:
    if dtype in FLOAT8:  # ml_dtypes does not round as our casts do.
        return cast(const(value, "float32"), dtype)
    if not is_float(dtype):
        return node("const", dtype, attr=int(value))
    with np.errstate(over="ignore"):
        rounded = np.float64(value).astype(numpy_dtype(dtype))
    return node("const", dtype, attr=float(rounded))


TRUE, FALSE = const(True, "bool"), const(False, "bool")
NO_SHIFT = const(0, "int64")


def _like(value: Node | float, other: Node) -> Node:
    return value if isinstance(value, Node) else const(value, other.dtype)


def apply(op: str, first: Node, *rest: Node | float) -> Node:
    """An operation on operands of one dtype."""
    args = (first, *(_like(value, first) for value in rest))
    return node(op, "bool" if op in COMPARISONS else first.dtype, args)


def select(condition: Node, then: Node, otherwise: Node | float) -> Node:
    other = _like(otherwise, then)
    if condition is TRUE or then is other:
        return then
    return other if condition is FALSE else node("select", then.dtype, (condition, then, other))


def cast(value: Node, dtype: str) -> Node:
    return value if value.dtype == dtype else node("cast", dtype, (value,))


def bitcast(value: Node, dtype: str) -> Node:
    if value.op == "bitcast":
        value = value.args[0]
    return value if value.dtype == dtype else node("bitcast", dtype, (value,))


def isnan(value: Node) -> Node:
    return ~value.equals(value) if is_float(value.dtype) else FALSE


def index_value(index: Index) -> Node:
    return (
        const(index.constant, "int64") if index.is_constant else node("index", "int64", index=index)
    )


def nonneg(index: Index) -> Node:
    low, high = index.bounds
    if (holds := is_nonnegative(low)) or is_nonnegative(-high - 1):
        return const(holds, "bool")
    return node("nonneg", "bool", index=index)


def load(buffer: Buffer, offset: Index, mask: Node = TRUE, shift: Node = NO_SHIFT) -> Node:
    if mask is FALSE or buffer.size == 0:
        return const(0, buffer.dtype)
    return node("load", buffer.dtype, (mask, shift), buffer, offset)


def conjuncts(condition: Node) -> list[Node]:
    """The operands of a condition's `and`s, flattened."""
    parts, pending, seen = [], [condition], set()
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        if part.op == "and":
            pending += part.args
        elif part.op == "not" and part.args[0].op == "or":
            pending += [~arg for arg in part.args[0].args]
        elif part is not TRUE:
            parts.append(part)
    return parts


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Each node once, operands first. The operands of a node that is not entered are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(list(roots))]
    while pending:
        for current in pending[-1]:
            if current not in seen:
                seen.add(current)
                if enter(current) and current.args:
                    path.append(current)
                    pending.append(iter(current.args))
                    break
                order.append(current)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def with_args(old: Node, args: Sequence[Node]) -> Node:
    """The same operation on other operands, with known conditions folded."""
    if tuple(args) == old.args:
        return old
    match old.op:
        case "select":
            return select(*args)
        case "and":
            return args[0] & args[1]
        case "or":
            return args[0] | args[1]
        case "not":
            return ~args[0]
    return node(old.op, old.dtype, args, old.attr, old.index)


def rewrite(roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Rebuild bottom-up; the rule gets each old node and its rebuilt operands."""
    new: dict[Node, Node] = {}
    for old in walk(roots):
        new[old] = rule(old, [new[arg] for arg in old.args])
    return [new[root] for root in roots]


def replace(roots: Sequence[Node], changes: Mapping[Node, Node]) -> list[Node]:
    return rewrite(roots, lambda old, args: changes.get(old) or with_args(old, args))


def reindex(roots: Sequence[Node], mapping: Mapping[Axis, Index], mask: Node = TRUE) -> list[Node]:
    """Substitute indices for axes. They need only be in range where the mask holds."""

    def move(old: Node, args: list[Node]) -> Node:
        match old.op:
            case "load":
                return load(old.attr, old.index.substitute(mapping), mask & args[0], args[1])
            case "index":
                return index_value(old.index.substitute(mapping))
            case "nonneg":
                return nonneg(old.index.substitute(mapping))
        return with_args(old, args)

    return rewrite(roots, move)
