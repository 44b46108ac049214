"""An element of a tensor, for formulas. Unlike TVM's operators, these fold and promote nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from te_ops._dtypes import HALVES
from te_ops._frontend.lazy_tvm import tirx
from te_ops._frontend.values import const, dtype_of
from te_ops._spec import is_float
from te_ops._symbolic.size import Size


def _binary(name: str, *, reflected: bool = False) -> Callable[[Scalar, Any], Scalar]:
    def method(self: Scalar, other: Any) -> Scalar:
        operands = self.expr, self.like(other).expr
        return Scalar(getattr(tirx, name)(*(operands[::-1] if reflected else operands)))

    return method


def _bitwise(on_booleans: str, on_integers: str) -> Callable[[Scalar, Any], Scalar]:
    def method(self: Scalar, other: Any) -> Scalar:
        return _binary(on_booleans if self.dtype == "bool" else on_integers)(self, other)

    return method


class Scalar:
    """Both operands of an operator have one dtype. A Python number takes the other's."""

    __slots__ = ("dtype", "expr")

    def __init__(self, expr: Any) -> None:
        self.expr = expr.asobject() if hasattr(expr, "asobject") else expr
        self.dtype = dtype_of(self.expr)

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __floordiv__, __mod__ = _binary("FloorDiv"), _binary("FloorMod")
    __lshift__, __rshift__ = _binary("LShift"), _binary("RShift")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("LT", "LE", "GT", "GE"))
    __and__, __or__ = _bitwise("And", "BitwiseAnd"), _bitwise("Or", "BitwiseOr")
    __xor__ = _bitwise("NE", "BitwiseXor")
    equals, differs = _binary("EQ"), _binary("NE")
    #: NaN passes through both.
    maximum, minimum = _binary("Max"), _binary("Min")

    def __invert__(self) -> Scalar:
        return Scalar((tirx.Not if self.dtype == "bool" else tirx.BitwiseNot)(self.expr))

    def __neg__(self) -> Scalar:
        return self * -1 if is_float(self.dtype) else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("an element has no value while tracing; use `where`")

    def to(self, dtype: str) -> Scalar:
        return self if dtype == self.dtype else Scalar(tirx.Cast(dtype, self.expr))

    def like(self, value: Any) -> Scalar:
        return value if isinstance(value, Scalar) else number(value, self.dtype)

    def call(self, function: str, *others: Any) -> Scalar:
        """One of the IR's functions of floats, such as "exp" or "pow"."""
        operands = (self.like(other).expr for other in others)
        return Scalar(tirx.call_pure_extern(self.dtype, function, self.expr, *operands))


def number(value: Any, dtype: str) -> Scalar:
    """A Python number or a run-time extent, cast as a tensor that held it would be."""
    if isinstance(value, Size) or type(value) is int:
        own = "int64" if isinstance(value, Size) or value < 2**63 else "uint64"
        is_plain = type(value) is int and 0 <= value < 128 and dtype != "bool"
    else:
        own, is_plain = "bool" if type(value) is bool else "float64", False
    if is_plain or (type(value) is float and dtype == "float32" and abs(value) < 1e38):
        return Scalar(const(value, dtype))
    return Scalar(const(value, own)).to(dtype)


def where(condition: Scalar, then: Any, otherwise: Any) -> Scalar:
    """Only the branch that is taken must be in bounds. One of them may be a Python number."""
    model = then if isinstance(then, Scalar) else otherwise
    return Scalar(tirx.Select(condition.expr, model.like(then).expr, model.like(otherwise).expr))


def opmath(dtype: str) -> str:
    """The dtype in which PyTorch computes with values of this one."""
    return "float32" if dtype in HALVES else dtype
