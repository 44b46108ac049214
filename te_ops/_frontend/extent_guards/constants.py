"""Makes an expression of run-time extents act as the constant that it is for fixed extents.

It is told by its content, so it makes no difference how the op's code came by it: from `x.shape`,
from `k.dom.extent`, or by arithmetic. Whatever needs its value fixes the extents.
"""

import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import ir, te, tirx

from te_ops._frontend.extents import Extent, fix_within, fixed, is_run_time_constant, size_of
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
#: Where these meet an extent, a fixed one may give another answer.
_BY_FORMULA = "same_as", "is_"
_ATTRIBUTES = "value", "name"


def _of_the_constant(function: Method) -> Method:
    return lambda e: function(fixed(e)) if is_run_time_constant(e) else NotImplemented


def _fixing(value: Any, *_: Any) -> Any:
    """The stock method then answers, and the op is traced again with the extents as numbers."""
    if isinstance(value, te.Tensor):
        fix_within(value.shape, "the op prints a tensor's shape")
    elif is_run_time_constant(value):
        fix_within(value, "the op compares it by identity")
    return NotImplemented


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
    by_formula = [*itertools.product(_KINDS, _BY_FORMULA), (te.Tensor, "__repr__")]
    patched = [*itertools.product(_KINDS, (*_METHODS, *_ATTRIBUTES)), *by_formula]
    stock = {(kind, name): vars(kind).get(name) for kind, name in patched}
    for kind, name in by_formula:
        patch_method(kind, name, _fixing)
    for kind in _KINDS:
        for name, function in _METHODS.items():
            patch_method(kind, name, _of_the_constant(function))
        for name in _ATTRIBUTES:
            patch_attribute(kind, name, _of_the_constant(operator.attrgetter(name)))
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
