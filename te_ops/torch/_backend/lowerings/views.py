"""Views. Inside a region they are index arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import const, shape_of
from te_ops.torch._backend.lowerings.positions import Point, from_start, load, replaced, tabulate
from te_ops.torch._backend.lowerings.scalar import Scalar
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
    dim, first = dim % x.ndim, from_start(start or 0, shape_of(x)[dim])
    return tabulate(
        out.shape, lambda at: load(x, replaced(at, dim, at[dim] * step + first)), "slice"
    )


@lowers(aten.select.int, kind=Kind.VIEW)
def _select(out: Result, x: Tensor, dim: int, index: int) -> Tensor:
    dim, position = dim % x.ndim, from_start(index, shape_of(x)[dim])
    return tabulate(out.shape, lambda at: load(x, [*at[:dim], position, *at[dim:]]), "select")


@lowers(aten.split.Tensor, aten.split_with_sizes.default, kind=Kind.VIEW)
def _split(outs: Sequence[Result], x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    starts = itertools.accumulate((out.shape[dim] for out in outs), initial=0)
    return [_slice(out, x, dim, start, None, 1) for out, start in zip(outs, starts, strict=False)]


@lowers(aten.unbind.int, kind=Kind.VIEW)
def _unbind(outs: Sequence[Result], x: Tensor, dim: int) -> list[Tensor]:
    return [_select(out, x, dim, index) for index, out in enumerate(outs)]


@lowers(aten.diagonal.default, kind=Kind.VIEW)
def _diagonal(out: Result, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    starts = {first % x.ndim: max(-offset, 0), second % x.ndim: max(offset, 0)}

    def element(at: Point) -> Scalar:
        others = iter(at)
        return load(x, [at[-1] + starts[a] if a in starts else next(others) for a in range(x.ndim)])

    return tabulate(out.shape, element, "diagonal")


@lowers(aten.unfold.default, kind=Kind.VIEW)
def _unfold(out: Result, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return reshape(x, out.shape)
    dim %= x.ndim
    return tabulate(
        out.shape, lambda at: load(x, replaced(at[:-1], dim, at[dim] * step + at[-1])), "unfold"
    )


def strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A tensor with gaps or repeats, from the stretch of memory that it spans."""
    steps = [const(stride, "int64") for stride in strides]
    return compute(shape, lambda *at: flat(sum(map(lambda i, step: i * step, at, steps))))
