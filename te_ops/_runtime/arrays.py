"""One description for NumPy arrays, PyTorch tensors, other DLPack arrays and numbers."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from te_ops import _torch_internals
from te_ops._dtypes import FLOAT8
from te_ops._errors import BadType, BadValue, Unsupported
from te_ops._spec import (
    ITEMSIZE,
    NUMBERS,
    Spec,
    dense_strides,
    dtype_name,
    is_c_order,
    is_float,
    numpy_dtype,
)

#: 3 and 11 are pinned memory, and 13 is managed.
_DLPACK_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "rocm", 11: "cpu", 13: "cuda"}


@dataclass(frozen=True, eq=False)
class Array:
    """An argument as it was given (`value`), and a view of its memory.

    `spec` is what a kernel for it is compiled for. If `direct`, the memory is just that;
    otherwise a kernel works on a copy. The view of an array on a GPU must never be read.
    Writing to it bumps its version counter if it is `versioned`.
    """

    name: str
    value: Any
    view: np.ndarray
    spec: Spec
    direct: bool
    versioned: bool = True

    def lies_as(self, spec: Spec | None) -> bool:
        """Whether a kernel for `spec` can use the array's own memory."""
        return self.direct and self.spec == spec


#: A call's inputs or outputs, with None for those that are absent.
Arrays = Sequence[Array | None]
#: Makes a fresh output.
Allocator = Callable[[], Any]


def address(view: np.ndarray) -> int:
    return view.ctypes.data


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_zero_tensor(value: Any) -> bool:
    """Autograd's stand-in for zeros, which has no memory."""
    return is_torch(value) and _torch_internals.is_zero_tensor(value)


def is_array(value: Any) -> bool:
    return isinstance(value, np.generic) or hasattr(value, "__dlpack__")


def is_scalar(value: Any) -> bool:
    """A number of Python's or NumPy's, which may go with arrays on any device."""
    return isinstance(value, (*NUMBERS, np.generic))


def check_devices(names: Sequence[str], values: Sequence[Any]) -> str:
    """The one device that the arrays among `values` are on: "cpu", or such as "cuda:0"."""
    named = zip(names, values, strict=True)
    devices = {name: place_of(v) for name, v in named if is_array(v) and not is_scalar(v)}
    elsewhere = next((name for name, device in devices.items() if device != "cpu"), None)
    if elsewhere is None:
        return "cpu"
    for name, device in devices.items():
        if device != devices[elsewhere]:
            raise BadValue(
                f"arrays must be on one device, "
                f"but `{elsewhere}` is on {devices[elsewhere]} and `{name}` is on {device}"
            )
    if not devices[elsewhere].startswith("cuda:"):
        raise Unsupported(f"`{elsewhere}` is on {devices[elsewhere]}; expected the CPU or CUDA")
    return devices[elsewhere]


def device_of(arguments: Sequence[Array | None]) -> str:
    present = [array for array in arguments if array]
    return check_devices([array.name for array in present], [array.value for array in present])


def place_of(value: Any) -> str:
    """Where an array is: "cpu", or such as "cuda:0"."""
    if is_torch(value):
        return "cpu" if value.is_cpu else str(value.device)
    if isinstance(value, np.ndarray | np.generic):
        return "cpu"
    try:
        kind, index = map(int, value.__dlpack_device__())
    except Exception:
        return "cpu"  # Reading it will say what is wrong.
    name = _DLPACK_DEVICES.get(kind, f"DLPack device {kind}")
    return name if name == "cpu" else f"{name}:{index}"


def read_number(name: str, value: bool | int | float, dtype: str) -> Array:
    if dtype in FLOAT8:  # ml_dtypes would not round it as a kernel does.
        raise BadType(f"`{name}` must be an array of {dtype}, got the number {value}")
    if isinstance(value, float) and not is_float(dtype):
        raise BadType(f"`{name}` must be {dtype}, got the float {value}")
    if dtype == "bool" and not isinstance(value, bool):
        raise BadType(f"`{name}` must be bool, got the integer {value}")
    try:
        view = np.array(float(value) if is_float(dtype) else value, numpy_dtype(dtype))
    except OverflowError:
        raise BadValue(f"`{name}` must fit in {dtype}, got {value}") from None
    return Array(name, value, view, Spec((), dtype), direct=True)


