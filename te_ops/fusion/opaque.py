"""Cuts one TE stage out of its graph, as a function for TVM to lower."""

from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from te_ops._intrinsics import unmark
from te_ops.fusion.tensors import key_of


def prim_func(op: Any) -> Any:
    """A PrimFunc of the stage's input tensors, then its outputs."""
    function = _detached(op)
    return function.with_body(tvm_ffi.structural_map(function.body, _NAN_RULES))


def _detached(op: Any) -> Any:
    if isinstance(op, te.ExternOp):
        return tirx.PrimFunc([*op.input_placeholders, *op.output_placeholders], _unmarked(op.body))

    sources = list(op.input_tensors)
    stand_ins = {key_of(source): te.placeholder(source.shape, source.dtype) for source in sources}

    def detach(call: Any) -> Any:
        if call.op.name != "te.tensor_load":
            return call
        return stand_ins[key_of(call.args[0])](*call.args[1:])

    body = list(tvm_ffi.structural_map(_unmarked(op.body), (ir.Call, detach)))
    if isinstance(first := body[0], tirx.Reduce):
        # The members of a tuple must share their parts, which the mapping has copied.
        parts = first.combiner, first.source, first.axis, first.condition
        body = [tirx.Reduce(*parts, i, first.init) for i in range(len(body))]
    alone = tvm_ffi.get_global_func("te.ComputeOp")(op.name, op.tag, op.attrs, op.axis, body)
    return te.create_prim_func([*stand_ins.values(), *map(alone.output, range(alone.num_outputs))])


def _unmarked(body: Any) -> Any:
    return tvm_ffi.structural_map(body, (ir.Call, unmark))


def _passing_nan(extreme: Any) -> Any:
    """TVM's maximum and minimum give their second operand if either is NaN."""
    if str(extreme.ty) not in _FLOATS:
        return extreme
    first = tirx.Var("first", extreme.ty)
    chosen = tirx.Select(te.isnan(first), first, type(extreme)(first, extreme.b))
    return tirx.Let(first, extreme.a, chosen)


_FLOATS = ("float16", "float32", "float64")
_NAN_RULES = [((tirx.Max, tirx.Min), _passing_nan)]
