"""Recognises TE's combiners, so that the common ones get NumPy's meaning."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from te_ops._dtypes import SIGNED
from te_ops._ir import expr, reducer
from te_ops._ir.expr import Node
from te_ops._ir.reducer import Reducer
from te_ops._lower.reader import Reader, Unreadable, dtype_of
from te_ops._spec import is_float


def read_combiner(combiner: Any, reader: Reader) -> list[tuple[Reducer, list[int]]]:
    """The independent reducers in a combiner, each with the tuple positions that it covers."""
    left, right = reducer.operands([dtype_of(variable) for variable in combiner.lhs])
    reader.variables.update(zip([*combiner.lhs, *combiner.rhs], left + right, strict=True))
    results = [reader.value(result) for result in combiner.result]
    identity = [reader.value(value) for value in combiner.identity_element]

    simple = [_named(*parts) for parts in zip(results, identity, left, right, strict=True)]
    if all(simple):
        return [(found, [i]) for i, found in enumerate(simple) if found]
    # Only a serial loop takes a start that is not neutral exactly once.
    if all(map(_is_basic, results, left, right)):
        raise Unreadable("its combiner does not start from a neutral value")
    whole = _arg_extreme(results, left, right) or _custom(results, identity, left + right)
    return [(whole, list(range(len(results))))]


def _is_basic(result: Node, left: Node, right: Node) -> bool:
    return result.op in ("add", "mul", "max", "min") and set(result.args) == {left, right}


def _named(result: Node, identity: Node, left: Node, right: Node) -> Reducer | None:
    if not _is_basic(result, left, right):
        return None
    found = reducer.named(result.op, reducer.accumulator_dtype(result.dtype))
    return found if _is_identity(identity, found.identity[0].attr) else None


def _is_identity(identity: Node, true_identity: float) -> bool:
    """The lowest finite number counts as minus infinity, since TOPI starts a maximum there."""
    if identity.op != "const":
        return False
    if identity.attr == true_identity or not is_float(identity.dtype):
        return bool(identity.attr == true_identity)
    finite_limit = {"float16": 65504.0, "float64": 1.79e308}.get(identity.dtype, 3.38e38)
    return bool(
        abs(identity.attr) >= finite_limit and identity.attr * true_identity == float("inf")
    )


def _arg_extreme(results: list[Node], left: list[Node], right: list[Node]) -> Reducer | None:
    if len(results) != 2 or left[0].dtype not in SIGNED:
        return None
    (i, a), (j, b) = left, right
    for op, better in (("max", a > b), ("min", a < b)):
        for last, first_wins in ((False, i < j), (True, i > j)):
            position = expr.select(better | (a.equals(b) & first_wins), i, j)
            if results == [position, expr.select(better, a, b)]:
                dtype = reducer.accumulator_dtype(a.dtype)
                return reducer.arg_extreme(op, i.dtype, dtype, last=last)
    return None


def _custom(results: list[Node], identity: list[Node], params: list[Node]) -> Reducer:
    """The user's combiner, with its 16-bit values carried in float32.

    It never meets the identity: idle lanes would combine that with itself, which is 0/0 in
    Welford's update and inf − inf in an online softmax.
    """
    neutral = widen(identity)
    left, right = reducer.operands([value.dtype for value in neutral])
    narrowed = {p: expr.cast(wide, p.dtype) for p, wide in zip(params, left + right, strict=True)}
    combined = list(widen(expr.replace(results, narrowed)))
    for operand, other in ((left, right), (right, left)):
        is_neutral = functools.reduce(operator.and_, map(Node.equals, operand, neutral))
        combined = [expr.select(is_neutral, *pair) for pair in zip(other, combined, strict=True)]
    return Reducer("custom", neutral, tuple(combined))


def widen(values: Sequence[Node]) -> tuple[Node, ...]:
    return tuple(expr.cast(value, reducer.accumulator_dtype(value.dtype)) for value in values)
