"""Runs a program as a kernel."""

import contextlib
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import Error
from te_ops._frontend.definition import Definition
from te_ops._jit import dynamic
from te_ops._jit.op import Op
from te_ops._runtime.arrays import tensor_strides
from te_ops._runtime.domain import Extents
from te_ops._spec import Spec, Specs, is_fixed, specs_at, with_extents
from te_ops._symbolic.size import evaluate
from te_ops.torch._backend.program import Input, Program
from te_ops.torch._bridge.library import request_for

_ops: "weakref.WeakValueDictionary[str, Op]" = weakref.WeakValueDictionary()


class Region:
    """A node of the fused graph. It takes the program's tensors, then the length of each ruler."""

    def __init__(self, program: Program, device: torch.device, rulers: int) -> None:
        self.program, self.device = program, device
        self.op = _op_for(program)
        self.__name__ = program.name
        self._tensors = len(program.inputs) - rulers
        self._is_direct = not rulers and all(x.strides is None for x in program.inputs)
        targets = [output.target for output in program.outputs]
        self._targets = targets if any(target is not None for target in targets) else None

    def start(self, extents: Extents) -> None:
        """Begin to build the kernel, beside the graph's others."""
        specs = specs_at(tuple(x.argument for x in self.program.inputs), extents)
        with contextlib.suppress(Error):  # The call will say why.
            dynamic.start(request_for(self.op, specs, self.device))

    def __call__(self, *values: Any) -> Sequence[Tensor]:
        arguments = values if self._is_direct else self._arguments(values)
        out = self._targets and [None if i is None else values[i] for i in self._targets]
        try:
            if not self._is_direct:
                self._check_strides(values, arguments)
            return self.op(*arguments, out=out)
        except Error as error:
            failure = error
        # If the fault is the caller's, such as a bad index, PyTorch now raises its own error.
        results = self._run_in_pytorch(values, arguments)
        warnings.warn(f"a region runs in PyTorch: {failure}", RuntimeWarning, stacklevel=2)
        return results

    def _arguments(self, values: Sequence[Any]) -> list[Tensor]:
        tensors = map(_span, values[: self._tensors], self.program.inputs)
        lengths = values[self._tensors :]
        return [*tensors, *(torch.empty(n, dtype=torch.uint8, device=self.device) for n in lengths)]

    def _check_strides(self, values: Sequence[Any], arguments: Sequence[Tensor]) -> None:
        """PyTorch's fake tensors do not always have the strides that its ops give."""
        for x, given in zip(values, self.program.inputs, strict=True):
            if given.strides and x.stride() != given.strides:
                extents = self.program.extents([x.shape for x in arguments])
                axes = zip(x.shape, x.stride(), given.strides, strict=True)
                if any(n > 1 and step != evaluate(due, extents) for n, step, due in axes):
                    raise Error(f"an input has the strides {x.stride()}, and not {given.strides}")

    def _run_in_pytorch(self, values: Sequence[Any], arguments: Sequence[Tensor]) -> list[Tensor]:
        extents = self.program.extents([x.shape for x in arguments])
        outputs = self.program.outputs
        results = [
            _copy_as(with_extents(output.spec, extents), result)
            for output, result in zip(outputs, self.program.interpret(values, extents), strict=True)
        ]
        return [
            result if output.target is None else values[output.target].copy_(result)
            for output, result in zip(outputs, results, strict=True)
        ]


def _span(x: Tensor, given: Input) -> Tensor:
    if given.strides is None:
        return x
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1,), (1,))


def _copy_as(spec: Spec, x: Tensor) -> Tensor:
    return x.new_empty_strided(spec.shape, tensor_strides(spec)).copy_(x)


def _op_for(program: Program) -> Op:
    if op := _ops.get(program.digest):
        return op
    pattern = [x.argument for x in program.inputs]

    def with_run_time_extents(call: Specs) -> tuple[Specs, Extents]:
        specs = [spec for spec in call if spec]
        pairs = zip(pattern, specs, strict=True)
        named = (Spec(ours.shape, spec.dtype, order=spec.order) for ours, spec in pairs)
        extents = program.extents([spec.shape for spec in specs])
        return (call, {}) if 0 in extents.values() else (tuple(named), extents)

    definition = Definition(
        program.lower,
        name=program.name,
        identity=program.identity,
        dynamic=False if all(map(is_fixed, pattern)) else with_run_time_extents,
    )
    definition.output_orders = tuple(output.spec.order for output in program.outputs)
    _ops[program.digest] = op = Op(definition)
    return op
