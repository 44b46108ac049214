"""What may be an operand, and how operands broadcast.

An operand is a tensor, a scalar expression, or a Python number, which has no dtype of its own.
"""

import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from tvm import ir, te, tirx
from tvm.runtime import ObjectConvertible

from te_ops._dtypes import FLOAT8
from te_ops._errors import BadType, BadValue, Error
from te_ops._frontend.counts import Count, uncounted
from te_ops._frontend.extents import fixed, is_run_time_constant, size_of, to_tir
from te_ops._frontend.values import (
    broadcast_load,
    broadcast_shapes,
    const,
    dtype_of,
    refuse_float8,
    shape_of,
)
from te_ops._spec import ITEMSIZE, is_float, numpy_dtype
from te_ops._symbolic.size import Size

Expr = Any

FLOATS = tuple(filter(is_float, ITEMSIZE))


class Incomparable(ObjectConvertible):
    """The result of an `==` that failed. Any use raises, but a list's search can pass over it."""

    def __init__(self, error: Error) -> None:
        self.error = error

    def asobject(self) -> Expr:
        raise self.error

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else self.error


def is_operand(value: Any) -> bool:
    """Whether one of TVM's values is numeric, and not a buffer, a tuple or a value of Relax."""
    return not isinstance(value, ir.expr.ExprWithOp) or ir.is_prim_expr(value)


def is_scalar(value: Any) -> bool:
    """Whether it is an element or an expression, such as `x[0]`."""
    return isinstance(value, te.TensorSlice | Incomparable) or ir.is_prim_expr(value)


def operand(value: Any) -> Any:
    """The value as a tensor, a scalar expression or a number; None if it is none of these."""
    if isinstance(value, te.Tensor) or ir.is_prim_expr(value):
        return value
    if isinstance(value, tirx.IterVar):
        return value.var
    if isinstance(value, te.TensorSlice) and len(value.indices) < value.tensor.ndim:
        raise BadValue(
            f"`{value.tensor.name}` has {value.tensor.ndim} axes, and inside te.compute each "
            f"needs an index, got {len(value.indices)}"
        )
    if isinstance(value, ObjectConvertible):
        return operand(value.asobject())
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, int):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if hasattr(value, "__dlpack__"):
        raise not_traced(value)
    return None


def not_traced(value: Any) -> BadType:
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return BadType(f"a {kind} cannot meet a tensor while tracing; make it an input of the op")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def known(value: Any) -> Any:
    """A constant as a Python number. Any other operand stays as it is."""
    return value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else value


def is_constant(value: Any) -> bool:
    """Whether it is a number or a constant, or would be one if the extents were fixed."""
    return is_number(known(value)) or is_run_time_constant(value)


def resolved(value: Any) -> Any:
    """As `known`, but an integer of run-time extents is a `Size`, and any other is fixed."""
    if not is_run_time_constant(value):
        return known(uncounted(value))
    return known(fixed(value)) if (size := size_of(value)) is None else size


def operand_beside(value: Any, other: Any, dtypes: Collection[str]) -> Any:
    """As `operand`, but a count stays open beside `dtypes`, where an int acts as an int64."""
    is_open = type(value) is Count and not is_number(other) and dtype_of(other) in dtypes
    return to_tir(uncounted(value)) if is_open else operand(value)


def is_real(value: Any) -> bool:
    return isinstance(value, float) if is_number(value) else is_float(dtype_of(value))


def check_computable(what: str, *operands: Any) -> None:
    refuse_float8(what, *(dtype_of(value) for value in operands if not is_number(value)))


def rounded(number: float, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.float64(number).astype(numpy_dtype(dtype)))


def cast(value: Any, dtype: str) -> Expr:
    """A scalar expression or a number as an expression of the dtype. An integer must fit."""
    if isinstance(value, Size):
        return const(value, dtype)
    if not is_number(value):
        return value.astype(dtype)
    if dtype in FLOAT8:
        return const(value, dtype)
    if is_float(dtype):
        return tirx.const(rounded(value, dtype), dtype)
    if dtype != "bool" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise BadValue(f"{value} is out of {dtype}'s range; widen the tensor with astype")
    return tirx.const(int(value), dtype)


def call(function: str, *arguments: Expr) -> Expr:
    """A call of the intrinsic `tirx.<function>`. Register one that TVM lacks in `intrinsics.py`.

    `call_pure_extern` is no substitute: stock TVM passes a float32 to libm's function of a double.
    """
    return ir.Call(f"tirx.{function}", arguments, ret_ty=arguments[0].ty)


def extents(shape: Sequence[int]) -> list[Expr]:
    return [*map(to_tir, shape)]


def elementwise(name: str, function: Callable[..., Expr], *operands: Any) -> Any:
    """A function of scalars, over the broadcast of those operands that are tensors."""
    shapes = [shape_of(value) for value in operands if isinstance(value, te.Tensor)]
    if not shapes:
        return function(*operands)
    shape = broadcast_shapes(*shapes)

    def at(value: Any, point: Sequence[Expr]) -> Any:
        return broadcast_load(value, point, shape) if isinstance(value, te.Tensor) else value

    return te.compute(extents(shape), lambda *i: function(*(at(v, i) for v in operands)), name)
