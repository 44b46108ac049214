"""Extracts a TE stage that our IR cannot express, as a PrimFunc for TVM to lower."""

import math
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from te_ops._frontend.intrinsics import unmark
from te_ops._lower.libm import with_declared_types
from te_ops._lower.tensors import key_of


def prim_func(op: Any) -> Any:
    """A PrimFunc of the stage's input tensors, then its outputs."""
    function = _detached(op)
    return function.with_body(tvm_ffi.structural_map(function.body, _REPAIRS))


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
        shared = _for_tvm(first)
        parts = shared.combiner, shared.source, shared.axis, shared.condition
        body = [tirx.Reduce(*parts, i, first.init) for i in range(len(body))]
    alone = tvm_ffi.get_global_func("te.ComputeOp")(op.name, op.tag, op.attrs, op.axis, body)
    return te.create_prim_func([*stand_ins.values(), *map(alone.output, range(alone.num_outputs))])


def _for_tvm(reduction: Any) -> Any:
    """The reduction with no empty range: TVM initialises a result in the first iteration."""
    old, axes, holds = reduction.combiner, [], reduction.condition
    identity = list(map(_true_identity, old.result, old.identity_element))
    for axis in reduction.axis:
        if not isinstance(extent := axis.dom.extent, tirx.IntImm):
            holds = tirx.all(holds, extent > 0)
            iterations = ir.Range.from_min_extent(axis.dom.min, te.max(extent, 1))
            axis = tirx.IterVar(iterations, axis.var, axis.iter_type)
        axes.append(axis)
    pairs = zip(reduction.source, identity, strict=True)
    terms = [te.if_then_else(holds, term, neutral) for term, neutral in pairs]
    combiner = tirx.CommReducer(old.lhs, old.rhs, old.result, identity)
    return tirx.Reduce(combiner, terms, axes, tirx.const(True), 0, reduction.init)


def _true_identity(result: Any, identity: Any) -> Any:
    """Infinity for a finite limit: TOPI starts a maximum at a number above minus infinity."""
    for kind, limit in ((tirx.Max, tirx.min_value), (tirx.Min, tirx.max_value)):
        if isinstance(result, kind) and str(result.ty) in _FLOATS:
            end = limit(str(result.ty))
            if tvm_ffi.structural_equal(identity, end):
                return tirx.const(math.copysign(math.inf, end.value), str(result.ty))
    return identity


def _unmarked(body: Any) -> Any:
    return tvm_ffi.structural_map(body, (ir.Call, unmark))


def _propagating_nan(extreme: Any) -> Any:
    """A maximum or minimum that propagates NaN. TVM's gives its second operand."""
    if str(extreme.ty) not in _FLOATS:
        return extreme
    first = tirx.Var("first", extreme.ty)
    chosen = tirx.Select(te.isnan(first), first, type(extreme)(first, extreme.b))
    return tirx.Let(first, extreme.a, chosen)


_FLOATS = ("float16", "float32", "float64")
_REPAIRS = [((tirx.Max, tirx.Min), _propagating_nan), (ir.Call, with_declared_types)]
