"""Makes the real PyTorch, built for the CPU, show tensors in emulated memory as CUDA's.

Views, strides, guards, autograd's flags and version counters are PyTorch's own. What a tensor says
of its device, the allocator and the current stream are stand-ins.
"""

import contextlib
import ctypes
import threading

import numpy as np
import torch

from te_ops import _torch_internals
from tests.cuda.emulator import memory


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_current = _Current()


class _CudaTensor(torch.Tensor):
    is_cpu, is_cuda = False, True

    def copy_(self, source):
        assert source.device == self.device, "a copy between devices"
        assert _is_written(source), "part of the source was never written"
        return _fill(self, source)

    def cpu(self):
        assert _is_written(self), "part of the tensor was never written"
        return self.as_subclass(torch.Tensor).clone()


# Views of a subclass keep their class, and so their device.
_CLASSES = [
    type("Tensor", (_CudaTensor,), {"device": torch.device("cuda", index)}) for index in range(2)
]


def install(patch):
    patch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", _stream, raising=False)
    patch.setattr(torch._C, "_cuda_getDevice", lambda: _current.device, raising=False)
    patch.setattr(torch.cuda, "device", on_device)
    patch.setattr(torch, "empty_strided", _empty_strided_anywhere)
    look_up_again(patch)


def look_up_again(patch):
    """te-ops remembers PyTorch's private functions, and must forget the stand-ins afterwards."""
    for name in ("empty_strided_cuda", "cuda_current_stream", "cuda_current_device"):
        patch.setitem(vars(_torch_internals), name, None)
        _torch_internals._look_up(name)


def _empty_strided(size, stride, dtype):
    count = torch.empty_strided(size, stride, device="meta").untyped_storage().nbytes() // 4
    storage = memory.allocate(count * dtype.itemsize, device=_current.device)
    flat = torch.frombuffer(storage, dtype=dtype) if count else torch.empty(0, dtype=dtype)
    return flat.as_strided(size, stride).as_subclass(_CLASSES[_current.device])


def _empty_strided_anywhere(size, stride, *, real=torch.empty_strided, **options):
    if is_traced() or getattr(device := options.get("device"), "type", None) != "cuda":
        return real(size, stride, **options)
    with on_device(device.index):
        return _empty_strided(size, stride, options["dtype"])


def is_traced():
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def to_device(tensor, index):
    with on_device(index):
        return _fill(_empty_strided(tensor.shape, tensor.stride(), tensor.dtype), tensor)


@contextlib.contextmanager
def on_device(index):
    previous, _current.device = _current.device, index
    try:
        yield
    finally:
        _current.device = previous


def _stream(device):
    return _current.streams.get(device, 0)


@contextlib.contextmanager
def new_stream(device):
    _current.streams[device] = handle = id(_current) + device
    yield handle
    del _current.streams[device]


def _fill(target, source):
    torch.Tensor.copy_(target, source.as_subclass(torch.Tensor))
    if _is_emulated(target):
        memory.write(_bytes_of(target), _bytes_of(target))
    return target


def _is_emulated(tensor):
    """What PyTorch's own operators return is in ordinary memory, which it may resize."""
    return not tensor.untyped_storage().resizable()


def _is_written(tensor):
    return not _is_emulated(tensor) or memory.is_written(_bytes_of(tensor))


def _bytes_of(tensor):
    """A NumPy view of the same elements."""
    storage, size = tensor.untyped_storage(), tensor.element_size()
    if not tensor.numel():
        return np.empty(0)
    whole = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    strides = [step * size for step in tensor.stride()]
    return np.ndarray(tensor.shape, f"u{size}", whole, tensor.storage_offset() * size, strides)
