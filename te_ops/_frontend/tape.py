"""Trace an op on TE tensors. The tape records the calls of ops that have a bprop, for autodiff."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from te_ops._errors import BadType
from te_ops._frontend.lazy_tvm import te
from te_ops._frontend.limits import check_graph
from te_ops._frontend.results import flatten, unflatten
from te_ops._frontend.scope import is_tracing, tracing
from te_ops._frontend.values import as_tensor, const
from te_ops._spec import is_number, number_dtype

if TYPE_CHECKING:
    from te_ops._frontend.definition import Definition

_ZEROS = "te_ops.zeros"
#: The tag of a copy that gives a tensor an identity of its own. Nothing may look through one
#: until differentiation is over; the compiler then inlines it like any other stage.
BOUNDARY = "te_ops.boundary"


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """One call of an op that has a bprop.

    `inputs` and `result` are what the caller sees. `inner_inputs` and `inner_outputs` are what the
    op's function saw and returned. A `BOUNDARY` copy lies between each pair.
    """

    definition: Definition
    attributes: Mapping[str, Any]
    inputs: tuple[te.Tensor | None, ...]
    result: Any
    inner_inputs: tuple[te.Tensor | None, ...]
    inner_outputs: tuple[te.Tensor | None, ...]


#: The call behind the operation of each output.
Tape = dict[Any, RecordedCall]

_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


@contextmanager
def recording() -> Iterator[Tape]:
    """Record the calls made inside. A gradient within a gradient shares the outer one's tape."""
    outer = _tape.get()
    tape = {} if outer is None else outer
    token = _tape.set(tape)
    try:
        yield tape
    finally:
        _tape.reset(token)


def apply(definition: Definition, tensors: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Run an op's function on TE tensors. Numbers and scalar expressions become 0-d tensors."""
    inputs = _as_tensors(definition.tensor_names(len(tensors)), tensors)
    tape = _tape.get()
    if tape is None and not is_tracing():
        return _with_own_stages(_run(definition, inputs, attributes), inputs)
    if tape is None or definition.rule is None:
        return _run(definition, inputs, attributes)

    inner_inputs = fresh_copies(inputs)
    inner_result = _run(definition, inner_inputs, attributes)
    inner_outputs = outputs_of(inner_result)
    outputs = fresh_copies(inner_outputs)
    result = unflatten(inner_result, outputs)
    call = RecordedCall(definition, attributes, inputs, result, inner_inputs, inner_outputs)
    tape.update((output.op, call) for output in outputs if output is not None)
    return result


def _as_tensors(names: Sequence[str], values: Sequence[Any]) -> tuple[te.Tensor | None, ...]:
    """The inputs as tensors. A Python number gets the dtype that it would get in a direct call."""
    wide = any(str(getattr(value, "dtype", "")) == "float64" for value in values)
    typed = (const(v, number_dtype(v, beside_float64=wide)) if is_number(v) else v for v in values)
    return tuple(
        None if value is None else as_tensor(value, f"`{name}`")
        for name, value in zip(names, typed, strict=True)
    )


def _run(
    definition: Definition, inputs: Sequence[te.Tensor | None], attributes: Mapping[str, Any]
) -> Any:
    from te_ops._frontend import topi_repairs  # noqa: F401
    from te_ops._frontend.syntax import install, operands  # noqa: F401

    named = dict(zip(definition.tensor_names(len(inputs)), inputs, strict=True))
    with tracing(named), _guarding_extents():
        result = definition.function(*inputs, **attributes)
    if any(map(operands.is_scalar, flatten(result))):
        parts = (as_tensor(p, "output") if operands.is_scalar(p) else p for p in flatten(result))
        result = unflatten(result, parts)
    outputs = [output for output in flatten(result) if isinstance(output, te.Tensor)]
    check_graph(outputs, [tensor for tensor in inputs if tensor is not None])
    return result


def _guarding_extents() -> AbstractContextManager[None]:
    from te_ops._frontend.extents import are_open

    if not are_open():
        return nullcontext()
    from te_ops._frontend.extent_guards.constants import acting_as_constants

    return acting_as_constants()


def _with_own_stages(result: Any, inputs: Sequence[te.Tensor | None]) -> Any:
    """Copy each output that is also an input or another output, which TVM cannot build."""
    outputs: list[Any] = []
    for output in flatten(result):
        is_taken = isinstance(output, te.Tensor) and any(
            (output.op, output.value_index) == (other.op, other.value_index)
            for other in (*inputs, *outputs)
            if isinstance(other, te.Tensor)
        )
        outputs.append(_copy(output) if is_taken else output)
    return unflatten(result, outputs)


def outputs_of(result: Any) -> tuple[te.Tensor | None, ...]:
    """The outputs in what an op's function returned."""
    outputs = flatten(result)
    for position, output in enumerate(outputs):
        if output is not None and not isinstance(output, te.Tensor):
            raise BadType(f"output {position} must be a TE tensor, got {type(output).__name__}")
    return outputs


def fresh_copies(tensors: Iterable[te.Tensor | None]) -> tuple[te.Tensor | None, ...]:
    """Copies that tell apart one tensor given twice, or an output from the input that it is."""
    return tuple(None if tensor is None else _copy(tensor) for tensor in tensors)


def _copy(tensor: te.Tensor) -> te.Tensor:
    return te.compute(tensor.shape, lambda *index: tensor(*index), tensor.op.name, BOUNDARY)


def zeros_like(tensor: te.Tensor) -> te.Tensor:
    """Zeros that `nonzero` recognises."""
    return te.compute(tensor.shape, lambda *_: const(0, tensor.dtype), "zeros", _ZEROS)


def nonzero(cotangent: te.Tensor | None) -> te.Tensor | None:
    """The cotangent, or None if it is known to be zero: a rule can then leave its terms out."""
    return None if cotangent is None or cotangent.op.tag == _ZEROS else cotangent
