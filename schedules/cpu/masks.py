"""Arithmetic for CPUs without mask registers, where a condition is a vector of 0 or all ones."""

from te_ops._ir.expr import Node, apply, bitcast, const, select, walk
from te_ops._spec import is_float
from te_ops.schedules.arithmetic import Arithmetic

_LOGIC = ("and", "or", "not")


class MaskArithmetic(Arithmetic):
    """Keeps conditions at the width of a float32.

    Left alone, LLVM packs a condition that it hoists out of a loop into bytes, and unpacks it again
    in every iteration.
    """

    def operation(self, node: Node, dtype: str, args: list[Node]) -> Node:
        if node.op in ("select", "and", "or"):
            args = [_mask(arg) < 0 if _is_invariant_condition(arg, node) else arg for arg in args]
        return super().operation(node, dtype, args)

    def nan_where(self, condition: Node, value: Node) -> Node:
        """An `or` with the mask: all ones are a NaN, and more ports can do that than a blend."""
        if value.dtype != "float32":
            return super().nan_where(condition, value)
        return bitcast(bitcast(value, "int32") | _mask(condition), "float32")


class ArmArithmetic(MaskArithmetic):
    """Keeps `where(x > 2, x, 2)` a select.

    LLVM would make it `fmaxnm`, which gives NaN for a signalling NaN, and not the other operand.
    """

    def operation(self, node: Node, dtype: str, args: list[Node]) -> Node:
        if node.op == "select" and is_float(dtype):
            args = [args[0], *(apply("fence", arm) for arm in args[1:])]
        return super().operation(node, dtype, args)


def _is_invariant_condition(operand: Node, user: Node) -> bool:
    """Whether LLVM would hoist it. Conditions on indices are left for loads to resolve."""
    if operand.dtype != "bool" or not operand.axes < user.axes:
        return False
    parts = walk([operand], enter=lambda node: node.op in _LOGIC)
    return any(part.op not in (*_LOGIC, "nonneg", "const") for part in parts)


def _mask(condition: Node) -> Node:
    ones = select(condition, const(-1, "int32"), 0)
    # The fence hides where the mask came from.
    return bitcast(apply("fence", apply("spread", bitcast(ones, "float32"))), "int32")
