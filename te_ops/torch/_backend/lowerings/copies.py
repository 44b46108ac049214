"""Copies and casts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._dtypes import DTYPES
from te_ops.torch._backend.lowerings.creation import filled, strides_like
from te_ops.torch._backend.lowerings.promotion import dtype_of, has_dtype
from te_ops.torch._backend.lowerings.stages import broadcast, cast, elementwise
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, decomposes, lowers, primitive

if TYPE_CHECKING:
    from tvm.te import Tensor


@primitive("restride(Tensor x, int[] order) -> Tensor")
def restride(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A dense copy. `order` lists its axes from the outermost in memory to the innermost."""
    return torch.empty_permuted(x.shape, [*order], dtype=x.dtype, device=x.device).copy_(x)


@lowers(restride)
def _restride(out: Result, x: Tensor, order: Sequence[int]) -> Tensor:
    return x


@primitive(
    "copy_strided(Tensor x, SymInt[] size, SymInt[] stride, *, ScalarType dtype) -> Tensor",
    fake=lambda x, size, stride, dtype: x.new_empty_strided(size, stride, dtype=dtype),
)
def copy_strided(x: torch.Tensor, size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty_strided(size, stride, dtype=dtype).copy_(x)


@lowers(aten.clone, aten.lift_fresh_copy, aten._to_copy, copy_strided)
@lowers(torch.ops.prims.convert_element_type)
def _copy(out: Result, x: Any, *_: Any) -> Tensor:
    return broadcast(x, out.shape) if has_dtype(x) else filled(out, x)


@lowers(aten.copy.default, aten.copy_.default)
def _overwrite(out: Result, old: Tensor, new: Any, non_blocking: bool) -> Tensor:
    return _copy(out, new)


@decomposes(aten.copy.default, aten.fill.Tensor)
def _replace(old: torch.Tensor, new: Any, non_blocking: bool = False) -> Any:
    """The old value is only measured, so it must not be saved or loaded."""
    if not has_dtype(new) or new.device != old.device or new.ndim > old.ndim:
        return NotImplemented
    if old.layout is not torch.strided or new.layout is not torch.strided:
        return NotImplemented
    return copy_strided(new, old.shape, strides_like(old), dtype=old.dtype)


def _why_not_reinterpreted(out: Result, x: torch.Tensor, dtype: Any) -> str | None:
    if DTYPES[out.dtype].itemsize != x.element_size():
        return "it changes the width of the elements"
    return "not every byte is a bool" if out.dtype == "bool" != dtype_of(x) else None


@lowers(aten.view.dtype, kind=Kind.VIEW, unless=_why_not_reinterpreted)
def _reinterpret(out: Result, x: Tensor, dtype: Any) -> Tensor:
    if dtype_of(x) == out.dtype:
        return x
    bits = cast(x, "uint8") if dtype_of(x) == "bool" else x
    return elementwise(lambda value: value.view(out.dtype), bits, name="view")
