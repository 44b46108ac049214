"""Joins and rearrangements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.positions import Point, load, replaced, tabulate
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import cast, reshape
from te_ops.torch._backend.lowerings.table import Result, aten, decomposes, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: Each element of a join chooses among all its parts.
_MOST_PARTS = 32


def _has_many_parts(out: Result, parts: Sequence[Any], dim: int) -> str | None:
    return f"it joins over {_MOST_PARTS} tensors" if len(parts) > _MOST_PARTS else None


@decomposes(aten.cat.default)
def _cat_without_empty_parts(parts: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """An empty part still counts for the dtype, and makes the result contiguous."""
    kept = [x for x in parts if not any(type(n) is int and n == 0 for n in x.shape)]
    if len(kept) in (0, len(parts)):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in parts))
    return torch.cat([x.to(dtype) for x in kept], dim).contiguous()


@lowers(aten.cat.default, unless=_has_many_parts)
def _cat(out: Result, parts: Sequence[Tensor], dim: int) -> Tensor:
    dim %= len(out.shape)
    parts = [cast(x, out.dtype) for x in parts]
    starts = [0, *itertools.accumulate(shape_of(x)[dim] for x in parts)]

    def element(at: Point) -> Scalar:
        pairs = zip(parts, starts, strict=False)
        *firsts, value = (load(x, replaced(at, dim, at[dim] - start)) for x, start in pairs)
        for earlier, end in reversed([*zip(firsts, starts[1:], strict=False)]):
            value = where(at[dim] < end, earlier, value)
        return value

    return tabulate(out.shape, element, "cat")


@lowers(aten.stack.default, unless=_has_many_parts)
def _stack(out: Result, parts: Sequence[Tensor], dim: int) -> Tensor:
    shape = replaced(out.shape, dim % len(out.shape), 1)
    return _cat(out, [reshape(x, shape) for x in parts], dim)


@lowers(aten.flip.default)
def _flip(out: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {dim % max(x.ndim, 1) for dim in dims}

    def element(at: Point) -> Scalar:
        return load(x, [out.shape[a] - 1 - i if a in axes else i for a, i in enumerate(at)])

    return tabulate(out.shape, element, "flip")


@lowers(aten.roll.default)
def _roll(out: Result, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims or not x.ndim:
        return reshape(_rolled(reshape(x, [math.prod(out.shape)]), 0, shifts[0]), out.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _rolled(x, dim % x.ndim, shift)
    return x


def _rolled(x: Tensor, axis: int, shift: int) -> Tensor:
    extent = shape_of(x)[axis]
    if not -extent <= shift <= extent:
        shift %= extent
    shift += extent if shift < 0 else 0

    def element(at: Point) -> Scalar:
        ahead, behind = (replaced(at, axis, at[axis] + step) for step in (extent - shift, -shift))
        return where(at[axis] < shift, load(x, ahead), load(x, behind))

    return tabulate(shape_of(x), element, "roll")


@lowers(aten.repeat.default)
def _repeat(out: Result, x: Tensor, repeats: Sequence[int]) -> Tensor:
    def element(at: Point) -> Scalar:
        return load(x, [at[axis] % shape_of(x)[axis] for axis in range(-x.ndim, 0)])

    return tabulate(out.shape, element, "repeat")
