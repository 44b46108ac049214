"""An element of a tensor, for formulas. Unlike TVM's operators, these fold and promote nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from te_ops._dtypes import FLOAT8, HALVES
from te_ops._frontend.lazy_tvm import tirx
from te_ops._frontend.values import const, dtype_of
from te_ops._spec import is_float, numpy_dtype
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
    #: These round an integer quotient towards zero.
    quotient, remainder = _binary("Div"), _binary("Mod")
    equals, differs = _binary("EQ"), _binary("NE")
    #: NaN passes through both.
    maximum, minimum = _binary("Max"), _binary("Min")

    def __invert__(self) -> Scalar:
        return Scalar((tirx.Not if self.dtype == "bool" else tirx.BitwiseNot)(self.expr))

    def __neg__(self) -> Scalar:
        return self * -1 if is_float(self.dtype) else 0 - self

    def __abs__(self) -> Scalar:
        return self.call("fabs") if is_float(self.dtype) else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("an element has no value while tracing; use `where`")

    def to(self, dtype: str) -> Scalar:
        """As in PyTorch, a 16-bit float is reached through float32, and a byte through int64."""
        if dtype == self.dtype:
            return self
        if self.dtype == "bool" and dtype == "float32":  # One instruction, where a cast has three.
            return where(self, number(1, dtype), 0)
        through = "int64" if (self.dtype, dtype) == ("float64", "uint8") else opmath(dtype)
        source = self if through == dtype else self.to(through)
        return Scalar(tirx.Cast(dtype, source.expr))

    def view(self, dtype: str) -> Scalar:
        """The same bits, as another dtype of their width."""
        return Scalar(tirx.call_intrin(dtype, "tirx.reinterpret", self.expr))

    def clamp(self, low: Any = None, high: Any = None) -> Scalar:
        x = self if low is None else self.maximum(low)
        return x if high is None else x.minimum(high)

    def times_plus(self, factor: Any, term: Any) -> Scalar:
        """A multiply-add, with one rounding where the processor has the instruction."""
        return self.call("fmuladd", factor, term) if is_float(self.dtype) else self * factor + term

    def is_nan(self) -> Scalar:
        return self.differs(self)

    def like(self, value: Any) -> Scalar:
        return value if isinstance(value, Scalar) else number(value, self.dtype)

    def call(self, function: str, *others: Any) -> Scalar:
        """One of the IR's functions of floats, such as "exp" or "pow"."""
        operands = (self.like(other).expr for other in others)
        return Scalar(tirx.call_pure_extern(self.dtype, function, self.expr, *operands))


def number(value: Any, dtype: str) -> Scalar:
    """A Python number or a run-time extent, cast as a tensor that held it would be."""
    if isinstance(value, Size):
        return Scalar(const(value, "int64")).to(dtype)
    if dtype in FLOAT8:
        return number(value, "float32").to(dtype)
    if dtype == "uint64":  # TVM's literals are int64s.
        return number(value, "int64").to(dtype)
    return Scalar(const(converted(value, dtype), dtype))


def converted(value: float, dtype: str) -> float:
    """A number as the dtype holds it: rounded, or truncated and wrapped."""
    if dtype == "bool":
        return bool(value)
    if not is_float(dtype):
        return int(np.uint64(int(value) % 2**64).astype(dtype))
    with np.errstate(over="ignore"):
        return float(np.asarray(value).astype(opmath(dtype)).astype(numpy_dtype(dtype)))


def where(condition: Scalar, then: Any, otherwise: Any) -> Scalar:
    """Only the branch that is taken must be in bounds. One of them may be a Python number."""
    model = then if isinstance(then, Scalar) else otherwise
    return Scalar(tirx.Select(condition.expr, model.like(then).expr, model.like(otherwise).expr))


def opmath(dtype: str) -> str:
    """The dtype in which PyTorch computes with values of this one."""
    return "float32" if dtype in HALVES else dtype
