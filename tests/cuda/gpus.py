"""Moves NumPy arrays to a GPU and back, as PyTorch's or CuPy's, on hardware or on the emulator."""

import contextlib
import functools
import importlib.util
import sys

import numpy as np

from te_ops._jit.op import Op, _is_symbolic
from te_ops._runtime import arguments, arrays
from te_ops._runtime.cuda import compiler, driver
from tests.cuda.emulator import build


class _Gpu:
    def put(self, array, device=0):
        """A copy on the device, in the same memory order."""
        order = arguments.read("array", array).spec.order
        packed = np.array(array.transpose(order), array.dtype.newbyteorder("="), order="C")
        return self.permute(self._upload(packed, device), np.argsort(order).tolist())

    def misaligned(self, array):
        """A dense copy that starts one element into an allocation."""
        padded = np.concatenate([array.ravel()[:1], array.ravel()])
        return self.put(padded)[1:].reshape(array.shape)


class CuPyGpu(_Gpu):
    def __init__(self, cupy):
        self.cupy, self.array_type = cupy, cupy.ndarray

    def _upload(self, array, device):
        with self.cupy.cuda.Device(device):
            return self.cupy.asarray(array)

    def permute(self, array, axes):
        return array.transpose(axes)

    def get(self, array):
        return array.get()

    def byte_strides(self, array):
        return array.strides

    @contextlib.contextmanager
    def new_stream(self, device=0):
        with self.cupy.cuda.Device(device):
            stream = self.cupy.cuda.Stream()
        with stream:
            yield stream.ptr


class TorchGpu(_Gpu):
    def __init__(self):
        import torch

        self.torch, self.array_type = torch, torch.Tensor

    def _upload(self, array, device):
        flat = self.torch.from_numpy(array.reshape(-1).view(f"i{array.itemsize}"))
        tensor = flat.view(getattr(self.torch, array.dtype.name)).reshape(array.shape)
        return self._to_device(tensor, device)

    def _to_device(self, tensor, device):
        return tensor.cuda(device)

    def permute(self, tensor, axes):
        return tensor.permute(axes)

    def get(self, tensor):
        return np.array(arguments.read("tensor", tensor.detach().cpu().resolve_neg()).view)

    def byte_strides(self, tensor):
        return tuple(step * tensor.element_size() for step in tensor.stride())

    @contextlib.contextmanager
    def new_stream(self, device=0):
        stream = self.torch.cuda.Stream(device)
        stream.wait_stream(self.torch.cuda.current_stream(device))
        with self.torch.cuda.stream(stream):
            yield stream.cuda_stream
        stream.synchronize()


class EmulatedTorchGpu(TorchGpu):
    def __init__(self, patch):
        from tests.cuda.emulator import tensors

        super().__init__()
        tensors.install(patch)
        self._to_device, self.new_stream = tensors.to_device, tensors.new_stream


class _EmulatedCompiler:
    name, compile = "g++", staticmethod(build.compile_image)

    @property
    def version(self):
        return build.identity(), "emulated"


def emulate(patch, library="cupy"):
    """Have te-ops use the emulator for a driver and a compiler, until a MonkeyPatch is undone."""
    patch.setattr(driver, "LIBRARY", str(build.device_library()))
    patch.setattr(compiler, "find", lambda *needs: _EmulatedCompiler())
    if library == "torch":
        return EmulatedTorchGpu(patch)
    from tests.cuda.emulator import cupy

    patch.setitem(sys.modules, "cupy", cupy)
    return CuPyGpu(cupy)


@functools.cache
def real_libraries():
    """Those of PyTorch and CuPy that can use a GPU in this machine."""
    if driver.present_device() is None:
        return []
    import torch

    usable = {"torch": torch.cuda.is_available(), "cupy": importlib.util.find_spec("cupy")}
    return [name for name, works in usable.items() if works]


def real(library):
    return TorchGpu() if library == "torch" else CuPyGpu(importlib.import_module("cupy"))


def redirect_calls(patch, gpu):
    """Make each direct call of an op on NumPy arrays run on the GPU, and return NumPy arrays.

    Whatever the kernel does to its arguments there is done to the caller's.
    """
    call = Op.__call__

    def on_gpu(op, /, *tensors, out=None, **attributes):
        outputs = list(out) if isinstance(out, tuple | list) else [out]
        hosted = {id(v): v for v in [*tensors, *outputs] if isinstance(v, np.ndarray)}
        if not hosted or any(arrays.is_torch(v) or _is_symbolic(v) for v in tensors):
            return call(op, *tensors, out=out, **attributes)
        copies = {key: gpu.put(array) for key, array in hosted.items()}
        originals = {id(copies[key]): array for key, array in hosted.items()}
        result = call(
            op,
            *(copies.get(id(v), v) for v in tensors),
            out=_map(lambda v: copies.get(id(v), v), out),
            **attributes,
        )
        for key, array in hosted.items():
            if array.flags.writeable:
                array[...] = gpu.get(copies[key])
        return _map(lambda v: originals[id(v)] if id(v) in originals else gpu.get(v), result)

    patch.setattr(Op, "__call__", on_gpu)


def _map(function, value):
    if not isinstance(value, tuple | list):
        return None if value is None else function(value)
    items = [_map(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else tuple(items)
