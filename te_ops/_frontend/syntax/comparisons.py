"""Elementwise comparisons, and truth tests, which only a constant allows.

Python's containers find an item by testing the truth of `==`. That one test is allowed too, and
says whether the two are the same tensor.
"""

import functools
import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from tvm import te, tirx

from te_ops._errors import BadType, Error
from te_ops._frontend import scope
from te_ops._frontend.definition import star_hint
from te_ops._frontend.extents import fixed, holds, is_run_time_constant
from te_ops._frontend.syntax.operands import (
    FLOATS,
    Expr,
    Incomparable,
    cast,
    check_computable,
    elementwise,
    is_constant,
    is_number,
    is_real,
    known,
    not_traced,
    operand,
    operand_beside,
    resolved,
    rounded,
)
from te_ops._frontend.values import dtype_of, shape_of, working_dtype
from te_ops._spec import is_float, numpy_dtype
from te_ops._symbolic.size import Size, equal, fix

Relation = Callable[[Any, Any], Any]

_NODES: dict[Relation, Relation] = {
    operator.lt: tirx.LT,
    operator.le: tirx.LE,
    operator.gt: tirx.GT,
    operator.ge: tirx.GE,
    operator.eq: tirx.EQ,
    operator.ne: tirx.NE,
}
_MIRRORED: dict[Relation, Relation] = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}

#: For the last `==`: the id of its result, its instruction, and the answer for a container.
_lookup: ContextVar[tuple[int, object, bool] | None] = ContextVar("lookup", default=None)


def _compare(relation: Relation, left: Any, right: Any) -> Any:
    a, b = operand(left), operand_beside(right, left, (*FLOATS, "int64"))
    if b is None:
        if isinstance(right, list | tuple) and isinstance(a, te.Tensor):
            raise not_traced(right)
        return NotImplemented
    check_computable("a comparison", a, b)
    return elementwise(relation.__name__, functools.partial(_of_scalars, relation), a, b)


def _of_scalars(relation: Relation, a: Expr, b: Any) -> Expr:
    if is_constant(a) and is_constant(b):
        return cast(holds_between(relation, resolved(a), resolved(b)), "bool")
    if is_constant(a):
        return _of_scalars(_MIRRORED.get(relation, relation), b, a)
    if is_run_time_constant(b):
        a, b = _with_run_time_constant(a, b)
    if not is_real(a) and is_number(known(b)):
        return _with_bound(relation, a, known(b))
    if not is_real(a) and a.same_as(b):
        return cast(relation(0, 0), "bool")
    if is_number(b) or isinstance(b, tirx.IntImm):
        # The number takes the dtype of the floats, so that 0.1 finds itself among them.
        dtype = dtype_of(a) if math.isfinite(rounded(known(b), dtype_of(a))) else "float64"
        b = cast(known(b), dtype if math.isfinite(known(b)) else dtype_of(a))
    dtypes = {dtype_of(a), dtype_of(b)}
    if len(dtypes) > 1:
        dtypes = {working_dtype(dtype) if is_float(dtype) else dtype for dtype in dtypes}
    common = np.result_type(*map(numpy_dtype, dtypes)).name
    if is_float(common) and not (is_real(a) or is_real(b)):
        return _of_both_signs(relation, a, b)
    return _NODES[relation](cast(a, common), cast(b, common))


def holds_between(relation: Relation, a: Any, b: Any) -> bool:
    """Compare two Python values, of which either may be a `Size`."""
    if not all(isinstance(value, int | Size) for value in (a, b)):
        return bool(relation(fix(a), fix(b)))
    return relation(a, b) if relation in _MIRRORED else equal(a, b) == (relation is operator.eq)


def _with_run_time_constant(x: Expr, constant: Expr) -> tuple[Expr, Expr]:
    """The two in dtypes in which they compare as they do if the extents are fixed."""
    if is_real(x) == is_real(constant):
        return x, constant
    if is_real(constant):
        return cast(x, "float64"), cast(constant, "float64")
    size = resolved(constant)
    return x, cast(size, dtype_of(x)) if holds(dtype_of(x), size) else fixed(constant)


def _with_bound(relation: Relation, x: Expr, bound: float) -> Expr:
    """Compare an integer with any number, exactly and in its own dtype: `x < 2.5` is `x < 3`."""
    dtype = dtype_of(x)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= bound <= high or (relation not in _MIRRORED and bound != int(bound)):
        return cast(relation(low, bound), "bool")
    whole = math.ceil(bound) if relation in (operator.lt, operator.ge) else math.floor(bound)
    return _NODES[relation](x, cast(whole, dtype))


def _of_both_signs(relation: Relation, a: Expr, b: Expr) -> Expr:
    """Compare a uint64 with a signed integer, though no dtype holds both."""
    if dtype_of(a) == "uint64":
        return _of_both_signs(_MIRRORED.get(relation, relation), b, a)
    return tirx.Select(a < 0, cast(relation(-1, 0), "bool"), _NODES[relation](cast(a, "uint64"), b))


def _equality(relation: Relation, left: Any, right: Any) -> Any:
    if isinstance(right, str) and (hint := _attribute_hint(left)):
        raise BadType(f"a tensor cannot be compared with the string {right!r}{hint}")
    try:
        result = _compare(relation, left, right)
    except Error as error:
        result = Incomparable(error)
    if result is NotImplemented:
        return relation is operator.ne
    is_same = _identity(left, right) if relation is operator.eq else None
    _lookup.set(None if is_same is None else (id(result), scope.current_instruction(), is_same))
    return result


def _identity(a: Any, b: Any) -> bool | None:
    """Whether the two are identical; None where a search such as `i in (0, 3)` means values."""
    sizes = [math.prod(shape_of(value)) for value in (a, b) if isinstance(value, te.Tensor)]
    are_tensors = len(sizes) == 2
    if are_tensors and (a.op, a.value_index) == (b.op, b.value_index):
        return True
    if scope.may_be_an_if():
        return None
    # NumPy gives such a comparison no truth, so no code means one.
    has_many = any(size != 1 for size in sizes)
    are_axes = isinstance(a, tirx.IterVar) and isinstance(b, tirx.IterVar)
    return False if has_many or are_axes or (are_tensors and a.ndim + b.ndim) else None


def truth(value: Any) -> bool:
    match _lookup.get():
        case (result, made_at, is_same) if (
            result == id(value) and made_at == scope.current_instruction()
        ):
            return is_same
    if is_constant(constant := operand(value)):
        return bool(resolved(constant))
    choice = "topi.where" if isinstance(value, te.Tensor) else "te.if_then_else"
    raise BadType(
        "the value of a tensor, an element or an index is not known while tracing, so Python "
        f"cannot test it: write {choice} for `if`, `&`, `|` and `~` for `and`, `or`, `not` and "
        "`in`, and topi.maximum or te.max for `max`" + _attribute_hint(value)
    )


def _attribute_hint(value: Any) -> str:
    """The hint for a 0-d input that is tested as a Python value: it may be an attribute."""
    if not isinstance(value, te.Tensor):
        return ""
    scalars = scope.scalars.get() or {}
    names = [scalars[t.op] for t in (value, *value.op.input_tensors) if t.op in scalars]
    return f"; `{names[0]}` is a tensor: {star_hint(names[0])}" if names else ""


def contains(tensor: te.Tensor, item: Any) -> bool:
    raise BadType("`in` cannot search a tensor while tracing; write topi.any(x == value)")


COMPARISONS: dict[str, Relation] = {
    relation.__name__: functools.partial(_compare if relation in _MIRRORED else _equality, relation)
    for relation in _NODES
}
