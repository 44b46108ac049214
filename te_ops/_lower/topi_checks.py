"""Refuses what TOPI and TE let through, above all the mismatched shapes that NumPy refuses.

TOPI would wrap a reshape around, or drop the surplus of an operand, with every index in bounds.
"""

import math
import re
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from te_ops._errors import BadValue, Unsupported
from te_ops._frontend.extents import size_of
from te_ops._lower.tensors import spec_of
from te_ops._symbolic.size import equal

Shape = tuple[int, ...]


def check_stage(op: Any) -> None:
    if isinstance(op, te.ScanOp):
        raise Unsupported(f"stage {op.name!r} is a te.scan, which TVM cannot lower")
    fits = _contracts if _CONVOLUTION.fullmatch(op.tag) else _FITS.get(op.name)
    if not fits or not isinstance(op, te.ComputeOp):
        return
    shapes = [spec_of(tensor).shape for tensor in op.input_tensors]
    result = spec_of(op.output(0)).shape
    if shapes and 0 not in result and not fits(op, shapes, result):
        given = " and ".join(map(str, shapes))
        raise BadValue(f"topi's {op.name.removeprefix('T_')} cannot make {result} of {given}")


def _reshapes(op: Any, shapes: list[Shape], result: Shape) -> bool:
    return equal(math.prod(shapes[0]), math.prod(result))


def _concatenates(op: Any, shapes: list[Shape], result: Shape) -> bool:
    differing = {i for shape in shapes for i, n in enumerate(shape) if not equal(n, result[i])}
    return len(differing) <= 1


def _stacks(op: Any, shapes: list[Shape], result: Shape) -> bool:
    return all(len(s) == len(shapes[0]) and all(map(equal, s, shapes[0])) for s in shapes)


def _contracts(op: Any, shapes: list[Shape], result: Shape) -> bool:
    """Each summed axis must span the whole of both operands."""
    if not isinstance(op.body[0], tirx.Reduce):
        return True
    loads: list[Any] = []
    tvm_ffi.structural_walk(op.body[0].source, (ir.Call, loads.append))
    return all(
        _are_equal(extent, axis.dom.extent)
        for load in loads
        if load.op.name == "te.tensor_load"
        for extent, index in zip(load.args[0].shape, load.args[1:], strict=True)
        for axis in op.reduce_axis
        if index.same_as(axis.var)
    )


def _are_equal(first: Any, second: Any) -> bool:
    left, right = size_of(first), size_of(second)
    return left is not None and right is not None and equal(left, right)


_CONVOLUTION = re.compile(r"(group_)?conv\dd_([ncdhw]{3,5}|transpose_nc[dhw]+)")
_FITS = {
    "T_reshape": _reshapes,
    "T_concat": _concatenates,
    "T_stack": _stacks,
    "T_matmul": _contracts,
    "T_tensordot": _contracts,
}
