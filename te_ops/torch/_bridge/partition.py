"""Splits an op into a forward op that also returns what to save, and a backward op that reads it.

Tensors are numbered as in `_autodiff.saving`: the inputs, the outputs, then the intermediates.
"""

import functools
import inspect
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from te_ops import _libraries
from te_ops._errors import BadValue, Unsupported
from te_ops._frontend.definition import Definition
from te_ops._frontend.results import flatten, is_sequence, unflatten
from te_ops._frontend.tape import apply, outputs_of, recording
from te_ops._frontend.values import shape_of
from te_ops._jit import disk_cache, memory_cache
from te_ops._jit.guards.check import NO_GUARDS, Guards
from te_ops._jit.guards.recorder import record
from te_ops._jit.op import Op
from te_ops._jit.specialisation import specialise
from te_ops._runtime import cache
from te_ops._runtime.domain import Domain, Extents
from te_ops._runtime.results import find_named_tuple
from te_ops._spec import Spec, Specs, decode_spec, encode_spec, is_float, specs_at, symbols_of
from te_ops._symbolic.assumptions import assuming
from te_ops._symbolic.size import as_symbol, assume_nonnegative, example, symbol

#: An input that needs no gradient counts as state if it is a vector of at most this many elements.
_LONGEST_STATE = 16384
#: How many splits of one pattern the disk cache keeps.
_MOST_STORED = 256


@dataclass(frozen=True)
class Split:
    """How to differentiate an op, for a domain of inputs and some wanted gradients."""

    domain: Domain
    #: The op's result, with each output's spec in its place. The specs' axis order is not used.
    form: Any
    #: That of the trace, which tells a later trace whether the numbers still hold.
    outline: str
    #: The inputs and outputs that are saved as they are.
    kept: tuple[int, ...] = ()
    #: What the forward op returns after its outputs: copies of state, and small intermediates.
    extras: tuple[int, ...] = ()
    #: Those of the extras that are intermediates. The others are like the inputs that they copy.
    intermediates: Specs = ()
    #: The tensors that a gradient flows through.
    varying: frozenset[int] = frozenset()
    #: (input, output) where the input's gradient is just the output's cotangent.
    passed: tuple[tuple[int, int], ...] = ()
    #: The guards on the values that the op and its rules read.
    guards: Guards = field(default=NO_GUARDS, compare=False)

    @functools.cached_property
    def is_fixed(self) -> bool:
        return not symbols_of(self.domain.inputs)

    def suits(self, specs: Specs) -> bool:
        """For a call in the domain: whether all that it would copy as state is still short."""
        return all(_is_state(spec) for n, spec in enumerate(specs) if spec and n in self.extras)

    def saved_specs(self) -> Specs:
        """Those of `kept` and `extras`, but for their axis order."""
        arguments = (*self.domain.inputs, *flatten(self.form))
        numbers = [n for n in self.kept + self.extras if n < len(arguments)]
        return *map(arguments.__getitem__, numbers), *self.intermediates


def stable_name(op: Op, *more: Any) -> str | None:
    """A name that means the same in every process, if the op's maths is known without tracing."""
    if not memory_cache.goes_by_name(op._definition, op._attributes):
        return None
    maths = repr((op._definition.identity, sorted(op._attributes.items()), more))
    versions = disk_cache.source_digest(), _libraries.version("apache-tvm")
    return cache.entry_name(cache.SPLIT, maths, *versions)


def split(
    op: Op,
    pattern: Specs,
    extents: Extents,
    wanted: tuple[int, ...],
    is_right: Callable[[Split], bool],
) -> Split:
    """The op's `Split` for one call, from the disk cache if possible: that needs no compiler."""
    name = stable_name(op, pattern, symbols_of(pattern), wanted)
    stored = json.loads((name and cache.read(name)) or b"[]")
    if found := next(filter(is_right, map(_decode, stored)), None):
        return found
    _libraries.import_compiler()

    def trace(specs: Specs) -> Split:
        analyse = functools.partial(_analyse, op, specs, wanted)
        if name:
            return analyse()
        made, guards = record(op._definition, op._attributes, lambda follow: follow(analyse))
        return replace(made, guards=guards)

    traced = specialise(trace, pattern, extents)
    made = replace(traced.result, domain=traced.domain)
    if name:
        cache.write(name, json.dumps([*stored, _encode(made)][-_MOST_STORED:]).encode())
    return made


