"""Sums, means and extrema."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.lazy_tvm import te
from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.stages import axes_of, cast, elementwise, reduce, widen
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def total(x: Tensor, axes: Sequence[int], *, keepdim: bool = True) -> Tensor:
    return reduce(te.sum, widen(x), axes, keepdim=keepdim)


def average(x: Tensor, axes: Sequence[int], *, keepdim: bool = True) -> Tensor:
    count = math.prod(shape_of(x)[axis] for axis in axes)
    return elementwise(lambda t: t / count, total(x, axes, keepdim=keepdim), name="mean")


def squared_deviations(x: Tensor, mean: Tensor) -> Tensor:
    return elementwise(lambda v, centre: (v - centre) * (v - centre), widen(x), mean)


@lowers(aten.sum.default, aten.sum.dim_IntList, kind=Kind.REDUCTION)
def _sum(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return reduce(te.sum, widen(cast(x, out.dtype)), axes_of(x, dim), keepdim=keepdim)


@lowers(aten.mean.default, aten.mean.dim, kind=Kind.REDUCTION)
def _mean(out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    count = math.prod(shape_of(x)[axis] for axis in axes_of(x, dim))
    return elementwise(lambda total: total / count, _sum(out, x, dim, keepdim))


@lowers(aten.amax, kind=Kind.REDUCTION)
def _amax(out: Result, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return reduce(te.max, x, axes_of(x, dim), keepdim=keepdim)


@lowers(aten.amin, kind=Kind.REDUCTION)
def _amin(out: Result, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return reduce(te.min, x, axes_of(x, dim), keepdim=keepdim)
