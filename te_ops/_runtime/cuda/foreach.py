"""Launches an elementwise op on many arrays at once, as an optimiser's step needs."""

import ctypes
from collections.abc import Sequence

import numpy as np

from te_ops._runtime.cuda import compiler
from te_ops._runtime.cuda.driver import Device

KERNEL = "te_ops_foreach"
#: A block has so many threads, and works on so many elements.
THREADS, CHUNK = 256, 2048
# Every driver takes 4 KiB of parameters. The rest of them is for the op's 0-d inputs.
_TABLE_BYTES = 3840


def rows_per_launch(columns: int) -> int:
    return _TABLE_BYTES // (8 * (columns + 2))


class ForeachLauncher:
    """Of the source that `_codegen.cuda.foreach` writes."""

    def __init__(self, device: Device, source: str) -> None:
        cubin = compiler.compile_cubin(source, device.arch, device.driver.version[0])
        self._device, (self._function,) = device, device.load(cubin, [KERNEL])

    def __call__(
        self, stream: int, addresses: np.ndarray, sizes: np.ndarray, scalars: Sequence[bytes]
    ) -> None:
        """`addresses` has a row for each size, and a column for each array and then each output.

        `scalars` are the address of each 0-d input and then its value, as bytes.
        """
        columns = addresses.shape[1]
        rows, launch = rows_per_launch(columns), self._device.driver.api.cuLaunchKernelEx
        for first in range(0, len(sizes), rows):
            table, counts = np.zeros((rows, columns + 2), np.int64), sizes[first : first + rows]
            ends = np.cumsum(-(-counts // CHUNK))
            table[: len(counts), :columns] = addresses[first : first + rows]
            table[: len(counts), columns], table[1 : len(counts), -1] = counts, ends[:-1]
            values = [table.tobytes(), len(counts).to_bytes(4, "little"), *scalars]
            config = self._device.configure((int(ends[-1]), 1, 1), (THREADS, 1, 1), waits=True)
            config.stream = stream
            parameters = (ctypes.c_char_p * len(values))(*values)
            call = ctypes.byref(config), self._function, parameters, None
            if result := launch(*call):
                self._device.retry_launch(call, result)
