"""Has the back end compile CPU tensors' graphs as CUDA's, in a PyTorch that was built for the CPU.

The regions run on the emulated device, and PyTorch's own ops on its CPU kernels.
"""

import contextlib
import ctypes
import dataclasses
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensor
from torch._subclasses.meta_utils import MetaTensorDescriber

from te_ops.torch._backend.regions import script
from tests.cuda import rehearsal
from tests.cuda.emulator import memory, tensors
from tests.cuda.emulator.trees import Trees

_GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")
#: Values of `c10::DeviceType`.
_CUDA, _META = 1, 14


@contextlib.contextmanager
def traced_as_cuda(*, by_pytorch_too=False):
    """Only te-ops takes the fake tensors for CUDA's, unless `by_pytorch_too`.

    That is for inference alone: autograd ends the process if it meets a CUDA tensor. A tensor with
    the attribute `stays_on_cpu` then does. It yields the stand-in for CUDA graphs.
    """
    with pytest.MonkeyPatch.context() as patch, _device_guard():
        rehearsal.emulate(patch, inductor=True)
        try:
            yield install(patch, by_pytorch_too)
        finally:
            memory.trust_host_memory(False)
            torch.compiler.reset()


def install(patch, by_pytorch_too=False):
    """After `rehearsal.emulate`."""
    describe, cheapest = MetaTensorDescriber.describe_tensor, script._cheapest

    def describe_as_cuda(describer, x, **options):
        found = describe(describer, x, **options)
        return found if hasattr(x, "stays_on_cpu") else dataclasses.replace(found, device=_GPU)

    def new_on_the_cpu(kind, mode, x, device, *args, new=FakeTensor.__new__, **options):
        return new(kind, mode, x, _not_cuda(device), *args, **options)

    def cheapest_on_the_cpu(x, profiled):
        return cheapest(_CPU if isinstance(x, torch.device) else x, profiled)

    for name in ("empty", "empty_strided"):
        patch.setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    patch.setattr(script, "_cheapest", cheapest_on_the_cpu)
    patch.setattr(torch.cuda, "get_device_name", lambda device: "emulated")
    if by_pytorch_too:
        patch.setattr(MetaTensorDescriber, "describe_tensor", describe_as_cuda)
    else:
        device = rehearsal.to_te_ops_alone(_GPU, FakeTensor.device.fget)
        patch.setattr(FakeTensor, "device", property(device))
        if hasattr(FakeTensor, "_normalize_fake_device"):
            patch.setattr(FakeTensor, "_normalize_fake_device", staticmethod(_not_cuda))
        else:  # PyTorch 2.11
            patch.setattr(FakeTensor, "__new__", staticmethod(new_on_the_cpu))
    return Trees(patch)


def _not_cuda(device):
    return _CPU if device == _GPU else device


def _on_the_cpu(factory):
    def call(*args, device=None, **options):
        return factory(
            *args, device=device if tensors.is_traced() else _not_cuda(device), **options
        )

    return call


@contextlib.contextmanager
def _device_guard():
    """Indexing asks for CUDA's even of a fake tensor. The meta device's does nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    registry = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, registry)
    before, guards[_CUDA] = guards[_CUDA], guards[_META]
    try:
        yield
    finally:
        guards[_CUDA] = before
