"""The first two compiler passes: trace an op's function to a TE graph, and lower that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import te

from te_ops._errors import BadType, BadValue, Error
from te_ops._frontend import attribute_values
from te_ops._frontend.definition import Definition, star_hint
from te_ops._frontend.extents import to_tir
from te_ops._frontend.results import is_sequence
from te_ops._frontend.scope import tracing
from te_ops._frontend.tape import apply, outputs_of
from te_ops._frontend.topi_repairs.routing import culprit
from te_ops._ir.graph import Graph
from te_ops._lower.graph import read_graph
from te_ops._pipeline.isolation import Isolation, isolated
from te_ops._pipeline.observers import Pass, Reporter, Snapshot
from te_ops._runtime.artifact import Signature
from te_ops._spec import Spec

#: Calls the function that it is given, and returns its result. The guards record it meanwhile.
Follow = Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True)
class Traced:
    """A traced and lowered op. The graph leaves out the inputs and outputs that are None."""

    signature: Signature
    graph: Graph
    named_tuple: type | None

    @property
    def argument_names(self) -> list[str]:
        return [name for name, _ in self.signature.arrays()]


def trace(
    definition: Definition,
    specs: Sequence[Spec | None],
    attributes: Mapping[str, Any],
    follow: Follow = lambda run: run(),
) -> Traced:
    reporter, names = Reporter(definition.name), definition.tensor_names(len(specs))
    inputs = [spec and _placeholder(name, spec) for name, spec in zip(names, specs, strict=True)]
    with as_our_error("tracing", _hint(definition, names, specs)), tracing({}):
        result = follow(lambda: apply(definition, inputs, attributes))
    outputs = outputs_of(result)
    if all(output is None for output in outputs):
        raise BadType(f"the function must return at least one TE tensor, got {result!r}")
    given = [(tensor, spec) for tensor, spec in zip(inputs, specs, strict=True) if spec]
    returned = [output for output in outputs if output is not None]
    reporter.report(Snapshot(Pass.TRACED, ([tensor for tensor, _ in given], returned)))
    with as_our_error("reading the graph"):
        graph = read_graph(given, returned, definition.output_orders)

    named_tuple = type(result) if hasattr(result, "_fields") else None
    if named_tuple:
        form, output_names = f"{named_tuple.__module__}:{named_tuple.__name__}", result._fields
    elif is_sequence(result):
        form, output_names = "tuple", tuple(f"out{i}" for i in range(len(outputs)))
    else:
        form, output_names = "array", ("out",)
    remaining = iter(graph.outputs)
    signature = Signature(
        op=definition.name,
        attributes=attribute_values.describe(attributes),
        input_names=names,
        inputs=tuple(specs),
        output_names=output_names,
        outputs=tuple(None if output is None else next(remaining) for output in outputs),
        result=form,
    )
    traced = Traced(signature, graph, named_tuple)
    reporter.report(Snapshot(Pass.LOWERED, graph.stages, graph, traced.argument_names))
    return traced


def _placeholder(name: str, spec: Spec) -> te.Tensor:
    return te.placeholder([*map(to_tir, spec.shape)], spec.dtype, name)


def _hint(definition: Definition, names: Sequence[str], specs: Sequence[Spec | None]) -> str:
    """For an error message: the inputs, and the likely cause if one is a scalar or None."""
    given = list(zip(names, specs, strict=True))
    hint = f" (inputs: {', '.join(f'{name}: {spec}' for name, spec in given) or 'none'})"
    if nones := [name for name, spec in given[: definition.required] if spec is None]:
        hint += f"; `{nones[0]}` is None"
    scalars = [name for name, spec in given[1:] if spec and not spec.shape]
    if scalars and not definition.attributes:
        hint += f"; `{scalars[0]}` is a 0-d tensor here: {star_hint(scalars[0])}"
    return hint


@contextmanager
def as_our_error(doing: str, hint: str = "", isolation: Isolation = isolated) -> Iterator[None]:
    """Turn what the user's function or TVM raises into a te_ops.Error of the same sort."""
    try:
        with isolation():
            yield
    except Error:
        raise
    except Exception as error:
        kinds = {TypeError: BadType, ValueError: BadValue, AssertionError: BadValue}
        ours = next((kinds[kind] for kind in kinds if isinstance(error, kind)), Error)
        doing = f"{doing} {name}" if (name := culprit(error)) else doing
        raise ours(f"{doing} failed with {type(error).__name__}: {error}{hint}") from error
