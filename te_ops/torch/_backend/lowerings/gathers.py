"""Reads at indices that are data.

Each is a stage of its own, whose every index the kernel checks, however little of it is used. After
a bad one the region runs in PyTorch, which raises its own error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from te_ops._frontend.values import broadcast_shapes, shape_of
from te_ops.torch._backend.lowerings.positions import (
    Point,
    at_least_1d,
    integer,
    load,
    replaced,
    tabulate,
)
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import broadcast, reshape
from te_ops.torch._backend.lowerings.table import Result, aten, decomposes, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


class Subscripts(NamedTuple):
    """What is between the brackets of `x[:, i, j]`."""

    #: For each indexed axis, its positions. They have one shape, and count from the start.
    positions: dict[int, Tensor]
    shape: tuple[int, ...]
    #: Where the axes of that shape stand among the others, in the result.
    place: int

    @staticmethod
    def of(x: Tensor, indices: Sequence[Tensor | None]) -> Subscripts:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        shape = broadcast_shapes(*map(shape_of, given.values()))
        positions = {a: broadcast(wrapped(i, shape_of(x)[a]), shape) for a, i in given.items()}
        are_adjacent = max(given) - min(given) + 1 == len(given)
        return Subscripts(positions, shape, min(given) if are_adjacent else 0)

    def in_result(self, at: Sequence[Any], pick: Sequence[Any]) -> list[Any]:
        """The point of the result for one of `x` and one of the subscripts. Also for shapes."""
        others = [i for axis, i in enumerate(at) if axis not in self.positions]
        return [*others[: self.place], *pick, *others[self.place :]]

    def in_source(self, at: Point) -> list[Scalar]:
        end = self.place + len(self.shape)
        source = [*at[: self.place], *at[end:]]
        for axis, positions in self.positions.items():
            source.insert(axis, load(positions, at[self.place : end]))
        return source


def wrapped(index: Tensor, extent: int) -> Tensor:
    def element(at: Point) -> Scalar:
        given = integer(load(index, at))
        return where(given < 0, given + extent, given)

    return tabulate(shape_of(index), element, "positions")


def has_mask(out: Result, x: Any, indices: Sequence[Any], *_: Any) -> str | None:
    dtypes = {index.dtype for index in indices if index is not None}
    return None if dtypes and dtypes <= {torch.int64, torch.int32} else "it takes a boolean mask"


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, unless=has_mask)
def _index(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    subscripts = Subscripts.of(x, indices)
    return tabulate(out.shape, lambda at: load(x, subscripts.in_source(at)), "index")


@lowers(aten.embedding.default)
def _embedding(out: Result, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return tabulate(out.shape, lambda at: load(table, [load(ids, at[:-1]), at[-1]]), "embedding")


@lowers(aten.index_select.default)
def _index_select(out: Result, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x, index = at_least_1d(x), at_least_1d(index)
    dim %= x.ndim

    def element(at: Point) -> Scalar:
        return load(x, replaced(at, dim, load(index, [at[dim]])))

    return reshape(tabulate(out.shape or [1], element, "index_select"), out.shape)


@lowers(aten.gather.default)
def _gather(out: Result, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    x, index = at_least_1d(x), at_least_1d(index)

    def element(at: Point) -> Scalar:
        return load(x, replaced(at, dim % x.ndim, load(index, at)))

    return reshape(tabulate(shape_of(index), element, "gather"), out.shape)


@decomposes(aten.take.default)
def _take(x: torch.Tensor, index: torch.Tensor) -> Any:
    """PyTorch's decomposition asks for the value of a 0-d index, and so cannot be traced."""
    if index.dtype is not torch.int64 or index.device != x.device:
        return NotImplemented
    return aten.index.Tensor(x.reshape(-1), [index]).contiguous()
