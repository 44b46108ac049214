"""Run-time extents in a TE graph: each symbol is one variable of TVM's.

Importing this lets TVM take a `Size` wherever it takes an expression. It becomes an int64.
"""

import functools
import operator
from typing import Any

from tvm import ir, tirx
from tvm.ir import _overload_prim_expr as overloads

from te_ops._symbolic import size as sizes
from te_ops._symbolic.size import Atom, FloorDiv, Size, Symbol

_SYMBOLS: dict[Any, Size] = {}
_OPERATIONS = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: sizes.minimum,
    tirx.Max: sizes.maximum,
}
#: These round towards zero, which is down unless an operand is negative.
_TRUNCATING = {tirx.Div: operator.floordiv, tirx.Mod: operator.mod}


def to_tir(size: int) -> Any:
    """An int64 expression. With Python's integers TVM would index in 32 bits."""
    if not isinstance(size, Size):
        return tirx.IntImm("int64", size)
    products = (
        functools.reduce(operator.mul, map(_atom_to_tir, monomial), to_tir(factor))
        for monomial, factor in size.terms
    )
    return functools.reduce(operator.add, products)


def _atom_to_tir(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return _variable(atom)
    kind = tirx.FloorDiv if isinstance(atom, FloorDiv) else tirx.Max
    return kind(to_tir(atom.left), to_tir(atom.right))


@functools.cache
def _variable(symbol: Symbol) -> Any:
    variable = tirx.Var(symbol.name, "int64")
    _SYMBOLS[variable] = sizes.symbol(*symbol)
    return variable


def size_of(expression: Any) -> int | None:
    """The value of an integer expression of constants and run-time extents, or else None."""
    kind = type(expression)
    if kind is tirx.IntImm:
        return expression.value
    if kind is ir.Var:
        return _SYMBOLS.get(expression)
    if kind is tirx.Cast and str(expression.ty) == "int64":
        return size_of(expression.value)
    if kind not in _OPERATIONS and kind not in _TRUNCATING:
        return None
    left, right = size_of(expression.a), size_of(expression.b)
    if left is None or right is None or str(expression.ty) != "int64":
        return None
    if kind in _TRUNCATING:
        return _TRUNCATING[kind](left, right) if left >= 0 and right > 0 else None
    return _OPERATIONS[kind](left, right)


def _accept_sizes() -> None:
    is_operand = overloads._is_scalar_operand
    overloads._is_scalar_operand = lambda value: type(value) is Size or is_operand(value)
    Size.__tvm_ffi_object__ = to_tir  # type: ignore[attr-defined]


_accept_sizes()
