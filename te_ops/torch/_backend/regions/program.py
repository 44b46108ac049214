"""A region as plain data. Equal programs share a kernel, which is found on disk without TVM."""

from __future__ import annotations

import functools
import hashlib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_ops._frontend.values import shape_of
from te_ops._spec import Spec
from te_ops._symbolic.size import Size, as_symbol, evaluate, substitute
from te_ops.torch._backend.graphs.nodes import as_lowering_takes
from te_ops.torch._backend.lowerings import LOWERINGS, Kind, Result
from te_ops.torch._backend.lowerings.stages import cast
from te_ops.torch._backend.lowerings.views import strided
from te_ops.torch._backend.lowerings.wrapped import KERNEL
from te_ops.torch._bridge.names import op_named
from te_ops.torch._bridge.partition import stable_name


@dataclass(frozen=True)
class Value:
    """An input or an instruction's result, by its position among them all."""

    position: int
    #: Which one, if the instruction has several.
    item: int | None = None


class Input(NamedTuple):
    spec: Spec
    #: For a tensor with gaps or repeats. The kernel takes the stretch of memory that it spans.
    strides: tuple[int, ...] | None = None

    @property
    def argument(self) -> Spec:
        if self.strides is None:
            return self.spec
        last = sum((n - 1) * step for n, step in zip(self.spec.shape, self.strides, strict=True))
        return Spec([last + 1], self.spec.dtype)


class Instruction(NamedTuple):
    #: Such as "aten.add.Tensor".
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: A `Result`, or a tuple of them.
    results: Any

    @property
    def op(self) -> Any:
        return operator.attrgetter(self.name)(torch.ops)

    @property
    def kind(self) -> Kind:
        return LOWERINGS[self.op].kind

    @property
    def word(self) -> str:
        """The op's name as a user knows it, and as an identifier."""
        name = op_named(self.args[0]).__name__ if self.op is KERNEL else self.name.split(".")[1]
        return "_".join(re.findall("[A-Za-z][A-Za-z0-9]*", name)) or "op"


class Output(NamedTuple):
    value: Value
    spec: Spec
    #: The input that it overwrites, if any.
    target: int | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """Each run-time extent is by itself the length of some input's axis."""

    inputs: tuple[Input, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    @property
    def identity(self) -> str | None:
        """What fixes its maths in any process, unless it calls an op of the user's."""
        wrapped = (op_named(step.args[0]) for step in self.instructions if step.op is KERNEL)
        return f"te_ops.torch.region:{self.digest}" if all(map(stable_name, wrapped)) else None

    @functools.cached_property
    def name(self) -> str:
        """Its first few ops, those that take a pass first."""
        kinds = (Kind.REDUCTION, Kind.POINTWISE)
        words = dict.fromkeys(i.word for kind in kinds for i in self.instructions if i.kind is kind)
        # The digest of a program with a user's op is new in each process.
        return "_".join([*words][:3] + [self.digest[:6]] * bool(self.identity))

    def extents(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The run-time extents, from the shapes of the kernel's arguments."""
        return {
            found.name: length
            for given, shape in zip(self.inputs, shapes, strict=True)
            for n, length in zip(given.argument.shape, shape, strict=True)
            if (found := as_symbol(n))
        }

    def lower(self, *tensors: Any) -> tuple[Any, ...]:
        """The outputs as TE tensors, from the kernel's arguments."""
        size = functools.partial(substitute, values=self.extents([*map(shape_of, tensors)]))
        inputs = [
            x if steps is None else strided(x, [*map(size, spec.shape)], [*map(size, steps)])
            for x, (spec, steps) in zip(tensors, self.inputs, strict=True)
        ]
        return self._evaluate(inputs, size, _lower)

    def interpret(self, tensors: Sequence[Tensor], extents: Mapping[str, int]) -> tuple[Any, ...]:
        """The outputs, computed by PyTorch one op at a time. It overwrites no input."""
        return self._evaluate(tensors, functools.partial(evaluate, values=extents), _interpret)

    def _evaluate(
        self, inputs: Sequence[Any], size: Callable[[int], int], run: Callable[..., Any]
    ) -> tuple[Any, ...]:
        values = list(inputs)

        def resolve(x: Any) -> Any:
            if isinstance(x, Value):
                return values[x.position] if x.item is None else values[x.position][x.item]
            if isinstance(x, Result):
                return x._replace(shape=resolve(x.shape))
            if isinstance(x, list | tuple):
                return tuple(map(resolve, x)) if isinstance(x, tuple) else [*map(resolve, x)]
            return size(x) if isinstance(x, Size) else x

        for step in self.instructions:
            kwargs = {name: resolve(x) for name, x in step.kwargs.items()}
            values.append(run(step.op, resolve(step.args), kwargs, resolve(step.results)))
        return tuple(resolve(output.value) for output in self.outputs)


def _lower(op: Any, args: Any, kwargs: Any, results: Any) -> Any:
    args, kwargs = as_lowering_takes(op, args, kwargs)
    made = LOWERINGS[op].function(results, *args, **kwargs)
    if isinstance(results, Result):
        return cast(made, results.dtype)
    pairs = zip(made, results, strict=True)
    return [None if x is None or result is None else cast(x, result.dtype) for x, result in pairs]


def _interpret(op: Any, args: Any, kwargs: Any, results: Any) -> Any:
    # A kernel's output may have other strides than eager's, and so not allow the same views.
    aten = torch.ops.aten
    if op in (aten.view.default, aten._unsafe_view.default, aten.as_strided.default):
        return args[0].reshape(results.shape)
    if op is aten.as_strided_scatter.default:
        return args[1].reshape(results.shape)
    if op is aten.native_group_norm_backward.default:  # It assumes that dy lies as x does.
        args = [x.contiguous() if isinstance(x, Tensor) else x for x in args]
    return (aten.copy if op is aten.copy_.default else op)(*args, **kwargs)
