"""Splits an op into a forward op that also returns what to save, and a backward op that reads it.

Tensors are numbered as in `_autodiff.saving`: the inputs, the outputs, then the intermediates.
"""

import inspect
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from te_ops import _libraries
from te_ops._errors import BadValue
from te_ops._frontend.definition import Definition
from te_ops._frontend.results import flatten, is_sequence, unflatten
from te_ops._frontend.tape import apply, outputs_of, recording
from te_ops._jit import disk_cache, memory_cache
from te_ops._jit.guards.check import NO_GUARDS, Guards
from te_ops._jit.guards.recorder import record
from te_ops._jit.op import Op
from te_ops._runtime import cache
from te_ops._runtime.results import find_named_tuple
from te_ops._spec import Spec, is_float

Specs = tuple[Spec | None, ...]

#: An input that needs no gradient counts as state if it is a vector of at most this many elements.
_LONGEST_STATE = 16384


@dataclass(frozen=True)
class Split:
    """How to differentiate an op, for some inputs' shapes and some wanted gradients."""

    #: The op's result, with each output's spec in its place. The specs' axis order is not used.
    form: Any
    #: How many tensors the trace had, which tells a later trace that the numbers still hold.
    count: int
    #: The inputs and outputs that are saved as they are.
    kept: tuple[int, ...] = ()
    #: What the forward op returns after its outputs: copies of state, and small intermediates.
    extras: tuple[int, ...] = ()
    #: The tensors that a gradient flows through.
    varying: frozenset[int] = frozenset()
    #: (input, output) where the input's gradient is just the output's cotangent.
    passed: tuple[tuple[int, int], ...] = ()
    #: The guards on the values that the op and its rules read.
    guards: Guards = field(default=NO_GUARDS, compare=False)


def stable_name(op: Op, *more: Any) -> str | None:
    """A name that means the same in every process, if the op's maths is known without tracing."""
    if not memory_cache.goes_by_name(op._definition, op._attributes):
        return None
    maths = repr((op._definition.identity, sorted(op._attributes.items()), more))
    versions = disk_cache.source_digest(), _libraries.version("apache-tvm")
    return cache.entry_name(cache.SPLIT, maths, *versions)


def split(op: Op, specs: Specs, wanted: tuple[int, ...]) -> Split:
    """The op's `Split`, from the disk cache if possible: a warm process needs no compiler."""
    name = stable_name(op, specs, wanted)
    if name and (content := cache.read(name)):
        return _decode(content)
    _libraries.import_compiler()
    if name:
        cache.write(name, _encode(made := _analyse(op, specs, wanted)))
        return made
    made, guards = record(
        op._definition, op._attributes, lambda follow: follow(lambda: _analyse(op, specs, wanted))
    )
    return replace(made, guards=guards)


def _encode(split: Split) -> bytes:
    form, kind = split.form, type(split.form)
    packing: Any = "tuple" if is_sequence(form) else "array"
    if hasattr(form, "_fields"):
        packing = f"{kind.__module__}:{kind.__name__}", form._fields
    outputs = [spec and asdict(spec) for spec in flatten(form)]
    numbers = split.count, split.kept, split.extras, sorted(split.varying), split.passed
    return json.dumps([packing, outputs, *numbers]).encode()


def _decode(content: bytes) -> Split:
    packing, outputs, count, kept, extras, varying, passed = json.loads(content)
    form: Any = tuple(fields and Spec(**fields) for fields in outputs)
    if packing == "array":
        (form,) = form
    elif packing != "tuple":
        form = find_named_tuple(packing[0], tuple(packing[1]))(*form)
    pairs = tuple(map(tuple, passed))
    return Split(form, count, tuple(kept), tuple(extras), frozenset(varying), pairs)


def forward_op(op: Op, split: Split, input_count: int) -> Op:
    """The op with `split.extras` after its outputs."""
    definition, extras, count = op._definition, split.extras, split.count

    def only_copies(*tensors: Any, **attributes: Any) -> tuple[Any, ...]:
        return *outputs_of(apply(definition, tensors, attributes)), *(tensors[n] for n in extras)

    def with_intermediates(*tensors: Any, **attributes: Any) -> tuple[Any, ...]:
        from te_ops._autodiff.saving import Forward

        with recording() as tape:
            run = _unchanged(Forward(definition, tensors, attributes, tape), count)
        return *run.outputs, *(run.tensors[number] for number in extras)

    if not extras:
        return op
    function: Any = only_copies if max(extras) < input_count else with_intermediates
    function.__signature__ = inspect.signature(definition.function)
    return _derived(op, function, definition.name, f"saving {extras}")


