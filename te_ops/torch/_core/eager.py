"""Helpers for modules that call kernels directly from eager PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from te_ops._torch_internals import (
    dispatch_mode_count,
    forward_ad_level,
    is_func_transform_active,
    is_func_wrapper,
    is_jit_tracing,
    is_legacy_batched,
)

PLAIN_TYPES = frozenset({Tensor, nn.Parameter})
HALVES = (torch.float16, torch.bfloat16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)
_P = ParamSpec("_P")
_R = TypeVar("_R")


def can_run_kernels(x: Tensor) -> bool:
    """Whether x is real memory that a kernel can read, and no tracer or transform is active."""
    return not (
        torch.compiler.is_compiling()
        or type(x) not in PLAIN_TYPES
        or not (x.is_cpu or (x.is_cuda and torch.version.hip is None))
        or x.layout is not torch.strided
        or x.is_nested
        or x.is_quantized
        or forward_ad_level() >= 0
        or is_jit_tracing()
        or dispatch_mode_count()
        or is_func_transform_active()
        or is_func_wrapper(x)
        or is_legacy_batched(x)
    )


def is_traced() -> bool:
    """Whether a tracer or a transform is active."""
    return bool(
        torch.compiler.is_compiling()
        or is_jit_tracing()
        or dispatch_mode_count()
        or is_func_transform_active()
    )


@functools.lru_cache(maxsize=256)
def constant(value: float, device: torch.device) -> Tensor:
    """A setting as a 0-d tensor, so that a schedule can change it without a new kernel.

    Call it only where `can_run_kernels` holds: a tracer's fake tensor would stay in the cache.
    """
    return torch.full((), value, dtype=torch.float64, device=device)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` at half the cost: it leaves out the layer that only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def outside_graphs(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """The function, run eagerly even under torch.compile.

    `torch.compiler.disable` as a decorator would make every import of this package load Dynamo.
    """
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def widen(tensor: _MaybeTensor) -> _MaybeTensor:
    """A 16-bit float tensor as float32. Anything else is returned as it is."""
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


def dense(x: Tensor, like: Tensor | None = None) -> Tensor:
    """x as contiguous or channels_last, whichever is nearer to its strides, or to `like`'s.

    PyTorch's layers choose their output's format in the same way.
    """
    model = x if like is None else like
    last = _CHANNELS_LAST.get(model.dim())
    if last is None or model.is_contiguous():
        return x.contiguous()
    if model.is_contiguous(memory_format=last) or _is_like_last(model.shape, model.stride()):
        return x.contiguous(memory_format=last)
    return x.contiguous()


def is_in_a_format(x: Tensor) -> bool:
    """Whether x is contiguous or channels_last."""
    last = _CHANNELS_LAST.get(x.dim())
    return x.is_contiguous() or (last is not None and x.is_contiguous(memory_format=last))


@functools.lru_cache(maxsize=256)
def _is_like_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """PyTorch's test for channels-last strides: each axis steps over all the faster ones."""
    covered = 1
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < covered or (axis == 0 and covered == strides[1]):
            return False
        covered = strides[axis] * shape[axis]
    return True
