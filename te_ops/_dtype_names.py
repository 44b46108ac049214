"""Makes the `dtype` of a tensor or an expression a string, while an op's function runs.

It was one in older TVM, so code written for that calls `.lower()` on it and looks it up in tables.
Today a tensor has a `PrimType` there, which no table of strings holds, and an expression has none.
"""

import sys
from collections.abc import Callable
from typing import Any

from tvm import ir, te, tirx

from te_ops import _scope


class DtypeName(str):
    """A string that still has all that a `PrimType` has."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a dtype has no attribute {name!r}")
        return getattr(ir.PrimType(str(self)), name)


def _name_dtype(kind: Any, type_of: Callable[[Any], Any]) -> None:
    original = getattr(kind, "dtype", None)

    def dtype(value: Any) -> Any:
        in_op = _scope.is_tracing() and _scope.package_of(sys._getframe(1)) not in _UP_TO_DATE
        if in_op and isinstance(found := type_of(value), ir.PrimType):
            return DtypeName(found)
        if original is None:
            raise AttributeError(f"{type(value).__name__!r} object has no attribute 'dtype'")
        return original.__get__(value)

    kind.dtype = property(dtype, doc=original and original.__doc__)


_UP_TO_DATE = ("tvm", "tvm_ffi", "te_ops")

_name_dtype(te.Tensor, te.Tensor.expr_ty)
_name_dtype(te.TensorSlice, te.TensorSlice.expr_ty)
_name_dtype(tirx.IterVar, lambda axis: axis.var.ty)
_name_dtype(ir.Var, lambda variable: variable.ty)
_name_dtype(ir.expr.ExprWithOp, lambda expression: expression.ty)
