"""An op compiled for fixed arrays, which can be inspected, saved and loaded."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from te_ops._errors import BadFile, BadType, BadValue, Unsupported, naming
from te_ops._jit.guards.check import NO_GUARDS, Guards
from te_ops._jit.memory_cache import count_call, counted, newest_first
from te_ops._jit.request import Request
from te_ops._runtime import arguments, arrays, artifact, devices, dynamo, files
from te_ops._runtime.arrays import Array
from te_ops._runtime.artifact import Artifact, Family
from te_ops._runtime.executable import Executable, FastPath
from te_ops._spec import Spec, is_number


class Kernel:
    """An op for given shapes, dtypes and memory orders. Made by `Op.compile` and `te_ops.load`."""

    #: What it was asked for by, if a tuner was listening then, which wants its calls counted.
    _recorded: Request | None = None

    def __init__(
        self,
        executable: Executable,
        guards: Guards = NO_GUARDS,
        recompile: Callable[[], tuple[str, Any]] | None = None,
    ) -> None:
        self._executable, self._guards, self._recompile = executable, guards, recompile
        self._signature = executable.signature
        self._fast_paths: tuple[FastPath, ...] = ()

    def __call__(self, /, *tensors: Any, out: Any = None, **attributes: Any) -> Any:
        """Run on arrays like those that it was compiled for."""
        if dynamo.is_tracing():
            return dynamo.untraced(self.__call__)(*tensors, out=out, **attributes)
        if not attributes:
            for fast_path in self._fast_paths:
                if (result := fast_path(tensors, out)) is not None:
                    return result
        with naming(self._signature.op):
            refuse_attributes(attributes)
            inputs, given = self._read(tensors), arguments.read_out(self._signature, out)
            specs = self._signature.inputs + self._signature.outputs
            for array, spec in zip(inputs + given, specs, strict=True):
                if array and spec:
                    _check_order(array, spec)
            result = self._executable.run(inputs, given)
            device = devices.at(self._executable.artifact.requirements.device)
            new = device.fast_path(self._executable, len(tensors), inputs, given)
            if self._recorded:
                count_call(self._recorded)
                new = new and counted(new, self._recorded)
            if new:
                self._fast_paths = newest_first(new, self._fast_paths)
            return result

    def source(self) -> str:
        """The generated code, as LLVM IR or as one CUDA C++ file."""
        return self._executable.artifact.source()

    def tir(self) -> Any:
        """The scheduled and lowered TIR that the code was generated from, as a `tvm.IRModule`."""
        with naming(self._signature.op):
            if self._recompile is None:
                raise Unsupported(
                    "a kernel that was loaded or unpickled has no TIR; compile its op to get that"
                )
            source, module = self._recompile()
            if source != self.source():
                raise BadValue(
                    "the op has changed since this kernel was compiled, so its TIR is gone; "
                    "compile it again"
                )
            return module

    def explain(self) -> str:
        """Each pass over memory, the bytes that it moves, and how it is scheduled."""
        return f"{self._signature}\n{self._executable.artifact.explanation}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `te_ops.load` reads without the compiler."""
        with naming(self._signature.op):
            target, content = _path(path), self._encode()
            with files.saving(target) as file:
                file.write(content)

    def __repr__(self) -> str:
        return f"<te_ops.Kernel {self._signature}>"

    def __copy__(self) -> "Kernel":
        return self

    def __deepcopy__(self, memo: Any) -> "Kernel":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Go to another process as the bytes of a saved kernel."""
        with naming(self._signature.op):
            return _decode, (self._encode(),)

    def _encode(self) -> bytes:
        return artifact.encode(self._to_save())

    def _to_save(self) -> Artifact | Family:
        return self._executable.to_save()

    def _read(self, tensors: Sequence[Any]) -> list[Array | None]:
        names, values = self._signature.input_names, self._complete(tensors)
        arrays.check_devices(names, values)
        inputs = list(map(read_input, names, values, self._signature.inputs))
        for array, spec in zip(inputs, self._signature.inputs, strict=True):
            if array and spec:
                arguments.check_shape_and_dtype(array, spec)
        return inputs

    def _complete(self, tensors: Sequence[Any]) -> list[Any]:
        """A value for each input, which is None for those that the kernel was compiled without."""
        names, specs = self._signature.input_names, self._signature.inputs
        if len(tensors) > len(specs) or any(specs[len(tensors) :]):
            expected = ", ".join(names)
            raise BadType(f"expected the tensors ({expected}), got {len(tensors)} of {len(names)}")
        values = [*tensors, *[None] * (len(specs) - len(tensors))]
        for name, value, spec in zip(names, values, specs, strict=True):
            if spec is None and value is not None:
                raise BadValue(f"`{name}` must be None, as it was when the kernel was compiled")
        return values


def refuse_attributes(attributes: Mapping[str, Any]) -> None:
    if attributes:
        raise BadType(
            f"a kernel takes no keyword but `out`, got `{next(iter(attributes))}`; "
            "fix attributes with `bind` before `compile`"
        )


def read_input(name: str, value: Any, spec: Spec | None) -> Array | None:
    if spec is None:
        return None
    if is_number(value):
        return arrays.read_number(name, value, spec.dtype)
    return arguments.read(name, value)


def _check_order(array: Array, spec: Spec) -> None:
    """Transposing on every call would cost more than the kernel, and nobody would know."""
    _, dense = arrays.layout(array.view.shape, array.view.strides, spec.dtype)
    if dense and array.spec.order != spec.order:
        raise BadValue(
            f"`{array.name}` must have the memory order {_describe_order(spec)}, "
            f"got {_describe_order(array.spec)}; compile for that order, or call the op itself"
        )


def _describe_order(spec: Spec) -> str:
    axes = list(range(len(spec.shape)))
    orders = {"C order": axes, "Fortran order": axes[::-1]}
    if len(axes) in (4, 5):
        orders = {"C order": axes, "channels_last": [0, *axes[2:], 1]} | orders
    for name, order in orders.items():
        if Spec(spec.shape, spec.dtype, order=order) == spec:
            return f"{spec.order} ({name})"
    return str(spec.order)


def load(path: str | os.PathLike[str]) -> Kernel:
    """Read a kernel that `Kernel.save` wrote. It is machine code: load only files you trust."""
    file = _path(path)
    try:
        saved = artifact.decode_saved(file.read_bytes())
    except OSError as error:
        raise BadFile(f"{file} cannot be read: {error.strerror}") from error
    except BadValue as error:
        raise BadValue(f"{file} {error}") from error.__cause__
    with naming(saved.signature.op):
        devices.at(saved.requirements.device).check(saved.requirements)
        return _kernel_of(saved)


def _decode(content: bytes) -> Kernel:
    """What the machine lacks is refused at the first call: an error here would hang a Pool."""
    return _kernel_of(artifact.decode_saved(content))


def _kernel_of(saved: Artifact | Family) -> Kernel:
    from te_ops._jit.dynamic_kernel import DynamicKernel

    return DynamicKernel.of(saved) if isinstance(saved, Family) else Kernel(devices.load(saved))


def _path(path: Any) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise BadType(f"`path` must be a file's path, got {type(path).__name__}") from None
    if not text or "\0" in text:
        raise BadValue(f"`path` must be a file's path, got {text!r}")
    return Path(text)
