"""Adds bounds checks to a fallback stage, whose indices may come from its data."""

from collections.abc import Iterable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

#: The fields of each statement that hold the expressions that it evaluates.
_EVALUATES = {
    tirx.BufferStore: ("value",),
    tirx.Bind: ("value",),
    tirx.AssertStmt: ("condition",),
    tirx.Evaluate: ("value",),
    tirx.IfThenElse: ("condition",),
    tirx.While: ("condition",),
    tirx.For: ("min", "extent"),
}


def with_checked_stores(body: Any) -> Any:
    """Check each store along each axis. This must run before the arrays are flattened."""

    def checked(store: Any) -> Any:
        pairs = zip(store.indices, store.buffer.ty.shape, strict=True)
        inside = [tirx.all(i >= 0, i < n) for i, n in pairs if i.ty.dtype.lanes == 1]
        return tirx.SeqStmt([_assertion(tirx.all(*inside)), store]) if inside else store

    return tvm_ffi.structural_map(body, (tirx.BufferStore, checked))


def with_checked_loads(body: Any) -> Any:
    """Check each load. This runs after TVM's simplifier, which would take minutes over it."""
    return tvm_ffi.structural_map(body, (tuple(_EVALUATES), _checked))


def _assertion(condition: Any) -> Any:
    message = [ir.StringImm("an index is out of bounds")]
    return tirx.AssertStmt(condition, ir.StringImm("IndexError"), message)


def _checked(statement: Any) -> Any:
    seen: set[int] = set()
    parts = [getattr(statement, field) for field in _EVALUATES[type(statement)]]
    conditions = [_safe(part, seen) for part in (*getattr(statement, "indices", ()), *parts)]
    if (safe := _short_circuit_and(conditions)) is None:
        return statement
    check = _assertion(safe)
    if isinstance(statement, tirx.While):
        statement = tirx.While(statement.condition, _in_sequence(statement.body, check))
    return tirx.SeqStmt([check, statement])


def _in_sequence(first: Any, second: Any) -> Any:
    return tirx.SeqStmt([*(first.seq if isinstance(first, tirx.SeqStmt) else [first]), second])


def _safe(e: Any, seen: set[int]) -> Any:
    """Whether the loads that decide the value are in bounds; None if there is nothing to check.

    `seen` holds what is checked by now.
    """
    if isinstance(e, ir.TensorLoad):
        return _inside(e.source, e.indices, seen)
    if isinstance(e, tirx.Select):
        return _safe_choice(e.condition, e.true_value, e.false_value, seen)
    if isinstance(e, tirx.And):
        return _safe_choice(e.a, e.b, None, seen)
    if isinstance(e, tirx.Or):
        return _safe_choice(e.a, None, e.b, seen)
    if isinstance(e, tirx.Let):
        body = tvm_ffi.structural_map(
            e.body, (ir.Var, lambda v: e.value if v.same_as(e.var) else v)
        )
        return _short_circuit_and([_safe(e.value, seen), _safe(body, seen)])
    if isinstance(e, ir.Call) and e.op.name == "prim.if_then_else":
        return _safe_choice(e.args[0], e.args[1], e.args[2], seen)
    if isinstance(e, ir.Call):
        operands = [] if e.op.name.endswith("address_of") else list(e.args)
    else:
        operands = [getattr(e, part) for part in ("a", "b", "value") if hasattr(e, part)]
    return _short_circuit_and([_safe(operand, seen) for operand in operands])


def _safe_choice(condition: Any, then: Any, otherwise: Any, seen: set[int]) -> Any:
    first = _safe(condition, seen)
    branches = _safe(then, set(seen)), _safe(otherwise, set(seen))
    if all(branch is None for branch in branches):
        return first
    taken = tirx.if_then_else(condition, *(True if b is None else b for b in branches))
    return _short_circuit_and([first, taken])


def _inside(array: Any, indices: Any, seen: set[int]) -> Any:
    conditions = []
    for i, n in zip(indices, array.ty.shape, strict=True):
        if i.ty.dtype.lanes == 1 and (key := tvm_ffi.structural_hash([i, n])) not in seen:
            seen.add(key)
            conditions += [_safe(i, seen), tirx.all(i >= 0, i < n)]
    return _short_circuit_and(conditions)


def _short_circuit_and(conditions: Iterable[Any]) -> Any:
    """All of the conditions, in order: a later one may load what an earlier one checks."""
    result = None
    for condition in reversed([c for c in conditions if c is not None]):
        result = condition if result is None else tirx.if_then_else(condition, result, False)
    return result
