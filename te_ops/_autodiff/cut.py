"""Cut a TE graph: read given tensors in place of some that it would compute."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.backward import Producer, present
from te_ops._autodiff.expressions import key_of
from te_ops._errors import Unsupported
from te_ops._frontend import markers
from te_ops._frontend.results import flatten, unflatten
from te_ops._frontend.scans import Recurrence
from te_ops._frontend.tape import RecordedCall, Tape, fresh_copies


def cut(
    roots: Sequence[te.Tensor], given: Mapping[object, te.Tensor], tape: Tape
) -> list[te.Tensor]:
    """Rebuild the roots, with each tensor whose key is in `given` replaced by its value there.

    The calls on the way are recorded anew, so that their rules hold for the result too.
    """
    new = dict(given)

    def producers(tensors: Iterable[te.Tensor | None]) -> list[Producer]:
        return [tape.get(t.op, t.op) for t in present(tensors) if key_of(t) not in given]

    def sources(producer: Producer) -> list[Producer]:
        if isinstance(producer, RecordedCall):
            return producers([*producer.inputs, *producer.inner_outputs])
        return producers(producer.input_tensors)

    for producer in ex.postorder(producers(roots), sources):
        if isinstance(producer, RecordedCall):
            call = _new_call(producer, new)
            tape.update((output.op, call) for output in present(flatten(call.result)))
            pairs = zip(*(present(flatten(c.result)) for c in (producer, call)), strict=True)
        elif any(key_of(tensor) in new for tensor in producer.input_tensors):
            op = _new_op(producer, new)
            pairs = zip(*(map(o.output, range(o.num_outputs)) for o in (producer, op)), strict=True)
        else:
            continue
        for old, made in pairs:
            new.setdefault(key_of(old), made)
    return list(_replaced(roots, new))


def _replaced(tensors: Iterable[Any], new: Mapping[object, te.Tensor]) -> tuple[Any, ...]:
    return tuple(None if t is None else new.get(key_of(t), t) for t in tensors)


def _new_call(call: RecordedCall, new: Mapping[object, te.Tensor]) -> RecordedCall:
    inner_outputs = _replaced(call.inner_outputs, new)
    values = [
        None if output is None else new.get(key_of(output), inner)
        for output, inner in zip(flatten(call.result), inner_outputs, strict=True)
    ]
    return replace(
        call,
        inputs=_replaced(call.inputs, new),
        result=unflatten(call.result, fresh_copies(values)),
        inner_inputs=_replaced(call.inner_inputs, new),
        inner_outputs=inner_outputs,
    )


def _new_op(op: Any, new: Mapping[object, te.Tensor]) -> Any:
    if op.tag == markers.SCAN:
        # An extern's buffers must have the very shapes of its inputs, and not just equal ones.
        return Recurrence.of(op).scan(*_replaced(op.input_tensors, new)).op
    if isinstance(op, te.ExternOp):
        inputs = list(_replaced(op.input_tensors, new))
        parts = inputs, op.input_placeholders, op.output_placeholders, op.body
        return tvm_ffi.get_global_func("te.ExternOp")(op.name, op.tag, op.attrs, *parts)
    if not isinstance(op, te.ComputeOp):
        raise Unsupported(f"`{op.name}` is made with te.scan, which cannot be compiled")

    def redirect(node: Any) -> Any:
        if ex.kind(node) == ex.LOAD and key_of(node.args[0]) in new:
            return new[key_of(node.args[0])](*node.args[1:])
        return node

    body = list(tvm_ffi.structural_map(op.body, (ir.Call, redirect)))
    if isinstance(first := body[0], tirx.Reduce):
        # The members of a tuple must share their parts, which the mapping has copied.
        shared = first.combiner, first.source, first.axis, first.condition
        body = [tirx.Reduce(*shared, i, first.init) for i in range(len(body))]
    return tvm_ffi.get_global_func("te.ComputeOp")(op.name, op.tag, op.attrs, op.axis, body)
