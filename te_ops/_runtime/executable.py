"""Calls a kernel on any arrays: checks them, copies the ones it must, and allocates the rest."""

import collections
import functools
import keyword
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from te_ops._errors import BadType, BadValue
from te_ops._jit.guards.check import NO_GUARDS
from te_ops._runtime import arrays, overlap
from te_ops._runtime.arrays import Array
from te_ops._runtime.artifact import Artifact, Signature
from te_ops._runtime.cpu import allocate, loader, threads
from te_ops._spec import Spec

Pack = Callable[[Sequence[Any]], Any]


class Executable:
    """An artifact, linked when it is first run. `pack` turns its outputs into the op's result."""

    #: Compiles the op again, for the generated source and its TIR. A saved kernel has no op.
    recompile: Callable[[], tuple[str, Any]] | None = None
    #: What its trace read. While they hold, a new trace would give the same kernel.
    guards = NO_GUARDS

    def __init__(self, artifact: Artifact, named_tuple: type | None = None) -> None:
        self.artifact = artifact
        self.signature = artifact.signature
        self.pack = _packer(artifact.signature, named_tuple)
        self._entries: loader.Entries | None = None

    @property
    def entries(self) -> loader.Entries:
        if self._entries is None:
            self._entries = loader.link(self.artifact)
        return self._entries

    def to_save(self) -> Artifact:
        return self.artifact

    def read_out(self, out: Any, unversioned: Collection[int] = ()) -> list[Array | None]:
        """Check `out=`, and return the array given for each output.

        Autograd is not told of a write to the outputs at the positions `unversioned`.
        """
        specs, names = self.signature.outputs, self.signature.output_names
        if out is None:
            return [None] * len(specs)
        is_sequence = isinstance(out, tuple | list)
        given = list(out) if is_sequence else [out]
        if len(given) != len(specs):
            raise BadValue(
                f"`out` must be a tuple with an array or None for each of ({', '.join(names)}), "
                f"got {len(given) if is_sequence else type(out).__name__}"
            )
        labels = [f"out[{i}]" for i in range(len(given))] if is_sequence else ["out"]
        arrays.check_devices(labels, given)
        read = enumerate(map(_read_output, labels, given, specs))
        return [replace(a, versioned=False) if a and i in unversioned else a for i, a in read]

    def unsafe_outputs(
        self, inputs: Sequence[Array | None], given: Sequence[Array | None]
    ) -> set[int]:
        """Those in `out=` that are an input which the kernel may read after it has written them."""
        aliases = overlap.find_aliases(given, inputs)
        return {output for output, _ in aliases - self.artifact.in_place}

    def run(self, inputs: Sequence[Array | None], given: Sequence[Array | None]) -> Any:
        """Run on inputs whose shapes and dtypes are the signature's, and the result of read_out."""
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
        results, targets, copy_back = list[Any](), [], []
        for position, (array, spec) in enumerate(zip(given, self.signature.outputs, strict=True)):
            if spec is None:
                results.append(None)
                continue
            if array is None:
                result, target = _fresh(spec, namespace)
            elif lies_as(array, spec) and position not in unsafe:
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


def executable_of(artifact: Artifact, named_tuple: type | None = None) -> Executable:
    if artifact.requirements.device == "cuda":
        from te_ops._runtime.cuda.executable import CudaExecutable

        return CudaExecutable(artifact, named_tuple)
    return Executable(artifact, named_tuple)


def lies_as(array: Array, spec: Spec | None) -> bool:
    """Whether the kernel can use the array's own memory."""
    return array.direct and array.spec == spec


def check_shape_and_dtype(array: Array, spec: Spec) -> None:
    if array.spec.dtype != spec.dtype:
        raise BadType(f"`{array.name}` must have dtype {spec.dtype}, got {array.spec.dtype}")
    if array.spec.shape != spec.shape:
        raise BadValue(f"`{array.name}` must have shape {spec.shape}, got {array.spec.shape}")


def mark_modified(tensors: Sequence[Any]) -> None:
    """Tell autograd, which would otherwise differentiate with the new values."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def is_frozen(tensor: Any) -> bool:
    """An inference tensor has no version counter to bump."""
    return tensor.is_inference() and not sys.modules["torch"].is_inference_mode_enabled()


def _read_output(name: str, value: Any, spec: Spec | None) -> Array | None:
    if value is None:
        return None
    if spec is None:
        raise BadValue(f"`{name}` must be None, since that output is disabled")
    array = arrays.read(name, value)
    check_shape_and_dtype(array, spec)
    if arrays.is_zero_tensor(value):
        raise BadValue(f"`{name}` must be writable, got one of PyTorch's immutable zero tensors")
    if isinstance(value, np.generic) or not array.view.flags.writeable:
        raise BadValue(f"`{name}` must be writable, got a read-only {type(value).__name__}")
    if arrays.is_torch(value) and is_frozen(value):
        raise BadValue(f"`{name}` is an inference tensor, writable only in inference mode")
    return array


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
    if lies_as(array, spec):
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


def _packer(signature: Signature, named_tuple: type | None) -> Pack:
    if signature.result == "array":
        return operator.itemgetter(0)
    if signature.result == "tuple":
        return tuple
    kind = named_tuple or _find_named_tuple(signature.result, signature.output_names)
    return functools.partial(tuple.__new__, kind)


def _find_named_tuple(path: str, fields: tuple[str, ...]) -> type:
    """The op's own result type if it is loaded, or one like it. Imports nothing."""
    module, _, name = path.partition(":")
    kind: Any = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    return kind if getattr(kind, "_fields", None) == fields else _named_tuple(path, fields)


@functools.lru_cache(maxsize=256)
def _named_tuple(path: str, fields: tuple[str, ...]) -> type:
    name = path.partition(":")[2]
    is_name = name.isidentifier() and not keyword.iskeyword(name)
    make: Any = collections.namedtuple
    kind = make(name if is_name else "Result", fields, rename=True)
    # No module has this type, so a worker could not otherwise send a result back.
    kind.__reduce__ = lambda result: (_rebuild, (path, fields, tuple(result)))
    return kind


def _rebuild(path: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return tuple.__new__(_find_named_tuple(path, fields), values)
