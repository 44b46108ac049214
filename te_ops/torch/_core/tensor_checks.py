"""Inspects and converts the tensors, real or fake, that a wrapped op is called with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import BadType
from te_ops._jit.op import Op
from te_ops._runtime import arrays
from te_ops._spec import ITEMSIZE, NUMBERS, Spec, dense_strides, is_number, number_dtype
from te_ops._torch_internals import (
    disabled_torch_function,
    dispatch_keys,
    dispatch_mode_count,
    hint_of,
    is_fake,
    is_torch_function_enabled,
)
from te_ops.torch._core.eager import PLAIN_TYPES

_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def _has_own_dispatch(x: object) -> bool:
    return isinstance(x, Tensor) and dispatch_keys(x).has(torch.DispatchKey.Python)


def overrides_functions(x: object) -> bool:
    """Whether x's `__torch_function__` must see a call. Inside that method, it need not."""
    disabled = disabled_torch_function
    is_overriding = getattr(type(x), "__torch_function__", disabled) is not disabled
    return is_overriding and type(x) is not Tensor and is_torch_function_enabled()


def overrides_anything(x: object) -> bool:
    return type(x) not in NUMBERS and (overrides_functions(x) or _has_own_dispatch(x))


def is_intercepted(
    inputs: Sequence[Any], intercepts: Callable[[object], bool] = _has_own_dispatch
) -> bool:
    """Whether PyTorch must see the call: it is tracing, or a tensor is not plain memory."""
    for x in inputs:
        if type(x) in PLAIN_TYPES:
            if x.is_meta:
                return True
        elif x is not None and intercepts(x):
            return True
    return dispatch_mode_count() > 0


def are_fake(inputs: Sequence[Any]) -> bool:
    """Whether the call is being traced into a graph."""
    return any(type(x) not in PLAIN_TYPES and is_fake(x) for x in inputs)


def present_value(size: Any) -> int:
    """That of an int, or of a SymInt in the call that is being traced. It makes no guard."""
    hint = hint_of(size) if isinstance(size, torch.SymInt) else size
    return int(size if hint is None else hint)


def specs_of(op: Op, inputs: Sequence[Any]) -> tuple[Spec | None, ...]:
    """A spec for each of the op's tensors. A symbolic size has its present value."""
    values = op._definition.complete_tensors(inputs)
    wide = _has_float64(values)
    names = op._definition.tensor_names(len(values))
    return tuple(_spec_of(name, x, wide) for name, x in zip(names, values, strict=True))


def _spec_of(name: str, x: Any, beside_float64: bool) -> Spec | None:
    if x is None:
        return None
    if is_number(x):
        return Spec((), number_dtype(x, beside_float64=beside_float64))
    if not (isinstance(x, Tensor) or arrays.is_scalar(x)):
        raise BadType(
            f"`{name}` must be a PyTorch tensor, a number or None, got {type(x).__name__}"
        )
    dtype = arrays.checked_dtype(name, x.dtype)
    if not isinstance(x, Tensor):
        return Spec((), dtype)
    if x.layout is not torch.strided or x.is_nested:
        arrays.check_torch(name, x.detach())
    strides = tuple(present_value(step) * ITEMSIZE[dtype] for step in x.stride())
    return arrays.layout(tuple(map(present_value, x.shape)), strides, dtype)[0]


def _has_float64(values: Sequence[Any]) -> bool:
    return any(str(getattr(x, "dtype", "")).endswith("float64") for x in values)


def device_of(inputs: Sequence[Any]) -> torch.device:
    devices = (x.device for x in inputs if isinstance(x, Tensor))
    return next(devices, torch.device("cpu"))


def as_tensors(inputs: Sequence[Any]) -> list[Any]:
    """The inputs with each number as a 0-d tensor, of the dtype that a direct call gives it."""
    wide, device = _has_float64(inputs), device_of(inputs)

    def tensor_of(number: Any) -> Tensor:
        if isinstance(number, _SYMBOLIC):
            dtype = "int64" if isinstance(number, torch.SymInt) else f"float{64 if wide else 32}"
        elif is_number(number):
            dtype = number_dtype(number, beside_float64=wide)
        else:
            dtype, number = str(number.dtype), number.item()
        return torch.scalar_tensor(number, dtype=getattr(torch, dtype), device=device)

    return [tensor_of(x) if isinstance(x, _SYMBOLIC) or arrays.is_scalar(x) else x for x in inputs]


def allocator(shape: Sequence[Any], dtype: str, order: Sequence[int]) -> Callable[..., Tensor]:
    """Given `device=`, it makes a tensor with a kernel's strides. Sizes may be symbolic."""
    steps = dense_strides(tuple(torch.sym_max(extent, 1) for extent in shape), tuple(order))
    return functools.partial(torch.empty_strided, shape, steps, dtype=getattr(torch, dtype))


def with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """x, or a copy of it if it has other strides."""
    x = x.to_dense()
    if all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
