"""What a compiled kernel can do on any device."""

import abc
from collections.abc import Callable
from typing import Any

from te_ops._runtime import overlap, results, shutdown
from te_ops._runtime.arrays import Arrays
from te_ops._runtime.artifact import Artifact

#: Calls a kernel with no Python checks, when `(tensors, out)` are like those of an earlier call.
#: For any other arguments it returns None, and leaves the errors to the general call.
FastPath = Callable[[tuple[Any, ...], Any], Any]

shutdown.guard_exit()


class Executable(abc.ABC):
    """An artifact that is loaded when it is first run. `pack` makes a result of its outputs."""

    def __init__(self, artifact: Artifact, named_tuple: type | None = None) -> None:
        self.artifact = artifact
        self.signature = artifact.signature
        self.pack = results.packer(artifact.signature, named_tuple)

    @abc.abstractmethod
    def run(self, inputs: Arrays, given: Arrays) -> Any:
        """The general call, on arrays of the signature's shapes and dtypes. `given` is `out=`."""

    def to_save(self) -> Artifact:
        return self.artifact

    def unsafe_outputs(self, inputs: Arrays, given: Arrays) -> set[int]:
        """Those in `out=` that are an input which the kernel may read after it has written them."""
        aliases = overlap.find_aliases(given, inputs)
        return {output for output, _ in aliases - self.artifact.in_place}
