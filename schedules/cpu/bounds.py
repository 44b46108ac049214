"""Checks each load and store of a fallback stage, which may trust indices that are data."""

from collections.abc import Iterable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

#: The fields of each statement that hold the expressions that it evaluates.
_EVALUATES = {
    tirx.BufferStore: ("value",),
    tirx.Bind: ("value",),
    tirx.Evaluate: ("value",),
    tirx.IfThenElse: ("condition",),
    tirx.While: ("condition",),
    tirx.For: ("min", "extent"),
}


def with_checked_accesses(body: Any) -> Any:
    return tvm_ffi.structural_map(body, (tuple(_EVALUATES), _checked))


def _checked(statement: Any) -> Any:
    conditions = [_safe(getattr(statement, field)) for field in _EVALUATES[type(statement)]]
    if isinstance(statement, tirx.BufferStore):
        conditions.append(_inside(statement.buffer, statement.indices))
    if (safe := _in_turn(conditions)) is None:
        return statement
    message = [ir.StringImm("an index is out of bounds")]
    check = tirx.AssertStmt(safe, ir.StringImm("IndexError"), message)
    if isinstance(statement, tirx.While):
        statement = tirx.While(statement.condition, _in_sequence(statement.body, check))
    return tirx.SeqStmt([check, statement])


def _in_sequence(first: Any, second: Any) -> Any:
    return tirx.SeqStmt([*(first.seq if isinstance(first, tirx.SeqStmt) else [first]), second])


def _safe(e: Any) -> Any:
    """Whether the loads that decide the value are in bounds; None if there is nothing to check."""
    if isinstance(e, ir.TensorLoad):
        return _inside(e.source, e.indices)
    if isinstance(e, tirx.Select):
        return _safe_choice(e.condition, e.true_value, e.false_value)
    if isinstance(e, tirx.And | tirx.Or):
        return _safe_choice(e.a, *((e.b, None) if isinstance(e, tirx.And) else (None, e.b)))
    if isinstance(e, tirx.Let):
        variable, inner = tirx.Var(e.var.name, e.var.ty), _safe(e.body)
        if inner is not None:
            inner = tvm_ffi.structural_map(inner, (ir.Var, lambda v: {e.var: variable}.get(v, v)))
        return _in_turn(
            [_safe(e.value), None if inner is None else tirx.Let(variable, e.value, inner)]
        )
    if isinstance(e, ir.Call):
        if e.op.name == "prim.if_then_else":
            return _safe_choice(*e.args)
        return None if e.op.name.endswith("address_of") else _in_turn(map(_safe, e.args))
    return _in_turn(_safe(getattr(e, part)) for part in ("a", "b", "value") if hasattr(e, part))


def _safe_choice(condition: Any, then: Any, otherwise: Any) -> Any:
    branches = _safe(then), _safe(otherwise)
    if all(branch is None for branch in branches):
        return _safe(condition)
    taken = tirx.if_then_else(condition, *(True if b is None else b for b in branches))
    return _in_turn([_safe(condition), taken])


def _inside(array: Any, indices: Any) -> Any:
    pairs = zip(indices, array.ty.shape, strict=True)
    inside = [tirx.all(i >= 0, i < n) for i, n in pairs if i.ty.dtype.lanes == 1]
    return _in_turn([*map(_safe, indices), tirx.all(*inside) if inside else None])


def _in_turn(conditions: Iterable[Any]) -> Any:
    """All of them. A later one may load what an earlier one checks, so it waits for that."""
    result = None
    for condition in reversed([c for c in conditions if c is not None]):
        result = condition if result is None else tirx.if_then_else(condition, result, False)
    return result
