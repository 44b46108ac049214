"""Allocates a call's outputs, as arrays of the library that its inputs come from."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from te_ops import _torch_internals
from te_ops._runtime import arrays
from te_ops._runtime.arrays import Allocator, tensor_strides
from te_ops._runtime.cpu import recycle
from te_ops._spec import ITEMSIZE, Spec, byte_size, dense_strides, is_c_order, numpy_dtype

_CACHE_LINE = 64
# Below this, aligning costs more than the split loads and stores that it saves.
_ALIGN_FROM = 64 * 1024
# NumPy asks for huge pages from the same size on.
_HUGE_PAGES_FROM = 4 * 2**20


@functools.lru_cache(maxsize=1024)
def numpy_allocator(spec: Spec) -> Allocator:
    dtype, size = numpy_dtype(spec.dtype), byte_size(spec)
    strides = tuple(step * ITEMSIZE[spec.dtype] for step in dense_strides(spec.shape, spec.order))

    def aligned() -> np.ndarray:
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        return np.ndarray(spec.shape, dtype, memory, -arrays.address(memory) % _CACHE_LINE, strides)

    if recycle.SMALLEST <= size <= recycle.MOST_KEPT:
        return lambda: np.ndarray(spec.shape, dtype, recycle.memory(size), 0, strides)
    if size >= _ALIGN_FROM:
        return aligned
    if is_c_order(spec):
        return functools.partial(np.empty, spec.shape, dtype)
    return lambda: np.ndarray(spec.shape, dtype, None, 0, strides)


@functools.lru_cache(maxsize=1024)
def torch_allocator(spec: Spec) -> Allocator:
    torch, size = sys.modules["torch"], byte_size(spec)
    dtype = getattr(torch, spec.dtype)
    steps = tensor_strides(spec)
    # The allocator that torch.compile's own kernels use takes a quarter of the time.
    plain = functools.partial(_torch_internals.empty_strided_cpu, spec.shape, steps, dtype)

    def on_huge_pages() -> Any:
        tensor = plain()
        _ask_for_huge_pages(tensor.data_ptr(), size)
        return tensor

    return on_huge_pages if size >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE") else plain


def _ask_for_huge_pages(start: int, size: int) -> None:
    """Faulting in a fresh output 4 KB at a time takes longer than the kernel that fills it."""
    skipped = -start % mmap.PAGESIZE
    length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc().madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def namespace_of(values: Sequence[Any]) -> Any:
    """The library whose arrays a call returns: PyTorch, else the first that is not NumPy."""
    if any(map(arrays.is_torch, values)):
        return sys.modules["torch"]
    namespaces = (v.__array_namespace__() for v in values if hasattr(v, "__array_namespace__"))
    return next((namespace for namespace in namespaces if namespace is not np), np)
