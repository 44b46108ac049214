"""Run-time extents in a TE graph: each symbol is one variable of TVM's.

Importing this lets TVM take a `Size` wherever it takes an expression. It becomes an int64.
"""

import functools
import operator
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, sym, tirx
from tvm.ir import _overload_prim_expr as overloads

from te_ops._dtypes import FLOAT8
from te_ops._errors import BadType
from te_ops._frontend import markers
from te_ops._spec import is_float
from te_ops._symbolic import size as sizes
from te_ops._symbolic.size import Atom, FloorDiv, Size, Symbol

_SYMBOLS: dict[Any, Size] = {}
_IDENTITY = tvm_ffi.convert(lambda value: value)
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
_FOLDED_CALLS = ("floor", "ceil", "trunc", "round", "nearbyint", "fabs", "isnan", "if_then_else")


class Extent(ir.expr.ExprWithOp):
    """A symbol's variable as an op's code gets it, which `isinstance` does not take for a `Var`."""


def disguised(extent: Any) -> Any:
    if type(extent) is not ir.Var or extent not in _SYMBOLS:
        return extent
    result = Extent.__new__(Extent)
    result.__init_handle_by_constructor__(_IDENTITY, extent)
    return result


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
    if kind in (ir.Var, Extent):
        return _SYMBOLS.get(expression)
    if kind is tirx.Cast and str(expression.ty) in ("int32", "int64"):
        size = size_of(expression.value)
        return size if size is not None and holds(str(expression.ty), size) else None
    if kind not in _OPERATIONS and kind not in _TRUNCATING:
        return None
    left, right = size_of(expression.a), size_of(expression.b)
    if left is None or right is None or str(expression.ty) != "int64":
        return None
    if kind in _TRUNCATING:
        return _TRUNCATING[kind](left, right) if left >= 0 and right > 0 else None
    return _OPERATIONS[kind](left, right)


def holds(dtype: str, size: int) -> bool:
    """Whether TVM takes the integer as a constant of the dtype: proved, or else assumed."""
    if dtype in ("int64", "bfloat16", "float32", "float64", *FLOAT8):
        return True
    if dtype == "uint64":
        return size >= 0
    limits = {"float16": (-65504, 65504), "bool": (0, 1)}
    low, high = limits.get(dtype) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= size <= high


def are_open() -> bool:
    """Whether the compile under way has run-time extents."""
    oracle = sizes.ORACLE.get(None)
    return oracle is not None and bool(oracle.values)


def is_run_time_constant(value: Any) -> bool:
    """Whether it is an expression that TVM would fold to a constant if the extents were fixed."""
    return are_open() and bool(_variables(value))


def holds_an_extent(value: Any) -> bool:
    """Whether it is an open extent of any trace, or a shape that has one."""
    items = value if issubclass(type(value), tuple) else [value]
    return any(issubclass(type(item), tvm_ffi.Object) and _variables(item) for item in items)


def _variables(root: Any) -> list[Any]:
    """Those of the extents in an expression. There are none if it depends on anything else."""
    found, stack = [], [root]
    while stack:
        e = stack.pop()
        kind = type(e)
        if kind in (ir.Var, Extent) and e in _SYMBOLS:
            found.append(e)
        elif issubclass(kind, (tirx.expr.BinaryOpExpr, tirx.expr.CmpExpr, tirx.And, tirx.Or)):
            stack += [e.a, e.b]
        elif kind in (tirx.Not, tirx.BitwiseNot, tirx.Cast):
            stack.append(e.value if kind is tirx.Cast else e.a)
        elif kind is tirx.Select:
            stack += [e.condition, e.true_value, e.false_value]
        elif is_root(e):
            stack.append(e.args[1])
        elif _called(e) in _FOLDED_CALLS:
            stack.extend(e.args)
        elif kind not in (tirx.IntImm, tirx.FloatImm):
            return []
    return found


def _called(e: Any) -> str:
    return getattr(e.op, "name", "").partition(".")[2] if type(e) is ir.Call else ""


def is_root(e: Any) -> bool:
    """Whether it is a run-time extent's `** 0.5` or `** -0.5`."""
    return _called(e) == markers.ROOT_OF_EXTENT


def fixed(constant: Any, reason: str | None = None) -> Any:
    """A run-time constant as an `IntImm` or a `FloatImm`. This fixes its extents."""

    def as_python_does(call: Any) -> Any:
        if not is_root(call):
            return call
        return tirx.const(fixed(call.args[1], reason).value ** call.args[2].value, "float64")

    constant = tvm_ffi.structural_map(constant, (ir.Call, as_python_does))
    analyzer = sym.Analyzer()
    for variable in set(_variables(constant)):
        analyzer.bind(variable, to_tir(sizes.fix(_SYMBOLS[variable], reason)))
    folded = analyzer.simplify(constant)
    if type(folded) not in (tirx.IntImm, tirx.FloatImm):
        raise BadType(f"{constant} is not a constant that is known while tracing")
    return folded


def fix_within(root: Any, reason: str) -> None:
    """Fix every extent that occurs in expressions or statements."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (ir.Var, found.append))
    for variable in found:
        sizes.fix(_SYMBOLS.get(variable, 0), reason)


def unrounded(e: Any) -> Any:
    """What a cast of `e` starts from.

    A constant of TVM's keeps all its digits until it is used, whatever its dtype, and so must one
    of run-time extents: `1 / n` is a float32, and yet exact beside a float64.
    """
    kind = type(e)
    if kind not in (tirx.Cast, tirx.Min, tirx.Max) or not is_run_time_constant(e):
        return e
    if not is_float(str(e.ty)):
        return e
    if kind is tirx.Cast:
        return unrounded(e.value)
    return kind(e.a.astype("float64"), e.b.astype("float64"))


def _accept_sizes() -> None:
    is_operand = overloads._is_scalar_operand
    overloads._is_scalar_operand = lambda value: type(value) is Size or is_operand(value)
    Size.__tvm_ffi_object__ = to_tir  # type: ignore[attr-defined]


_accept_sizes()
