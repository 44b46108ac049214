"""Runs a program as a kernel."""

import contextlib
import functools
import operator
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import Error, OutOfMemory
from te_ops._frontend.definition import Definition
from te_ops._jit import builders, dynamic, memory_cache
from te_ops._jit.guards.check import NO_GUARDS, Guards
from te_ops._jit.op import Op
from te_ops._jit.request import Request
from te_ops._runtime.arguments import read
from te_ops._runtime.arrays import Array, tensor_strides
from te_ops._runtime.domain import Extents
from te_ops._spec import Spec, Specs, is_fixed, specs_at, with_extents
from te_ops._symbolic.size import as_symbol, evaluate
from te_ops.torch._backend.regions.direct import direct_call, direct_launch
from te_ops.torch._backend.regions.program import Input, Program
from te_ops.torch._bridge.library import request_for

#: A ruler takes memory, though nothing reads it. A hash or a time may be any 64-bit number.
_LONGEST_RULER = 1 << 30

_ops: "weakref.WeakValueDictionary[str, Op]" = weakref.WeakValueDictionary()
_unbuilt: "weakref.WeakSet[Op]" = weakref.WeakSet()
_warned_of: "weakref.WeakSet[Op]" = weakref.WeakSet()
#: NVIDIA's compiler at work on an op's kernel.
_cubins: "weakref.WeakKeyDictionary[Op, builders.Build[None]]" = weakref.WeakKeyDictionary()


