"""Runs a program on this machine's GPU through the driver alone, as `emulator.run` does."""

import functools
import os

import numpy as np

from te_ops._runtime.arguments import read
from te_ops._runtime.cuda import compiler, driver
from te_ops._spec import byte_size, dense_strides, numpy_dtype
from te_ops._tuning.devices import Gpu
from tests.cuda import emulator

_MARGIN, _POISON = 256, 0xA5


def is_chosen():
    """Whether the tests run on the GPU alone. Those that need the emulator then skip."""
    return os.environ.get("TE_OPS_TEST_DEVICE") == "gpu"


@functools.cache
def _gpu():
    return Gpu(0)


class _Buffer:
    """Starts poisoned, between margins that must stay so. It is aligned as asked and no better."""

    def __init__(self, size, alignment=256, spec=None):
        self._spec, self._start, self._size = spec, _MARGIN + alignment % 256, size
        self._host = np.full(self._start + size + _MARGIN, _POISON, np.uint8)
        self._memory = _gpu().allocate(self._host.size)
        self.address = self._memory.address + self._start

    def upload(self, array=None):
        if array is not None:
            self.view()[...] = array
        _gpu().write(self._memory, self._host)
        return self

    def download(self):
        self._host = _gpu().read(self._memory)
        margins = np.delete(self._host, np.s_[self._start : self._start + self._size])
        if (margins != _POISON).any():
            raise emulator.Fault("out of bounds: a write beside an array")

    def view(self):
        spec, dtype = self._spec, numpy_dtype(self._spec.dtype)
        strides = [step * dtype.itemsize for step in dense_strides(spec.shape, spec.order)]
        return np.ndarray(spec.shape, dtype, self._host, self._start, strides)


def run(source, program, inputs, outputs):
    """An output is a Spec, or the position of an input to overwrite."""
    device, alignments = driver.device(0), iter(program.alignments)
    buffers = []
    for array in map(np.asarray, inputs):
        spec = read("input", array).spec
        buffers.append(_Buffer(byte_size(spec), next(alignments), spec).upload(array))
    for output, alignment in zip(outputs, alignments, strict=True):
        is_new = not isinstance(output, int)
        new = is_new and _Buffer(byte_size(output), alignment, output).upload()
        buffers.append(new or buffers[output])
    results = buffers[len(inputs) :]
    buffers += [_Buffer(size).upload() for size in program.workspaces]
    cubin = compiler.compile_cubin(source, device.arch, device.driver.version[0])
    emulator.launch(device, cubin, program, [buffer.address for buffer in buffers])
    for buffer in buffers:
        buffer.download()
    return [result.view().copy(order="K") for result in results]
