"""Reducers: the functions with which a reduction combines values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from te_ops._dtypes import HALVES
from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.printable import Printable
from te_ops._spec import is_float


@dataclass(frozen=True, repr=False)
class Reducer(Printable):
    """A commutative, associative function of two tuples. `kind` is `custom` if it has no name."""

    kind: str
    identity: tuple[Node, ...]
    results: tuple[Node, ...]

    @property
    def dtypes(self) -> list[str]:
        return [value.dtype for value in self.identity]

    def combine(self, left: Sequence[Node], right: Sequence[Node]) -> list[Node]:
        first, second = operands(self.dtypes)
        return expr.replace(self.results, dict(zip(first + second, [*left, *right], strict=True)))

    def combine_all(self, terms: Sequence[Sequence[Node]]) -> Sequence[Node]:
        """Combine as a balanced tree, which keeps the chains of dependent operations short."""
        while len(terms) > 1:
            terms = [*terms[2:], self.combine(terms[0], terms[1])]
        return terms[0]


def operands(dtypes: Sequence[str]) -> tuple[list[Node], list[Node]]:
    """The placeholders that a reducer's results are written in."""
    params = [expr.node("param", dtype, attr=i) for i, dtype in enumerate([*dtypes, *dtypes])]
    return params[: len(dtypes)], params[len(dtypes) :]


def accumulator_dtype(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def extreme(dtype: str, *, largest: bool) -> Node:
    if is_float(dtype):
        return expr.const(math.inf if largest else -math.inf, dtype)
    if dtype == "bool":
        return expr.const(largest, dtype)
    return expr.const(np.iinfo(dtype).max if largest else np.iinfo(dtype).min, dtype)


def named(op: str, dtype: str) -> Reducer:
    """The reducer of `add`, `mul`, `max` or `min`."""
    if op in ("add", "mul"):
        identity = expr.const(op == "mul", dtype)
    else:
        identity = extreme(dtype, largest=op == "min")
    (left,), (right,) = operands([dtype])
    return Reducer(op, (identity,), (expr.apply(op, left, right),))


def arg_extreme(op: str, index_dtype: str, dtype: str, *, last: bool) -> Reducer:
    """NumPy's argmax or argmin over (position, value): a NaN beats every number."""
    (i, a), (j, b) = operands([index_dtype, dtype])
    better = (a > b if op == "max" else a < b) | (expr.isnan(a) & ~expr.isnan(b))
    tied = a.equals(b) | (expr.isnan(a) & expr.isnan(b))
    keep = better | (tied & (i > j if last else i < j))
    identity = (extreme(index_dtype, largest=not last), extreme(dtype, largest=op == "min"))
    return Reducer(f"arg{op}", identity, (expr.select(keep, i, j), expr.select(keep, a, b)))