class Region:
    """A node of the fused graph. It takes the program's tensors, then the length of each ruler.

    Nothing but the call holds the tensors at the positions `dying`, though their memory may be
    another's too.
    """

    def __init__(
        self, program: Program, device: torch.device, rulers: int, dying: tuple[int, ...] = ()
    ) -> None:
        self.program, self.device, self.dying = program, device, dying
        self.op = op_for(program)
        self.__name__ = program.name
        self._tensors, self._rulers = len(program.inputs) - rulers, rulers
        self._is_dense = not rulers and all(x.strides is None for x in program.inputs)
        self._targets = [output.target for output in program.outputs]
        self._updates = any(target is not None for target in self._targets)
        self._measured = _measured(program.inputs[: self._tensors])
        # Direct calls lie among the op's fast paths, so that whatever drops those drops them too.
        self._memory = memory_cache.of(self.op._definition)
        # GPUs share the op, and a region such as `arange` has no tensor to tell them apart by.
        self._key = f"{device}, dying {dying}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, (self.program, self.device, self._rulers, self.dying)

    def taking(self, dying: tuple[int, ...]) -> "Region":
        dying = tuple(position for position in dying if position not in self._targets)
        return Region(self.program, self.device, self._rulers, dying) if dying else self

    def request(self, extents: Extents) -> Request:
        specs = specs_at(tuple(x.argument for x in self.program.inputs), extents)
        return request_for(self.op, specs, self.device)

    def start(self, extents: Extents) -> None:
        """Begin to build the kernel, beside the graph's others."""
        with contextlib.suppress(Error):  # The call will say why.
            build = dynamic.start(self.request(extents)).build
            if self.device.type == "cuda" and self.op not in _cubins:
                finish = functools.partial(_compile_cubin, build, self.device.index)
                _cubins[self.op] = builders.submit(finish)

    def has_failed(self) -> bool:
        """Whether it has run in PyTorch."""
        return self.op in _warned_of or self.op in _unbuilt

    def guards(self) -> Guards:
        """On the state of Python that ops of the user's have read, in its kernels so far."""
        kernels = () if self.program.identity else [*self._memory.kernels.values()]
        return functools.reduce(operator.or_, (kernel.guards for kernel in kernels), NO_GUARDS)

    def __call__(self, *values: Any) -> Sequence[Tensor]:
        key: Hashable = self._key
        tensors = values
        if self._measured or self._rulers:
            tensors = values[: self._tensors]
            key = key, *[values[i].shape for i in self._measured], *values[self._tensors :]
        try:
            calls: Any = self._memory.fast_paths.get(key, ())
            for hold, call in calls:
                if (not hold or hold()) and (results := call(tensors)) is not None:
                    return results
            if self.op not in _unbuilt:
                return self._run_kernel(values, key)
            failure = None
        except OutOfMemory:
            raise
        except Error as error:
            failure = str(error)
        # If the fault is the caller's, such as a bad index, PyTorch now raises its own error.
        results = self._run_in_pytorch(values)
        if failure and self.op not in _warned_of:
            _warned_of.add(self.op)
            message = f"a region runs in PyTorch: {failure} (in te_ops::{self.__name__})"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return results

    def _run_kernel(self, values: Sequence[Any], key: Hashable) -> Sequence[Tensor]:
        if any(length < 0 for length in values[self._tensors :]):
            raise Error("it takes a negative number that varies from call to call")
        if any(length > _LONGEST_RULER for length in values[self._tensors :]):
            raise Error("it takes a huge number that varies from call to call")
        arguments = values if self._is_dense else self._arguments(values)
        if not self._is_dense:
            self._check_strides(values, arguments)
        if results := self._call_directly(values, arguments, key):
            return results
        out = [None if i is None else values[i] for i in self._targets] if self._updates else None
        return self.op(*arguments, out=out)

    def _call_directly(
        self, values: Sequence[Any], arguments: Sequence[Tensor], key: Hashable
    ) -> Sequence[Tensor] | None:
        """Make a direct call for tensors like these, unless one of them needs a copy."""
        inputs, tensors = _read(arguments), values[: self._tensors]
        executable, guards = self._find_kernel(inputs)
        if not all(map(Array.lies_as, inputs, executable.signature.inputs)):
            return None
        call: Any
        if self.device.type == "cuda":
            call = direct_launch(executable, tensors, inputs, self._targets)
        else:
            call = direct_call(executable, tensors, self._targets, self.dying)
        del inputs  # They are views of the tensors' memory.
        if results := call and call(tensors):
            self._memory.add_fast_path(key, call, guards)
        return results

    def _find_kernel(self, inputs: Sequence[Array]) -> tuple[Any, Guards]:
        """If it cannot be built, later calls do not try again."""
        try:
            request = request_for(self.op, tuple(x.spec for x in inputs), self.device)
            found: tuple[Any, Guards] = dynamic.find(request)
            if self.device.type == "cuda":
                if cubin := _cubins.get(self.op):
                    cubin.result()
                found[0].launcher(self.device.index)
            return found
        except Error as error:
            if not isinstance(error, OutOfMemory):
                _unbuilt.add(self.op)
            raise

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

    def _run_in_pytorch(self, values: Sequence[Any]) -> list[Tensor]:
        tensors = map(_span, values[: self._tensors], self.program.inputs)
        lengths = ([length] for length in values[self._tensors :])
        extents = self.program.extents([*(x.shape for x in tensors), *lengths])
        outputs = self.program.outputs
        results = [
            _copy_as(with_extents(output.spec, extents), result)
            for output, result in zip(outputs, self.program.interpret(values, extents), strict=True)
        ]
        return [
            result if output.target is None else values[output.target].copy_(result)
            for output, result in zip(outputs, results, strict=True)
        ]


def _compile_cubin(build: builders.Build[Any], gpu: int) -> None:
    """Into the disk cache, where the first call finds it. That call also reports any failure."""
    with contextlib.suppress(Exception):
        build.result().compile_for(gpu)


def _measured(inputs: Sequence[Input]) -> list[int]:
    """Inputs whose shapes, between them, show each run-time extent."""
    firsts = {
        found.name: position
        for position, x in reversed([*enumerate(inputs)])
        for n in x.spec.shape
        if (found := as_symbol(n))
    }
    return sorted({*firsts.values()})


def _read(arguments: Sequence[Tensor]) -> list[Array]:
    return [read(f"input {position}", x) for position, x in enumerate(arguments)]


def _span(x: Tensor, given: Input) -> Tensor:
    if given.strides is None:
        return x
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((last + 1,), (1,))


def _copy_as(spec: Spec, x: Tensor) -> Tensor:
    return x.new_empty_strided(spec.shape, tensor_strides(spec)).copy_(x)


def op_for(program: Program) -> Op:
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
