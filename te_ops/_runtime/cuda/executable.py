"""The general call on a GPU: launches on the current stream of the arrays' library, and returns."""

import contextlib
from collections.abc import Mapping
from typing import Any

from te_ops._errors import BadType, BadValue, Error, Unsupported
from te_ops._runtime import arrays
from te_ops._runtime.arrays import Array, Arrays
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.cuda import binary, compiler, driver
from te_ops._runtime.cuda.frameworks import Framework, framework_of
from te_ops._runtime.cuda.launcher import Abi1Launcher, Launcher
from te_ops._runtime.executable import Executable
from te_ops._runtime.lock import LOCK
from te_ops._spec import Spec
from te_ops._symbolic.size import evaluate


class CudaExecutable(Executable):
    """An artifact, compiled and loaded on each GPU when it is first run there."""

    def __init__(self, artifact: Artifact, named_tuple: type | None = None) -> None:
        binary.check(artifact.requirements)
        super().__init__(artifact, named_tuple)
        self.program = self._unbound_program = binary.program(artifact)
        declared = iter(self.program.alignments)
        specs = self.signature.inputs + self.signature.outputs
        #: For each input and then each output of the signature.
        self.alignments = [next(declared) if spec else 1 for spec in specs]
        #: The positions of the inputs that may be given as numbers.
        self.scalars = [p for p, s in enumerate(self.signature.inputs) if s and not s.shape]
        self._launchers: dict[driver.Device, Launcher] = {}
        # The first launcher on each GPU. The copies that `at` makes share these, and so the cubin.
        self._loaded: dict[driver.Device, Launcher] = {}

    def at(self, extents: Mapping[str, int]) -> "CudaExecutable":
        bound = super().at(extents)
        bound.program = self._unbound_program.map_sizes(lambda size: evaluate(size, extents))
        bound._launchers = {}
        return bound

    def to_save(self) -> Artifact:
        """With its cubin if there is a compiler here, so that none is needed where it is loaded."""
        if binary.cubin(self.artifact):
            return self.artifact
        present = driver.present_device()
        newest = present.driver.version[0] if present else None
        try:
            cubin = compiler.compile_cubin(
                self.artifact.source(), binary.architecture(self.artifact), newest
            )
        except Unsupported:
            return self.artifact
        return binary.with_cubin(self.artifact, cubin)

    def launcher(self, index: int) -> Launcher:
        device = driver.device(index)
        if device not in self._launchers:
            with LOCK:
                if device not in self._loaded:
                    self._loaded[device] = self._load(device)
                loaded = self._loaded[device]
                self._launchers[device] = loaded.at(self.program) if self.extents else loaded
        return self._launchers[device]

    def compile_for(self, index: int) -> bytes:
        """The cubin for a GPU. It takes no lock, so several threads may compile at once."""
        device = driver.device(index)
        return compiler.compile_cubin(self.artifact.source(), device.arch, device.driver.version[0])

    def is_usable(self, array: Array, position: int) -> bool:
        """Whether the kernel can work on the array's own memory. Outputs count after the inputs."""
        spec = (self.signature.inputs + self.signature.outputs)[position]
        aligned = arrays.address(array.view) % self.alignments[position] == 0
        return array.view.size == 0 or (aligned and array.lies_as(spec))

    def run(self, inputs: Arrays, given: Arrays) -> Any:
        framework, device = library_and_gpu([*inputs, *given])
        launch, unsafe = self.launcher(device), self.unsafe_outputs(inputs, given)
        with framework.on_device(device):
            sources = [self._source(framework, inputs, p) for p in range(len(inputs))]
            targets = [self._target(framework, given, p, unsafe) for p in range(len(given))]
            workspace = framework.allocator(Spec((launch.workspace_bytes,), "uint8"))()
            addresses = [
                0 if arrays.is_scalar(value) else framework.address(value)
                for value in (workspace, *sources, *targets)
                if value is not None
            ]
            framework.mark_modified([array.value for array in given if array and array.versioned])
            launch(framework.stream(device), *addresses, *(_bytes(inputs[p]) for p in self.scalars))
            for array, target in zip(given, targets, strict=True):
                if array and array.value is not target:
                    framework.copy(array.value, target)
        return self.pack([a.value if a else t for a, t in zip(given, targets, strict=True)])

    def _source(self, framework: Framework, inputs: Arrays, position: int) -> Any:
        """The input itself, or a copy that the kernel can read."""
        array, spec = inputs[position], self.signature.inputs[position]
        if not (array and spec):
            return None
        if arrays.is_scalar(array.value) or self.is_usable(array, position):
            return array.value
        copy = framework.allocator(spec)()
        framework.copy(copy, array.value)
        return copy

    def _target(self, framework: Framework, given: Arrays, position: int, unsafe: set[int]) -> Any:
        """The array in `out=` itself, or a new one that the kernel can write."""
        array, spec = given[position], self.signature.outputs[position]
        among_all = len(self.signature.inputs) + position
        if array and position not in unsafe and self.is_usable(array, among_all):
            return array.value
        return spec and framework.allocator(spec)()

    def _load(self, device: driver.Device) -> Launcher:
        built_for = binary.architecture(self.artifact)
        if binary.capability(device.arch) < binary.capability(built_for):
            raise Unsupported(
                f"the kernel needs {built_for} or later, and cuda:{device.index} is {device.arch}; "
                f'compile it with target="cuda:{device.arch}"'
            )
        kind = Abi1Launcher if self.artifact.requirements.abi == 1 else Launcher
        present = [p for p, spec in enumerate(self.signature.inputs) if spec]
        scalars = list(map(present.index, self.scalars))
        if cubin := binary.cubin(self.artifact):
            # The driver refuses one for another generation, or from a compiler newer than itself.
            with contextlib.suppress(Error):
                return kind(device, cubin, self.program, scalars)
        return kind(device, self.compile_for(device.index), self.program, scalars)


def _bytes(array: Any) -> bytes:
    """Of a number. An array on the GPU passes none."""
    return array.view.tobytes() if arrays.is_scalar(array.value) else b""


def library_and_gpu(arguments: Arrays) -> tuple[Framework, int]:
    """The one library and the one GPU that a call's arrays belong to."""
    present = [array for array in arguments if array and not arrays.is_scalar(array.value)]
    device = arrays.device_of(present)
    if device == "cpu":
        driver.load()  # Without one, that is the thing to mend first.
        culprit = f"`{present[0].name}` is on the CPU" if present else "it was given none"
        raise BadValue(f"a CUDA kernel takes PyTorch or CuPy arrays on a GPU, and {culprit}")
    first, *others = (framework_of(array.name, array.value) for array in present)
    for array, other in zip(present[1:], others, strict=True):
        if other.name != first.name:
            raise BadType(
                "arrays on a GPU must come from one library, whose stream orders the call, "
                f"but `{present[0].name}` is {first.name}'s and `{array.name}` is {other.name}'s"
            )
    return first, int(device.removeprefix("cuda:"))
