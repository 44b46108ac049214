"""`vjp` and `grad`, which make the op that computes another op's gradients."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from te_ops._errors import BadType, BadValue, naming
from te_ops._frontend.definition import Definition
from te_ops._frontend.tape import Tape, apply, fresh_copies, outputs_of, recording, zeros_like
from te_ops._frontend.values import shape_of
from te_ops._jit.op import Op
from te_ops._spec import is_float
from te_ops.lang import const, te

Positions = tuple[int, ...] | None


def vjp(op: Op, wrt: int | Sequence[int] | None = None) -> Op:
    """The op that maps `op`'s inputs, and a cotangent for each floating-point output, to gradients.

    It returns a tuple with a gradient for each floating-point input, or for each position in
    `wrt`. A cotangent of None is zero. Attributes are those of `op`.
    """
    return _derive("vjp", _vjp_function, op, wrt)


def grad(op: Op, wrt: int | Sequence[int] | None = None) -> Op:
    """`vjp` for an op whose only floating-point output has one element. It takes no cotangent."""
    return _derive("grad", _grad_function, op, wrt)


def _derive(
    kind: str, make: Callable[[Definition, Positions], Callable[..., Any]], op: Op, wrt: Any
) -> Op:
    if not isinstance(op, Op):
        raise BadType(f"{kind}: `op` must be an op, made with @te_ops.op, got {op!r}")
    forward = op._definition
    name = f"{kind}({forward.name})"
    with naming(name):
        positions = _positions(wrt, forward)
    # Asking again gives the same definition, and with it the kernels already in memory.
    if (kind, positions) not in forward.gradients:
        identity = forward.identity and f"{kind}({forward.identity}, wrt={positions})"
        function: Any = make(forward, positions)
        function.remake = functools.partial(_remake, kind, make, Op(forward), positions)
        made = Definition(function, name=name, identity=identity, parent=forward)
        forward.gradients[kind, positions] = made
    return Op(forward.gradients[kind, positions], op._attributes)


def _remake(kind: str, make: Any, op: Op, wrt: Positions, attributes: Mapping[str, Any]) -> Op:
    """A derived op has no name to be pickled by, so it is derived again."""
    return _derive(kind, make, op, wrt).bind(**attributes)


def _positions(wrt: Any, forward: Definition) -> Positions:
    if wrt is None:
        return None
    try:
        positions = tuple(map(operator.index, wrt if hasattr(wrt, "__iter__") else [wrt]))
    except TypeError:
        raise BadType(f"`wrt` must be positions of inputs, got {wrt!r}") from None
    if not positions or min(positions) < 0:
        raise BadValue(f"`wrt` must be one or more positions, counted from 0, got {wrt!r}")
    if not forward.variadic and max(positions) >= len(forward.tensors):
        inputs = ", ".join(forward.tensors)
        raise BadValue(f"`wrt` must be positions among the inputs ({inputs}), got {wrt!r}")
    return positions


def _vjp_function(forward: Definition, wrt: Positions) -> Callable[..., Any]:
    def function(*tensors: te.Tensor | None, **attributes: Any) -> tuple[te.Tensor, ...]:
        """Gradients of the inputs, from the inputs and the cotangents of the outputs."""
        with recording() as tape:
            run, cotangents = _split(forward, tensors, attributes)
            return run.gradients(cotangents, wrt, tape)

    # Where the inputs end may depend on the op, so the optional ones go with the cotangents.
    parameters = list(inspect.signature(forward.function).parameters.values())
    keywords = [p for p in parameters if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    fixed = forward.required == len(forward.tensors) and not forward.variadic
    name = "cotangents" if fixed else "tensors"
    while name in (*forward.tensors, *(keyword.name for keyword in keywords)):
        name += "_"
    rest = inspect.Parameter(name, inspect.Parameter.VAR_POSITIONAL)
    return _with_parameters(function, [*parameters[: forward.required], rest, *keywords])


def _grad_function(forward: Definition, wrt: Positions) -> Callable[..., Any]:
    def function(*tensors: te.Tensor | None, **attributes: Any) -> tuple[te.Tensor, ...]:
        """Gradients of a scalar output."""
        from te_ops._autodiff.bprop import has_one_element

        with recording() as tape:
            run = _Run.of(forward, tensors, attributes)
            shapes = [shape_of(output) for output in _floats(run.outputs)]
            if len(shapes) != 1 or not has_one_element(shapes[0]):
                raise BadValue(
                    "expected one floating-point output with one element, got shapes "
                    f"{shapes}; use vjp for any other op"
                )
            return run.gradients([te.compute((), lambda: const(1, "float32"), "one")], wrt, tape)

    return _with_parameters(function, list(inspect.signature(forward.function).parameters.values()))


def _with_parameters(function: Any, parameters: list[inspect.Parameter]) -> Callable[..., Any]:
    function.__signature__ = inspect.Signature(parameters)
    return function


@dataclass(frozen=True, eq=False)
class _Run:
    """The forward op, traced on inputs that nothing else uses."""

    names: tuple[str, ...]
    inputs: tuple[te.Tensor | None, ...]
    outputs: tuple[te.Tensor | None, ...]

    @staticmethod
    def of(forward: Definition, tensors: Sequence[Any], attributes: Mapping[str, Any]) -> _Run:
        inputs = fresh_copies(forward.complete_tensors(tensors))
        outputs = outputs_of(apply(forward, inputs, attributes))
        return _Run(forward.tensor_names(len(inputs)), inputs, outputs)

    def match(self, cotangents: Sequence[Any]) -> list[Any] | None:
        """A cotangent for each floating-point output. A disabled output may keep a place."""
        places = [o for o in self.outputs if o is None or is_float(str(o.dtype))]
        if len(cotangents) == len(_floats(places)):
            return list(cotangents)
        if len(cotangents) == len(places):
            pairs = list(zip(places, cotangents, strict=True))
            if all(cotangent is None for output, cotangent in pairs if output is None):
                return [cotangent for output, cotangent in pairs if output is not None]
        return None

    def gradients(
        self, cotangents: Sequence[Any], wrt: Positions, tape: Tape
    ) -> tuple[te.Tensor, ...]:
        from te_ops._autodiff.backward import backward
        from te_ops._autodiff.bprop import check_cotangent

        seeds = list(zip(_floats(self.outputs), cotangents, strict=True))
        for position, (output, cotangent) in enumerate(seeds):
            check_cotangent(cotangent, output, f"cotangent {position}")
        wanted = self._wanted(wrt)
        gradients = backward(seeds, self.inputs, wanted, tape)
        return tuple(
            zeros_like(tensor) if gradient is None else gradient
            for tensor, gradient in zip(wanted, gradients, strict=True)
        )

    def _wanted(self, wrt: Positions) -> list[te.Tensor]:
        if wrt is None:
            if not _floats(self.inputs):
                raise BadType("expected a floating-point input to differentiate by, got none")
            return _floats(self.inputs)
        if max(wrt) >= len(self.inputs):
            raise BadValue(f"`wrt` must be positions among {len(self.inputs)} inputs, got {wrt}")
        for position in wrt:
            tensor = self.inputs[position]
            if not _floats([tensor]):
                raise BadType(
                    f"`wrt` names `{self.names[position]}`, which must be floating-point, "
                    f"got {None if tensor is None else tensor.dtype}"
                )
        return _floats([self.inputs[position] for position in wrt])


class _Miscount(BadType):
    """The cotangents are not as many as the outputs."""


def _split(
    forward: Definition, tensors: Sequence[Any], attributes: Mapping[str, Any]
) -> tuple[_Run, list[Any]]:
    """Trace the op on the leading tensors; those that remain are its cotangents.

    An op with optional or variadic inputs, such as another vjp, takes as many as leave a cotangent
    for each output.
    """
    named = len(forward.tensors)
    most = len(tensors) - 1 if forward.variadic else min(named, len(tensors) - 1)
    counts = sorted({forward.required, *range(forward.required, most + 1)}, key=named.__ne__)
    miscounts: list[Exception] = []
    failures: list[Exception] = []
    for count in counts:
        try:
            run = _Run.of(forward, tensors[:count], attributes)
        except Exception as error:
            failures.insert(len(failures) if isinstance(error, _Miscount) else 0, error)
            continue
        if (cotangents := run.match(tensors[count:])) is not None:
            return run, cotangents
        miscounts.append(
            _Miscount(
                f"expected the inputs ({', '.join(run.names[:count])}) and then "
                f"{len(_floats(run.outputs))} cotangent(s), one for each floating-point output "
                f"(None is zero), got {len(tensors) - count}"
            )
        )
    raise (miscounts + failures)[0]


def _floats(tensors: Sequence[te.Tensor | None]) -> list[te.Tensor]:
    return [tensor for tensor in tensors if tensor is not None and is_float(str(tensor.dtype))]
