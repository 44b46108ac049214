"""The TIR of one operation on vectors: an operator, an intrinsic of LLVM's, or calls to libm."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from tvm import ir, tirx
from tvm.target import codegen

from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops.schedules.builder import OPERATORS, integer, shuffle, typed

_INTRINSICS = {
    "fence": "llvm.arithmetic.fence",
    "any": "llvm.vector.reduce.or",
    **{name: f"llvm.{name}" for name in ("fabs", "floor", "ceil", "trunc", "nearbyint", "sqrt")},
    **{name: f"llvm.{name}" for name in ("copysign", "fma", "fmuladd")},
}


def operation(node: Node, args: list[Any], width: int) -> Any:
    dtype = typed(node.dtype, width)
    if node.op in OPERATORS:
        return OPERATORS[node.op](*args)
    if node.op == "cast":
        return tirx.Cast(dtype, args[0])
    if node.op == "bitcast":
        return ir.Call("tirx.reinterpret", args, ret_ty=dtype)
    if node.op in _INTRINSICS:
        return intrinsic(node.op, args, dtype)
    name = node.op + ("f" if node.dtype == "float32" else "")
    if width == 1:
        return tirx.call_pure_extern(dtype, name, *args)
    lanes = [[shuffle([arg], [lane]) for arg in args] for lane in range(width)]
    return shuffle([tirx.call_pure_extern(node.dtype, name, *lane) for lane in lanes], range(width))


def intrinsic(op: str, args: Sequence[Any], dtype: str) -> Any:
    return ir.Call("tirx.call_llvm_pure_intrin", [_number_of(op), *args], ret_ty=dtype)


@cache
def _number_of(op: str) -> Any:
    return integer(codegen.llvm_lookup_intrinsic_id(_INTRINSICS[op]), "uint32")


def library_calls(lowered: Sequence[Node]) -> list[str]:
    """The functions among lowered expressions that run one lane at a time, in libm."""
    inline = {*OPERATORS, *_INTRINSICS, "cast", "bitcast", "load", "random", "rarely"}
    return sorted({node.op for node in expr.walk(lowered) if node.args and node.op not in inline})
