"""What a call needs of the library that owns its arrays: its allocator, copies and current stream.

Both allocators are ordered by stream, so a temporary may be dropped as soon as it is launched on.
A warm call takes a few microseconds, so PyTorch is reached as torch.compile's own code reaches it.
"""

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from te_ops import _torch_internals
from te_ops._errors import BadType
from te_ops._runtime import arrays
from te_ops._runtime.arrays import Allocator, tensor_strides
from te_ops._spec import ITEMSIZE, Spec, numpy_dtype

#: Whether some arrays are like those that it was made from, in all but their addresses.
Guard = Callable[..., bool]

# A graph replays into the memory that it was captured with. PyTorch sets that memory aside for the
# graph. CuPy would hand it to the next array, so it is kept here.
_captured: list[Any] = []


class Torch:
    name = "PyTorch"

    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        self.address = _torch_internals.data_ptr
        self.stream = _torch_internals.cuda_current_stream
        self.current_device = _torch_internals.cuda_current_device
        self.on_device = torch.cuda.device
        #: Tells autograd, which would otherwise differentiate with the new values.
        self.mark_modified = _torch_internals.increment_version

    def byte_strides(self, tensor: Any) -> tuple[int, ...]:
        return tuple(step * tensor.itemsize for step in tensor.stride())

    def allocator(self, spec: Spec) -> Allocator:
        """It allocates on the current device."""
        empty = _torch_internals.empty_strided_cuda
        dtype = getattr(self._torch, spec.dtype)
        return functools.partial(empty, spec.shape, tensor_strides(spec), dtype)

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def guard(self, tensors: Sequence[Any]) -> Guard:
        """Compares types, dispatch keys, dtypes, devices, requires_grad, shapes and strides.

        It fails if a tensor comes twice.
        """
        guards = _torch_internals.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def modes(self, read: Sequence[Any], written: Sequence[Any]) -> list[Callable[[], Any]]:
        """What must all be false for a call on these tensors to skip its checks."""
        torch, forward_ad_level = self._torch, _torch_internals.forward_ad_level
        modes: list[Callable[[], Any]] = [
            _torch_internals.dispatch_mode_count,
            _torch_internals.is_jit_tracing,
        ]
        modes.append(lambda: forward_ad_level() >= 0)
        if any(tensor.requires_grad for tensor in (*read, *written)):
            modes.append(torch.is_grad_enabled)
        if written and torch.is_inference_mode_enabled():
            # Outside that mode, an inference tensor passes for an ordinary one inside it.
            modes.append(lambda: not torch.is_inference_mode_enabled())
        return modes


class CuPy:
    name = "CuPy"

    def __init__(self) -> None:
        cupy = self._cupy = sys.modules["cupy"]
        self.address = operator.attrgetter("data.ptr")
        self.current_device = cupy.cuda.get_device_id
        self.on_device = cupy.cuda.Device

    def mark_modified(self, written: Sequence[Any]) -> None:
        pass

    def stream(self, device: int) -> int:
        return self._cupy.cuda.get_current_stream(device).ptr

    def byte_strides(self, array: Any) -> tuple[int, ...]:
        return array.strides

    def allocator(self, spec: Spec) -> Allocator:
        """It allocates on the current device."""
        cupy, dtype = self._cupy, numpy_dtype(spec.dtype)
        strides = tuple(step * ITEMSIZE[spec.dtype] for step in tensor_strides(spec))

        def allocate() -> Any:
            memory, stream = cupy.empty(spec.shape, dtype).data, cupy.cuda.get_current_stream()
            if stream.ptr and stream.is_capturing():
                _captured.append(memory)
            return cupy.ndarray(spec.shape, dtype, memory, strides)

        return allocate

    def copy(self, target: Any, source: Any) -> None:
        self._cupy.copyto(target, source)

    def guard(self, examples: Sequence[Any]) -> Guard:
        types, expected = list(map(type, examples)), list(map(_traits, examples))
        return lambda *given: (
            list(map(type, given)) == types and list(map(_traits, given)) == expected
        )

    def modes(self, read: Sequence[Any], written: Sequence[Any]) -> list[Callable[[], Any]]:
        return []


def _traits(array: Any) -> Hashable:
    return array.shape, array.strides, array.dtype, array.data.device_id


Framework = Torch | CuPy


def framework_of(name: str, value: Any) -> Framework:
    if arrays.is_torch(value):
        return Torch()
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return CuPy()
    raise BadType(
        f"`{name}` is a {type(value).__name__} on a GPU, where te-ops knows only PyTorch's and "
        "CuPy's streams and allocators; pass it through torch.from_dlpack or cupy.from_dlpack"
    )
