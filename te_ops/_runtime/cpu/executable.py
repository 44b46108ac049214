"""The general call on the CPU: copies the arrays that it must, and allocates the outputs."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from te_ops._errors import BadType, BadValue
from te_ops._runtime import arrays
from te_ops._runtime.arrays import Array, Arrays
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.cpu import allocate, loader, threads
from te_ops._runtime.executable import Executable
from te_ops._spec import Spec


class CpuExecutable(Executable):
    def __init__(self, artifact: Artifact, named_tuple: type | None = None) -> None:
        super().__init__(artifact, named_tuple)
        # The copies that `at` makes share it.
        self._link = functools.cache(lambda: loader.link(artifact))

    @property
    def entries(self) -> loader.Entries:
        return self._link()

    def run(self, inputs: Arrays, given: Arrays) -> Any:
        if (device := arrays.device_of([*inputs, *given])) != "cpu":
            name = next(a.name for a in [*inputs, *given] if a and not arrays.is_scalar(a.value))
            raise BadValue(
                f"`{name}` is on {device}, and the kernel is for the CPU; "
                'compile it with target="cuda"'
            )
        run_addresses = self.entries.run_addresses
        threads.notice_torch()
        present = {i: array for i, array in enumerate(inputs) if array}
        unsafe = self.unsafe_outputs(inputs, given)
        namespace = allocate.namespace_of([array.value for array in present.values()])

        sources = [_as_spec(array, self.signature.inputs[i]) for i, array in present.items()]
        if self.extents:
            sources.append(np.array(self.extents, np.int64))
        results, targets, copy_back = list[Any](), [], []
        for position, (array, spec) in enumerate(zip(given, self.signature.outputs, strict=True)):
            if spec is None:
                results.append(None)
                continue
            if array is None:
                result, target = _fresh(spec, namespace)
            elif array.lies_as(spec) and position not in unsafe:
                result, target = array.value, arrays.address(array.view)
            else:
                temporary, target = _fresh(spec, np)
                result = array.value
                copy_back.append((array, temporary))
            results.append(result)
            targets.append(target)

        mark_modified([a.value for a in given if a and a.versioned and arrays.is_torch(a.value)])
        try:
            run_addresses(*map(arrays.address, sources), *targets)
        except Exception as error:
            raise loader.failure(error) from error
        for array, temporary in copy_back:
            _copy(array.view, temporary, array)
        if namespace not in (np, sys.modules.get("torch")):
            results = [
                result if array or result is None else namespace.asarray(result)
                for array, result in zip(given, results, strict=True)
            ]
        return self.pack(results)


def mark_modified(tensors: Sequence[Any]) -> None:
    """Tell autograd, which would otherwise differentiate with the new values."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def _fresh(spec: Spec, namespace: Any) -> tuple[Any, int]:
    if namespace.__name__ == "torch":
        tensor = allocate.torch_allocator(spec)()
        if type(tensor) is not namespace.Tensor:
            raise BadType(f"PyTorch must allocate real outputs, got a {type(tensor).__name__}")
        return tensor, tensor.data_ptr()
    try:
        view = allocate.numpy_allocator(spec)()
    except MemoryError as error:
        raise loader.failure(error) from error
    return view, arrays.address(view)


def _as_spec(array: Array, spec: Any) -> np.ndarray:
    if array.lies_as(spec):
        return array.view
    copy = allocate.numpy_allocator(spec)()
    _copy(copy, array.view, array)
    return copy


def _copy(target: np.ndarray, source: np.ndarray, array: Array) -> None:
    """Copy to or from `array`. PyTorch may hold a tensor's negation, with a flag that says so."""
    if arrays.is_torch(array.value) and array.value.is_neg():
        np.negative(source, out=target)
    else:
        np.copyto(target, source)