@functools.lru_cache(maxsize=1024)
def layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> tuple[Spec, bool]:
    """The spec that is nearest to an array with these strides, and whether it is just that."""
    moving = [axis for axis, extent in enumerate(shape) if extent > 1]
    spec = Spec(shape, dtype, order=_axis_order(shape, strides))
    steps = dense_strides(shape, spec.order)
    return spec, 0 in shape or all(strides[a] == steps[a] * ITEMSIZE[dtype] for a in moving)


def _axis_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """Slowest first, as `torch.empty_like` has them.

    A broadcast axis is neither slower nor faster than another, so it keeps its place. Of two axes
    with one step, as a sliding window has, the longer is the slower.
    """
    order = list(range(len(shape)))
    places = [axis for axis in order if strides[axis]]
    ranked = sorted(places, key=lambda axis: (-abs(strides[axis]), -shape[axis]))
    for place, axis in zip(places, ranked, strict=True):
        order[place] = axis
    return order


def tensor_strides(spec: Spec) -> tuple[int, ...]:
    """In elements. PyTorch reads channels_last from the strides, even of axes of length 1."""
    order, rank = spec.order, len(spec.shape)
    if rank in (4, 5) and not is_c_order(spec):
        channels_last = (0, *range(2, rank), 1)
        if Spec(spec.shape, spec.dtype, order=channels_last) == spec:
            order = channels_last
    return dense_strides(tuple(max(n, 1) for n in spec.shape), order)


def checked_dtype(name: str, dtype: Any) -> str:
    try:
        return _cached_dtype_name(dtype)
    except BadType:
        raise BadType(f"`{name}` has dtype {dtype}; expected {', '.join(ITEMSIZE)}") from None


_cached_dtype_name = functools.lru_cache(maxsize=64)(dtype_name)


def check_torch(name: str, tensor: Any) -> None:
    """Refuse a tensor that is more, or less, than the memory it points to."""
    check_autograd(name, tensor)
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        layout = "a nested tensor" if tensor.is_nested else tensor.layout
        raise BadType(f"`{name}` must be a strided tensor, got {layout}")
    try:
        storage = tensor.untyped_storage()
        has_memory = storage.device.type != "meta" and storage.data_ptr() and storage.nbytes()
    except RuntimeError:
        has_memory = False
    if tensor.numel() and not has_memory:
        raise BadType(f"`{name}` must hold its own data, got a {type(tensor).__name__} with none")


def check_autograd(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if torch.jit.is_tracing() or _torch_internals.is_fx_tracing():
        raise Unsupported(f"`{name}` is being traced, and the trace would not record this call")
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    if is_dual or (tensor.requires_grad and torch.is_grad_enabled()):
        raise BadValue(
            f"`{name}` requires grad, which this call would not record; "
            "use te_ops.torch.wrap(op), pass it detached, or call under torch.no_grad()"
        )


def is_frozen(tensor: Any) -> bool:
    """An inference tensor has no version counter to bump."""
    return tensor.is_inference() and not sys.modules["torch"].is_inference_mode_enabled()


def view_of_memory(
    owner: Any, data: int, shape: Sequence[int], steps: Sequence[int], dtype: str
) -> np.ndarray:
    if math.prod(shape) == 0:
        return np.empty(shape, numpy_dtype(dtype))
    interface = {
        "version": 3,
        "data": (data, False),
        "shape": tuple(shape),
        "strides": tuple(step * ITEMSIZE[dtype] for step in steps),
        "typestr": f"=u{ITEMSIZE[dtype]}",
    }
    holder: Any = SimpleNamespace(owner=owner, __array_interface__=interface)
    return np.asarray(holder).view(numpy_dtype(dtype))