def _encode(split: Split) -> list[Any]:
    form, kind = split.form, type(split.form)
    packing: Any = "tuple" if is_sequence(form) else "array"
    if hasattr(form, "_fields"):
        packing = f"{kind.__module__}:{kind.__name__}", form._fields
    specs = [[*map(encode_spec, some)] for some in (flatten(form), split.intermediates)]
    numbers = split.kept, split.extras, sorted(split.varying), split.passed
    return [split.domain.encode(), packing, *specs, split.outline, *numbers]


def _decode(fields: list[Any]) -> Split:
    domain, packing, outputs, intermediates, outline, kept, extras, varying, passed = fields
    form: Any = tuple(map(decode_spec, outputs))
    if packing == "array":
        (form,) = form
    elif packing != "tuple":
        form = find_named_tuple(packing[0], tuple(packing[1]))(*form)
    saved = tuple(kept), tuple(extras), tuple(map(decode_spec, intermediates))
    pairs = tuple(map(tuple, passed))
    return Split(Domain.decode(domain), form, outline, *saved, frozenset(varying), pairs)


def forward_op(op: Op, split: Split) -> Op:
    """The op with `split.extras` after its outputs. An intermediate may be None."""
    definition, extras = op._definition, split.extras

    def only_copies(*tensors: Any, **attributes: Any) -> tuple[Any, ...]:
        return *outputs_of(apply(definition, tensors, attributes)), *(tensors[n] for n in extras)

    def with_intermediates(*tensors: Any, **attributes: Any) -> tuple[Any, ...]:
        from te_ops._autodiff.saving import Forward

        with recording() as tape:
            run = Forward(definition, tensors, attributes, tape)
        known = _known_numbers(run, split)
        return *run.outputs, *(run.tensors[n] if n in known else None for n in extras)

    if split.is_fixed and not extras:
        return op
    function: Any = with_intermediates if split.intermediates else only_copies
    function.__signature__ = inspect.signature(definition.function)
    how = f"saving {extras}"
    return _derived(op, split, function, definition.name, how, split.domain.inputs)


def backward_op(op: Op, split: Split, wanted: tuple[int, ...], unread: Specs) -> Op:
    """The op from `split.kept`, `split.extras` and each output's cotangent to the gradients.

    A cotangent of None is zero, and an intermediate that is None is computed again. Before them
    come tensors that are `unread`. They and the kept ones show every run-time extent.
    """
    definition, numbers = op._definition, split.kept + split.extras
    pattern = (*unread, *split.saved_specs(), *flatten(split.form))

    def function(*tensors: Any, **attributes: Any) -> tuple[Any, ...]:
        from te_ops._autodiff.saving import Forward

        specs = specs_at(split.domain.inputs, _extents_shown(pattern, tensors))
        read = tensors[len(unread) :]
        saved, cotangents = zip(numbers, read, strict=False), read[len(numbers) :]
        with recording() as tape:
            run = Forward(definition, _placeholders(definition, specs), attributes, tape)
            known = _known_numbers(run, split)
            given = {n: tensor for n, tensor in saved if tensor is not None and n in known}
            gradients = run.reading(given, run.gradients(wanted, cotangents))
        if len(known) < len(run.tensors) and run.inputs_read(gradients):
            raise Unsupported(
                "the gradient needs an input that was not saved, since at these shapes the op "
                "takes another way than for run-time extents; make the op with dynamic=False"
            )
        return tuple(gradients)

    how = f"backward {wanted} {numbers} {unread}"
    return _derived(op, split, function, f"vjp({definition.name})", how, pattern)


