"""Views. Inside a region they are index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import const, shape_of
from te_ops.torch._backend.lowerings.stages import broadcast, compute, reshape
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


@lowers(aten.alias, aten.detach, aten.squeeze, aten.unsqueeze, kind=Kind.VIEW)
@lowers(aten.view.default, aten._unsafe_view, kind=Kind.VIEW)
def _reshape(out: Result, x: Tensor, *_: Any) -> Tensor:
    return reshape(x, out.shape)


@lowers(aten.expand, kind=Kind.VIEW)
def _expand(out: Result, x: Tensor, size: Sequence[int], *, implicit: bool) -> Tensor:
    return broadcast(x, out.shape)


@lowers(aten.permute, kind=Kind.VIEW)
def _permute(out: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    places = [dim % x.ndim for dim in dims]
    return compute(out.shape, lambda *at: x(*(at[places.index(a)] for a in range(x.ndim))))


@lowers(aten.transpose.int, aten.t, kind=Kind.VIEW)
def _transpose(out: Result, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(out, x, dims)


@lowers(aten.slice.Tensor, kind=Kind.VIEW)
def _slice(out: Result, x: Tensor, dim: int, start: int | None, end: Any, step: int) -> Tensor:
    first, stride = (const(n, "int64") for n in (_position(start or 0, x, dim), step))
    dim %= x.ndim
    return compute(out.shape, lambda *at: x(*at[:dim], first + at[dim] * stride, *at[dim + 1 :]))


@lowers(aten.select.int, kind=Kind.VIEW)
def _select(out: Result, x: Tensor, dim: int, index: int) -> Tensor:
    position, dim = const(_position(index, x, dim), "int64"), dim % x.ndim
    return compute(out.shape, lambda *at: x(*at[:dim], position, *at[dim:]))


def _position(index: int, x: Tensor, dim: int) -> int:
    """A negative one counts from the end."""
    return max(index + shape_of(x)[dim], 0) if index < 0 else index


def strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A tensor with gaps or repeats, from the stretch of memory that it spans."""
    steps = [const(stride, "int64") for stride in strides]
    return compute(shape, lambda *at: flat(sum(map(lambda i, step: i * step, at, steps))))
