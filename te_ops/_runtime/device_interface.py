"""The interface that the CPU and CUDA each implement, as the module `device` of their package."""

from typing import Any, Protocol

import numpy as np

from te_ops._runtime.arrays import Arrays
from te_ops._runtime.artifact import Artifact, Requirements
from te_ops._runtime.executable import Executable, FastPath
from te_ops._runtime.target import Target


class DeviceInterface(Protocol):
    """A kind of device. A `place` is one device of that kind: "cpu", or such as "cuda:0"."""

    def view(self, name: str, value: Any) -> np.ndarray:
        """A NumPy view with the address, shape, strides and dtype of the argument `name`."""

    def target_at(self, place: str) -> Target:
        """The target for arrays that are there."""

    def parse_target(self, options: dict[str, Any], place: str) -> Target:
        """The target for TVM's options. `place` is where the example arrays are."""

    def cache_identity(self, target: Target) -> str:
        """Differs between any two targets and machines for which the code would differ."""

    def tuning_name(self, target: Target) -> str | None:
        """What tuning records call this machine's device for the target, if it has one."""

    def check(self, needs: Requirements) -> None:
        """Refuse a saved kernel that cannot run here, if that is known before it is called."""

    def load(self, artifact: Artifact, named_tuple: type | None) -> Executable: ...

    def fast_path(
        self, executable: Any, count: int, inputs: Arrays, given: Arrays
    ) -> FastPath | None:
        """For calls like one, of `count` tensors, that has just run. Some calls have none."""
