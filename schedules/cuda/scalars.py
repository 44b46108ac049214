"""Scalar operations in CUDA C++, with the meaning that they have on the CPU."""

import math
from typing import Any

import numpy as np
from tvm import tirx

from te_ops._dtypes import HALVES, UNSIGNED
from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._spec import ITEMSIZE, is_float
from te_ops.schedules import builder, philox, vector_math
from te_ops.schedules.arithmetic import Arithmetic, is_small_exponent

_ON_BOOLS = {"and": tirx.And, "or": tirx.Or, "xor": tirx.NE, "not": tirx.Not}
_WRAPPING = ("add", "sub", "mul")
# As intrinsics these are rounded correctly and never fused, whatever the compiler's flags.
_ROUNDED = ("add", "sub", "mul", "div", "sqrt")
_EXTREMES = {"max": "maximum", "min": "minimum"}
_FROM_BITS = {"float32": "__uint_as_float", "float64": "__longlong_as_double"}
_TO_BITS = {"float32": "__float_as_uint", "float64": "__double_as_longlong"}
_BITS = {"float32": "uint32", "float64": "int64"}
# A 16-bit float is held as its bits. Of an int128 only the low half is ever used.
_HELD_AS = {"float16": "uint16", "bfloat16": "uint16", "int128": "uint64"}


class CudaArithmetic(Arithmetic):
    """Leaves to CUDA what it does well: exp, log, maxima, and rounding to bfloat16."""

    def operation(self, node: Node, dtype: str, args: list[Node]) -> Node:
        if node.op == "sigmoid":
            return expr.const(1, dtype) / (expr.apply("exp", args[0] * -1) + 1)
        if node.op == "random":
            return philox.uniform(*args)
        if node.op == "pow" and is_small_exponent(args[1]):
            return super().operation(node, dtype, args)
        wraps = node.op in _WRAPPING and dtype != "bool"
        is_extreme = node.op in _EXTREMES and dtype == "float32"
        if wraps or is_extreme or node.op in vector_math.FUNCTIONS or _is_plain_shift(node):
            return expr.apply(node.op, *args)
        return super().operation(node, dtype, args)

    def narrow(self, value: Node, dtype: str) -> Node:
        return expr.bitcast(expr.cast(value, dtype), "uint16")


def _is_plain_shift(node: Node) -> bool:
    if node.op not in ("shl", "shr") or node.dtype not in UNSIGNED:
        return False
    return node.args[1].op == "const" and node.args[1].attr < 8 * ITEMSIZE[node.dtype]


def constant(value: float, dtype: str) -> Any:
    """TVM prints a float64 with 15 decimals, and needs a header for infinity: those go as bits."""
    if dtype == "float64" or (dtype == "float32" and not math.isfinite(value)):
        bits = int(np.array(value, dtype).view(_BITS[dtype]))
        return tirx.call_pure_extern(dtype, _FROM_BITS[dtype], builder.integer(bits, _BITS[dtype]))
    return builder.constant(value, dtype)


def operation(node: Node, args: list[Any]) -> Any:
    """A lowered node's value, from those of its operands."""
    op, dtype, source = node.op, _HELD_AS.get(node.dtype, node.dtype), node.args[0].dtype
    if op == "cast":
        if node.dtype in HALVES:
            return tirx.call_pure_extern(dtype, f"to_{node.dtype}", *args)
        if source == "float16":
            return tirx.call_pure_extern(dtype, "from_float16", *args)
        return convert(args[0], dtype)
    if op == "bitcast":
        return _bitcast(args[0], source, dtype)
    if source == "bool" and op in _ON_BOOLS:
        return _ON_BOOLS[op](*args)
    if is_float(dtype) and op != "select":
        return tirx.call_pure_extern(dtype, _function(op, dtype), *args)
    if op in _WRAPPING:
        # Signed overflow is undefined, and C would make a narrow unsigned operand signed.
        unsigned = "uint64" if ITEMSIZE[dtype] == 8 else "uint32"
        return convert(builder.OPERATORS[op](*(convert(arg, unsigned) for arg in args)), dtype)
    return builder.OPERATORS[op](*args)


def convert(value: Any, dtype: str) -> Any:
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def _bitcast(value: Any, source: str, dtype: str) -> Any:
    if source in _TO_BITS:
        value = tirx.call_pure_extern(_BITS[source], _TO_BITS[source], value)
    if dtype in _FROM_BITS:
        return tirx.call_pure_extern(dtype, _FROM_BITS[dtype], convert(value, _BITS[dtype]))
    return convert(value, dtype)


def _function(op: str, dtype: str) -> str:
    if op in _EXTREMES:
        return _EXTREMES[op]
    if op in _ROUNDED:
        return f"__f{op}_rn" if dtype == "float32" else f"__d{op}_rn"
    name = "fma" if op == "fmuladd" else op
    return f"{name}f" if dtype == "float32" else name