def backward_op(op: Op, split: Split, specs: Specs, wanted: tuple[int, ...], skipped: int) -> Op:
    """The op from `split.kept`, `split.extras` and each output's cotangent to the gradients.

    A cotangent of None is zero, and an intermediate that is None is computed again. The first
    `skipped` tensors are not read: they only set the memory order of the gradients.
    """
    definition, numbers, count = op._definition, split.kept + split.extras, split.count

    def function(*tensors: Any, **attributes: Any) -> tuple[Any, ...]:
        from te_ops._autodiff.saving import Forward

        saved, cotangents = tensors[skipped:][: len(numbers)], tensors[skipped + len(numbers) :]
        given = {n: tensor for n, tensor in zip(numbers, saved, strict=True) if tensor is not None}
        with recording() as tape:
            run = Forward(definition, _placeholders(definition, specs), attributes, tape)
            return tuple(run.reading(given, _unchanged(run, count).gradients(wanted, cotangents)))

    how = f"backward {specs} {wanted} {numbers} {skipped}"
    return _derived(op, function, f"vjp({definition.name})", how)


def _derived(op: Op, function: Callable[..., Any], name: str, how: str) -> Op:
    identity = op._definition.identity and f"{op._definition.identity}, {how}"
    definition = Definition(function, name=name, identity=identity, parent=op._definition)
    return Op(definition, op._attributes)


def _unchanged(run: Any, count: int) -> Any:
    if len(run.tensors) != count:
        raise BadValue("the op has changed since this call was traced; trace or compile it again")
    return run


def _placeholders(definition: Definition, specs: Specs) -> list[Any]:
    from te_ops._autodiff.saving import placeholder

    named = zip(definition.tensor_names(len(specs)), specs, strict=True)
    return [spec and placeholder(spec.shape, spec.dtype, name) for name, spec in named]


def _analyse(op: Op, specs: Specs, wanted: tuple[int, ...]) -> Split:
    from te_ops._autodiff.saving import Forward, placeholder
    from te_ops._lower.tensors import key_of, spec_of
    from te_ops._pipeline.trace import as_our_error

    definition = op._definition
    with recording() as tape:
        with as_our_error("tracing"):
            run = Forward(definition, _placeholders(definition, specs), op._attributes, tape)
        outputs = [None if output is None else spec_of(output) for output in run.outputs]
        form = unflatten(run.result, outputs)
        form = tuple(form) if isinstance(form, list) else form
        if not wanted:
            return Split(form, len(run.tensors))

        floats = {len(specs) + i for i, y in enumerate(outputs) if y and is_float(y.dtype)}
        cotangents = [
            placeholder(y.shape, y.dtype, "cotangent") if y and is_float(y.dtype) else None
            for y in outputs
        ]
        try:
            varying = run.varying(wanted)
            gradients = run.gradients(wanted, cotangents)
            saved = run.to_save(gradients, varying)
        except Exception:
            # The cotangents that come may avoid what failed. If not, backward says what it was.
            varying, gradients, saved = floats, [], [n for n, spec in enumerate(specs) if spec]

    passed = tuple(
        (position, output)
        for position, gradient in zip(wanted, gradients, strict=False)
        for output, cotangent in enumerate(cotangents)
        if cotangent is not None and key_of(gradient) == key_of(cotangent)
    )
    state = {n for n, spec in enumerate(specs) if spec and n not in wanted and _is_state(spec)}
    extras = tuple(n for n in saved if n in state or n >= len(specs) + len(outputs))
    kept = tuple(n for n in saved if n not in extras)
    # An op that is flat everywhere, such as floor, has a gradient of zeros, as in PyTorch.
    varying |= set() if varying & floats else floats
    return Split(form, len(run.tensors), kept, extras, frozenset(varying), passed)


def _is_state(spec: Spec) -> bool:
    return len(spec.shape) <= 1 and math.prod(spec.shape) <= _LONGEST_STATE
