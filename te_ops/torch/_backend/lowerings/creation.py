"""Tensors that are made from numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from te_ops.torch._backend.lowerings.scalar import number
from te_ops.torch._backend.lowerings.stages import compute
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


@lowers(aten.full.default, kind=Kind.CONSTANT)
def _full(out: Result, size: Any, value: Any) -> Tensor:
    return _scalar_tensor(out, value)


@lowers(aten.scalar_tensor, kind=Kind.CONSTANT)
def _scalar_tensor(out: Result, value: Any) -> Tensor:
    return compute(out.shape, lambda *_: number(value, out.dtype), "full")