def _derived(
    op: Op, split: Split, function: Callable[..., Any], name: str, how: str, pattern: Specs
) -> Op:
    parent = op._definition
    identity = parent.identity and f"{parent.identity}, {how} for {split.domain.encode()}"
    dynamic = not split.is_fixed and functools.partial(_pinned, pattern)
    definition = Definition(function, name=name, identity=identity, parent=parent, dynamic=dynamic)
    return Op(definition, op._attributes)


def _pinned(pattern: Specs, specs: Specs) -> tuple[Specs, Extents]:
    """The pattern, in the call's memory orders. A call with an empty tensor may lie outside it."""
    pattern = tuple(
        ours and spec and Spec(ours.shape, spec.dtype, order=spec.order)
        for ours, spec in zip(pattern, specs, strict=True)
    )
    extents = Domain(pattern).extents(specs)
    return (pattern, extents) if extents else (specs, {})


def _extents_shown(pattern: Specs, tensors: Sequence[Any]) -> dict[str, int]:
    """What the pattern's extents are in this trace, which may have fixed or refined them."""
    return {
        found.name: length
        for spec, tensor in zip(pattern, tensors, strict=True)
        if spec and tensor is not None
        for found, length in zip(map(as_symbol, spec.shape), shape_of(tensor), strict=True)
        if found
    }


def _known_numbers(run: Any, split: Split) -> Sequence[int]:
    """Those that mean in this trace what they did in the split's.

    With an extent fixed, an op may take another way to its results. Its intermediates are then not
    saved, but computed again.
    """
    if run.outline() == split.outline:
        return range(len(run.tensors))
    if split.is_fixed:
        raise BadValue("the op has changed since this call was traced; trace or compile it again")
    return range(len(run.inputs) + len(run.outputs))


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
        bare = Split(Domain(specs), form, run.outline())
        if not wanted:
            return bare

        floats = {len(specs) + i for i, y in enumerate(outputs) if y and is_float(y.dtype)}
        cotangents = [
            placeholder(y.shape, y.dtype, "cotangent") if y and is_float(y.dtype) else None
            for y in outputs
        ]
        try:
            varying = run.varying(wanted)
            gradients = run.gradients(wanted, cotangents)
            saved = run.to_save(gradients, varying)
            if symbols_of(specs):
                plain = run.to_save(gradients, varying, statistics=False)
                if not {*plain} <= {*saved} and _outline_if_fixed(op, specs) != bare.outline:
                    saved = sorted({*saved, *plain})  # See `_known_numbers`.
        except Exception:
            # The cotangents that come may avoid what failed. If not, backward says what it was.
            varying, gradients, saved = floats, [], [n for n, spec in enumerate(specs) if spec]

    passed = tuple(
        (position, output)
        for position, gradient in zip(wanted, gradients, strict=False)
        for output, cotangent in enumerate(cotangents)
        if cotangent is not None and key_of(gradient) == key_of(cotangent)
    )
    state = {
        n for n, x in enumerate(specs) if x and n in saved and n not in wanted and _is_state(x)
    }
    intermediates = [n for n in saved if n >= len(specs) + len(outputs)]
    extras = (*sorted(state), *intermediates)
    # An op that is flat everywhere, such as floor, has a gradient of zeros, as in PyTorch.
    varying |= set() if varying & floats else floats
    return replace(
        bare,
        kept=tuple(n for n in saved if n not in extras),
        extras=extras,
        intermediates=tuple(spec_of(run.tensors[n]) for n in intermediates),
        varying=frozenset(varying),
        passed=passed,
    )


def _outline_if_fixed(op: Op, specs: Specs) -> str:
    from te_ops._autodiff.saving import Forward

    extents = {found.name: example(symbol(*found)) for found in symbols_of(specs)}
    with assuming({}), recording() as tape:
        inputs = _placeholders(op._definition, specs_at(specs, extents))
        return Forward(op._definition, inputs, op._attributes, tape).outline()


def _is_state(spec: Spec) -> bool:
    """A copy is right at any length, so only a False makes a condition."""
    return len(spec.shape) <= 1 and not assume_nonnegative(
        math.prod(spec.shape) - _LONGEST_STATE - 1
    )
