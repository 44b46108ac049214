"""Writes to a view, as functionalisation makes them, and the gradients of views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.positions import (
    Point,
    from_start,
    load,
    replaced,
    tabulate,
    within,
)
from te_ops.torch._backend.lowerings.scalar import Scalar, number, where
from te_ops.torch._backend.lowerings.stages import cast, reshape
from te_ops.torch._backend.lowerings.table import Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def _zeros(out: Result) -> Tensor:
    return tabulate(out.shape, lambda at: number(0, out.dtype), "zeros")


@lowers(aten.slice_scatter.default)
def _slice_scatter(
    out: Result, x: Tensor, part: Tensor, dim: int, start: int | None, end: Any, step: int
) -> Tensor:
    dim, part = dim % x.ndim, cast(part, out.dtype)
    first, length = from_start(start or 0, out.shape[dim]), shape_of(part)[dim]

    def element(at: Point) -> Scalar:
        position = (at[dim] - first) // step
        is_written = within(position, length) & ((at[dim] - first) % step < 1)
        return where(is_written, load(part, replaced(at, dim, position)), load(x, at))

    return tabulate(out.shape, element, "slice_scatter")


@lowers(aten.select_scatter.default)
def _select_scatter(out: Result, x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    part = reshape(part, replaced(out.shape, dim % x.ndim, 1))
    return _slice_scatter(out, x, part, dim, index, None, 1)


@lowers(aten.diagonal_scatter.default)
def _diagonal_scatter(
    out: Result, x: Tensor, part: Tensor, offset: int, first: int, second: int
) -> Tensor:
    row, column, part = first % x.ndim, second % x.ndim, cast(part, out.dtype)

    def element(at: Point) -> Scalar:
        others = [i for axis, i in enumerate(at) if axis not in (row, column)]
        position = at[row] if offset >= 0 else at[column]
        is_written = (at[column] - at[row]).equals(offset) & (position < shape_of(part)[-1])
        return where(is_written, load(part, [*others, position]), load(x, at))

    return tabulate(out.shape, element, "diagonal_scatter")


def _gradient_of_view(op: Any, scatter: Any) -> None:
    @lowers(op)
    def lowering(out: Result, dy: Tensor, shape: Sequence[int], *view: Any) -> Tensor:
        return scatter(out, _zeros(out), dy, *view)


_gradient_of_view(aten.slice_backward.default, _slice_scatter)
_gradient_of_view(aten.select_backward.default, _select_scatter)
_gradient_of_view(aten.diagonal_backward.default, _diagonal_scatter)
