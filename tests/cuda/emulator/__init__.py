"""An emulated CUDA device, which runs the kernels that te-ops emits and checks what they do.

It stands in for NVIDIA's driver and compiler, and te-ops' own runtime launches on it unchanged.

    build.py    compiles CUDA C++ with g++, against prelude.h, with a hook at each access
    hooks.cc    those hooks
    memory.cc   finds stray, misaligned and uninitialised accesses, and races
    threads.cc  runs threads as fibers, and finds divergent barriers and warps
    driver.cc   the driver's API, for two GPUs: sm_90 and sm_80

Races are found from the synchronisation that a kernel has, not from the order in which its threads
happen to run. Nothing here says how fast a kernel is, or what NVIDIA's compiler makes of it.
"""

import dataclasses
import functools

import numpy as np

from te_ops._errors import Error
from te_ops._runtime.arguments import read
from te_ops._runtime.arrays import address
from te_ops._runtime.cuda import driver
from te_ops._runtime.cuda.launcher import Launcher
from te_ops._spec import byte_size, dense_strides, numpy_dtype
from tests.cuda.emulator import build, memory


class Fault(AssertionError):
    """A kernel did something that is wrong on a GPU, whether or not it would show there."""


@functools.cache
def device(index=0):
    return driver.Device(driver.Driver(str(build.device_library())), index)


def run(source, program, inputs, outputs):
    """Run a program on NumPy arrays, laid out as they are, and return an array for each output.

    An output is a Spec, or the position of an input to overwrite.
    """
    buffers = [_upload(np.asarray(array), program.alignments[i]) for i, array in enumerate(inputs)]
    for output, alignment in zip(outputs, program.alignments[len(inputs) :], strict=True):
        buffers.append(buffers[output] if isinstance(output, int) else empty(output, alignment))
    results = buffers[len(inputs) :]
    buffers += map(memory.allocate, program.workspaces)
    try:
        launch(device(), _compile(source), program, [address(b) if b.size else 0 for b in buffers])
    except Error as error:
        raise Fault(str(error)) from None
    for position, result in enumerate(results):
        if not memory.is_written(result):
            raise Fault(f"uninitialised: part of output {position} was never written")
    return [result.copy(order="K") for result in results]


def launch(device, cubin, program, addresses):
    """Each temporary has an address of its own, so that an overrun does not land in the next."""
    program = dataclasses.replace(program, alignments=(1,) * len(addresses), workspaces=())
    scalars = sorted({buffer for launch in program.launches for buffer in launch.numbers})
    Launcher(device, cubin, program, scalars)(0, 0, *addresses, *[b""] * len(scalars))


def empty(spec, alignment=256, device=0):
    dtype = numpy_dtype(spec.dtype)
    strides = [step * dtype.itemsize for step in dense_strides(spec.shape, spec.order)]
    storage = memory.allocate(byte_size(spec), alignment, device)
    return np.ndarray(spec.shape, dtype, storage, 0, strides)


def _upload(array, alignment):
    view = empty(read("input", array).spec, alignment)
    memory.write(view, array)
    return view


@functools.lru_cache(maxsize=8)
def _compile(source):
    return build.compile_image(source, device().arch)
