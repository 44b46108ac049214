"""Importing this patches the operators, methods and properties of TVM's classes."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from tvm import ir, te, tirx

from te_ops._frontend.scope import is_called_by_op
from te_ops._frontend.syntax import arithmetic, comparisons, indexing, methods, properties
from te_ops._frontend.syntax.operands import Incomparable, is_operand

Method = Callable[..., Any]


def patch_method(kind: type, name: str, ours: Method, missing: Method | None = None) -> None:
    """Use `ours` in an op's code. `missing` does what Python does if there is no stock method."""

    def refuse(value: Any, *_: Any) -> Any:
        raise TypeError(f"{type(value).__name__!r} object does not support {name}")

    # Not getattr, which would find `type.__or__` for a class that has no `|`.
    stock = next((vars(k)[name] for k in kind.__mro__ if name in vars(k)), missing or refuse)

    def method(value: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # An expression may also be a buffer, a tuple or a value of Relax.
        if is_called_by_op() and is_operand(value):
            result = ours(value, *arguments, **keywords)
            if result is not NotImplemented:
                return result
        return stock(value, *arguments, **keywords)

    setattr(kind, name, method)


def patch_attribute(kind: type, name: str, ours: Method) -> None:
    stock = inspect.getattr_static(kind, name, None)

    def get(value: Any) -> Any:
        if is_called_by_op() and is_operand(value):
            result = ours(value)
            if result is not NotImplemented:
                return result
        if stock is None:
            raise AttributeError(f"{type(value).__name__!r} object has no attribute {name!r}")
        return stock.__get__(value)

    setattr(kind, name, property(get, doc=stock and stock.__doc__))


def _declined(*_: Any) -> Any:
    return NotImplemented


def _reflected(function: Method) -> Method:
    return lambda right, left: function(left, right)


def _subscripts_forever(value: Any) -> Any:
    return map(value.__getitem__, range(sys.maxsize))


def _as_numpy_does(_: Any, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    return function._implementation(*arguments, **keywords)


_function: Method
for _kind in (te.Tensor, te.TensorSlice, ir.expr.ExprWithOp, tirx.IterVar, Incomparable):
    for _name, _function in arithmetic.BINARY.items():
        patch_method(_kind, f"__{_name}__", _function, _declined)
        patch_method(_kind, f"__r{_name}__", _reflected(_function), _declined)
    for _name, _function in arithmetic.UNARY.items():
        patch_method(_kind, f"__{_name}__", _function)
    for _name, _function in comparisons.COMPARISONS.items():
        patch_method(_kind, f"__{_name}__", _function)
    patch_method(_kind, "__bool__", comparisons.truth)
    patch_method(_kind, "astype", methods.astype)

# It overrides these two.
for _name in ("eq", "ne"):
    patch_method(tirx.IntImm, f"__{_name}__", comparisons.COMPARISONS[_name])
patch_method(tirx.IntImm, "__index__", int)

for _kind in (te.Tensor, te.TensorSlice, ir.expr.ExprWithOp, ir.Var, tirx.IterVar):
    patch_attribute(_kind, "dtype", properties.dtype)
for _kind in (te.Tensor, te.TensorSlice, ir.expr.ExprWithOp):
    patch_attribute(_kind, "view", methods.view.__get__)

patch_method(te.Tensor, "__getitem__", indexing.subscript)
patch_method(te.TensorSlice, "__getitem__", indexing.further_subscript)
patch_method(te.Tensor, "__call__", indexing.element)
patch_method(te.Tensor, "__len__", indexing.length)
patch_method(te.Tensor, "__iter__", indexing.rows, _subscripts_forever)
patch_method(te.TensorSlice, "__iter__", indexing.further_rows, _subscripts_forever)
patch_method(te.Tensor, "__contains__", comparisons.contains, lambda x, item: item in iter(x))

patch_attribute(te.Tensor, "shape", properties.shape)
patch_attribute(te.Tensor, "size", properties.size)
patch_attribute(te.Tensor, "T", methods.transpose)
for _name, _function in methods.METHODS.items():
    patch_attribute(te.Tensor, _name, _function.__get__)

# NumPy leaves `np.float32(2) * x` to the tensor, and does not take it for a sequence.
patch_attribute(te.Tensor, "__array_priority__", lambda _: 1000)
patch_attribute(te.Tensor, "__array__", methods.as_object.__get__)
patch_method(te.Tensor, "__array_function__", methods.numpy_function, _as_numpy_does)
