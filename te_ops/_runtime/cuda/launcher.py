"""Loads a cubin on a GPU, and puts its program on a stream."""

import copy
import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

from te_ops._runtime.cuda.driver import Device, LaunchConfig
from te_ops._runtime.cuda.program import Program

#: Room for an address, or for a number of any dtype.
_SLOT = 8


class Launcher:
    """A program, ready to run on one GPU. `scalars` are the buffers that are its 0-d inputs."""

    def __init__(
        self, device: Device, cubin: bytes, program: Program, scalars: Sequence[int] = ()
    ) -> None:
        self._device, self._launch = device, device.driver.api.cuLaunchKernelEx
        self._functions = device.load(cubin, [launch.kernel for launch in program.launches])
        self._scalars = scalars
        self._lay_out(program)
        arguments = struct.Struct(f"{len(program.alignments)}Q" + f"{_SLOT}s" * len(scalars))
        self._set_arguments, self._temporaries_at = arguments.pack_into, arguments.size
        self._set_temporaries = struct.Struct(f"{len(self._offsets)}Q").pack_into

    def at(self, program: Program) -> "Launcher":
        """The same loaded functions, for the program at other values of its run-time extents."""
        other = copy.copy(self)
        other._lay_out(program)
        return other

    def _lay_out(self, program: Program) -> None:
        self._threads = _Frames(self._device, self._functions, program, self._scalars)
        self._offsets, self.workspace_bytes = program.workspace_layout()

    def __call__(self, stream: int, workspace: int, *arguments: Any) -> None:
        """The arguments are each input's and output's address, then each 0-d input's bytes.

        Those bytes count where the address is 0, which is how a number is passed.
        """
        frame = self._threads.frame
        self._set_arguments(frame.slots, 0, *arguments)
        if workspace != frame.workspace:
            temporaries = [workspace + offset for offset in self._offsets]
            self._set_temporaries(frame.slots, self._temporaries_at, *temporaries)
            frame.workspace = workspace
        if stream != frame.stream:
            for config in frame.configs:
                config.stream = stream
            frame.stream = stream
        for call in frame.calls:
            if result := self._launch(*call):
                self._device.retry_launch(call, result)


class _Frame:
    """All that the driver reads at each launch, laid out once so that a call only fills it in."""

    def __init__(
        self, device: Device, functions: Sequence[Any], program: Program, scalars: Sequence[int]
    ) -> None:
        count = len(program.alignments)
        self.slots = (ctypes.c_uint64 * (count + len(scalars) + len(program.workspaces)))()
        self.sizes = [list(map(ctypes.c_int64, launch.sizes)) for launch in program.launches]
        self.stream = self.workspace = 0
        self.configs: list[LaunchConfig] = []
        self.calls = []
        for function, launch, sizes in zip(functions, program.launches, self.sizes, strict=True):
            if not launch.grid[0]:
                continue
            places = [b if b < count else b + len(scalars) for b in launch.buffers]
            places += [count + scalars.index(buffer) for buffer in launch.numbers]
            pointers = [ctypes.addressof(self.slots) + _SLOT * place for place in places]
            pointers += map(ctypes.addressof, sizes)
            parameters = (ctypes.c_void_p * len(pointers))(*pointers)
            self.configs.append(device.configure(launch.grid, launch.block, waits=launch.waits))
            self.calls.append((ctypes.byref(self.configs[-1]), function, parameters, None))


class _Frames(threading.local):
    """Other threads run while the driver reads a frame, so each has its own."""

    def __init__(self, *arguments: Any) -> None:
        self.frame = _Frame(*arguments)


class Abi1Launcher(Launcher):
    """For saved kernels that take only pointers: a number is written after their workspace.

    It travels in memsets. A copy from the host could wait for the stream, and no graph captures it.
    """

    def __init__(
        self, device: Device, cubin: bytes, program: Program, scalars: Sequence[int] = ()
    ) -> None:
        super().__init__(device, cubin, program)
        self._scalars, self._numbers_at = scalars, self.workspace_bytes
        self.workspace_bytes += _SLOT * len(scalars)

    def __call__(self, stream: int, workspace: int, *arguments: Any) -> None:
        addresses = list(arguments[: len(arguments) - len(self._scalars)])
        for slot, (buffer, content) in enumerate(
            zip(self._scalars, arguments[len(addresses) :], strict=True)
        ):
            if not addresses[buffer]:
                addresses[buffer] = workspace + self._numbers_at + _SLOT * slot
                self._write(addresses[buffer], content, stream)
        super().__call__(stream, workspace, *addresses)

    def _write(self, address: int, content: bytes, stream: int) -> None:
        with self._device.made_current():
            for start in range(0, len(content), 4):
                word = int.from_bytes(content[start : start + 4], "little")
                self._device.driver.call("cuMemsetD32Async", address + start, word, 1, stream)
