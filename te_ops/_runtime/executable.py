"""What a compiled kernel can do on any device."""

import abc
import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from te_ops._runtime import overlap, results, shutdown
from te_ops._runtime.arrays import Arrays
from te_ops._runtime.artifact import Artifact
from te_ops._spec import symbols_of

#: Calls a kernel with no Python checks, when `(tensors, out)` are like those of an earlier call.
#: For any other arguments it returns None, and leaves the errors to the general call.
FastPath = Callable[[tuple[Any, ...], Any], Any]

_Self = TypeVar("_Self", bound="Executable")

shutdown.guard_exit()


class Executable(abc.ABC):
    """An artifact that is loaded when it is first run. `pack` makes a result of its outputs."""

    def __init__(self, artifact: Artifact, named_tuple: type | None = None) -> None:
        self.artifact = artifact
        self.signature = artifact.signature
        self.pack = results.packer(artifact.signature, named_tuple)
        #: The values of the run-time extents, in the kernel's order. `at` sets them.
        self.extents: tuple[int, ...] = ()

    def at(self: _Self, extents: Mapping[str, int]) -> _Self:
        """The same code for one value of each run-time extent, as a kernel of fixed shapes."""
        bound = copy.copy(self)
        bound.signature = self.artifact.signature.at(extents)
        bound.extents = tuple(extents[s.name] for s in symbols_of(self.artifact.signature.inputs))
        return bound

    @abc.abstractmethod
    def run(self, inputs: Arrays, given: Arrays) -> Any:
        """The general call, on arrays of the signature's shapes and dtypes. `given` is `out=`."""

    def to_save(self) -> Artifact:
        return self.artifact

    def unsafe_outputs(self, inputs: Arrays, given: Arrays) -> set[int]:
        """Those in `out=` that are an input which the kernel may read after it has written them."""
        aliases = overlap.find_aliases(given, inputs)
        return {output for output, _ in aliases - self.artifact.in_place}
