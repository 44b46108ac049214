"""Makes an expression of run-time extents act as the constant that it is for fixed extents.

It is told by its content, so it makes no difference how the op's code came by it: from `x.shape`,
from `k.dom.extent`, or by arithmetic. Whatever needs its value fixes the extents.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

from te_ops._frontend.extents import Extent, fixed, is_run_time_constant, size_of
from te_ops._frontend.scope import is_called_by_op
from te_ops._frontend.syntax.install import Method, patch_attribute, patch_method

_OPERATORS = tirx.expr.BinaryOpExpr, tirx.expr.CmpExpr, tirx.expr.LogicalExpr, tirx.BitwiseNot
_KINDS = Extent, ir.Var, ir.Call, tirx.Cast, tirx.Select, *_OPERATORS
_METHODS: dict[str, Method] = {
    "__int__": int,
    "__index__": int,
    "__float__": lambda constant: float(constant.value),
    "__hash__": hash,
    "__str__": str,
    "__repr__": repr,
}


def _of_the_constant(function: Method) -> Method:
    return lambda e: function(fixed(e)) if is_run_time_constant(e) else NotImplemented


class _ConstantType(type(tirx.IntImm)):  # type: ignore[misc]
    """The metaclass of TVM's constants, which gives us a say in `isinstance`."""

    def __instancecheck__(cls, value: Any) -> bool:
        if cls in type(value).__mro__:
            return True
        if not (is_called_by_op() and is_run_time_constant(value)):
            return False
        # An integer needs no fixing to pass for an `IntImm`.
        return cls is (tirx.IntImm if size_of(value) is not None else type(fixed(value)))


@contextmanager
def acting_as_constants() -> Iterator[None]:
    """The patches slow every hash of an expression, so they last only while an op's code runs."""
    stock_type = type(tirx.IntImm)
    if stock_type is _ConstantType:  # One op is calling another.
        yield
        return
    stock = {(k, name): vars(k).get(name) for k in _KINDS for name in (*_METHODS, "value")}
    for kind in _KINDS:
        for name, function in _METHODS.items():
            patch_method(kind, name, _of_the_constant(function))
        patch_attribute(kind, "value", _of_the_constant(operator.attrgetter("value")))
    tirx.IntImm.__class__ = tirx.FloatImm.__class__ = _ConstantType
    try:
        yield
    finally:
        tirx.IntImm.__class__ = tirx.FloatImm.__class__ = stock_type
        for (kind, name), own in stock.items():
            if own is None:
                delattr(kind, name)
            else:
                setattr(kind, name, own)
